"""Raw pointers and float32 vectors for Numba code. LLVM splits a vector into the CPU's own registers."""

import math
import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

F32 = ir.FloatType()
I8, I16, I32, I64 = map(ir.IntType, (8, 16, 32, 64))


class Vector(types.Type):
    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        super().__init__(f"float32x{lanes}")


@register_model(Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, ir.VectorType(F32, vector.lanes))


def emit_load(builder: Any, address: Any, kind: Any) -> Any:
    return builder.load(builder.bitcast(address, kind.as_pointer()), align=1)


class _VolatileLoad(ir.LoadInstr):
    def descr(self, buffer: list[str]) -> None:
        super().descr(buffer)
        buffer[-1] = buffer[-1].replace("load", "load volatile", 1)


def emit_reload(builder: Any, address: Any, kind: Any) -> Any:
    """A load that LLVM may not replace by a register that an earlier one filled."""
    value = emit_load(builder, address, kind)
    value.__class__ = _VolatileLoad  # llvmlite has no argument for it.
    return value


def emit_store(builder: Any, address: Any, value: Any) -> None:
    builder.store(value, builder.bitcast(address, value.type.as_pointer()), align=1)


def emit_shuffle(builder: Any, left: Any, right: Any, lanes: list[int]) -> Any:
    return builder.shuffle_vector(left, right, ir.Constant(ir.VectorType(I32, len(lanes)), lanes))


def emit_splat(builder: Any, value: Any, lanes: int) -> Any:
    single = builder.insert_element(ir.Constant(ir.VectorType(value.type, 1), None), value, I32(0))
    return emit_shuffle(builder, single, single, [0] * lanes)


def filled(kind: Any, value: float) -> Any:
    return ir.Constant(kind, [value] * kind.count)


def recast(builder: Any, vector: Any, element: Any) -> Any:
    """The same bits as a vector of other elements."""
    before, after = (getattr(each, "width", 32) for each in (vector.type.element, element))
    return builder.bitcast(vector, ir.VectorType(element, vector.type.count * before // after))


def emit_call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    kind = ir.FunctionType(result, [each.type for each in operands])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), operands)


def emit_fma(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return emit_call(builder, f"llvm.fmuladd.v{left.type.count}f32", left.type, left, right, addend)


def emit_rounded(builder: Any, vector: Any, narrow: Any) -> Any:
    """If `narrow`, each float as the nearest bfloat16, with ties to even. A NaN stays one."""
    bits = recast(builder, vector, I32)
    kind = bits.type
    odd = builder.and_(builder.lshr(bits, filled(kind, 16)), filled(kind, 1))
    nearest = builder.and_(
        builder.add(builder.add(bits, odd), filled(kind, 0x7FFF)), filled(kind, 0xFFFF0000)
    )
    is_nan = builder.fcmp_unordered("uno", vector, vector)
    nearest = builder.select(is_nan, filled(kind, 0x7FC00000), nearest)
    return builder.select(narrow, recast(builder, nearest, F32), vector)


def _emit_widened(builder: Any, address: Any, lanes: int) -> Any:
    """Floats, or from a pointer to shorts, bfloat16s as floats."""
    element = address.type.pointee
    values = emit_load(builder, address, ir.VectorType(element, lanes))
    if element == F32:
        return values
    kind = ir.VectorType(I32, lanes)
    return recast(builder, builder.shl(builder.zext(values, kind), filled(kind, 16)), F32)


def _emit_max(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _define_operator(function: Callable[..., Any], instruction: str) -> None:
    @type_callable(function)
    def infer(_: Any) -> Any:
        return lambda left, right: left if isinstance(left, Vector) and left == right else None

    @lower_builtin(function, Vector, Vector)
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return getattr(builder, instruction)(*values)


_define_operator(operator.add, "fadd")
_define_operator(operator.sub, "fsub")
_define_operator(operator.mul, "fmul")
_define_operator(operator.truediv, "fdiv")


def _define_pointer(element: Any) -> Any:
    @intrinsic
    def pointer(_: Any, address: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return builder.inttoptr(values[0], context.get_value_type(signature.return_type))

        return types.CPointer(element)(types.int64), emit

    return pointer


# Each turns an address into a pointer that can be indexed.
floats, longs, shorts, flags = map(_define_pointer, (types.float32, types.int64, types.int16, types.uint8))


@intrinsic
def shifted(_: Any, pointer: Any, offset: Any) -> Any:
    return pointer(pointer, types.int64), lambda context, builder, _, values: builder.gep(
        values[0], values[1:]
    )


def _define_scratch(element: Any) -> Any:
    @intrinsic(prefer_literal=True)
    def allocate(_: Any, count: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            return cgutils.alloca_once(builder, context.get_value_type(element), size=count.literal_value)

        return types.CPointer(element)(count), emit

    return allocate


# A constant number of floats, or of integers, on this thread's stack.
scratch, long_scratch = map(_define_scratch, (types.float32, types.int64))


@intrinsic(prefer_literal=True)
def load(_: Any, pointer: Any, offset: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _emit_widened(builder, builder.gep(values[0], [values[1]]), lanes.literal_value)

    return Vector(lanes.literal_value)(pointer, types.int64, lanes), emit


@intrinsic
def store(_: Any, pointer: Any, offset: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_store(builder, builder.gep(values[0], [values[1]]), values[2])

    return types.void(pointer, types.int64, vector), emit


@intrinsic
def get(_: Any, pointer: Any, offset: Any) -> Any:
    """One float, or from a pointer to shorts, one bfloat16."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.extract_element(_emit_widened(builder, builder.gep(values[0], values[1:]), 1), I32(0))

    return types.float32(pointer, types.int64), emit


@intrinsic
def put(_: Any, pointer: Any, offset: Any, value: Any) -> Any:
    """The reverse of `get`, for a value that the pointer's type holds exactly."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        value = values[2]
        if pointer.dtype != types.float32:
            value = builder.trunc(builder.lshr(builder.bitcast(value, I32), I32(16)), I16)
        builder.store(value, builder.gep(values[0], [values[1]]))

    return types.void(pointer, types.int64, types.float32), emit


@intrinsic
def rounded(_: Any, value: Any, narrow: Any) -> Any:
    """A float or a vector: as it is, or if `narrow`, rounded to bfloat16."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        if isinstance(value, Vector):
            return emit_rounded(builder, *values)
        single = emit_rounded(builder, emit_splat(builder, values[0], 1), values[1])
        return builder.extract_element(single, I32(0))

    return value(value, types.boolean), emit


@intrinsic(prefer_literal=True)
def splat(_: Any, value: Any, lanes: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit_splat(builder, values[0], lanes.literal_value)

    return Vector(lanes.literal_value)(types.float32, lanes), emit


@intrinsic
def fma(_: Any, left: Any, right: Any, addend: Any) -> Any:
    return left(left, left, left), lambda context, builder, signature, values: emit_fma(builder, *values)


def _define_reduction(combine: Callable[[Any, Any, Any], Any]) -> Any:
    @intrinsic
    def reduction(_: Any, vector: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            value = values[0]
            while half := value.type.count // 2:
                low, high = (emit_shuffle(builder, value, value, [*range(i, i + half)]) for i in (0, half))
                value = combine(builder, low, high)
            return builder.extract_element(value, I32(0))

        return types.float32(vector), emit

    return reduction


total = _define_reduction(lambda builder, left, right: builder.fadd(left, right))
largest = _define_reduction(_emit_max)


@intrinsic
def exp(_: Any, vector: Any) -> Any:
    """e^x to float32 rounding. Exactly 0 below -87, so a masked score has no weight; capped at e^88."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        (x,) = values
        integers = ir.VectorType(I32, vector.lanes)

        def constant(value: float) -> Any:
            return ir.Constant(x.type, [value] * vector.lanes)

        vanishes = builder.fcmp_ordered("<", x, constant(-87.0))
        x = builder.select(builder.fcmp_ordered(">", x, constant(88.0)), constant(88.0), x)
        # x = n ln 2 + r. Adding 1.5 * 2^23 rounds n into the low bits, where 127 more makes it an exponent.
        rounder = constant(1.5 * 2**23 + 127)
        rounded = emit_fma(builder, x, constant(1 / math.log(2)), rounder)
        n = builder.fsub(rounded, rounder)
        coarse = 355 / 512  # ln 2 to so few bits that n times it is exact
        r = emit_fma(builder, n, constant(-coarse), x)
        r = emit_fma(builder, n, constant(coarse - math.log(2)), r)
        series = constant(1 / math.factorial(7))
        for power in reversed(range(7)):
            series = emit_fma(builder, series, r, constant(1 / math.factorial(power)))
        exponent = builder.shl(builder.bitcast(rounded, integers), ir.Constant(integers, [23] * vector.lanes))
        return builder.select(
            vanishes, constant(0.0), builder.fmul(series, builder.bitcast(exponent, x.type))
        )

    return vector(vector), emit


@intrinsic
def eight_dots(_: Any, row: Any, matrix: Any, places: Any, stride: Any, steps: Any) -> Any:
    """The dot products of a row with a matrix's rows at eight `places`, over 8 * `steps` elements."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        row, matrix, places, stride, steps = values
        kind = ir.VectorType(F32, 8)
        cells = [cgutils.alloca_once_value(builder, ir.Constant(kind, None)) for _ in range(8)]
        indices = (builder.load(builder.gep(places, [I64(i)])) for i in range(8))
        starts = [builder.gep(matrix, [builder.mul(stride, index)]) for index in indices]
        with cgutils.for_range(builder, steps) as loop:
            offset = [builder.mul(loop.index, I64(8))]
            left = emit_load(builder, builder.gep(row, offset), kind)
            for cell, start in zip(cells, starts, strict=True):
                right = _emit_widened(builder, builder.gep(start, offset), 8)
                builder.store(emit_fma(builder, left, right, builder.load(cell)), cell)
        # Each level halves the number of vectors. Only the last crosses 128-bit halves, which is slow.
        sums = [builder.load(cell) for cell in cells]
        neighbours = [0, 2, 8, 10, 4, 6, 12, 14]
        for lanes, step in ((neighbours, 1), (neighbours, 1), ([0, 1, 2, 3, 8, 9, 10, 11], 4)):
            partners = [lane + step for lane in lanes]
            sums = [
                builder.fadd(emit_shuffle(builder, a, b, lanes), emit_shuffle(builder, a, b, partners))
                for a, b in zip(sums[::2], sums[1::2], strict=True)
            ]
        return sums[0]

    return Vector(8)(row, matrix, places, types.int64, types.int64), emit
