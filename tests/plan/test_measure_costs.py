"""The costs, on a made-up machine whose true times are known."""

import pytest

from harness.plan.costs import VERIFY, Cost, Costs
from harness.plan.measure_costs import FEWEST, MOST, Reach, measure, on_scale_of
from harness.plan.round_timer import PLAIN, Point, Setting

EIGHT = {1: Reach(ceiling=99, least=1, most=8)}


class Machine:
    """Stands in for the timer. `weather` turns a round's calm time into its time now."""

    def __init__(self, weather=lambda machine, point, ms: ms):
        self.weather, self.now, self.rounds = weather, 0, []

    def allocate(self, points):
        self.allocated = set(points)

    def round_ms(self, setting, point):
        assert not point.depth or point in self.allocated
        drafting = 1 + 2 * point.depth + 0.5 * (point.nodes - point.depth) if point.depth else 0
        calm = setting.batch_size * (10 + setting.context / 100 + point.nodes + drafting)
        ms = self.weather(self, point, calm)
        self.now += ms
        self.rounds.append((setting, point, self.now))
        return ms


def test_a_calm_machines_costs_are_recovered():
    reaches = EIGHT | {4: Reach(ceiling=1.25, least=1, most=8)}
    costs = Costs(measure(Machine(), "head", 4, reaches, [100, 300]))
    assert [costs.verify(1, 100, nodes) for nodes in (0, 3, 8)] == pytest.approx([11, 14, 19])
    assert costs.verify(4, 300, 2) == pytest.approx(60)
    assert [costs.draft("head", 1, 200, *at) for at in ((1, 1), (3, 3), (4, 8))] == pytest.approx([3, 7, 11])
    assert (costs.largest(VERIFY, 4), costs.largest("head", 4)) == (3, 3)


def test_trees_grow_to_a_named_size_past_the_ceiling():
    costs = Costs(measure(Machine(), "head", 2, {1: Reach(ceiling=1, least=6, most=8)}, [100]))
    assert costs.largest("head", 1) == 6


def test_every_point_sees_the_same_mix_of_a_drifting_machine():
    """For half of the time the weights take 6 ms longer to read, which a plain step feels the most."""
    calm = Machine()
    measure(calm, "head", 4, EIGHT, [100])
    drifting = Machine(lambda machine, point, ms: ms + 6 * (len(machine.rounds) > len(calm.rounds) / 2))
    costs = Costs(measure(drifting, "head", 4, EIGHT, [100]))
    assert [costs.verify(1, 100, n) for n in range(9)] == pytest.approx([14 + n for n in range(9)], abs=0.5)
    assert costs.draft("head", 1, 100, 2, 2) == pytest.approx(5, abs=0.5)


def test_a_steady_slowdown_cancels_however_seldom_a_point_runs():
    def heavy(machine, point, ms):
        return 30 * ms if point.nodes == 8 and not point.depth else ms

    calm = Machine(heavy)
    measure(calm, "head", 1, EIGHT, [100])
    slowing = Machine(lambda m, point, ms: heavy(m, point, ms) * (1 + 0.5 * len(m.rounds) / len(calm.rounds)))
    costs = Costs(measure(slowing, "head", 1, EIGHT, [100]))
    assert costs.verify(1, 100, 8) / costs.verify(1, 100, 0) == pytest.approx(30 * 19 / 11, rel=0.015)


def test_a_cold_first_round_enters_no_cost():
    def cold(machine, point, ms):
        return ms * (1.9 if point.depth and all(point != each for _, each, _ in machine.rounds) else 1)

    assert Costs(measure(Machine(cold), "head", 2, EIGHT, [100])).draft(
        "head", 1, 100, 2, 2
    ) == pytest.approx(5)


def test_no_point_always_follows_the_same_one():
    """A drafter pushes the target's weights out of the processor's cache, which the next round pays for."""
    evicting = Machine(lambda m, point, ms: ms + 5 * bool(m.rounds and m.rounds[-1][1].depth))
    costs = Costs(measure(evicting, "head", 2, EIGHT, [100]))
    assert costs.verify(1, 100, 8) - costs.verify(1, 100, 0) == pytest.approx(8, abs=1.5)


def test_a_single_level_is_priced_at_every_width():
    costs = Costs(measure(Machine(), "head", 1, EIGHT, [100]))
    assert costs.largest("head", 1) == 8
    assert [costs.draft("head", 1, 100, 1, nodes) for nodes in (1, 5)] == pytest.approx([3, 5])


def test_a_stall_neither_ends_the_growth_nor_enters_a_cost():
    def stalling(machine, point, ms):
        earlier = sum(point == each for _, each, _ in machine.rounds)
        return ms + 5000 * (point == Point(0, 2) and earlier in (0, 9))

    costs = Costs(measure(Machine(stalling), "head", 2, {1: Reach(ceiling=3, least=1, most=8)}, [100]))
    assert (costs.verify(1, 100, 2), costs.verify(1, 100, 8)) == pytest.approx((13, 19))


def test_slow_rounds_run_less_often_but_over_the_whole_measurement():
    machine = Machine()
    measure(machine, "head", 1, {size: Reach(ceiling=99, least=1, most=1) for size in (1, 64)}, [100])
    order = [(setting.batch_size, point) for setting, point, _ in machine.rounds]
    assert order.count((1, Point(1, 1))) == 1 + MOST and order.count((64, Point(1, 1))) == 1 + FEWEST
    last = max(index for index, each in enumerate(order) if each == (64, PLAIN))
    assert last > 0.6 * len(order)


def test_a_later_drafters_rows_are_put_on_the_first_ones_scale():
    def rows(setting, plain, tree, drafting):
        steps = ((VERIFY, 0, 0, plain), (VERIFY, 0, 4, tree), ("head", 1, 1, drafting))
        return [Cost(step, *setting, depth, nodes, ms) for step, depth, nodes, ms in steps]

    old, new = Setting(1, 100), Setting(4, 100)
    known = rows(old, 10, 14, 1)
    scaled = on_scale_of(known, [*rows(old, 20, 32, 6), *rows(new, 50, 90, 7)])
    assert scaled == [*rows(old, 10, 16, 3), *rows(new, 50, 90, 7)]
    assert Costs([*known, *scaled]).verify(1, 100, 4) == 15
