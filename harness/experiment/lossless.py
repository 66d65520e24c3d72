"""The `lossless` verdict of a cell. docs/lossless.md gives the method and its thresholds."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import accumulate
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from harness.analysis.store import DivergenceRow
from harness.engine import Completion, Model, Sampling
from harness.engine.reference import NOISE_MARGIN, NOISE_PASSES, Reference
from harness.experiment.distribution import disagreement, favourites, rounding, score_draws, uniformity

Scorer = Model | Reference
Best = Sequence[tuple[Tensor, Tensor]]  # each row's favourites in a plain pass
Weigh = Callable[[list[int], int, int], tuple[float, bool]]  # two tokens after a prefix: their gap, and a tie
MOST_OUTLIERS = 0.25  # the share of a request's tokens that may differ by more than their own noise


@dataclass(frozen=True)
class LosslessVerdict:
    lossless: Literal["exact", "tie", "lossy", "fault"]
    reason: str = ""
    tokens: int | None = None  # compared with the baseline's, or in the tested sample
    p: float | None = None
    divergences: Sequence[DivergenceRow] = ()


def judge_greedy(
    target: Any,
    repeats: Sequence[Sequence[Completion]],
    baselines: Sequence[Sequence[Completion]],
    weigh: Weigh | None = None,
) -> LosslessVerdict:
    """Compare each repeat's whole outputs with the baseline's, up to a conversation's first divergence.

    With `weigh`, the target need not be a `Scorer`, and only says where outputs end.
    """
    divergences, compared, weigh = [], 0, weigh or partial(_logit_gap, target)
    for repeat, (ours, theirs) in enumerate(zip(repeats, baselines, strict=True)):
        own, plain = _by_turn(ours), _by_turn(theirs)
        diverged = set()
        for prompt_id, turn in sorted(own.keys() | plain.keys()):
            if prompt_id in diverged:
                continue  # its later prompts hold different answers
            tokens, expected = (_output(side.get((prompt_id, turn))) for side in (own, plain))
            same = [a == b for a, b in zip(tokens, expected, strict=False)]
            position = same.index(False) if False in same else len(same)
            compared += position
            if tokens == expected:
                continue
            diverged.add(prompt_id)
            token, baseline_token = [*tokens, None][position], [*expected, None][position]
            gap, tie = None, False
            if token is not None and baseline_token is not None:
                prefix = [*plain[prompt_id, turn].request.prompt_ids, *expected[:position]]
                gap, tie = weigh(prefix, baseline_token, token)
            key: Any = {"prompt_id": prompt_id, "turn": turn, "repeat": repeat, "position": position}
            divergences.append(
                DivergenceRow(**key, baseline_token=baseline_token, token=token, logit_gap=gap, tie=tie)
            )
    verdict = LosslessVerdict("tie" if divergences else "exact", tokens=compared, divergences=divergences)
    if faults := [row for row in divergences if not row.tie]:
        first = faults[0]
        how = "one output ends" if first.logit_gap is None else f"the logit gap is {first.logit_gap:.3g}"
        reason = (
            f"{len(faults)} outputs differ from the baseline's by more than rounding. The first is prompt "
            f"{first.prompt_id}, turn {first.turn}, at token {first.position}, where {how}."
        )
        return replace(verdict, lossless="fault", reason=reason)
    return check_endings(target, [c for repeat in repeats for c in repeat], verdict)


def judge_sampled(
    target: Scorer, sampling: Sampling, completions: Sequence[Completion], alpha: float
) -> LosslessVerdict:
    """Test one repeat's tokens against the plain target, with a false alarm rate of `alpha`."""
    verdict = _test_draws(target, sampling, completions, alpha, measure_noise=False)
    if verdict.lossless == "fault":
        verdict = _test_draws(target, sampling, completions, alpha, measure_noise=True)
    return verdict if verdict.lossless == "fault" else check_endings(target, completions, verdict)


def judge_lossy(target: Scorer, completions: Sequence[Completion]) -> LosslessVerdict:
    """The user chose another distribution, so only the outputs' ends can be wrong."""
    return check_endings(target, completions, LosslessVerdict("lossy"))


def witness(target: Model, sampling: Sampling, completions: Sequence[Completion]) -> str | None:
    """Why a baseline's longest request is not what the model's own attention gives, or None if it is.

    The other judges compare the engine with itself, so they can't see an error that every cell shares.
    """
    longest = max((c for c in completions if c.output_ids), key=lambda c: c.length, default=None)
    if longest is None:
        return None
    request, reference = longest.request, target.reference()
    ids, start = [*request.prompt_ids, *longest.output_ids], len(request.prompt_ids)
    # One pass after the other, so that there is never more than one cache.
    best, margins, behind = [], [], []
    for row, token in zip(_rows(reference, ids, start), longest.output_ids, strict=True):
        best.append(favourites(row))
        margins.append(rounding(row[0], target.precision))
        behind.append(row.amax(1) - row[:, token])
    errors = _disagreements(best, target, ids, start)
    if sampling.greedy:  # Sampled tokens have been tested against our logits, and greedy ones have not.
        errors = errors.maximum(torch.cat(behind))
    errors = errors.where(~(errors <= torch.cat(margins)), 0)
    if not errors.any():
        return None
    for noise in _noise(reference, ids, start, best):
        # Among so many rows are outliers that no jittered pass repeats, so the noisiest row speaks for a few
        # others. Not for most: where rounding once picks another expert, that row would excuse any error.
        wrong = ~(errors <= noise)
        if wrong.float().mean() <= MOST_OUTLIERS and not (wrong := ~(errors <= noise.max())).any():
            return None
    first = int(wrong.nonzero()[0])
    return (
        f"Plain decoding differs from the model's own attention by more than rounding, at {int(wrong.sum())} "
        f"of {len(errors)} tokens of prompt {request.prompt_id}, turn {request.turn}. The first follows "
        f"a context of {start + first} tokens, and its logits are {float(errors[first]):.3g} off."
    )


def _rows(target: Scorer, ids: Sequence[int], start: int, jitter: int = 0) -> Iterator[Tensor]:
    """Logits [1, V], whatever the size of the scorer's chunks."""
    return (row for chunk in target.logits(ids, start, jitter) for row in chunk.split(1))


def _disagreements(best: Best, target: Scorer, ids: Sequence[int], start: int, jitter: int = 0) -> Tensor:
    pairs = zip(best, _rows(target, ids, start, jitter), strict=True)
    return torch.cat([disagreement(*each, row) for each, row in pairs])


def _noise(target: Scorer, ids: Sequence[int], start: int, best: Best) -> Iterator[Tensor]:
    """[n]: how far rounding alone can move a gap in each row that predicts `ids[start:]`, after each pass.

    It only grows, and a pass reads the whole context, so stop once it explains the difference.
    """
    seeds = range(1, NOISE_PASSES + 1)
    found = (NOISE_MARGIN * _disagreements(best, target, ids, start, jitter) for jitter in seeds)
    return accumulate(found, torch.maximum)


def _test_draws(
    target: Scorer, sampling: Sampling, completions: Sequence[Completion], alpha: float, measure_noise: bool
) -> LosslessVerdict:
    generator = np.random.default_rng(sampling.seed)
    values: list[float] = []
    ties, outside = 0, []
    for completion in completions:
        request, output = completion.request, completion.output_ids
        ids, start = [*request.prompt_ids, *output], len(request.prompt_ids)
        noise = None
        if measure_noise and output:
            *_, noise = _noise(target, ids, start, [favourites(row) for row in _rows(target, ids, start)])
        done = 0
        for logits in target.logits(ids, start):
            rows = slice(done, done + len(logits))
            tokens = torch.tensor(output[rows], device=logits.device)
            own_noise = None if noise is None else noise[rows]
            draws = score_draws(logits, tokens, sampling, target.precision, generator, own_noise)
            values += draws.uniform
            ties += draws.ties
            outside += [(request, done + row) for row in draws.outside]
            done += len(logits)
    p = uniformity(values)
    verdict = LosslessVerdict("tie" if ties else "exact", tokens=len(values), p=p)
    if outside:
        request, position = outside[0]
        reason = (
            f"{len(outside)} tokens lie outside top-k or top-p by more than rounding. The first is in prompt "
            f"{request.prompt_id}, turn {request.turn}, at token {position}."
        )
        return replace(verdict, lossless="fault", reason=reason)
    if p is not None and p < alpha:
        reason = f"{len(values)} tokens do not follow the target's distribution: p = {p:.2g} < {alpha:.2g}."
        return replace(verdict, lossless="fault", reason=reason)
    return verdict


def _logit_gap(target: Scorer, prefix: list[int], expected: int, token: int) -> tuple[float, bool]:
    """The gap between two tokens in a plain pass, and whether both are within rounding of the best."""
    ids = [*prefix, expected]
    logits = next(iter(target.logits(ids, len(prefix))))[0]
    pair = logits[[expected, token]]
    behind = logits.max() - pair.min()
    noises = _noise(target, ids, len(prefix), [favourites(logits[None])])
    tie = behind <= rounding(logits, target.precision) or any(behind <= noise for noise in noises)
    return float(pair.max() - pair.min()), bool(tie)


def check_endings(
    target: Any, completions: Sequence[Completion], verdict: LosslessVerdict
) -> LosslessVerdict:
    """An output ends at its first EOS or at its limit. A test of its tokens cannot see where it ends."""
    for completion in completions:
        request, output = completion.request, completion.output_ids
        limit = min(request.max_new_tokens, target.context_limit - len(request.prompt_ids))
        stops = [] if request.ignore_eos else [i + 1 for i, t in enumerate(output) if t in target.eos_ids]
        if len(output) != (end := min([limit, *stops])):
            reason = (
                f"Prompt {request.prompt_id}, turn {request.turn} has {len(output)} tokens, "
                f"where plain decoding stops after {end}."
            )
            return replace(verdict, lossless="fault", reason=reason)
    return verdict


def _by_turn(completions: Sequence[Completion]) -> dict[tuple[str, int], Completion]:
    return {(c.request.prompt_id, c.request.turn): c for c in completions}


def _output(completion: Completion | None) -> list[int]:
    return list(completion.output_ids) if completion else []
