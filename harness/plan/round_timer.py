"""Real rounds of any size, in any order, over one cache that was never filled."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from harness.config import Cell
from harness.engine import Commit, Draft, Drafter, Engine, Model, Sampling, Shape, Tree
from harness.engine.clock import now
from harness.engine.graphs import Capture, CudaCapture
from harness.engine.round import drafter_capacity
from harness.engine.shapes import sparse
from harness.engine.transcript import commit_prompt


class Setting(NamedTuple):
    batch_size: int
    context: int


class Point(NamedTuple):
    """A round with the drafter's tree, or at depth 0 with nodes that cost nothing to draft."""

    depth: int
    nodes: int

    @property
    def shape(self) -> Shape:
        return sparse(max(self.depth, 1), self.nodes)


PLAIN = Point(0, 0)


@dataclass(frozen=True)
class Subject:
    """What is timed."""

    target: Model
    drafter: Drafter
    cell: Cell
    sampling: Sampling
    text: Sequence[int]  # real tokens, for drafters and experts that look at them


class _Free(Drafter):
    """Proposes a star of any size at no cost, which leaves the rest of the round."""

    capturable = True

    def __init__(self, target: Model, tokens: Sequence[int]) -> None:
        super().__init__(target)
        self._tokens = torch.tensor(tokens, device=target.device)

    def propose(self, tree: Tree) -> Draft:
        index = torch.arange(tree.shape.nodes + 1, device=self._tokens.device)
        tokens = self._tokens[(tree.lengths[:, None] + tree.slots[:, None] + index) % len(self._tokens)]
        return Draft(tokens, (index.clamp(max=1) - 1).expand_as(tokens))


class _Full(Drafter):
    """A drafter with its absent nodes filled in, so that the target's part of the round is a known one.

    It leaves allocating to the timer: the graphs of every engine must hold the same tensors.
    """

    def __init__(self, drafter: Drafter) -> None:
        super().__init__(drafter.target)
        self._drafter = drafter
        self.taps, self.samples, self.capturable = drafter.taps, drafter.samples, drafter.capturable

    def observe(self, commit: Commit) -> None:
        self._drafter.observe(commit)

    def propose(self, tree: Tree) -> Draft:
        draft = tree.grow(self._drafter.rank)
        return Draft(draft.tokens.clamp(min=0), draft.parents, draft.q, draft.entries, draft.sight)


class RoundTimer:
    """An engine for each batch size and point, all in the memory of one.

    It times settings up to `largest`, and trees up to `deepest`.
    """

    def __init__(
        self, subject: Subject, largest: Setting, deepest: Point, capture: Capture | None = None
    ) -> None:
        target, growth = subject.target, deepest.depth + 2
        self._subject, self._slots = subject, largest.batch_size
        self._longest = max(1, min(largest.context, target.context_limit - growth))
        self._max_length = self._longest + growth
        with torch.inference_mode():
            self._cache = target.new_cache(self._slots, self._max_length + deepest.nodes + 1, deepest.nodes)
        graphed = target.device.type == "cuda" and subject.cell.cuda_graphs
        self._capture = capture or (CudaCapture() if graphed else None)
        self._free, self._full = _Free(target, subject.text), _Full(subject.drafter)
        self._text = itertools.cycle(subject.text)
        self.engines: dict[tuple[int, Point], Engine] = {}

    @property
    def notes(self) -> list[str]:
        """Why some rounds did not run as they should, such as a capture that failed."""
        return list(dict.fromkeys(note for engine in self.engines.values() for note in engine.notes))

    @torch.inference_mode()
    def allocate(self, points: Iterable[Point]) -> None:
        """Make room in the drafter for all its points, before any of them is timed."""
        capacity = max(drafter_capacity(point.shape, self._max_length) for point in points)
        self._subject.drafter.allocate(self._slots, capacity)

    @torch.inference_mode()
    def round_ms(self, setting: Setting, point: Point) -> float:
        """One round of a full batch, with each slot on a new stretch of the text."""
        size, context, target = setting.batch_size, min(setting.context, self._longest), self._subject.target
        engine = self._engine(size, point)  # First, since capturing resets every slot.
        texts = [list(itertools.islice(self._text, context + 1)) for _ in range(size)]
        # A capturable drafter cannot read its state, so its time does not depend on it. Others need a prompt.
        if point.depth and not self._full.capturable:
            width = len(self._full.taps) * target.hidden_size
            features = torch.zeros(context, width, dtype=target.dtype, device=target.device)
            for slot, ids in enumerate(texts):
                commit_prompt(self._full, slot, ids, features)
        roots = torch.tensor([ids[-1] for ids in texts], device=target.device)
        engine.place(torch.full_like(roots, context), roots, live=False)
        began = now(target.device)
        engine.advance(range(size), context)
        return 1000 * (now(target.device) - began)

    def _engine(self, size: int, point: Point) -> Engine:
        if (size, point) not in self.engines:
            subject = self._subject
            drafter = self._full if point.depth else self._free
            self.engines[size, point] = Engine(
                subject.target,
                drafter if point.nodes else None,
                point.shape if point.nodes else None,
                subject.sampling,
                subject.cell.verify if point.depth else "match",
                size,
                self._max_length,
                graphs=self._capture or False,
                shared=self._cache,
            )
        return self.engines[size, point]
