"""Tests whether tokens were drawn from the distributions that their logits give, allowing for rounding."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special, stats
from torch import Tensor

from harness.engine import Sampling

# In units of the dtype's epsilon times the largest logit. 16-bit kernels accumulate in float32, so they
# round once per operation; float32 rounds at every step of a sum.
ROUNDING_UNITS = {torch.float32: 256, torch.float16: 8, torch.bfloat16: 4}
FAVOURITES = 16


@dataclass(frozen=True)
class Draws:
    uniform: list[float]  # independent and uniform on [0, 1] if the sampler is exact
    ties: int  # tokens just outside top-k or top-p
    outside: list[int]  # the rows whose token no rounding lets in


def rounding(logits: Tensor, dtype: torch.dtype) -> Tensor:
    """[..., V] -> [..., 1]: how far two correct passes in `dtype` may disagree on a gap between logits."""
    size = logits.nan_to_num(neginf=0.0).abs().amax(-1, keepdim=True).clamp(min=1.0)
    return ROUNDING_UNITS[dtype] * torch.finfo(dtype).eps * size


def favourites(logits: Tensor) -> tuple[Tensor, Tensor]:
    """[n, V] -> the greatest logits of each row, and their tokens."""
    return logits.topk(min(FAVOURITES, logits.shape[1]))


def disagreement(values: Tensor, tokens: Tensor, logits: Tensor) -> Tensor:
    """[n]: the most that `logits` [n, V] differ from another pass on a gap between its favourites."""
    shifts = (logits.gather(1, tokens) - values).where(values.isfinite(), 0)
    return shifts.amax(1) - shifts.amin(1)


def score_draws(
    logits: Tensor,
    tokens: Tensor,
    sampling: Sampling,
    dtype: torch.dtype,
    generator: np.random.Generator,
    noise: Tensor | None = None,
) -> Draws:
    """The randomised probability integral transform of tokens [n] under logits [n, V], likeliest first.

    Only tokens that pass top-k and top-p under any rounding are scored, against the distribution given that
    they do. Leaving out the edge in this way does not bias the rest. Where a row's measured `noise` [n]
    exceeds the dtype's rounding, it takes its place.
    """
    slack = rounding(logits, dtype) if noise is None else rounding(logits, dtype).maximum(noise[:, None])
    own = logits.gather(1, tokens[:, None])
    odds = float(slack.max()) / sampling.temperature
    narrow, kept, wide = (_support(logits, sampling, shift) for shift in (-odds, 0.0, odds))
    certain = logits > logits.masked_fill(narrow, -math.inf).amax(1, keepdim=True) + slack
    possible = own >= logits.masked_fill(~wide, math.inf).amin(1, keepdim=True) - slack

    # Near temperature 0, rounding alone decides between two close favourites.
    best = logits.topk(2).values
    settled = (slack <= sampling.temperature) | (best[:, :1] - best[:, 1:] > slack)
    scored = (certain.gather(1, tokens[:, None]) & settled)[:, 0]
    p = (logits.masked_fill(~certain, -math.inf).double() / sampling.temperature)[scored].softmax(1)
    likelier = (p * (logits > own)[scored]).sum(1).cpu().numpy()
    equal = (p * (logits == own)[scored]).sum(1).cpu().numpy()
    return Draws(
        uniform=(likelier + equal * generator.random(len(equal))).tolist(),
        ties=int((possible & ~kept.gather(1, tokens[:, None])).sum()),
        outside=(~possible[:, 0]).nonzero()[:, 0].tolist(),
    )


def uniformity(values: Sequence[float]) -> float | None:
    """A p-value from two tests: Kolmogorov-Smirnov for a broad bias, Fisher's sum for the unlikely tail."""
    if not values:
        return None
    surprise = -np.log(np.clip(1 - np.asarray(values), 1e-16, 1)).sum()
    tail = 2 * min(stats.gamma.cdf(surprise, len(values)), stats.gamma.sf(surprise, len(values)))
    return float(min(1.0, 2 * min(tail, stats.kstest(values, "uniform").pvalue)))


def _support(logits: Tensor, sampling: Sampling, shift: float) -> Tensor:
    """[n, V]: what top-k and top-p keep, with top-p's log-odds moved by `shift`."""
    if shift and sampling.top_p < 1:
        top_p = float(special.expit(special.logit(sampling.top_p) + shift))
        sampling = replace(sampling, top_p=max(top_p, 1e-9))
    return sampling.filter(logits) > -math.inf
