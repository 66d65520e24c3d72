import math

import numpy as np
import pytest

from harness.analysis.intervals import ratio_interval, share_interval, timing_reach


def conversations(rng, count, slowdown=1.0):
    """Lengths that differ tenfold, and a skewed acceptance rate: hard ground for an interval."""
    tokens = np.clip(rng.lognormal(4.3, 0.8, count), 4, 256)
    rounds = np.maximum(1, np.round(tokens / (1 + 4 * rng.beta(1.2, 4, count))))
    seconds = 1.2 * slowdown * rounds * rng.lognormal(0, 0.05, count)
    baseline = tokens * rng.lognormal(0, 0.05, count)
    return tokens, rounds, np.maximum(0, tokens - rounds), seconds, baseline


def coverage(count, trials):
    """How often the intervals for speed-up, accepted length and acceptance rate hold the true value."""
    rng = np.random.default_rng(count)
    tokens, rounds, accepted, seconds, baseline = map(np.sum, conversations(rng, 500_000))
    truths = baseline / seconds, tokens / rounds, accepted / (4 * rounds)
    covered = np.zeros(3)
    for _ in range(trials):
        tokens, rounds, accepted, seconds, baseline = conversations(rng, count)
        found = (
            ratio_interval([tokens, baseline], [seconds, tokens]),
            ratio_interval(tokens, rounds),
            share_interval(accepted, 4 * rounds),
        )
        covered += [
            interval.low <= truth <= interval.high for interval, truth in zip(found, truths, strict=True)
        ]
    return covered / trials


@pytest.mark.parametrize("count", [3, 6, 24])
def test_intervals_cover_the_truth_even_with_few_conversations(count):
    covered = coverage(count, trials=300)
    assert covered.min() >= 0.91
    assert covered.max() < 1


def test_pairing_cancels_drift_and_shows_a_slowdown_of_ten_percent():
    rng = np.random.default_rng(0)
    tokens, drift = rng.integers(20, 200, 12), rng.uniform(1, 3, 12)
    first, second = tokens * drift * rng.lognormal(0, 0.03, (2, 12))
    same = ratio_interval([tokens, second], [first, tokens])
    slowed = ratio_interval([tokens, second], [1.1 * first, tokens])
    assert same.low < 1 < same.high
    assert slowed.high < 1


def in_turns(rng, batch, waves, rounds=31):
    """Two sides that are equal on average, as slices by conversation.

    A neighbour comes and goes about ten times. It doubles the time of both, and then favours one side by a
    fifth, as a memory-bound step and a compute-bound round would. Some rounds stall.
    """
    steps = waves * rounds
    busy = (rng.integers(2) + np.cumsum(rng.random(steps) < 20 / steps)) % 2
    load = np.array([1 + busy, np.where(busy, 2.2, 0.8)])
    seconds = load * rng.lognormal(0, 0.1, (2, steps)) * np.where(rng.random((2, steps)) < 0.01, 4, 1)
    slices = [np.column_stack([np.arange(steps), side / batch, np.ones(steps)]) for side in seconds]
    return [[wave for wave in np.split(side, waves) for _ in range(batch)] for side in slices]


def reach(*sides):
    first, second = map(np.concatenate, sides)
    return timing_reach([(1 / first[:, 1].sum(), first), (-1 / second[:, 1].sum(), second)], 5)


def timing_coverage(batch, waves, trials):
    """How often the interval holds 1, without and with resampling over time; and its median half-width."""
    rng, found = np.random.default_rng(batch), []
    for _ in range(trials):
        first, second = in_turns(rng, batch, waves)
        sums = [[slices[:, 1].sum() for slices in side] for side in (first, second)]
        found.append([ratio_interval(*sums, unseen) for unseen in (0, reach(first, second))])
    _, low, high = np.transpose(found)
    return *((low <= 1) & (high >= 1)).mean(axis=1), np.median(high[1] - low[1]) / 2


@pytest.mark.parametrize(("batch", "waves"), [(1, 48), (4, 1), (8, 2), (16, 3)])
def test_intervals_cover_the_truth_where_conversations_share_their_timing_noise(batch, waves):
    without, covered, _ = timing_coverage(batch, waves, trials=200)
    assert without < 0.9 <= covered < 1


def test_noise_that_both_sides_meet_and_a_pause_in_the_run_add_nothing():
    first, second = in_turns(np.random.default_rng(0), 4, 2)
    assert reach(first, [slices * [1, 3, 1] for slices in first]) == pytest.approx(0, abs=1e-9)
    pause = np.array([1e5, 0, 0])
    resumed = [[*side[:4], *(slices + pause for slices in side[4:])] for side in (first, second)]
    assert reach(*resumed) == reach(first, second) > 0


def test_intervals_are_reproducible():
    assert ratio_interval([3, 5, 9], [1, 2, 3]) == ratio_interval([3, 5, 9], [1, 2, 3])


def test_one_conversation_has_no_interval_and_none_has_no_value():
    assert ratio_interval([6, 0], [3, 0]).value == 2
    assert math.isnan(ratio_interval([6, 0], [3, 0]).low)
    assert math.isnan(share_interval([0, 0], [0, 0]).value)


def test_a_share_of_nothing_or_everything_keeps_a_width():
    nothing, everything = share_interval([0] * 9, [20] * 9), share_interval([20] * 9, [20] * 9)
    assert nothing.low == nothing.value == 0 < nothing.high < 0.1
    assert 0.9 < everything.low < everything.value == everything.high == 1


if __name__ == "__main__":  # the table in docs/metrics.md
    for count in (2, 3, 6, 12, 48):
        print(count, coverage(count, trials=2000).round(3))
    for shape in ((1, 6), (1, 48), (4, 1), (4, 2), (4, 12)):
        print(shape, np.round(timing_coverage(*shape, trials=2000), 3))
