"""Replaying the round as CUDA graphs, one for each bucket of batch size and length."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from harness.engine.round import Judge, Round, Ruling
from harness.engine.tree import Draft
from harness.garbage import without_collection

SHORTEST_BUCKET = 256

Capture = Callable[[Callable[[], Any]], Callable[[], Any]]
"""Records a function of no arguments, and returns one that does the same work on the same memory."""


@cache
def _capture_stream(device: int) -> torch.cuda.Stream:
    """One for all graphs, since the allocator reuses memory only on the stream that first took it."""
    return torch.cuda.Stream(device)


@contextmanager
def _own_workspace() -> Iterator[None]:
    """Makes a capture take cuBLAS's workspace from its own pool, and leave it to no later work.

    The stream's workspace would not last: newer PyTorch frees it whenever any graph of that stream ends.
    """
    torch._C._cuda_clearCublasWorkspaces()
    try:
        yield
    finally:
        torch._C._cuda_clearCublasWorkspaces()


class CudaCapture:
    """Graphs that share one memory pool, which is safe because each result is used before the next replay."""

    def __init__(self) -> None:
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Callable[[], Any]) -> Callable[[], Any]:
        stream = _capture_stream(torch.cuda.current_device())
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            work()  # Compiling kernels and building tree plans can't happen during capture.
            # A host read raises here, where it does no harm. During capture it can poison the stream.
            mode = torch.cuda.get_sync_debug_mode()
            torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
                stream.synchronize()
        graph = torch.cuda.CUDAGraph()
        # A collection could destroy an old graph, which CUDA forbids during a capture.
        with without_collection(), _own_workspace(), torch.cuda.graph(graph, self._pool, stream):
            result = work()

        def replay() -> Any:
            graph.replay()
            return result

        return replay


class Graphed:
    """A function of a bound and tensors, captured once per bound and shapes, on inputs of its own."""

    def __init__(self, function: Callable[..., Any], capture: Capture) -> None:
        self._function, self._capture = function, capture
        self._graphs: dict[tuple[Any, ...], tuple[list[Tensor], Callable[[], Any]]] = {}

    def __call__(self, bound: int, *tensors: Tensor) -> Any:
        key = (bound, *(tensor.shape for tensor in tensors))
        if key not in self._graphs:
            inputs = [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]
            self._graphs[key] = inputs, self._capture(partial(self._function, bound, *inputs))
        inputs, replay = self._graphs[key]
        for static, tensor in zip(inputs, tensors, strict=True):
            static.copy_(tensor)
        return replay()


class GraphedRound:
    """A `Round` with all of it captured, or only the target's part, around an eager drafter.

    Capturing runs the round, so every bucket is captured here, before any slot holds a request.
    """

    def __init__(
        self, round_: Round, max_length: int, capture: Capture, whole: bool, smallest_batch: int = 1
    ) -> None:
        self._round, self._slots = round_, len(round_.lengths)
        self._sizes = _buckets(smallest_batch, self._slots)
        self._bounds = _buckets(SHORTEST_BUCKET, max_length)
        judge = None if whole else _graphed_judge(round_, capture)
        self._run: Callable[[int, Tensor], Tensor] = lambda bound, slots: round_.run(slots, bound, judge)
        if whole:
            self._run = Graphed(self._run, capture)
        for slot in range(self._slots):
            round_.prefill(slot, [0], 0, 0)
            round_.release(slot)
        for size in reversed(self._sizes):  # Largest first, so that the rest fit in its memory.
            for bound in reversed(self._bounds):
                self.run(range(size), bound)

    def run(self, slots: Sequence[int], bound: int) -> Tensor:
        """Free slots pad the batch to its bucket."""
        size = next(size for size in self._sizes if size >= len(slots))
        free = sorted(set(range(self._slots)).difference(slots))
        padded = self._round.lengths.new_tensor([*slots, *free][:size])
        return self._run(next(b for b in self._bounds if b >= bound), padded)[: len(slots)]


def _graphed_judge(round_: Round, capture: Capture) -> Judge:
    graphed = Graphed(lambda bound, slots, *draft: round_.judge(slots, Draft(*draft), bound), capture)

    def judge(slots: Tensor, draft: Draft, bound: int) -> Ruling:
        return graphed(bound, slots, draft.tokens, draft.parents, *([] if draft.q is None else [draft.q]))

    return judge


def _buckets(first: int, last: int) -> list[int]:
    return [*(first << n for n in range(last.bit_length()) if first << n < last), last]
