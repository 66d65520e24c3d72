"""The `lossless` verdict from a server's own log-probabilities. docs/lossless.md has the method."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import special

from harness.engine import Completion, Sampling
from harness.errors import CellError
from harness.experiment.distribution import rounding, score_draws, uniformity
from harness.experiment.lossless import LosslessVerdict, check_endings, judge_greedy
from harness.runners.servers.client import Row

LOGIT = 20.0  # stands for the largest logit, which log-probabilities do not tell


@dataclass(frozen=True)
class Judge:
    score: Callable[[Sequence[int], int], list[Row]]
    dtype: torch.dtype  # whose rounding is allowed
    eos_ids: frozenset[int]
    context_limit: int
    vocab_size: int
    banned: Collection[int]  # tokens that it may have been told never to choose

    @property
    def margin(self) -> float:
        return float(rounding(torch.tensor([LOGIT]), self.dtype))

    def against_baseline(
        self, repeats: Sequence[Sequence[Completion]], baselines: Sequence[Sequence[Completion]]
    ) -> LosslessVerdict:
        return judge_greedy(self, repeats, baselines, self._gap)

    def alone(self, completions: Sequence[Completion]) -> LosslessVerdict:
        """Greedy output with no baseline: every token must be the likeliest in a pass without drafts."""
        behind = [
            (each, place, self._behind(row, token)) for each, place, row, token in self._scored(completions)
        ]
        verdict = LosslessVerdict("tie" if any(gap for *_, gap in behind) else "exact", tokens=len(behind))
        wrong = [(each, place) for each, place, gap in behind if gap > self.margin]
        return self._conclude(verdict, completions, wrong, "are not the likeliest")

    def sampled(self, sampling: Sampling, completions: Sequence[Completion], alpha: float) -> LosslessVerdict:
        """Tokens among the likeliest are tested against the distribution given that they are."""
        generator, values, outside = np.random.default_rng(sampling.seed), list[float](), []
        for each, place, row, token in self._scored(completions):
            if not self.banned and self._is_outside(row, token, sampling):
                outside.append((each, place))
            if token in (row := {key: value for key, value in row.items() if key not in self.banned}):
                # The last column stands for all that are not listed, and top-k keeps it out of the sample.
                logs = torch.tensor([[*row.values(), min(row.values())]])
                logits = (logs - logs.max() + LOGIT).clamp(min=-LOGIT)
                listed = replace(sampling, top_k=min(sampling.top_k or len(row), max(1, len(row) - 1)))
                index = torch.tensor([list(row).index(token)])
                values += score_draws(logits, index, listed, self.dtype, generator).uniform
        p = uniformity(values)
        verdict = LosslessVerdict("exact", tokens=len(values), p=p)
        if not outside and p is not None and p < alpha:
            reason = (
                f"{len(values)} tokens do not follow the target's distribution: p = {p:.2g} < {alpha:.2g}."
            )
            return replace(verdict, lossless="fault", reason=reason)
        return self._conclude(verdict, completions, outside, "lie outside top-k or top-p")

    def _conclude(
        self,
        verdict: LosslessVerdict,
        completions: Sequence[Completion],
        wrong: Sequence[tuple[Completion, int]],
        how: str,
    ) -> LosslessVerdict:
        if not wrong:
            return check_endings(self, completions, verdict)
        request, place = wrong[0][0].request, wrong[0][1]
        reason = (
            f"{len(wrong)} tokens {how}, by more than rounding. The first is in prompt {request.prompt_id}, "
            f"turn {request.turn}, at token {place}."
        )
        return replace(verdict, lossless="fault", reason=reason)

    def _scored(self, completions: Sequence[Completion]) -> Iterator[tuple[Completion, int, Row, int]]:
        for each in completions:
            rows = self.score([*each.request.prompt_ids, *each.output_ids], each.prompt_tokens)
            if len(rows) != len(each.output_ids) or not all(rows):
                raise CellError(
                    "The server did not give log-probabilities for every token, so there is no verdict."
                )
            for place, (row, token) in enumerate(zip(rows, each.output_ids, strict=True)):
                yield each, place, row, token

    def _gap(self, prefix: list[int], expected: int, token: int) -> tuple[float, bool]:
        """A token that is not listed is no tie, and its gap is the least that it can be."""
        (row,) = self.score([*prefix, expected], len(prefix))
        first, second = (row.get(each, min(row.values())) for each in (expected, token))
        return abs(first - second), max(self._behind(row, expected), self._behind(row, token)) <= self.margin

    def _behind(self, row: Row, token: int) -> float:
        best = max(value for key, value in row.items() if key == token or key not in self.banned)
        return best - row.get(token, -math.inf)

    def _is_outside(self, row: Row, token: int, sampling: Sampling) -> bool:
        """Whether it surely is, whatever the tokens that are not listed hold."""
        logs, power = np.array([*row.values()]), 1 / sampling.temperature
        ahead = logs > row.get(token, logs.min()) + self.margin
        if 0 < sampling.top_k <= ahead.sum():
            return True
        if sampling.top_p == 1 or not ahead.any():
            return False
        # Tempered, the rest weighs most if it is in few tokens below 1, and spread over all above 1.
        rest = math.log(max(1 - np.exp(logs).sum(), 1e-6))
        each = logs.min() if power >= 1 else rest - math.log(self.vocab_size)
        behind = special.logsumexp([*(power * logs[~ahead]), rest + (power - 1) * each])
        odds = special.logsumexp(power * logs[ahead]) - behind
        return bool(odds > special.logit(sampling.top_p) + 2 * power * self.margin)
