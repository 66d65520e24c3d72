"""Real rounds of any size, in any order, over one cache that was never filled."""

import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from harness.config import Cell
from harness.engine import Commit, Draft, Drafter, Engine, Frontier, Model, Ranking, Sampling, Shape, Tree
from harness.engine.graphs import Capture, CudaCapture
from harness.engine.round import drafter_capacity
from harness.engine.shapes import sparse
from harness.plan.record import commit_prompt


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

    It leaves allocating to the rig: the graphs of every engine must hold the same tensors.
    """

    def __init__(self, drafter: Drafter) -> None:
        super().__init__(drafter.target)
        self._drafter = drafter
        self.taps, self.samples, self.capturable = drafter.taps, drafter.samples, drafter.capturable

    def observe(self, commit: Commit) -> None:
        self._drafter.observe(commit)

    def rank(self, frontier: Frontier) -> Ranking:
        return self._drafter.rank(frontier)

    def propose(self, tree: Tree) -> Draft:
        draft = tree.grow(self.rank)
        return Draft(draft.tokens.clamp(min=0), draft.parents, draft.q, draft.entries, draft.sight)


class Rig:
    """An engine for each batch size and point, all in the memory of one.

    A visit may ask for a setting up to `largest`, and for trees of up to `nodes` that emit `growth` tokens.
    """

    def __init__(
        self, subject: Subject, largest: Setting, nodes: int, growth: int, capture: Capture | None = None
    ) -> None:
        target = subject.target
        self._subject, self._slots = subject, largest.batch_size
        self._longest = max(1, min(largest.context, target.context_limit - growth - 1))
        self._max_length = self._longest + growth + 1
        with torch.inference_mode():
            self._cache = target.new_cache(self._slots, self._max_length + nodes + 1)
        graphed = target.device.type == "cuda" and subject.cell.cuda_graphs
        self._capture = capture or (CudaCapture() if graphed else None)
        self._free, self._full = _Free(target, subject.text), _Full(subject.drafter)
        self._engines: dict[tuple[int, Point], Engine] = {}
        self._offset = 0

    @property
    def notes(self) -> list[str]:
        """Why some rounds did not run as they should, such as a capture that failed."""
        return list(dict.fromkeys(note for engine in self._engines.values() for note in engine.notes))

    @torch.inference_mode()
    def allocate(self, points: Iterable[Point]) -> None:
        """Make room in the drafter for all its points, before any of them is visited."""
        capacity = max(drafter_capacity(point.shape, self._max_length) for point in points)
        self._subject.drafter.allocate(self._slots, capacity)

    @torch.inference_mode()
    def visit(self, setting: Setting, points: Sequence[Point]) -> list[float]:
        """The milliseconds of one round at each point, for a full batch."""
        size, context = setting.batch_size, min(setting.context, self._longest)
        engines = [self._engine(size, point) for point in points]  # First, since capturing resets every slot.
        # A capturable drafter cannot read its state, so its time does not depend on it. Others need a prompt.
        stateful = [bool(point.depth) and not self._full.capturable for point in points]
        roots = self._start(size, context, any(stateful))
        lengths, times = torch.full_like(roots, context), []
        for engine, live in zip(engines, stateful, strict=True):
            state = engine.round
            state.lengths[:], state.roots[:], state.live[:] = lengths, roots, live
            bound = int(lengths.max())
            began = time.perf_counter()
            engine.advance(range(size), bound)
            times.append(1000 * (time.perf_counter() - began))
            if live:
                lengths, roots = state.lengths.clone(), state.roots.clone()
        return times

    def _start(self, size: int, context: int, tell_drafter: bool) -> torch.Tensor:
        """Move each slot to a new stretch of the text, and return their roots."""
        target, text, roots = self._subject.target, self._subject.text, []
        for slot in range(size):
            self._offset += context + 1
            roots.append(text[self._offset % len(text)])
            if tell_drafter:
                ids = [text[at % len(text)] for at in range(self._offset - context, self._offset + 1)]
                width = len(self._full.taps) * target.hidden_size
                features = torch.zeros(context, width, dtype=target.dtype, device=target.device)
                commit_prompt(self._full, slot, ids, features)
        return torch.tensor(roots, device=target.device)

    def _engine(self, size: int, point: Point) -> Engine:
        if (size, point) not in self._engines:
            subject = self._subject
            drafter = self._full if point.depth else self._free
            self._engines[size, point] = Engine(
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
        return self._engines[size, point]
