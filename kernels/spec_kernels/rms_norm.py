"""RMS normalisation, rounded to the weight's dtype before the weight is applied, and then to the input's.

That is Llama's rounding, and with a float32 weight it is Gemma's and Qwen3.5's.
"""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels.launch import at, cdiv, jit, padded, run, tl, view


def twin(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [..., H], weight [H] -> [..., H]."""
    wide = x.float()
    normed = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + eps)
    return (weight * normed.to(weight.dtype)).to(x.dtype)


def add_twin(x: Tensor, delta: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """The residual stream x + delta, both of one shape and dtype, and its norm."""
    summed = x + delta
    return summed, twin(summed, weight, eps)


@jit
def _rms_norm_kernel(
    x: tl.tuple,
    delta: tl.tuple,
    weight: tl.tuple,
    summed: tl.tuple,
    out: tl.tuple,
    adds: tl.tensor,
    count: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """`adds` is no constant, so that one binary gives the same norm whether or not it made the sum."""
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lanes = tl.arange(0, LANES)[None, :]
    live = (rows < count) & (lanes < H)
    values = tl.load(at(x, (rows, lanes)), live, 0.0)
    if adds != 0:
        change = tl.load(at(delta, (rows, lanes)), live, 0.0)
        values = (values.to(tl.float32) + change.to(tl.float32)).to(values.dtype)
        tl.store(at(summed, (rows, lanes)), values, live)
    gains = tl.load(at(weight, (lanes,)), lanes < H)
    wide = values.to(tl.float32)
    normed = wide * tl.rsqrt(tl.sum(wide * wide, 1)[:, None] / H + eps)
    tl.store(at(out, (rows, lanes)), gains.to(tl.float32) * normed.to(gains.dtype).to(tl.float32), live)


def launch(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return add_launch(x, None, weight, eps)[1]


def add_launch(x: Tensor, delta: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    size = x.shape[-1]
    flat = x.reshape(-1, size)
    change, summed = (
        (flat, flat) if delta is None else (delta.reshape(flat.shape), flat.new_empty(flat.shape))
    )
    out = flat.new_empty(flat.shape)
    rows = cdiv(2048, padded(size))
    args = (*map(view, (flat, change, weight, summed, out)), int(delta is not None), len(flat), float(eps))
    run(_rms_norm_kernel, x.device, (cdiv(len(flat), rows),), *args, size, rows, padded(size), num_warps=8)
    return summed.view(x.shape), out.view(x.shape)
