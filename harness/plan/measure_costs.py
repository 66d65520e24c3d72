"""Times rounds on this device, and fits a table of costs to them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median

import numpy as np
from scipy.optimize import nnls

from harness.plan.costs import VERIFY, Cost
from harness.plan.round_timer import PLAIN, Point, RoundTimer, Setting
from harness.timing import sample

FEWEST, MOST = 3, 24  # a point's fewest and most rounds
BUDGET_MS = 700  # what they may take, if it is more than the fewest do
STALL = 2  # a round that takes this many times the usual is left out
TIMED_DEPTHS = (1, 2, 4, 8, 16)
VERIFY_NODES = (1, 2, 3, 4, 5, 6, 7, 9, 11, 15, 19, 23, 31, 47, 63, 95, 127, 191)


@dataclass(frozen=True)
class Reach:
    """How far trees grow at a batch size: to `least` nodes, and on until a round costs `ceiling` steps."""

    ceiling: float
    least: int
    most: int


def drafter_points(depth: int, nodes: int, shallower: Sequence[int] = TIMED_DEPTHS) -> list[Point]:
    depth = min(depth, nodes)
    depths = {depth, *(each for each in shallower if each < depth)}
    # A single level is one call to the drafter, so its width is timed only if there is no deeper tree.
    return sorted({Point(d, size) for d in depths for size in (d, nodes if d > 1 or depth == 1 else 1)})


def measure(
    timer: RoundTimer, step: str, depth: int, reaches: Mapping[int, Reach], contexts: Sequence[int]
) -> list[Cost]:
    """The costs of verifying and of one drafter, named `step`, at each batch size and context."""
    cases: list[tuple[Setting, Point]] = []
    for size in sorted(reaches, reverse=True):  # Largest first, so that later graphs fit in its memory.
        free = _grow(timer, Setting(size, min(contexts)), reaches[size])
        every = [PLAIN, *free, *drafter_points(depth, free[-1].nodes)]
        cases += [(Setting(size, context), point) for context in contexts for point in every]
    timer.allocate(point for _, point in cases if point.depth)
    # A first round warms each case up, and tells how many of them the budget holds.
    repeats = {case: min(MOST, max(FEWEST, int(BUDGET_MS / timer.round_ms(*case)))) for case in cases}
    samples = sample({case: lambda _, case=case: timer.round_ms(*case) for case in cases}, repeats)
    times: dict[Setting, dict[Point, list[float]]] = {}
    for (setting, point), each in samples.items():
        times.setdefault(setting, {})[point] = each
    return [row for setting in sorted(times) for row in _rows(step, setting, times[setting])]


def on_scale_of(known: Sequence[Cost], rows: Sequence[Cost]) -> list[Cost]:
    """`rows` as if their plain steps took what the known ones did, so that all can be averaged."""

    def plain(costs: Sequence[Cost]) -> dict[tuple[int, int], float]:
        return {(row.batch_size, row.context): row.ms for row in costs if not row.nodes}

    before, now = plain(known), plain(rows)
    scales = {setting: before.get(setting, ms) / ms for setting, ms in now.items()}
    return [replace(row, ms=round(row.ms * scales[row.batch_size, row.context], 4)) for row in rows]


def _grow(timer: RoundTimer, setting: Setting, reach: Reach) -> list[Point]:
    """Ever larger trees, up to the first that is over the ceiling at every try."""
    points = []
    for nodes in (*(size for size in VERIFY_NODES if size < reach.most), reach.most):
        points.append(Point(0, nodes))
        ratios = (timer.round_ms(setting, points[-1]) / timer.round_ms(setting, PLAIN) for _ in range(FEWEST))
        if nodes >= reach.least and all(ratio > reach.ceiling for ratio in ratios):
            break
    return points


def _rows(step: str, setting: Setting, times: Mapping[Point, Sequence[float]]) -> Iterator[Cost]:
    """Drafting is whatever a real round takes beyond verifying as many nodes.

    Such differences are noisy, and the search would pick whichever came out low. So they are fitted to
    a cost for the round, for each level and for each node beside the chain, none below zero.
    """
    means = {point: _mean(each) for point, each in times.items()}
    verify = {point.nodes: ms for point, ms in means.items() if not point.depth}
    yield from (Cost(VERIFY, *setting, 0, nodes, ms) for nodes, ms in verify.items())
    drafted = [point for point in times if point.depth]
    rounds = np.array([means[point] for point in drafted])
    extra = rounds - np.interp([point.nodes for point in drafted], list(verify), list(verify.values()))
    weights = np.sqrt([len(times[point]) for point in drafted]) / rounds
    prices = nnls(np.array(list(map(_terms, drafted))) * weights[:, None], extra * weights)[0]
    depth, nodes = max(drafted)
    for point in drafter_points(depth, nodes, range(1, depth)):
        yield Cost(step, *setting, *point, float(prices @ _terms(point)))


def _terms(point: Point) -> tuple[int, int, int]:
    return 1, point.depth, point.nodes - point.depth


def _mean(times: Sequence[float]) -> float:
    """A run's time is a sum of rounds, so the mean predicts it. But one stall would swamp a few rounds."""
    limit = STALL * median(times)
    return fmean(ms for ms in times if ms <= limit)
