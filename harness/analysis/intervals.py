"""95% intervals for pooled ratios, from resampling whole conversations and stretches of time.

A percentile interval cannot reach beyond the conversations it saw, so it is too narrow when they are few.
We take the bootstrap's standard error instead, and widen it by Student's t.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

RESAMPLES = 2000
TAIL = 0.025
Z = float(special.ndtri(1 - TAIL))
MOST_UNITS = 500  # more conversations are resampled in this many groups, which bounds time and memory
STRETCHES = 8
Slices = np.ndarray  # [slices, 3]: when each began, its seconds, and its work in any unit


class Interval(NamedTuple):
    """An estimate and its 95% bounds. The bounds are NaN where there are too few independent samples."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan


def ratio_interval(above: ArrayLike, below: ArrayLike, unseen: float = 0.0) -> Interval:
    """The product of the sums of `above`'s rows, over that of `below`'s. Both are [k, conversations] or 1-D.

    Every row is resampled with the same conversations, which is what pairs a cell with its baseline.
    `unseen` is a half-width of the ratio's logarithm, from noise that conversations share.
    """
    value, draws, effective = _resample(above, below)
    draws = draws[draws > 0]
    if len(draws) < 2:
        return Interval(value)
    reach = np.exp(math.hypot(_widening(effective) * np.log(draws).std(ddof=1), unseen))
    return Interval(value, float(value / reach), float(value * reach))


def share_interval(hits: ArrayLike, trials: ArrayLike) -> Interval:
    """sum(hits) / sum(trials), both [conversations].

    Korn and Graubard's interval: Clopper-Pearson for as many independent trials as would give the
    bootstrap's variance. It stays inside [0, 1], and keeps a width when nothing or everything was accepted.
    """
    value, draws, effective = _resample(hits, trials)
    if len(draws) < 2:
        return Interval(value)
    count, variance = float(np.sum(np.asarray(trials))), draws.var(ddof=1)
    if variance > 0:
        count = min(count, value * (1 - value) / variance)
    count *= (Z / _widening(effective)) ** 2
    yes, no = count * value, count * (1 - value)
    low = special.betaincinv(yes, no + 1, TAIL) if yes else 0.0
    high = special.betaincinv(yes + 1, no, 1 - TAIL) if no else 1.0
    return Interval(value, float(low), float(high))


def timing_reach(sides: Sequence[tuple[float, Slices]], fewest: int) -> float:
    """The half-width that resampling over time gives a weighted sum of the sides' seconds, in closed form.

    A slice pulls on the sum by what it took beyond its side's mean for as much work. Pulls are summed within
    stretches of the run, so noise that opposed sides both met cancels. NaN with too few moments to resample.
    """
    began, pulls = [], []
    for weight, slices in sides:
        start, seconds, work = slices.T
        if seconds.any():
            began.append(start)
            pulls.append(weight * (seconds - work * seconds.sum() / work.sum()))
    if not began:
        return 0.0
    count = min(STRETCHES, *(len(np.unique(start)) for start in began))
    if count < fewest:
        return math.nan
    # Stretches hold equally many moments. Equal times would put a resumed run into two of them.
    start = np.concatenate(began)
    stretches = np.searchsorted(np.quantile(np.unique(start), np.arange(1, count) / count), start)
    return _widening(count) * math.hypot(*np.bincount(stretches, np.concatenate(pulls)))


def _resample(above: ArrayLike, below: ArrayLike) -> tuple[float, np.ndarray, float]:
    """The estimate, its finite bootstrap replicates, and the effective number of conversations."""
    top, bottom = (np.nan_to_num(np.atleast_2d(np.asarray(rows, float))) for rows in (above, below))
    if not bottom.sum(axis=1).all():
        return math.nan, np.empty(0), 0.0
    value = float(top.sum(axis=1).prod() / bottom.sum(axis=1).prod())
    rows = np.concatenate([top, bottom])
    rows = rows[:, rows.any(axis=0)]
    size = rows.shape[1]
    if size < 2:
        return value, np.empty(0), 0.0
    units = min(size, MOST_UNITS)
    sums = np.array([np.bincount(np.arange(size) % units, row) for row in rows]) @ _picks(units)
    with np.errstate(divide="ignore", invalid="ignore"):
        draws = sums[: len(top)].prod(axis=0) / sums[len(top) :].prod(axis=0)
    # Kish's count: a few long conversations among many short ones carry the estimate almost alone.
    effective = bottom[0].sum() ** 2 / (bottom[0] ** 2).sum()
    return value, draws[np.isfinite(draws)], max(float(effective), 2.0)


@lru_cache(maxsize=8)
def _picks(units: int) -> np.ndarray:
    """How often each resample picks each unit: [units, resamples]."""
    picks = np.random.default_rng(0).integers(units, size=(RESAMPLES, units))
    counts = np.zeros((units, RESAMPLES))
    np.add.at(counts, (picks, np.arange(RESAMPLES)[:, None]), 1)
    return counts


def _widening(samples: float) -> float:
    """Standard errors from the estimate to a bound. The root undoes the bootstrap's 1/n variance."""
    freedom = samples - 1
    return float(special.stdtrit(freedom, 1 - TAIL)) * math.sqrt(samples / freedom)
