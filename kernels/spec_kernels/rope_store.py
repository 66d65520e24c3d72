"""Rotate queries and keys (half-split RoPE), and write keys and values to the cache."""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels.launch import at, cdiv, jit, padded, run, tl, view
from spec_kernels.layout import Layout


def store_kv(k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, layout: Layout) -> None:
    """Write k, v [B, N, Hkv, D] to the caches [slots, Hkv, S, D] at the layout's indices."""
    slots = layout.slots[:, None]
    k_cache[slots, :, layout.indices] = k.to(k_cache.dtype)
    v_cache[slots, :, layout.indices] = v.to(v_cache.dtype)


def twin(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    layout: Layout,
) -> Tensor:
    """q [B, N, Hq, D]; k, v [B, N, Hkv, D]; cos, sin [B, N, D] -> the rotated q."""

    def rotated(x: Tensor) -> Tensor:
        low, high = x.chunk(2, -1)
        return (x * cos[:, :, None] + torch.cat([-high, low], -1) * sin[:, :, None]).to(x.dtype)

    store_kv(rotated(k), v, k_cache, v_cache, layout)
    return rotated(q)


@jit
def rotated(
    x: tl.tuple, angles: tl.tuple, where: tl.tuple, D: tl.constexpr, LANES: tl.constexpr
) -> tl.tensor:
    """[rows, LANES]: the heads of x at `where`, which is (request, node [rows, 1], head)."""
    request, node, head = where
    lanes = tl.arange(0, LANES)[None, :]
    low, live = lanes < D // 2, lanes < D
    own = tl.load(at(x, (request, node, head, lanes)), live, 0.0)
    above = tl.load(at(x, (request, node, head, lanes + D // 2)), low, 0.0).to(tl.float32)
    below = tl.load(at(x, (request, node, head, lanes - D // 2)), live & ~low, 0.0).to(tl.float32)
    cos = tl.load(at(angles[0], (request, node, lanes)), live, 0.0).to(tl.float32)
    sin = tl.load(at(angles[1], (request, node, lanes)), live, 0.0).to(tl.float32)
    # The explicit fma makes every kernel that inlines this round alike.
    return tl.fma(own.to(tl.float32), cos, (below - above) * sin).to(own.dtype)


@jit
def store_entries(
    fresh: tl.tuple,
    caches: tl.tuple,
    where: tl.tuple,
    slot: tl.tensor,
    index: tl.tensor,
    live: tl.tensor,
    D: tl.constexpr,
    DV: tl.constexpr,
    LANES: tl.constexpr,
    V_LANES: tl.constexpr,
) -> None:
    """`fresh` is k, v and the angles. Their heads at `where` go to `index` of the slot's caches."""
    k, v, angles = fresh
    request, node, head = where
    lanes, v_lanes = tl.arange(0, LANES)[None, :], tl.arange(0, V_LANES)[None, :]
    tl.store(
        at(caches[0], (slot, head, index, lanes)), rotated(k, angles, where, D, LANES), live & (lanes < D)
    )
    values = tl.load(at(v, (request, node, head, v_lanes)), v_lanes < DV)
    tl.store(at(caches[1], (slot, head, index, v_lanes)), values, live & (v_lanes < DV))


@jit
def _rope_store_kernel(
    q: tl.tuple,
    fresh: tl.tuple,
    caches: tl.tuple,
    out: tl.tuple,
    slots: tl.tensor,
    lengths: tl.tensor,
    new: tl.tensor,
    total: tl.tensor,
    HQ: tl.constexpr,
    HKV: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """A row is one head of one node. The grid's last axis picks queries, or keys and values."""
    request = tl.program_id(1)
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    if tl.program_id(2) == 0:
        node, head, lanes = tl.minimum(rows // HQ, new - 1), rows % HQ, tl.arange(0, LANES)[None, :]
        queries = rotated(q, fresh[2], (request, node, head), D, LANES)
        tl.store(at(out, (request, node, head, lanes)), queries, (rows < new * HQ) & (lanes < D))
    elif tl.program_id(0) * ROWS < new * HKV:
        node, head = tl.minimum(rows // HKV, new - 1), rows % HKV
        slot, index = tl.load(slots + request), tl.load(lengths + request) + total - new + node
        store_entries(
            fresh, caches, (request, node, head), slot, index, rows < new * HKV, D, DV, LANES, LANES
        )


def operands(k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> tuple:
    """The kernels' argument `fresh`."""
    return view(k), view(v), tuple(view(part.expand(len(k), -1, -1)) for part in (cos, sin))


def launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    layout: Layout,
) -> Tensor:
    batch, new, heads, size = q.shape
    out = q.new_empty(q.shape)
    lanes = padded(max(size, v.shape[3]))
    rows = cdiv(2048, lanes)
    views = (view(q), operands(k, v, cos, sin), (view(k_cache), view(v_cache)), view(out))
    entries = (layout.slots.contiguous(), layout.lengths.contiguous(), new, layout.mask.shape[2])
    sizes = (heads, k.shape[2], size, v.shape[3], rows, lanes)
    run(_rope_store_kernel, q.device, (cdiv(new * heads, rows), batch, 2), *views, *entries, *sizes)
    return out
