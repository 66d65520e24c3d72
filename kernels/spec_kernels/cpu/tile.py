"""The matmul's inner loop, as LLVM IR: a few rows times a few strips, summed in registers.

It is one skeleton for every format. An output goes through the same steps whatever the tile, so a row's
result never depends on the rows beside it.
"""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from spec_kernels.cpu.formats import FORMATS, Float32, TileStep
from spec_kernels.cpu.routes import ROUTES, Route
from spec_kernels.cpu.vectors import F32, I8, I32, I64, emit_call, emit_load, emit_rounded

WIDE = 4  # strips in a tile of few rows. Others have two.
LINE = 64  # bytes

_BYTES = I8.as_pointer()


def _at(builder: Any, address: Any, index: Any, size: int) -> Any:
    return builder.gep(address, [builder.mul(index, I64(size))])


def prefetching(form: Float32, route: Route, strips: int) -> tuple[int, int]:
    """Each strip's lead, and the level of the cache. One row of floats is slower with the far one."""
    busy = strips < WIDE or form.header_bytes
    return (route.far_lead // strips, 2) if busy and route.far_lead else (route.lead // strips, 1)


def most_wide_rows(form: Float32, route: Route) -> int:
    """The most rows in a tile of WIDE strips, which reads more streams of weights at once."""
    float_inputs = form.input_bytes == 4 * form.depth
    return max(form.wide_rows, route.wide_rows if float_inputs else 0)


def emit_tile(
    builder: Any, form: Float32, route: Route, rows: int, strips: int, out: Any, values: list[Any]
) -> None:
    """`rows` counts the format's heights. `values` are the true count, and `tile`'s addresses and sizes."""
    count = I64(rows) if form.height == 1 else values[0]
    x, weights, ahead = (builder.inttoptr(value, _BYTES) for value in values[1:4])
    pace, steps, shift, gap = values[4:]
    size, header = route.lanes * form.weight_bytes, route.lanes * form.header_bytes
    sums, (_, level) = form.start(builder, route.lanes, rows, strips), prefetching(form, route, strips)

    def in_strips(start: Any, offset: Any) -> list[Any]:
        return [builder.gep(_at(builder, start, gap, strip), [offset]) for strip in range(strips)]

    with cgutils.for_range(builder, steps) as loop:
        group = builder.lshr(loop.index, shift)
        headers = builder.mul(group, I64(header))
        start = builder.add(builder.mul(builder.shl(group, shift), I64(size)), headers)
        offset = builder.add(builder.mul(loop.index, I64(size)), builder.add(headers, I64(header)))
        later = in_strips(ahead, builder.mul(builder.udiv(offset, I64(LINE)), pace))
        for address, line in product(later, range(-(-(size + header) // LINE))):
            hint = _at(builder, address, pace, line), I32(0), I32(4 - level), I32(1)
            emit_call(builder, "llvm.prefetch.p0", ir.VoidType(), *hint)
        first = _at(builder, x, builder.mul(loop.index, count), form.input_bytes)
        inputs = [_at(builder, first, I64(row * form.height), form.input_bytes) for row in range(rows)]
        form.multiply(
            TileStep(builder, route, in_strips(weights, offset), in_strips(weights, start), inputs, sums)
        )
    form.finish(builder, route.lanes, sums, out)


@intrinsic(prefer_literal=True)
def tile(_: Any, form: Any, route: Any, out: Any, shape: Any, addresses: Any, sizes: Any) -> Any:
    """Multiplies inputs [steps, rows] by strips that lie `gap` bytes apart, into out [rows, strips, lanes].

    form, route: constant names. shape: (rows, strips). addresses: (inputs, weights, ahead).
    sizes: (pace, steps, shift, gap), where a header comes before every 2^shift steps.
    For each line that it reads, it prefetches `pace` bytes further on from `ahead`, which may be any address.
    """
    chosen = FORMATS[form.literal_value], ROUTES[route.literal_value]
    height, most = chosen[0].height, {2: chosen[0].max_rows, WIDE: most_wide_rows(*chosen)}
    tiles = [(rows + 1, strips) for strips in most for rows in range(most[strips] // height)]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        shape, addresses, sizes = (cgutils.unpack_tuple(builder, value) for value in values[3:])
        done = builder.append_basic_block()
        heights = builder.udiv(builder.add(shape[0], I64(height - 1)), I64(height))
        switch = builder.switch(builder.add(builder.mul(heights, I64(8)), shape[1]), done)
        for rows, strips in tiles:
            block = builder.append_basic_block()
            switch.add_case(I64(rows * 8 + strips), block)
            builder.position_at_end(block)
            emit_tile(builder, *chosen, rows, strips, values[2], [shape[0], *addresses, *sizes])
            builder.branch(done)
        builder.position_at_end(done)

    return types.void(form, route, out, *(types.UniTuple(types.int64, count) for count in (2, 3, 4))), emit


@intrinsic(prefer_literal=True)
def encode(_: Any, form: Any, source: Any, target: Any, narrow: Any) -> Any:
    """One step of a row, from an address of floats to one in a tile's inputs. `narrow` rounds them first."""
    chosen = FORMATS[form.literal_value]

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        source, target = (builder.inttoptr(value, _BYTES) for value in values[1:3])
        inputs = emit_load(builder, source, ir.VectorType(F32, chosen.depth))
        chosen.encode(builder, emit_rounded(builder, inputs, values[3]), target)

    return types.void(form, types.int64, types.int64, types.boolean), emit
