"""RMSNorm and the gate of a SiLU MLP."""

import math
from typing import Any

import numpy as np
from torch import Tensor

from spec_kernels.cpu.launch import Task, arguments, claim, from_bits, to_bits
from spec_kernels.cpu.operands import dense, require, widened
from spec_kernels.cpu.vectors import exp, floats, fma, load, splat, store, total

_LANES = 16


@Task
def normalise(words: Any) -> None:
    """Each row, `stride` floats after the last, starts with `parts` vectors to normalise."""
    source, target, rows, stride, parts, weights, width, eps = arguments(words, 0, 8)
    weight = floats(weights)
    whole = width - width % _LANES
    while True:
        row = claim(words)
        if row >= rows:
            return
        for part in range(parts):
            offset = 4 * (row * stride + part * width)
            x, out = floats(source + offset), floats(target + offset)
            sums = splat(0, _LANES)
            for i in range(0, whole, _LANES):
                sums = fma(load(x, i, _LANES), load(x, i, _LANES), sums)
            squares = total(sums)
            for i in range(whole, width):
                squares += x[i] * x[i]
            scale = np.float32(1 / math.sqrt(squares / width + from_bits(eps)))
            for i in range(0, whole, _LANES):
                store(out, i, load(x, i, _LANES) * splat(scale, _LANES) * load(weight, i, _LANES))
            for i in range(whole, width):
                out[i] = x[i] * scale * weight[i]


@Task
def apply_gate(words: Any) -> None:
    source, target, rows, width = arguments(words, 0, 4)
    whole = width - width % _LANES
    zero, one = splat(0, _LANES), splat(1, _LANES)
    while True:
        row = claim(words)
        if row >= rows:
            return
        x, out = floats(source + 8 * row * width), floats(target + 4 * row * width)
        for i in range(0, whole, _LANES):
            gate = load(x, i, _LANES)
            store(out, i, gate / (one + exp(zero - gate)) * load(x, width + i, _LANES))
        for i in range(whole, width):
            out[i] = x[i] / (1 + math.exp(-x[i])) * x[width + i]


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """x [..., H] over its root mean square, times weight [H]."""
    dtype, x, weight = x.dtype, dense(widened(x)), dense(widened(weight))
    shape, size = x.shape, x.numel()
    require(weight.shape == shape[-1:], "a weight as wide as the input")
    out = x.new_empty(shape)
    if size:
        width = shape[-1]
        rows = x.data_ptr(), out.data_ptr(), size // width, width, 1
        normalise(4 * size, *rows, weight.data_ptr(), width, to_bits(eps))
    return out.to(dtype)


def silu_mul(gate_up: Tensor) -> Tensor:
    """[..., 2I] -> [..., I]: SiLU of the first half times the second."""
    dtype, gate_up = gate_up.dtype, dense(widened(gate_up))
    *leading, width = gate_up.shape
    require(width % 2 == 0, "a gate and an up projection of one width")
    out = gate_up.new_empty((*leading, width // 2))
    if size := gate_up.numel():
        apply_gate(8 * size, gate_up.data_ptr(), out.data_ptr(), size // width, width // 2)
    return out.to(dtype)
