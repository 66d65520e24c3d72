"""Decoding with a local and a global suffix index."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from harness.engine import Commit, Draft, Drafter, Model, Shape, Tree
from harness.engine.tree import ABSENT
from harness.errors import UserError
from strategies.suffix.index import RECORD_BYTES, SuffixIndex
from strategies.suffix.stencil import stencil
from strategies.suffix.trie import search


class _Request:
    """A slot's prompt and output, the root included, with their local index."""

    def __init__(self, depth: int, text: np.ndarray) -> None:
        self.text, self.length = text, 0
        self.local = SuffixIndex.for_one_text(depth, len(text))
        self.local.begin(None)
        self.key = object()  # in the global index
        self.output_start: int | None = None  # None until its output has entered the global index


class Suffix(Drafter):
    """The first four keys are vLLM's, with its defaults. docs/strategies.md describes them all."""

    replayable = False  # unless it has no global index

    def __init__(
        self,
        target: Model,
        max_tree_depth: Annotated[int, Field(ge=2, le=128)] = 24,
        max_cached_requests: Annotated[int, Field(ge=0)] = 10_000,
        max_spec_factor: Annotated[float, Field(strict=True, ge=0, le=1024)] = 1.0,
        min_token_prob: Annotated[float, Field(strict=True, ge=0, le=1)] = 0.1,
        max_spec_offset: Annotated[float, Field(strict=True, ge=-1024, le=1024)] = 0.0,
        max_memory_mib: Annotated[int, Field(ge=1, le=2**16)] = 1024,
    ) -> None:
        super().__init__(target)
        if min(max_tree_depth - 2, max_cached_requests, max_spec_factor, max_memory_mib - 1) < 0:
            raise UserError(
                "Suffix needs max_tree_depth >= 2, max_memory_mib >= 1, and no negative max_cached_requests "
                "or max_spec_factor."
            )
        self._depth, self._most_requests = max_tree_depth, max_cached_requests
        self._memory_mib = max_memory_mib
        self._limits = np.array([max_spec_factor, max_spec_offset, min_token_prob], np.float32)
        self.replayable = not max_cached_requests
        self._stencils: dict[Shape, np.ndarray] = {}

    def allocate(self, slots: int, capacity: int) -> None:
        self._texts = np.zeros((slots, capacity), np.int64)  # A next turn reuses the start of its slot's.
        self.clear_memory()

    def clear_memory(self) -> None:
        records = self._memory_mib * 2**20 // RECORD_BYTES if self._most_requests else 0
        self.index = SuffixIndex(self._depth, records, self._most_requests)
        self._running: dict[int, _Request] = {}

    def observe(self, commit: Commit) -> None:
        columns = (commit.slots, commit.starts, commit.counts, commit.tokens[:, 0], commit.next_tokens)
        for slot, start, count, first, following in zip(*(c.tolist() for c in columns), strict=True):
            request = self._running.get(slot)
            follows = request is not None and request.length == start + 1
            if commit.entries is None and not (request and follows and request.output_start is None):
                request = self._running[slot] = _Request(self._depth, self._texts[slot])
            elif not (request and follows):  # A free slot, which pads the batch of a CUDA graph.
                continue
            request.length = start + 1 + count
            request.text[start : request.length] = [first, *following[:count]]
            request.local.extend(None, request.text[: request.length])

    def end_request(self, slot: int, length: int) -> None:
        if request := self._running.pop(slot, None):
            self._publish(request, length)
        note = (
            f"The global index reached strategy.max_memory_mib={self._memory_mib}, so it dropped old outputs "
            "before max_cached_requests did."
        )
        if self.index.overflowed and note not in self.notes:
            self.notes.append(note)

    def propose(self, tree: Tree) -> Draft:
        if tree.shape not in self._stencils:
            self._stencils[tree.shape] = stencil(tree.shape)
        slots, allowed = tree.slots.tolist(), self._stencils[tree.shape]
        shape = len(slots), tree.shape.nodes + 1
        tokens, parents = np.full(shape, ABSENT, np.int64), np.zeros(shape, np.int64)
        confidence = np.zeros(shape, np.float32)
        tokens[:, 0], parents[:, 0] = tree.roots.tolist(), -1
        for row, slot in enumerate(slots):  # In vLLM's order: each adds its new tokens, and then drafts.
            if request := self._running.get(slot):
                self._publish(request, request.length)
                asked = (request.text[: request.length], allowed, self._limits)
                draft, score = (tokens[row], parents[row], confidence[row]), 0.0
                for index in (self.index, request.local):  # The later wins a tie.
                    score = search(index.nodes, index.buckets, self._depth, *asked, *draft, score)
        size = np.count_nonzero(tokens.max(0) != ABSENT)

        def tensor(values: np.ndarray) -> torch.Tensor:
            return torch.from_numpy(np.ascontiguousarray(values[:, :size])).to(tree.roots.device)

        return Draft(
            tensor(tokens), tensor(parents), confidence=tensor(confidence) if tree.threshold else None
        )

    def _publish(self, request: _Request, length: int) -> None:
        """Output enters the global index only once it is known not to lie beyond the request's end."""
        if request.output_start is None:
            request.output_start = request.length - 1
            self.index.begin(request.key)
        self.index.extend(request.key, request.text[request.output_start : length])
