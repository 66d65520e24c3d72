from itertools import pairwise

from harness.timing import sample, take_turns


def test_the_worker_that_is_behind_goes_next():
    steps = list(take_turns({"short": iter([0.5, 1.0]), "long": iter([0.2, 0.4, 0.6, 0.8, 1.0])}))
    assert sorted(steps[:2]) == [("long", 0.2), ("short", 0.5)]
    assert steps[2:] == [("long", 0.4), ("long", 0.6), ("short", 1.0), ("long", 0.8), ("long", 1.0)]


def test_a_steady_drift_falls_on_every_case_alike():
    clock = iter(range(1000))
    counts = {"few": 3, "some": 8, "many": 24}
    times = sample(dict.fromkeys(counts, lambda _: next(clock)), counts)
    assert {name: len(each) for name, each in times.items()} == counts
    assert all(abs(sum(each) / len(each) - 17) <= 0.5 for each in times.values())


def test_no_case_always_follows_the_same_one():
    order = []
    samples = sample({name: lambda repeat, name=name: order.append(name) or repeat for name in "abc"}, 12)
    assert samples == {name: list(range(12)) for name in "abc"}
    assert all(sorted(order[at : at + 3]) == ["a", "b", "c"] for at in range(0, 36, 3))
    assert {before for before, after in pairwise(order) if after == "a"} >= {"b", "c"}
