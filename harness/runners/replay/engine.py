"""The engine, with a known answer in the place of the target's verdicts."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from harness.engine import Completion, Draft, Drafter, Engine, Request, RoundRecord, Sampling, Shape
from harness.engine.cache import KVCache
from harness.engine.round import Round, Ruling
from harness.engine.transcript import commit_prompt
from harness.runners.replay.states import States
from spec_kernels import Verdict


@dataclass(frozen=True)
class Answered(Request):
    answer: Sequence[int] = ()  # It may run on past the point where the request ends.


class ReplayRound(Round):
    """Accepts the nodes that follow the answer, which is the greedy rule and the `match` rule."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self._texts: dict[int, list[int]] = {}  # by slot: the prompt and its answer
        self._states: dict[int, Tensor] = {}  # by slot: [text, taps * hidden size]

    def begin(self, slot: int, text: list[int], states: Tensor, size: int, start: int) -> None:
        """As `prefill`, for a text whose first `size` tokens are the prompt."""
        self._texts[slot], self._states[slot] = text, states
        commit_prompt(self.drafter, slot, text[: size + 1], states[:size], start)
        self.lengths[slot], self.roots[slot], self.live[slot] = size, text[size], 1

    def judge(self, slots: Tensor, draft: Draft, bound: int) -> Ruling:
        verdicts, steps = [], self.shape.depth + 1
        width = next(iter(self._states.values())).shape[1]
        features = torch.zeros(*draft.tokens.shape, width, dtype=self.target.dtype, device=slots.device)
        columns = (slots, self.lengths[slots], draft.parents, draft.tokens)
        for row, (slot, root, parents, tokens) in enumerate(zip(*(c.tolist() for c in columns), strict=True)):
            ahead = self._texts[slot][root + 1 : root + 1 + steps]
            path = _follow(list(zip(parents, tokens, strict=True)), ahead[: steps - 1])
            # After an answer's last token there is no bonus to know, and none is emitted.
            verdicts.append([ahead[: len(path)][-1], len(path) - 1, *path, *path[-1:] * (steps - len(path))])
            if width:
                features[row, path] = self._states[slot][root : root + len(path)]
        table = slots.new_tensor(verdicts)
        return Ruling(Verdict(table[:, 2:], table[:, 1], table[:, 0]), features, torch.ones_like(slots))


class ReplayEngine(Engine):
    """Takes only `Answered` requests. The target never decodes, so it has no cache."""

    round_class = ReplayRound
    round: ReplayRound

    def __init__(
        self,
        target: Any,
        drafter: Drafter | None,
        shape: Shape | None,
        sampling: Sampling,
        slots: int,
        length: int,
    ) -> None:
        no_cache = KVCache({}, 0, 0, target.dtype, target.device)
        super().__init__(
            target, drafter, shape, sampling, "match", slots, length, graphs=False, shared=no_cache
        )
        self._states: States = target.states
        self._is_plain = not self.shape.nodes and self.batch_size == 1  # Its rounds are known beforehand.

    def prefill(self, slot: int, request: Request, start: int) -> Sequence[int]:
        assert isinstance(request, Answered)
        if self._is_plain:
            return request.answer
        text = [*request.prompt_ids, *request.answer]
        self.round.keys[slot] = self.sampling.key(request.prompt_id, request.turn)
        self.round.begin(slot, text, self._states(text, self.drafter.taps), len(request.prompt_ids), start)
        return request.answer[:1]

    def complete(self, completion: Completion) -> None:
        """Add the rounds that were not run, and drop the prompt's ids, which no verdict will want."""
        request = completion.request
        completion.request = Request(request.prompt_id, (), request.max_new_tokens, request.turn)
        if self._is_plain:
            completion.rounds = [*map(_plain_round, range(completion.prompt_tokens + 1, completion.length))]


@lru_cache(2**16)
def _plain_round(context: int) -> RoundRecord:
    return RoundRecord(0, 0, 0, 1, context, (), None, 0.0, 1)


def _follow(edges: list[tuple[int, int]], tokens: list[int]) -> list[int]:
    """The path from the root that spells most of `tokens`. Each node's edge is its parent and its token."""
    path = [0]
    for token in tokens:
        if (path[-1], token) not in edges:
            break
        path.append(edges.index((path[-1], token)))
    return path
