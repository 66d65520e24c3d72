"""The round: propose, score, verify, keep, commit."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from harness.engine.attention import chain_layout
from harness.engine.cache import KVCache
from harness.engine.clock import PhaseClock
from harness.engine.drafter import Commit, Drafter
from harness.engine.model import Model
from harness.engine.probe import non_finite
from harness.engine.tree import ABSENT, Draft, Shape, Tree, ancestry
from harness.engine.verifier import Verifier
from harness.errors import UserError
from spec_kernels import Layout, Verdict

PREFILL_CHUNK = {"cpu": 512, "cuda": 2048}


class Ruling(NamedTuple):
    verdict: Verdict
    features: Tensor  # [B, N, taps * hidden size]
    finite: Tensor  # [B]


Judge = Callable[[Tensor, Draft, int], Ruling]


class Outcome(NamedTuple):
    """One request's share of a round's read back."""

    finite: bool
    bonus: int
    path: list[int]  # the root and the accepted nodes
    tokens: list[int]
    parents: list[int]
    drafter_finite: bool = True

    @staticmethod
    def pack(draft: Draft, ruling: Ruling) -> Tensor:
        """A row for each request, so that the host reads one tensor."""
        (path, accepted, bonus), _, finite = ruling
        counts = (finite, finite if draft.finite is None else draft.finite, accepted, bonus)
        return torch.cat([*(each[:, None] for each in counts), path, draft.tokens, draft.parents], 1)

    @classmethod
    def unpack(cls, row: list[int], depth: int) -> "Outcome":
        finite, drafter_finite, accepted, bonus, *rest = row
        tree = rest[depth + 1 :]
        tokens, parents = tree[: len(tree) // 2], tree[len(tree) // 2 :]
        return cls(bool(finite), bonus, rest[: accepted + 1], tokens, parents, bool(drafter_finite))


class Round:
    """Each slot's state on the device, and the steps that advance it.

    A slot's cache holds `length` tokens. Its root, the last token emitted, is not in the cache yet.
    """

    def __init__(
        self,
        target: Model,
        drafter: Drafter,
        shape: Shape,
        verifier: Verifier,
        clock: PhaseClock,
        slots: int,
        max_length: int,
        cache: KVCache | None = None,
    ) -> None:
        self.target, self.drafter, self.shape = target, drafter, shape
        self.verify, self.clock = verifier, clock
        self.eager = True  # whether a shape may read the device, to stop the drafter early
        self.notes: set[str] = set()
        self.cache = cache or target.new_cache(slots, max_length + shape.nodes + 1, shape.nodes)
        drafter.allocate(slots, drafter_capacity(shape, max_length))
        self.lengths, self.roots, self.keys, self.live = (
            torch.zeros(slots, dtype=torch.long, device=target.device) for _ in range(4)
        )

    def run(self, slots: Tensor, bound: int, captured: Judge | None = None) -> Tensor:
        """One round for `slots` [B], whose lengths are at most `bound`. Returns an `Outcome` row for each.

        `captured` replays `judge` as a CUDA graph, around a drafter that can't be captured.
        """
        lengths = self.lengths[slots]
        draft = self.propose(slots, lengths, bound, full_size=captured is not None)
        ruling = (captured or self.judge)(slots, draft, bound)
        self.commit(slots, lengths, draft, ruling, bound)
        return Outcome.pack(draft, ruling)

    def propose(self, slots: Tensor, lengths: Tensor, bound: int, full_size: bool) -> Draft:
        """The drafter's tree: at full size for a CUDA graph, and otherwise without its absent nodes."""
        draw = self.verify.sampling if self.verify.rule == "rejection" else None
        roots, keys, target = self.roots[slots], self.keys[slots], self.target
        with self.clock("draft"):
            asked = (self.shape, slots, lengths, roots, keys, bound, target.vocab_size, draw, target.backend)
            tree = Tree(*asked, eager=self.eager, notes=self.notes)
            draft = check_draft(self.drafter, tree, self.shape.fill(tree, self.drafter.propose))
            finite = tree.finite(draft)
            if full_size:
                draft = draft.padded(self.shape.nodes + 1)
            elif not self.drafter.capturable:
                draft = draft.trimmed()
            return draft if finite is None else replace(draft, finite=finite)

    def judge(self, slots: Tensor, draft: Draft, bound: int) -> Ruling:
        """The target scores every node, the verifier picks a path, and the cache keeps it."""
        lengths = self.lengths[slots]
        # Triton goes by the full size, so that a warm-up compiles whatever a later round runs.
        nodes = self.shape.nodes if self.target.backend.uses_triton else draft.tokens.shape[1] - 1
        with self.clock("target"):
            mask, depths = draft.sight or ancestry(draft.parents, self.shape.depth)
            layout = Layout(slots, lengths, mask, depths, bound)
            logits, features = self.target.score(
                draft.tokens.clamp(min=0), layout, self.cache, self.drafter.taps, final=int(not nodes)
            )
        with self.clock("verify"):
            verdict = self.verify(logits, draft, self.shape.depth, self.keys[slots], lengths)
            finite = logits.amax((1, 2)).abs() < math.inf  # half the launches of `isfinite`
        # A lone root was final. Under two nodes, a path's keys and values are already in place.
        if nodes >= (1 if self.cache.recurrent else 2):
            with self.clock("cache"):
                self.cache.keep(self.target.backend, slots, lengths, verdict.path, verdict.accepted)
        return Ruling(verdict, features, finite)

    def commit(self, slots: Tensor, lengths: Tensor, draft: Draft, ruling: Ruling, bound: int) -> None:
        """The drafter is told the accepted path, and the bonus token becomes the next root."""
        path, accepted, bonus = ruling.verdict
        if self.shape.nodes or self.drafter.taps:
            with self.clock("draft"):
                tokens = draft.tokens.gather(1, path)
                following = tokens.roll(-1, 1).scatter_(1, accepted[:, None], bonus[:, None])
                entries = path if draft.entries is None else draft.entries.gather(1, path)
                features = ruling.features.take_along_dim(path[..., None], 1)
                self.drafter.observe(
                    Commit(slots, lengths, accepted + 1, tokens, following, features, entries, bound)
                )
        self.lengths[slots] = lengths + (accepted + 1) * self.live[slots]
        self.roots[slots] = bonus

    def prefill(self, slot: int, prompt: Sequence[int], start: int, key: int, resume_at: int = 0) -> int:
        """Run `prompt[start:]` through the target and the drafter in chunks, and return the first token.

        Recurrent layers may have to start earlier. They take a snapshot after `resume_at` tokens.
        """
        start = self.cache.resumable(slot, start)
        self.cache.rewind(slot, start)
        ids = self.lengths.new_tensor([[*prompt, ABSENT]])
        slots, keys = ids.new_tensor([slot]), ids.new_tensor([key])
        pause = resume_at if self.cache.recurrent else 0
        for begin, end in prompt_chunks(start, len(prompt), self.target.device, pause):
            tokens, starts = ids[:, begin:end], ids.new_tensor([begin])
            layout = chain_layout(slots, starts, end - begin, begin)
            logits, features = self.target.score(
                tokens, layout, self.cache, self.drafter.taps, last_only=True, final=end - begin
            )
            if end == resume_at:
                self.cache.snapshot(slot, end)
            if end == len(prompt):
                if not logits.amax().isfinite():
                    raise non_finite(self.target)
                root = Draft.chain(tokens[:, -1], tokens[:, :0])
                ids[:, -1] = self.verify(logits, root, 0, keys, ids.new_tensor([end - 1])).bonus
            counts, following = ids.new_tensor([end - begin]), ids[:, begin + 1 : end + 1]
            self.drafter.observe(
                Commit(slots, starts, counts, tokens, following, features, None, begin, resume_at)
            )
        self.lengths[slot], self.roots[slot] = len(prompt), ids[0, -1]
        self.keys[slot], self.live[slot] = key, 1
        return int(ids[0, -1])

    def release(self, slot: int) -> None:
        """Pin a free slot at its first token, where it can pad a captured batch without ever growing.

        Its recurrent state moves on there, which is harmless: a request starts from a snapshot or from zero.
        """
        self.lengths[slot], self.live[slot] = 1, 0


def prompt_chunks(start: int, end: int, device: torch.device, pause: int = 0) -> Iterator[tuple[int, int]]:
    """The passes over a prompt from `start` on. One of them ends at `pause`, if that lies within."""
    edges = {*range(start, end, PREFILL_CHUNK.get(device.type, 512)), end}
    return pairwise(sorted(edges | {pause} if start < pause < end else edges))


def drafter_capacity(shape: Shape, max_length: int) -> int:
    """The tokens and tree entries that a drafter must hold for each request."""
    return max_length + shape.depth * (shape.width + 1) + 2


def check_draft(drafter: Drafter, tree: Tree, draft: Draft) -> Draft:
    if draft.tokens.shape[1] > tree.shape.nodes + 1 or (tree.draw is not None and draft.q is None):
        raise UserError(
            f"{type(drafter).__name__}.propose must return at most tree.shape.nodes nodes under the "
            "root, and their q when tree.draw is set. A drafter that can't give q sets samples = False."
        )
    return draft
