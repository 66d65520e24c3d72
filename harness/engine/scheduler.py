"""Continuous batching: which request is in which slot, and when each ends."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import torch

from harness.engine.clock import now
from harness.engine.drafter import Drafter
from harness.engine.model import Model
from harness.engine.probe import non_finite
from harness.engine.requests import Completion, Request, RoundRecord
from harness.engine.round import Outcome, Round
from harness.engine.tree import Shape
from harness.errors import UserError

FollowUp = Callable[[Completion], Request | None]


class Schedulable(Protocol):
    """What a scheduler needs of an engine."""

    target: Model
    drafter: Drafter
    shape: Shape
    round: Round
    batch_size: int
    max_length: int

    def prefill(self, slot: int, request: Request, start: int) -> Sequence[int]: ...
    def advance(self, slots: Sequence[int], bound: int) -> list[Outcome]: ...
    def release(self, slot: int, length: int) -> None: ...
    def reset(self) -> None: ...
    def check_drafter(self) -> None: ...


class Scheduler:
    """Runs requests through an engine, a step at a time. Its clocks run only inside `step`.

    `follow_up` may answer a completion with the conversation's next turn, which takes the same slot and
    reuses its caches. With `share_prefixes` unrelated requests do too, which makes their prefill times
    depend on their order.
    """

    def __init__(
        self,
        engine: Schedulable,
        requests: Iterable[Request],
        follow_up: FollowUp | None = None,
        share_prefixes: bool = False,
    ) -> None:
        self._engine, self._follow_up, self._share_prefixes = engine, follow_up, share_prefixes
        self._requests = iter(requests)  # read one ahead, so that a large dataset can be streamed
        self._waiting = next(self._requests, None)
        self._next_turns: dict[int, Request] = {}
        self._running: dict[int, Completion] = {}
        self._cached: dict[int, list[int]] = {}
        self.emitted = 0
        engine.reset()

    @property
    def done(self) -> bool:
        return not (self._waiting or self._next_turns or self._running)

    @torch.inference_mode()
    def step(self) -> list[Completion]:
        """Fill the free slots and run a round. A request that its first token ends is returned at once."""
        self._engine.check_drafter()
        for slot in range(self._engine.batch_size):
            if slot not in self._running and (slot in self._next_turns or self._waiting):
                completion = self._admit(slot)
                if completion.finish_reason:
                    return [self._finish(completion)]
        return [self._finish(c) for c in self._round() if c.finish_reason] if self._running else []

    def _admit(self, slot: int) -> Completion:
        engine = self._engine
        reuse = self._share_prefixes or slot in self._next_turns
        request = self._next_turns.pop(slot, None) or self._take()
        self._check(request)
        prompt = request.prompt_ids
        # A drafter's entry may pair a position with the token after it, so the last shared one runs again.
        start = max(0, shared_length(prompt, self._cached.get(slot, [])) - 1) if reuse else 0
        start = engine.round.cache.resumable(slot, start)
        began = now(engine.target.device)
        first = engine.prefill(slot, request, start)
        completion = Completion(request, slot, start, now(engine.target.device) - began)
        self._running[slot] = completion
        self._emit(completion, first)
        return completion

    def _take(self) -> Request:
        request, self._waiting = self._waiting, next(self._requests, None)
        assert request
        return request

    def _round(self) -> list[Completion]:
        engine = self._engine
        wall, began = time.time(), time.perf_counter()
        slots = sorted(self._running)
        live = [self._running[slot] for slot in slots]
        contexts = [completion.length for completion in live]
        outcomes = engine.advance(slots, max(contexts) - 1)
        if not all(outcome.finite for outcome in outcomes):
            raise non_finite(engine.target)
        if any(o.tokens[0] != c.output_ids[-1] for o, c in zip(outcomes, live, strict=True)):
            raise UserError("The drafter's tree has another root than tree.roots. Put the root in column 0.")
        emitted = [
            self._emit(completion, [*(outcome.tokens[node] for node in outcome.path[1:]), outcome.bonus])
            for completion, outcome in zip(live, outcomes, strict=True)
        ]
        seconds = time.perf_counter() - began
        # A server keeps no such records, so they are made off the clock.
        engine.round.clock.end_round(seconds)
        for completion, outcome, count, context in zip(live, outcomes, emitted, contexts, strict=True):
            completion.rounds.append(
                RoundRecord.of(outcome, engine.shape, count, context, seconds, len(live), wall)
            )
        if not all(outcome.drafter_finite for outcome in outcomes):
            raise UserError(
                f"The drafter gave non-finite scores in {engine.target.dtype}. Check that its weights are "
                "intact; if they are, set model.dtype=bfloat16 or float32."
            )
        return live

    def _emit(self, completion: Completion, tokens: Sequence[int]) -> int:
        """Append tokens one by one, stopping where plain decoding would. Returns how many were."""
        request, target = completion.request, self._engine.target
        before = len(completion.output_ids)
        for token in tokens:
            completion.output_ids.append(token)
            if token in target.eos_ids and not request.ignore_eos:
                completion.finish_reason = "stop"
            elif (
                len(completion.output_ids) == request.max_new_tokens
                or completion.length == target.context_limit
            ):
                completion.finish_reason = "length"
            if completion.finish_reason:
                break
        count = len(completion.output_ids) - before
        self.emitted += count
        return count

    def _finish(self, completion: Completion) -> Completion:
        slot = completion.slot
        del self._running[slot]
        self._engine.release(slot, completion.length)
        self._cached[slot] = [*completion.request.prompt_ids, *completion.output_ids]
        if self._follow_up and (request := self._follow_up(completion)):
            self._next_turns[slot] = request
        return completion

    def _check(self, request: Request) -> None:
        target, size = self._engine.target, len(request.prompt_ids)
        if not 0 < size < target.context_limit or request.max_new_tokens < 1:
            raise UserError(
                f"Prompt {request.prompt_id} has {size} tokens and asks for {request.max_new_tokens}. Give "
                f"from 1 to {target.context_limit - 1} tokens, and a max_new_tokens of at least 1."
            )
        if max(request.prompt_ids) >= target.vocab_size:
            raise UserError(
                f"Prompt {request.prompt_id} holds a token that {target.path} has no embedding for. "
                "Check that its tokenizer belongs to its weights."
            )
        needed = min(size + request.max_new_tokens, target.context_limit)
        if needed > self._engine.max_length:
            raise UserError(f"Prompt {request.prompt_id} needs an engine with max_length={needed} or more.")


def shared_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
