import math

import numpy as np
import pytest

from harness.analysis.intervals import ratio_interval, share_interval, shared_variance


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


@pytest.mark.parametrize(("batch", "waves"), [(4, 1), (8, 2), (16, 3)])
def test_intervals_cover_the_truth_where_a_batch_shares_its_timing_noise(batch, waves):
    rng, covered = np.random.default_rng(batch), 0
    for _ in range(200):
        sides = rng.lognormal(0, 0.2, (2, waves, 32))
        unseen = sum(batch * shared_variance(w, [batch] * 32) / s.sum() ** 2 for s in sides for w in s)
        interval = ratio_interval(*sides.sum(axis=2).repeat(batch, axis=1) / batch, unseen)
        covered += interval.low <= 1 <= interval.high
    assert 180 <= covered < 200


def test_only_rounds_of_one_batch_size_show_noise_and_a_request_alone_shares_none():
    assert shared_variance([1, 3, 9], [2, 2, 4]) == pytest.approx(2 * (1 / 4 + 1 / 4 + 3 / 16))
    assert shared_variance([1, 3, 9], [1, 1, 1]) == shared_variance([], []) == 0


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
