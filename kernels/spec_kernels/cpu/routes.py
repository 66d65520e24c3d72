"""The instruction sets that the matmul is written for, and each one's dot product of bytes.

A lane of 32 bits holds four weights of one output, and is multiplied by four inputs. Every route finds the
same integers. Codes are int8 within 127 of zero, or else nibbles from 0 to 15.
"""

import ctypes
import sys
from functools import cache, reduce
from typing import Any, NamedTuple

from llvmlite import ir
from numba.core import codegen, config

from spec_kernels.cpu.vectors import I8, I16, I32, emit_call, emit_shuffle, filled, recast

_FEATURES = codegen.get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES
FEATURES = _FEATURES.split(",")
_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA = 158, 0x1023, 18


class Dots:
    """In plain LLVM, for any CPU. A sum is started, takes at most eight products, and is finished."""

    def start(self, builder: Any, total: Any, nibbles: bool) -> Any:
        """`total` has, in each lane, the sum of all the inputs that are to come."""
        return filled(total.type, 0)

    def add(self, builder: Any, sums: Any, codes: Any, inputs: Any, nibbles: bool) -> Any:
        size = 4 * sums.type.count
        wide = (builder.sext(recast(builder, each, I8), ir.VectorType(I32, size)) for each in (codes, inputs))
        products = builder.mul(*wide)
        parts = (emit_shuffle(builder, products, products, [*range(i, size, 4)]) for i in range(4))
        return reduce(builder.add, parts, sums)

    def finish(self, builder: Any, sums: Any, nibbles: bool) -> Any:
        return sums


class Avx2Dots(Dots):
    """Unsigned times signed bytes, in pairs that saturate at 16 bits."""

    def add(self, builder: Any, sums: Any, codes: Any, inputs: Any, nibbles: bool) -> Any:
        codes, inputs = recast(builder, codes, I8), recast(builder, inputs, I8)
        if not nibbles:  # With its sign moved to the input, a code is small enough not to saturate.
            codes, inputs = (
                _in_pieces(builder, "llvm.x86.avx2.psign.b", 256, I8, each, codes) for each in (codes, inputs)
            )
        pairs = _in_pieces(builder, "llvm.x86.avx2.pmadd.ub.sw", 256, I16, codes, inputs)
        products = pairs if nibbles else self._widen(builder, pairs)  # Eight pairs fit: 8 * 2 * 15 * 127.
        sums = builder.add(recast(builder, sums, products.type.element), products)
        return _in_pieces(builder, _pin, 256, sums.type.element, sums)

    def finish(self, builder: Any, sums: Any, nibbles: bool) -> Any:
        return self._widen(builder, sums) if nibbles else sums

    def _widen(self, builder: Any, pairs: Any) -> Any:
        return _in_pieces(builder, "llvm.x86.avx2.pmadd.wd", 256, I32, pairs, filled(pairs.type, 1))


class VnniDots(Dots):
    """Unsigned times signed bytes. An int8 code is made 128 larger, which the sum's start takes back."""

    def start(self, builder: Any, total: Any, nibbles: bool) -> Any:
        return filled(total.type, 0) if nibbles else builder.mul(total, filled(total.type, -128))

    def add(self, builder: Any, sums: Any, codes: Any, inputs: Any, nibbles: bool) -> Any:
        if not nibbles:
            codes = builder.xor(codes, filled(codes.type, 0x80808080))
        name = f"llvm.x86.avx512.vpdpbusd.{32 * sums.type.count}"
        return emit_call(builder, name, sums.type, sums, codes, inputs)


class NeonDots(Dots):
    def add(self, builder: Any, sums: Any, codes: Any, inputs: Any, nibbles: bool) -> Any:
        operands = sums, recast(builder, codes, I8), recast(builder, inputs, I8)
        return _in_pieces(builder, "llvm.aarch64.neon.sdot.v4i32.v16i8", 128, I32, *operands)


def _pin(builder: Any, kind: Any, value: Any) -> Any:
    """No instruction. Without it LLVM reorders a step's sums, and then runs out of registers."""
    return builder.asm(ir.FunctionType(kind, [kind]), "", "=x,0", [value], side_effect=True)


def _in_pieces(builder: Any, name: Any, bits: int, element: Any, *operands: Any) -> Any:
    """An intrinsic, or a function that emits one, for registers of `bits`. A vector fills one or two."""
    kind, result = operands[0].type, ir.VectorType(element, bits // element.width)
    if kind.count * kind.element.width == bits:
        return (
            name(builder, result, *operands)
            if callable(name)
            else emit_call(builder, name, result, *operands)
        )

    def half(vector: Any, which: int) -> Any:
        count = vector.type.count // 2
        return emit_shuffle(builder, vector, vector, [*range(which * count, (which + 1) * count)])

    low, high = (_in_pieces(builder, name, bits, element, *(half(v, i) for v in operands)) for i in range(2))
    return emit_shuffle(builder, low, high, [*range(2 * low.type.count)])


class Route(NamedTuple):
    features: str  # LLVM's names for what it needs
    lanes: int
    dots: Dots
    # Bytes by which prefetching leads the weights, shared among a tile's strips.
    # Too long a lead slows one row most, which would flatter every speed-up.
    lead: int
    far_lead: int = 0  # into the second-level cache, for a tile that is busy with arithmetic; 0 for never
    narrow: tuple[str, ...] = ()  # its formats for weights and inputs that are both bfloat16, the best first
    wide_rows: int = 0  # of float32 inputs in a wide tile, if more than the format's are faster


_BF16 = "+avx512f +avx512vnni +avx512bf16"
ROUTES = {  # The fastest first. Leads were tuned on Emerald Rapids (amx), Zen 4 (16 lanes) and Zen 3 (8).
    "amx": Route(
        f"{_BF16} +amx-tile +amx-bf16", 16, VnniDots(), 1536, 8192, ("bfloat16_tiles", "bfloat16_pairs")
    ),
    "avx512_bf16": Route(_BF16, 16, VnniDots(), 1536, 16384, ("bfloat16_pairs",), wide_rows=5),
    "avx512_vnni": Route("+avx512f +avx512vnni", 16, VnniDots(), 1536),
    "avx512": Route("+avx512f", 16, Avx2Dots(), 1536),
    "avx_vnni": Route("+avxvnni", 8, VnniDots(), 3072),
    "avx2": Route("+avx2", 8, Avx2Dots(), 3072),
    "neon": Route("+dotprod", 8, NeonDots(), 3072),
    "portable": Route("", 8, Dots(), 3072),
}


def available() -> list[str]:
    found = (name for name, route in ROUTES.items() if set(route.features.split()) <= set(FEATURES))
    return [name for name in found if name != "amx" or _may_use_tiles()]


@cache
def _may_use_tiles() -> bool:
    """Linux kills a process that uses AMX without having asked."""
    request = map(ctypes.c_long, (_ARCH_PRCTL, _REQUEST_PERMISSION, _TILE_DATA))
    return sys.platform == "linux" and ctypes.CDLL(None).syscall(*request) == 0
