"""Attention split along the keys, so that a few requests fill a GPU: how many splits, and their merge."""

from __future__ import annotations

from functools import cache

import torch
from torch import Tensor

from spec_kernels.launch import constant, jit, padded, run, tl

# A running maximum starts here rather than at -inf, so that a row with no key yet weighs 0 and not NaN.
FLOOR = constant(-1e30)
_MOST = 32


@cache
def processors(device: torch.device) -> int:
    """Without a GPU, a few: the interpreter then takes both paths, with few programs to run."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 8


def choose(device: torch.device, programs: int, blocks: int) -> int:
    """Up to two programs on each processor, with at least two blocks of keys each."""
    return max(1, min(2 * processors(device) // programs, blocks // 2, _MOST))


def buffers(out: Tensor, count: int) -> tuple[Tensor, Tensor, Tensor]:
    """`out` [..., Dv], each split's output [rows, count, Dv], and the log2 of its weight [rows, count]."""
    rows = out.numel() // out.shape[-1] if count > 1 else 1
    parts = out.new_empty(rows, count, out.shape[-1], dtype=torch.float32)
    return out, parts, parts.new_empty(rows, count)


@jit
def store(
    results: tl.tuple,
    rows: tl.tensor,
    live: tl.tensor,
    peak: tl.tensor,
    mass: tl.tensor,
    summed: tl.tensor,
    DV: tl.constexpr,
) -> None:
    """Write a program's running softmax. The grid's second axis counts splits."""
    out, parts, log_weights = results
    lanes = tl.arange(0, summed.shape[1])[None, :]
    mean = summed / tl.where(mass > 0, mass, 1.0)[:, None]
    cells = rows.to(tl.int64) * tl.num_programs(1) + tl.program_id(1)
    if tl.num_programs(1) == 1:
        tl.store(out + cells[:, None] * DV + lanes, mean, live[:, None] & (lanes < DV))
    else:
        tl.store(parts + cells[:, None] * DV + lanes, mean, live[:, None] & (lanes < DV))
        tl.store(log_weights + cells, peak + tl.log2(mass), live)


@jit
def _combine_kernel(
    results: tl.tuple, count: tl.tensor, DV: tl.constexpr, SPLITS: tl.constexpr, LANES: tl.constexpr
) -> None:
    out, parts, log_weights = results
    row = tl.program_id(0).to(tl.int64)
    split, lanes = tl.arange(0, SPLITS), tl.arange(0, LANES)
    cells = row * count + split
    means = tl.load(parts + cells[:, None] * DV + lanes, (split < count)[:, None] & (lanes < DV), 0.0)
    logs = tl.load(log_weights + cells, split < count, -float("inf"))
    weights = tl.exp2(logs - tl.maximum(tl.max(logs, 0), FLOOR))
    mean = tl.sum(means * weights[:, None], 0) / tl.maximum(tl.sum(weights, 0), 1.0)
    tl.store(out + row * DV + lanes, mean, lanes < DV)


def combine(results: tuple[Tensor, Tensor, Tensor]) -> None:
    out, (rows, count, size) = results[0], results[1].shape
    # An empty grid only compiles. A warm-up's contexts are too short to split, and must meet this kernel.
    run(_combine_kernel, out.device, (rows if count > 1 else 0,), results, count, size, _MOST, padded(size))
