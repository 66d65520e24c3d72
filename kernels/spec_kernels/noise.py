"""Counter-based noise: a draw is a pure function of (key, position, purpose, index).

The first three are hashed to the seed of a SplitMix64 stream, and the index counts along it.
"""

from __future__ import annotations

from enum import IntEnum

import torch
from torch import Tensor

from spec_kernels.launch import constant, jit, tl


class Purpose(IntEnum):
    EMIT = 1
    ACCEPT = 2
    DRAFT = 3


EMIT, ACCEPT, DRAFT = (constant(purpose.value) for purpose in Purpose)  # as kernels read them


# Odd 64-bit constants, written signed because torch's arithmetic is: it wraps to the same bits.
_KEY = 0xD1342543DE82EF95 - 2**64
_POSITION = 0x2545F4914F6CDD1D
_INDEX = 0x9E3779B97F4A7C15 - 2**64
_MIX_1 = 0xBF58476D1CE4E5B9 - 2**64
_MIX_2 = 0x94D049BB133111EB - 2**64
_TL_KEY, _TL_POSITION, _TL_INDEX, _TL_MIX_1, _TL_MIX_2 = map(
    constant, (_KEY, _POSITION, _INDEX, _MIX_1, _MIX_2)
)


def _shifted(bits: Tensor, by: int) -> Tensor:
    """A logical right shift."""
    return (bits >> by).bitwise_and_(2 ** (64 - by) - 1)


def _mix_(bits: Tensor) -> Tensor:
    """SplitMix64's finaliser, less the last shift, which only stirs the low half."""
    bits.bitwise_xor_(_shifted(bits, 30)).mul_(_MIX_1)
    return bits.bitwise_xor_(_shifted(bits, 27)).mul_(_MIX_2)


def uniform(keys: Tensor, positions: Tensor, purpose: Purpose, index: Tensor | int) -> Tensor:
    """Float32 draws strictly inside (0, 1). The int64 arguments broadcast together."""
    seed = _mix_(keys * _KEY + positions * _POSITION + int(purpose))
    count = index if isinstance(index, Tensor) else torch.full_like(seed, index)
    bits = _shifted(_mix_(seed + count * _INDEX), 32)
    return bits.float().add_(0.5).mul_(2.0**-32).clamp_max_(1 - 2.0**-24)


def gumbel(keys: Tensor, positions: Tensor, purpose: Purpose, size: int) -> Tensor:
    """keys, positions [B] -> [B, size] float32 standard Gumbel draws, all finite.

    The draws that win an argmax come from uniforms near zero, where float32 keeps all 32 bits. The usual
    -log(-log(u)) takes them from near one, and its 24 bits there misprice a large vocabulary's rare tokens.
    """
    draws = uniform(keys[..., None], positions[..., None], purpose, torch.arange(size, device=keys.device))
    return draws.neg_().log1p_().neg_().log_().neg_()


@jit
def _kernel_mix(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits.to(tl.uint64) >> 30).to(tl.int64)) * _TL_MIX_1
    return (bits ^ (bits.to(tl.uint64) >> 27).to(tl.int64)) * _TL_MIX_2


@jit
def kernel_uniform(key: tl.tensor, position: tl.tensor, purpose: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """`uniform` inside a kernel, bit for bit."""
    seed = _kernel_mix(key * _TL_KEY + position.to(tl.int64) * _TL_POSITION + purpose)
    bits = (_kernel_mix(seed + index.to(tl.int64) * _TL_INDEX) >> 32).to(tl.uint32)
    return tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@jit
def kernel_gumbel(key: tl.tensor, position: tl.tensor, purpose: tl.constexpr, index: tl.tensor) -> tl.tensor:
    """`gumbel` inside a kernel, up to the logarithms' rounding."""
    draw = kernel_uniform(key, position, purpose, index)
    # Kahan's log1p, as the interpreter has none: the ratio undoes the rounding of 1 - draw.
    rest = 1 - draw
    return -tl.log(tl.where(rest == 1, draw, tl.log(rest) * (draw / (rest - 1))))
