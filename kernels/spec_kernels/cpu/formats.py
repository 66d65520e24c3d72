"""A decoder for each format of weights: how it is stored, and one step of its product as LLVM IR.

An output's weights are a row of words. A strip is the rows of as many outputs as a vector has lanes,
transposed, so that one load gives the same word of each.
"""

from collections.abc import Callable
from itertools import chain, product
from typing import Any, NamedTuple

import torch
from llvmlite import ir
from numba.core import cgutils
from torch import Tensor

from spec_kernels import quantised
from spec_kernels.cpu.routes import Route
from spec_kernels.cpu.vectors import (
    F32,
    I8,
    I16,
    I32,
    I64,
    emit_call,
    emit_fma,
    emit_load,
    emit_reload,
    emit_splat,
    emit_store,
    filled,
    recast,
)

UNROLL = 4  # K is a multiple of this


class TileStep(NamedTuple):
    """One turn of a tile's loop. Addresses are pointers to bytes."""

    builder: Any
    route: Route
    weights: list[Any]  # of each strip
    headers: list[Any]  # of each strip's current group
    inputs: list[Any]  # of each row
    sums: list[list[Any]]  # [row][strip], from the format's `start`

    def vector(self, element: Any) -> Any:
        return ir.VectorType(element, self.route.lanes)

    def words(self, index: int, element: Any = I32, load: Callable[..., Any] = emit_load) -> list[Any]:
        """That word of each strip."""
        kind = self.vector(element)
        starts = (self.builder.bitcast(start, kind.as_pointer()) for start in self.weights)
        return [load(self.builder, self.builder.gep(start, [I64(index)]), kind) for start in starts]

    def input(self, row: int, index: int, element: Any) -> Any:
        """That 32-bit word of a row's inputs, in every lane."""
        value = emit_load(self.builder, self.builder.gep(self.inputs[row], [I64(4 * index)]), element)
        return emit_splat(self.builder, value, self.route.lanes)

    def update(self, row: int, strip: int, operation: Callable[..., Any], left: Any, right: Any) -> None:
        cell = self.sums[row][strip]
        self.builder.store(operation(self.builder, left, right, self.builder.load(cell)), cell)


def _half(builder: Any, words: Any, which: int) -> Any:
    """The first or second bfloat16 of each word. A bfloat16 is the top half of a float32."""
    kind = words.type
    bits = builder.and_(words, filled(kind, 0xFFFF0000)) if which else builder.shl(words, filled(kind, 16))
    return builder.bitcast(bits, ir.VectorType(F32, kind.count))


class Float32:
    """Every output is one chain of multiply-adds over k. The other formats derive from this one."""

    dtype = torch.float32  # of the weights that it holds exactly
    word = torch.int32
    depth = UNROLL  # inputs in a step
    weight_bytes = 4 * UNROLL  # of a step, for one output
    header_bytes = 0  # before each group, for one output
    input_bytes = 4 * UNROLL  # of a step, for one row
    max_rows = 6  # twelve sums, two weights, an input and a mask fill AVX2's sixteen registers
    wide_rows = 2  # at most, in a tile with twice the strips. Fewer sums would not hide a product's latency.
    height = 1  # the rows that one instruction multiplies
    block_tiles = 8  # in a block of rows, which stays in the second-level cache while the strips pass

    def group(self, inputs: int) -> int:
        return inputs

    def to_words(self, weight: Tensor) -> Tensor:
        return weight.to(self.dtype).contiguous().view(self.word)

    def from_words(self, words: Tensor, inputs: int) -> Tensor:
        return words.view(self.dtype)

    def encode(self, builder: Any, values: Any, target: Any) -> None:
        """Writes a step's float32 inputs as `multiply` reads them."""
        emit_store(builder, target, values)

    def start(self, builder: Any, lanes: int, rows: int, strips: int) -> list[list[Any]]:
        """Sums [rows][strips] that hold zeros: here, the addresses of float32 vectors."""
        zero = ir.Constant(ir.VectorType(F32, lanes), None)
        return [[cgutils.alloca_once_value(builder, zero) for _ in range(strips)] for _ in range(rows)]

    def finish(self, builder: Any, lanes: int, sums: list[list[Any]], out: Any) -> None:
        for index, cell in enumerate(chain(*sums)):
            emit_store(builder, builder.gep(out, [I64(index * lanes)]), builder.load(cell))

    def multiply(self, step: TileStep) -> None:
        for k in range(self.depth):
            self._add(step, self.decode(step, k), k, F32, emit_fma)

    def decode(self, step: TileStep, k: int) -> list[Any]:
        """Each strip's weights for the step's input k."""
        return step.words(k, F32)

    def _add(self, step: TileStep, weights: list[Any], index: int, element: Any, operation: Any) -> None:
        for row in range(len(step.inputs)):
            value = step.input(row, index, element)
            for strip, vector in enumerate(weights):
                step.update(row, strip, operation, value, vector)


class Float16(Float32):
    dtype, word, weight_bytes = torch.float16, torch.int16, 2 * UNROLL

    def decode(self, step: TileStep, k: int) -> list[Any]:
        return [step.builder.fpext(half, step.vector(F32)) for half in step.words(k, ir.HalfType())]


class BFloat16(Float32):
    dtype, weight_bytes = torch.bfloat16, 2 * UNROLL

    def decode(self, step: TileStep, k: int) -> list[Any]:
        # AVX2 has no register left in which to keep a word for its second half.
        return [_half(step.builder, words, k % 2) for words in step.words(k // 2, load=emit_reload)]


class BFloat16Pairs(BFloat16):
    """For inputs that are bfloat16 too, on a CPU that multiplies two pairs in each lane."""

    input_bytes = 2 * UNROLL

    def encode(self, builder: Any, values: Any, target: Any) -> None:
        bits = recast(builder, values, I32)
        tops = builder.lshr(bits, filled(bits.type, 16))
        emit_store(builder, target, builder.trunc(tops, ir.VectorType(I16, self.depth)))

    def multiply(self, step: TileStep) -> None:
        def dot(builder: Any, left: Any, right: Any, sums: Any) -> Any:
            return emit_call(builder, "llvm.x86.avx512bf16.dpbf16ps.512", sums.type, sums, left, right)

        for pair in range(self.depth // 2):
            self._add(step, step.words(pair), pair, I32, dot)


class BFloat16Tiles(BFloat16Pairs):
    """The same strips on AMX, whose eight registers hold 16 lines of 64 bytes. Four of them hold the sums.

    It always multiplies 16 rows. Those beyond the last are whatever lies there, and their sums are not used.
    """

    depth = 32
    weight_bytes = input_bytes = 2 * depth
    height = wide_rows = 16
    max_rows, block_tiles = 2 * height, 3

    def start(self, builder: Any, lanes: int, rows: int, strips: int) -> list[list[Any]]:
        shapes = bytearray([1, *[0] * 15, *[64, 0] * 8, *[0] * 16, *[16] * 8, *[0] * 8])
        place = cgutils.alloca_once_value(builder, ir.Constant(ir.ArrayType(I8, len(shapes)), shapes))
        self._emit(builder, "ldtilecfg", builder.bitcast(place, I8.as_pointer()))  # This also zeroes them.
        return [[I8(row * strips + strip) for strip in range(strips)] for row in range(rows)]

    def finish(self, builder: Any, lanes: int, sums: list[list[Any]], out: Any) -> None:
        strips = len(sums[0])
        for row, strip in product(range(len(sums)), range(strips)):
            place = builder.gep(out, [I64((row * self.height * strips + strip) * lanes)])
            address, stride = builder.bitcast(place, I8.as_pointer()), I64(4 * strips * lanes)
            self._emit(builder, "tilestored64", sums[row][strip], address, stride)
        self._emit(builder, "tilerelease")

    def multiply(self, step: TileStep) -> None:
        for strip, weights in enumerate(step.weights):
            register = I8(6 + strip % 2)
            self._emit(step.builder, "tileloadd64", register, weights, I64(64))
            for row, inputs in enumerate(step.inputs):
                if not strip:
                    self._emit(step.builder, "tileloadd64", I8(4 + row), inputs, I64(64))
                self._emit(step.builder, "tdpbf16ps", step.sums[row][strip], I8(4 + row), register)

    def _emit(self, builder: Any, name: str, *operands: Any) -> None:
        emit_call(builder, f"llvm.x86.{name}", ir.VoidType(), *operands)


class Int8(Float32):
    """A step's inputs are rounded to int8 and multiplied as integers. A header is a scale and a centre."""

    scheme, nibbles = "int8", False
    depth = weight_bytes = quantised.INPUT_GROUP
    header_bytes = 4
    # After the codes come three words: their scale, their sum, and the product of the two.
    SCALE, TOTAL, SCALED_TOTAL = range(depth // 4, depth // 4 + 3)
    input_bytes = depth + 12
    max_rows = 5

    def group(self, inputs: int) -> int:
        return quantised.group_size(self.scheme, inputs)

    def to_words(self, weight: Tensor) -> Tensor:
        codes, scales, centres = quantised.quantise(weight, self.scheme)
        headers = torch.stack([scales, centres], 2).view(self.word)
        return torch.cat([headers, self._pack(codes).view(*scales.shape, -1)], 2).flatten(1)

    def from_words(self, words: Tensor, inputs: int) -> Tensor:
        groups = words.unflatten(1, (inputs // self.group(inputs), -1))
        scales, centres = groups[..., :1].contiguous().view(torch.bfloat16).unbind(2)
        codes = self._unpack(groups[..., 1:].flatten(1).contiguous())
        return quantised.Quantised(codes, scales, centres).weight()

    def _pack(self, codes: Tensor) -> Tensor:
        return codes.contiguous().view(self.word)

    def _unpack(self, words: Tensor) -> Tensor:
        return words.view(torch.int8)

    def encode(self, builder: Any, values: Any, target: Any) -> None:
        """As `quantised.round_inputs`. Sizes are compared as integers, so that a NaN reaches the scale."""
        bits = recast(builder, values, I32)
        sizes = builder.and_(bits, filled(bits.type, 0x7FFFFFFF))
        peak = emit_call(builder, f"llvm.vector.reduce.smax.v{self.depth}i32", I32, sizes)
        peak = emit_call(builder, "llvm.smax.i32", I32, peak, F32(quantised.SMALLEST_PEAK).bitcast(I32))
        scale = builder.fdiv(builder.bitcast(peak, F32), F32(127))
        # Adding 1.5 * 2^23 rounds to an integer, which is then in the low bits.
        rounder = filled(values.type, 1.5 * 2**23)
        rounded = builder.fadd(builder.fdiv(values, emit_splat(builder, scale, self.depth)), rounder)
        codes = builder.sub(recast(builder, rounded, I32), recast(builder, rounder, I32))
        total = emit_call(builder, f"llvm.vector.reduce.add.v{self.depth}i32", I32, codes)
        emit_store(builder, target, builder.trunc(codes, ir.VectorType(I8, self.depth)))
        scaled = builder.fmul(builder.sitofp(total, F32), scale)
        for index, value in ((self.SCALE, scale), (self.TOTAL, total), (self.SCALED_TOTAL, scaled)):
            emit_store(builder, builder.gep(target, [I64(4 * index)]), value)

    def multiply(self, step: TileStep) -> None:
        builder, dots, nibbles = step.builder, step.route.dots, self.nibbles
        rows, strips = range(len(step.inputs)), range(len(step.weights))
        sums = [
            [dots.start(builder, step.input(row, self.TOTAL, I32), nibbles)] * len(strips) for row in rows
        ]
        for quad in range(self.depth // 4):
            codes = self.decode(step, quad)
            for row in rows:
                inputs = step.input(row, quad, I32)
                sums[row] = [dots.add(builder, sums[row][i], codes[i], inputs, nibbles) for i in strips]
        headers = [emit_load(builder, header, step.vector(I32)) for header in step.headers]
        for strip, row in product(strips, rows):
            scales, centres = (_half(builder, headers[strip], which) for which in range(2))
            exact = builder.sitofp(dots.finish(builder, sums[row][strip], nibbles), scales.type)
            step.update(row, strip, emit_fma, exact, builder.fmul(scales, step.input(row, self.SCALE, F32)))
            if nibbles:
                lowest = emit_fma(builder, scales, filled(scales.type, -8.0), centres)
                step.update(row, strip, emit_fma, lowest, step.input(row, self.SCALED_TOTAL, F32))

    def decode(self, step: TileStep, k: int) -> list[Any]:
        """Each strip's codes for the step's inputs from 4 k to 4 k + 3."""
        return step.words(k)


class Int4(Int8):
    """A word holds eight codes, plus 8: four in the low halves of its bytes, and the next in the high."""

    scheme, nibbles = "int4", True
    weight_bytes = Int8.depth // 2

    def _pack(self, codes: Tensor) -> Tensor:
        quads = super()._pack(codes + 8)
        return quads[:, ::2] | quads[:, 1::2] << 4

    def _unpack(self, words: Tensor) -> Tensor:
        return super()._unpack((torch.stack([words, words >> 4], 2) & 0x0F0F0F0F).flatten(1)) - 8

    def decode(self, step: TileStep, k: int) -> list[Any]:
        builder, kind = step.builder, step.vector(I32)
        words = (builder.lshr(each, filled(kind, k % 2 * 4)) for each in step.words(k // 2, load=emit_reload))
        return [builder.and_(each, filled(kind, 0x0F0F0F0F)) for each in words]


FORMATS = {
    "float32": Float32(),
    "float16": Float16(),
    "bfloat16": BFloat16(),
    "bfloat16_pairs": BFloat16Pairs(),
    "bfloat16_tiles": BFloat16Tiles(),
    "int8": Int8(),
    "int4": Int4(),
}
