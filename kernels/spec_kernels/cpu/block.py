"""A whole Llama-style decoder block in one launch. Between ten small kernels, Python would take a small
model as long as its weights do."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from spec_kernels.cpu.attention import attend, option_words
from spec_kernels.cpu.formats import UNROLL
from spec_kernels.cpu.launch import to_bits
from spec_kernels.cpu.matmul import PackedMatrix
from spec_kernels.cpu.operands import cache_words, check, dense, layout_words, require, widened
from spec_kernels.cpu.pointwise import apply_gate, normalise
from spec_kernels.cpu.rope import rotate_and_store
from spec_kernels.cpu.sequence import in_sequence
from spec_kernels.layout import Layout


class Norm(NamedTuple):
    weight: Tensor
    eps: float

    def stage(self, source: int, target: int, rows: int, stride: int, parts: int = 1) -> tuple[int, ...]:
        weight = self.weight
        return normalise.stage(
            source, target, rows, stride, parts, weight.data_ptr(), weight.shape[0], to_bits(self.eps)
        )


class Operands(NamedTuple):
    """What the blocks of one pass share, checked. Keep it alive until they have run."""

    layout: tuple[int, ...]
    cos: Tensor
    sin: Tensor
    workspace: Tensor


@dataclass(frozen=True, eq=False)
class Block:
    """x + attention(norm(x)), and then x + mlp(norm(x)). It equals the separate kernels bit for bit.

    With narrow matrices it takes and gives bfloat16. What lies between its stages is float32 all the same.
    """

    attention_norm: Norm
    qkv: PackedMatrix
    q_norm: Norm | None  # over each head
    k_norm: Norm | None
    output: PackedMatrix
    mlp_norm: Norm
    gate_up: PackedMatrix
    down: PackedMatrix
    head_size: int
    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None

    def __post_init__(self) -> None:
        hidden, size, queries = self.qkv.inputs, self.head_size, self.output.inputs
        norms = (
            (self.attention_norm, hidden),
            (self.mlp_norm, hidden),
            (self.q_norm, size),
            (self.k_norm, size),
        )
        for norm, width in norms:
            fits = norm is None or (check(norm.weight).shape == (width,) and norm.weight.is_contiguous())
            require(fits, "norms as wide as their inputs")
        require(
            hidden == self.output.outputs == self.gate_up.inputs == self.down.outputs
            and self.gate_up.outputs == 2 * self.down.inputs,
            "matrices that feed one another",
        )
        require(
            hidden % UNROLL == queries % UNROLL == self.down.inputs % UNROLL == 0, "widths with no padding"
        )
        require(len({matrix.narrow for matrix in self._matrices}) == 1, "matrices of one dtype")
        keys, odd = divmod(self.qkv.outputs - queries, 2)
        require(
            keys > 0 and odd == size % 2 == keys % size == queries % keys == 0, "whole heads of even size"
        )

    def __call__(
        self, x: Tensor, cos: Tensor, sin: Tensor, k_cache: Tensor, v_cache: Tensor, layout: Layout
    ) -> Tensor:
        """x [B, N, hidden size]; cos, sin [B, N, D]. Stores the new keys and values."""
        x, operands = dense(widened(x)), self.operands(x, cos, sin, layout)
        out = x.new_empty(x.shape)
        stages = self.stages(x.data_ptr(), out.data_ptr(), operands, self.cache(k_cache, v_cache))
        in_sequence(self.work(x), *stages, 0)
        return out.to(self.dtype)

    @property
    def dtype(self) -> torch.dtype:
        return torch.bfloat16 if self.qkv.narrow else torch.float32

    @property
    def _matrices(self) -> tuple[PackedMatrix, ...]:
        return self.qkv, self.output, self.gate_up, self.down

    @property
    def sizes(self) -> tuple[int, ...]:
        """Blocks that agree in these differ only in their weights and options."""
        widths = self.qkv.inputs, self.qkv.outputs, self.output.inputs, self.down.inputs
        return *widths, self.head_size, self.q_norm is None, self.k_norm is None, self.qkv.narrow

    def work(self, x: Tensor) -> int:
        return x.numel() * (self.qkv.outputs + 3 * self.down.inputs)

    def cache(self, k_cache: Tensor, v_cache: Tensor) -> tuple[int, ...]:
        heads = (self.qkv.outputs - self.output.inputs) // (2 * self.head_size)
        fits = k_cache.shape == v_cache.shape and k_cache.shape[1::2] == (heads, self.head_size)
        require(fits, "caches of the block's heads")
        return cache_words(check(k_cache, self.dtype), v_cache)

    def operands(self, x: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Operands:
        places = layout_words(layout)
        batch, new = places[:2]
        hidden = self.qkv.inputs
        check(x, self.dtype)
        require(x.numel() > 0 and x.shape == (batch, new, hidden), "x [B, N, H] to match the layout")
        require(cos.shape == sin.shape == (batch, new, self.head_size), "cos and sin [B, N, D]")
        # The attention half and the MLP half take turns in the workspace.
        width = hidden + max(self.qkv.outputs + 2 * self.output.inputs, 3 * self.down.inputs)
        workspace = x.new_empty(batch * new * width, dtype=torch.float32)
        return Operands(places, dense(widened(cos)), dense(widened(sin)), workspace)

    def stages(self, source: int, out: int, operands: Operands, cache: tuple[int, ...]) -> tuple[int, ...]:
        """The arguments of `in_sequence` that take the state at address `source` to address `out`."""
        layout, cos, sin, workspace = operands
        new, rows, places = layout[1], layout[0] * layout[1], (*layout, *cache)
        hidden, size, inner = self.qkv.inputs, self.head_size, self.down.inputs
        queries, projected = self.output.inputs, self.qkv.outputs
        keys = (projected - queries) // 2
        heads, kv_heads = queries // size, keys // size

        normed = workspace.data_ptr()
        q = gate_up = normed + 4 * rows * hidden
        k, v = q + 4 * queries, q + 4 * (queries + keys)
        rotated = q + 4 * rows * projected
        mixed = rotated + 4 * rows * queries
        gated = gate_up + 8 * rows * inner
        strides = new * projected, projected, size
        angles = cos.data_ptr(), new * size, size, sin.data_ptr(), new * size, size
        options = option_words(heads, self.scale, self.window, self.softcap, self.sinks)
        return (
            *self.attention_norm.stage(source, normed, rows, hidden),
            *self.qkv.stage(normed, q, rows),
            *(self.q_norm.stage(q, q, rows, projected, heads) if self.q_norm else ()),
            *(self.k_norm.stage(k, k, rows, projected, kv_heads) if self.k_norm else ()),
            *rotate_and_store.stage(*places, q, *strides, k, *strides, v, *strides, *angles, rotated, heads),
            *attend.stage(*places, rotated, new * queries, queries, size, mixed, *options),
            *self.output.stage(mixed, out, rows, residual=source),
            *self.mlp_norm.stage(out, normed, rows, hidden),
            *self.gate_up.stage(normed, gate_up, rows),
            *apply_gate.stage(gate_up, gated, rows, inner),
            *self.down.stage(gated, out, rows, residual=out),
        )
