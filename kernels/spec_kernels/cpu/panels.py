"""Weights to strips and back. `formats` describes a strip."""

import mmap
import platform
import sys
from collections.abc import Iterable
from contextlib import suppress
from math import prod
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels.cpu.formats import FORMATS, Float32
from spec_kernels.cpu.launch import Task, arguments, claim
from spec_kernels.cpu.routes import FEATURES
from spec_kernels.cpu.tile import WIDE
from spec_kernels.cpu.vectors import floats, shorts
from spec_kernels.quantised import chunks

_SPAN = 128  # words that are transposed at a time, in the first-level cache
_HUGE_PAGE = 2**21
# An x86 CPU without F16C would widen float16 through a library call that Numba cannot link.
_NARROW = (
    ("bfloat16",)
    if platform.machine() in ("x86_64", "AMD64") and "+f16c" not in FEATURES
    else ("bfloat16", "float16")
)


@Task
def _transpose(words: Any) -> None:
    """Several times as fast as PyTorch's copy, which would be most of a model's loading time."""
    rows, out, strips, lanes, width, size = arguments(words, 0, 6)
    while True:
        strip = claim(words)
        if strip >= strips:
            return
        for start in range(0, width, _SPAN):
            for lane in range(lanes):
                source, target = (
                    (strip * lanes + lane) * width + start,
                    (strip * width + start) * lanes + lane,
                )
                for i in range(min(_SPAN, width - start)):
                    if size == 4:
                        floats(out)[target + i * lanes] = floats(rows)[source + i]
                    else:
                        shorts(out)[target + i * lanes] = shorts(rows)[source + i]


def narrowest(weight: Tensor) -> str:
    """The format of the fewest bytes that holds every weight exactly."""
    for name in _NARROW:
        dtype = FORMATS[name].dtype
        parts = chunks(weight, weight.device)
        if weight.dtype == dtype or all(torch.equal(w.to(dtype).to(w.dtype), w) for w in parts):
            return name
    return "float32"


def to_words(weight: Tensor, form: Float32, lanes: int) -> Iterable[Tensor]:
    """[N, K] as rows of words, whole strips at a time, with K padded by zeros."""
    padding = -weight.shape[1] % form.depth
    for part in chunks(weight, torch.device("cpu"), lanes):
        yield form.to_words(F.pad(part, (0, padding)) if padding else part)


def pack(parts: Iterable[Tensor], outputs: int, lanes: int) -> Tensor:
    """Rows of words -> [strips, words, lanes], padded by zeros. Only the last part may end within a strip."""
    strips, done = None, 0
    for part in parts:
        part = (F.pad(part, (0, 0, 0, -len(part) % lanes)) if len(part) % lanes else part).contiguous()
        count, width = len(part) // lanes, part.shape[1]
        if strips is None:
            strips = allocate(outputs, width, lanes, part.dtype)
        _transpose(part.numel(), part.data_ptr(), strips[done].data_ptr(), count, lanes, width, part.itemsize)
        done += count
    assert strips is not None
    return strips


def allocate(outputs: int, width: int, lanes: int, dtype: torch.dtype) -> Tensor:
    """Strips of zeros, mapped apart from the heap, which would neither give them back nor use huge pages."""
    shape = (-(-outputs // (WIDE * lanes)) * WIDE, width, lanes)
    size = prod(shape) * dtype.itemsize
    if sys.platform != "linux" or size < _HUGE_PAGE // 16:
        return torch.zeros(shape, dtype=dtype)
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    with suppress(OSError):  # The kernel may be built without them.
        mapping.madvise(mmap.MADV_HUGEPAGE, start, size)
    return memory[start : start + size].view(dtype).view(shape)
