"""A float32 matmul over weights in any format, fast from one row to a whole prompt."""

import warnings
from collections.abc import Sequence
from copy import copy
from functools import cache
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from spec_kernels import quantised
from spec_kernels.cpu import routes
from spec_kernels.cpu.formats import FORMATS
from spec_kernels.cpu.launch import Task, arguments, claim
from spec_kernels.cpu.operands import dense, require
from spec_kernels.cpu.panels import allocate, narrowest, pack, to_words
from spec_kernels.cpu.routes import ROUTES
from spec_kernels.cpu.tile import LINE, WIDE, encode, most_wide_rows, prefetching, tile
from spec_kernels.cpu.vectors import floats, load, rounded, scratch, store

_ITEMS_PER_THREAD = 2  # few, because a stream of weights takes a while to reach full speed
_ONE_GROUP = 62


@cache
def multiplier(form: str, route: str) -> Task:
    """The task for a format on a route. Its closure holds only names and numbers, so Numba can cache it."""
    kind, lanes = FORMATS[form], ROUTES[route].lanes
    (lead, _), (wide_lead, _) = (prefetching(kind, ROUTES[route], strips) for strips in (2, WIDE))
    step_depth, input_bytes, spare = kind.depth, kind.input_bytes, kind.height * kind.input_bytes
    max_rows, block_rows = kind.max_rows, kind.block_tiles * kind.max_rows
    wide_rows = most_wide_rows(kind, ROUTES[route])
    cells = max(2 * max_rows, WIDE * wide_rows) * lanes

    def multiply(words: Any) -> None:
        out, residual, bias, outputs, depth, weights, strip_bytes, shift, x, rows, threads = arguments(
            words, 0, 11
        )
        narrow, steps = arguments(words, 11, 1)[0] != 0, depth // step_depth
        strips, near = (WIDE, wide_lead) if rows <= wide_rows else (2, lead)
        units = -(-outputs // (strips * lanes))
        items, blocks = min(units, threads * _ITEMS_PER_THREAD), -(-rows // block_rows)
        # Each thread encodes the inputs for itself, which costs less than waiting for another to do so.
        inputs, encoded = np.empty(-(-rows // blocks) * steps * input_bytes + spare + LINE, np.uint8), -1
        sums = scratch(cells)
        while True:
            item = claim(words)
            if item >= items * blocks:
                return
            block, part = item // items, item % items
            top = rows * block // blocks
            height = rows * (block + 1) // blocks - top
            tiles = -(-height // max_rows)
            # A tile takes its strips `gap` apart, so that each is the head of one long stream.
            first = units * part // items
            gap = units * (part + 1) // items - first
            sizes = (-(-LINE // tiles), steps, shift, gap * strip_bytes)
            for strip in range(first * strips, first * strips + gap):
                source = weights + strip * strip_bytes
                for index in range(tiles):
                    start = height * index // tiles
                    count = height * (index + 1) // tiles - start
                    own = ((np.int64(inputs.ctypes.data) + LINE - 1) & -LINE) + start * steps * input_bytes
                    for r in range(count if block != encoded else 0):
                        row = x + 4 * (top + start + r) * depth
                        for i in range(steps):
                            encode(
                                form, row + 4 * i * step_depth, own + (i * count + r) * input_bytes, narrow
                            )
                    # Tiles that share a strip each fetch a part of the next, so memory is never idle.
                    ahead = near if tiles == 1 else strip_bytes + strip_bytes * index // tiles
                    tile(form, route, sums, (count, strips), (own, source, source + ahead), sizes)
                    for cell in range(count * strips):
                        column = (strip + cell % strips * gap) * lanes
                        place = (top + start + cell // strips) * outputs + column
                        if column + lanes <= outputs:
                            vector = load(sums, cell * lanes, lanes)
                            if bias:
                                vector = vector + load(floats(bias), column, lanes)
                            if residual:
                                vector = rounded(vector, narrow) + load(floats(residual), place, lanes)
                            store(floats(out), place, rounded(vector, narrow))
                        else:
                            for i in range(outputs - column):
                                value = sums[cell * lanes + i]
                                if bias:
                                    value += floats(bias)[column + i]
                                if residual:
                                    value = rounded(value, narrow) + floats(residual)[place + i]
                                floats(out)[place + i] = rounded(value, narrow)
                encoded = block

    multiply.__qualname__ = f"multiply_{form}_{route}"  # Cached functions of one name would share a symbol.
    return Task(multiply)


class PackedMatrix:
    """A weight [N, K] and its bias. Calling it on float32 x [..., K] gives `F.linear`'s result [..., N].

    quantize: int8 or int4, which also round the inputs. Without it, every weight is kept exactly.
    narrow: rounds inputs and outputs to bfloat16, as a layer of that dtype does.
    route: one of ROUTES that this CPU can run. By default, the fastest that agrees with `twin`.
    """

    device = torch.device("cpu")

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        *,
        quantize: str | None = None,
        narrow: bool = False,
        route: str | None = None,
    ) -> None:
        require(weight.dim() == 2 and weight.numel() > 0 and weight.is_cpu, "a weight [N, K] on the CPU")
        require(bias is None or (bias.shape == weight.shape[:1] and bias.is_cpu), "a bias [N] on the CPU")
        require(quantize in (None, *quantised.SCHEMES), "int8, int4 or no quantisation")
        require(not quantize or quantised.fits(weight.shape[1]), "whole groups of inputs to quantise")
        require(route in (None, *routes.available()), "a route that this CPU has")
        self.outputs, self.inputs = weight.shape
        self.quantize, self.narrow = quantize, narrow
        self.format = quantize or narrowest(weight)
        self.route = route or checked_route(self.format, narrow)
        if narrow and self.format == "bfloat16":
            unpadded = (name for name in ROUTES[self.route].narrow if self.inputs % FORMATS[name].depth == 0)
            self.format = next(unpadded, self.format)
        form, lanes = FORMATS[self.format], ROUTES[self.route].lanes
        self.strips = pack(to_words(weight.detach(), form, lanes), self.outputs, lanes)
        self.bias = None if bias is None else bias.detach().float().contiguous()
        self._depth = self.inputs + -self.inputs % form.depth
        group = form.group(self._depth)
        self._shift = _ONE_GROUP if group == self._depth else (group // form.depth).bit_length() - 1

    @property
    def nbytes(self) -> int:
        return self.strips.nbytes

    def __call__(self, x: Tensor) -> Tensor:
        x = dense(x)
        *leading, depth = x.shape
        require(depth == self.inputs, "an input as wide as the weight")
        out = x.new_empty((*leading, self.outputs))
        if depth != self._depth:
            x = F.pad(x, (0, self._depth - depth)).contiguous()
        if size := x.numel():
            words = self.words(x.data_ptr(), out.data_ptr(), size // self._depth)
            multiplier(self.format, self.route)(size * self.outputs, *words)
        return out

    def twin(self, x: Tensor) -> Tensor:
        """The same product in PyTorch, summed in float64."""
        x = x.bfloat16() if self.narrow else x
        x = quantised.round_inputs(x) if self.quantize else x
        out = F.linear(x.double(), self.unpack().double(), None if self.bias is None else self.bias.double())
        return (out.bfloat16() if self.narrow else out).float()

    def stage(self, x: int, out: int, rows: int, residual: int = 0) -> tuple[int, ...]:
        """The product as arguments of `in_sequence`."""
        return multiplier(self.format, self.route).stage(*self.words(x, out, rows, residual))

    def words(self, x: int, out: int, rows: int, residual: int = 0) -> tuple[int, ...]:
        """The arguments of its task, for addresses of x [rows, K], and of out and a residual [rows, N].

        K is rounded up to a multiple of UNROLL.
        """
        bias, strips = 0 if self.bias is None else self.bias.data_ptr(), self.strips
        weights = self._depth, strips.data_ptr(), strips.stride(0) * strips.itemsize, self._shift
        return out, residual, bias, self.outputs, *weights, x, rows, torch.get_num_threads(), self.narrow

    @classmethod
    def join(cls, parts: Sequence["PackedMatrix"]) -> "PackedMatrix":
        """One matrix with the outputs of all, in order. Either all have a bias or none has."""
        require(len({part.inputs for part in parts}) == 1, "parts with inputs of one width")
        require(len({(part.quantize, part.narrow) for part in parts}) == 1, "parts that round alike")
        biases = [part.bias for part in parts if part.bias is not None]
        require(len(biases) in (0, len(parts)), "a bias on every part or on none")
        joined, bias = copy(parts[0]), torch.cat(biases) if biases else None
        if not joined.quantize and len({part.format for part in parts}) > 1:
            return cls(torch.cat([part.unpack().float() for part in parts]), bias, narrow=joined.narrow)
        joined.outputs, joined.bias = sum(part.outputs for part in parts), bias
        _, width, lanes = joined.strips.shape
        if any(part.outputs % lanes or part.route != joined.route for part in parts):
            joined.strips = pack([torch.cat([part._rows(None) for part in parts])], joined.outputs, lanes)
        else:
            joined.strips = allocate(joined.outputs, width, lanes, joined.strips.dtype)
            whole = [part.strips[: part.outputs // lanes] for part in parts]
            torch.cat(whole, out=joined.strips[: joined.outputs // lanes])
        return joined

    def unpack(self, rows: Tensor | None = None) -> Tensor:
        """The weight [N, K], or the given rows of it, in the dtype in which it is kept or else float32."""
        if rows is not None and rows.numel() and not 0 <= rows.min() <= rows.max() < self.outputs:
            raise IndexError(f"A row lies outside a weight of {self.outputs} rows.")
        weight = FORMATS[self.format].from_words(self._rows(rows), self.inputs)[:, : self.inputs]
        return weight.contiguous().view(*((self.outputs,) if rows is None else rows.shape), self.inputs)

    def _rows(self, rows: Tensor | None) -> Tensor:
        by_output, lanes = self.strips.mT, self.strips.shape[2]
        if rows is None:
            return by_output.flatten(0, 1)[: self.outputs].contiguous()
        return by_output[rows.flatten() // lanes, rows.flatten() % lanes].contiguous()


@cache
def checked_route(form: str, narrow: bool) -> str:
    """The fastest route whose every tile agrees with the twin. Not all have run on a real CPU."""
    generator = torch.Generator().manual_seed(0)
    weight, x = (torch.randn(count, 128, generator=generator, dtype=torch.float32) for count in (70, 20))
    quantize = form if form in quantised.SCHEMES else None
    for route in routes.available():
        matrix = PackedMatrix(weight.to(FORMATS[form].dtype), quantize=quantize, narrow=narrow, route=route)
        expected = matrix.twin(x)
        found = [matrix(x[:rows]) for rows in (*range(1, 7), len(x))]
        if all(torch.allclose(each, expected[: len(each)], 2**-7 * narrow, 1e-3) for each in found):
            return route
        warnings.warn(
            f"The {route} matmul for {form} differs from its twin, so it is not used.", stacklevel=2
        )
    raise RuntimeError(f"No matmul for {form} agrees with its twin on this CPU.")
