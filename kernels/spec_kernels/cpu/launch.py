"""Runs a compiled task on PyTorch's own threads.

Numba's `parallel=True` loads a second OpenMP runtime, whose idle threads spin against PyTorch's. A task is
instead a C function of one int64 array, which every thread of PyTorch's team calls. The threads claim work
items from a shared counter, so the result does not depend on how many there are.
"""

import ctypes
import hashlib
import struct
from array import array
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numba
import torch
from numba import types
from numba.extending import intrinsic

# A task's array starts with these two words. Its arguments follow.
COUNTER, REFUSED = 0, 1
HEADER = 2

# Waking the team costs about as much as this many multiply-adds.
PARALLEL_WORK = 100_000


def _python_parallel(function: int, words: int, threads: int, flags: int) -> None:
    """GOMP_parallel for builds of PyTorch without it. Slower to start; ctypes releases the GIL."""
    call = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)
    others = [_python_threads().submit(call, words) for _ in range(threads - 1)]
    call(words)
    for other in others:
        other.result()


@cache
def _python_threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor()


def _find_parallel() -> Callable[[int, int, int, int], None]:
    # A lookup in a library also searches those that it links, so this finds the runtime that PyTorch uses.
    parallel = getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
    if parallel is None:
        return _python_parallel
    parallel.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
    parallel.restype = None
    return parallel


_parallel = _find_parallel()


@cache
def _sources() -> str:
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:12]


class Task:
    """Decorates a function of an int64 pointer. It is compiled, or read from the cache, when first run."""

    def __init__(self, function: Callable[[Any], None]) -> None:
        self._function = function

    @cached_property
    def _compiled(self) -> Any:
        signature = types.void(types.CPointer(types.int64))
        # Numba notices edits only to the task's own file, but its cache goes by the name too.
        self._function.__qualname__ += f"_{_sources()}"
        return numba.cfunc(signature, cache=True, error_model="numpy")(self._function)

    @cached_property
    def address(self) -> int:
        return self._compiled.address

    def __call__(self, work: int, *arguments: int) -> None:
        """Runs to completion. `work`, roughly in multiply-adds, decides whether to use every thread."""
        self.run(work, array("q", (0, 0, *arguments)))

    def run(self, work: int, words: array) -> None:
        """The same, for a whole array, whose header is zero."""
        threads = torch.get_num_threads() if work > PARALLEL_WORK else 1
        _parallel(self.address, words.buffer_info()[0], threads, 0)
        if words[REFUSED]:
            raise IndexError("A slot or a length of the layout lies outside the cache.")

    def stage(self, *arguments: int) -> tuple[int, ...]:
        """This task as arguments of `in_sequence`: its address, its size, a count of threads, its array."""
        return (self.address, HEADER + len(arguments), 0, 0, 0, *arguments)


@cache
def to_bits(value: float) -> int:
    """A float as a task's argument. The task reads it with `from_bits`."""
    return struct.unpack("i", struct.pack("f", value))[0]


@intrinsic
def from_bits(_: Any, word: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        bits = builder.trunc(values[0], context.get_value_type(types.int32))
        return builder.bitcast(bits, context.get_value_type(types.float32))

    return types.float32(word), emit


@intrinsic(prefer_literal=True)
def arguments(_: Any, words: Any, start: Any, count: Any) -> Any:
    """`count` (a constant) of a task's arguments, as a tuple."""
    result = types.UniTuple(types.int64, count.literal_value)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        first = builder.gep(values[0], [values[1]])
        items = [builder.load(builder.gep(first, [values[1].type(HEADER + i)])) for i in range(len(result))]
        return context.make_tuple(builder, result, items)

    return result(words, types.int64, count), emit


@intrinsic
def claim(_: Any, words: Any) -> Any:
    """The index of the next work item that no thread has taken."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.atomic_rmw("add", values[0], context.get_constant(types.int64, 1), "acq_rel")

    return types.int64(words), emit
