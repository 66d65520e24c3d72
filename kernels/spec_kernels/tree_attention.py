"""Attention of a pass's new entries over each request's prefix and their own ancestors."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from spec_kernels import rope_store, splits
from spec_kernels.launch import at, cdiv, constant, jit, padded, run, tl, view
from spec_kernels.layout import Layout

_LOG2_E = constant(math.log2(math.e))
# The longest pass whose attention also does the RoPE. Each tile repeats that work, so a prompt can't.
SHORT_PASS = 16
_SHORT_PASS = constant(SHORT_PASS)


def twin(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q [B, N, Hq, D]; caches [slots, Hkv, S, D or Dv], new entries stored; sinks [Hq] -> [B, N, Hq, Dv]."""
    visible = layout.visible(window)[:, None]
    k, v = (cache[:, :, : visible.shape[3]].index_select(0, layout.slots) for cache in (k_cache, v_cache))
    batch, new, heads, size = q.shape
    # A KV head's queries become rows: under a mask, PyTorch's fast GPU kernel takes no grouped heads.
    grouped = q.transpose(1, 2).reshape(batch, k.shape[1], -1, size)
    if softcap is None and sinks is None:
        mask = visible.repeat(1, 1, heads // k.shape[1], 1)
        out = scaled_dot_product_attention(grouped, k, v, mask, scale=scale)
        return out.reshape(batch, heads, new, -1).transpose(1, 2).contiguous()
    scores = (grouped.float() @ k.float().mT * scale).view(batch, heads, new, -1)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks.float()[:, None, None].expand(batch, -1, new, 1)], 3)
    weights = scores.softmax(3)[..., : k.shape[2]]
    out = weights.reshape(batch, k.shape[1], -1, k.shape[2]) @ v.float()
    return out.view(batch, heads, new, -1).transpose(1, 2).to(q.dtype).contiguous()


@jit
def _attend(
    state: tl.tuple,
    queries: tl.tensor,
    caches: tl.tuple,
    entries: tl.tuple,
    stored: tl.tensor,
    seen: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    D: tl.constexpr,
    DV: tl.constexpr,
) -> tl.tuple:
    """Fold a block of keys into a running softmax, whose scores are in base 2."""
    peak, mass, summed = state
    slot, head, index = entries
    lanes = tl.arange(0, queries.shape[1])[None, :]
    keys = tl.load(at(caches[0], (slot, head, index[:, None], lanes)), stored[:, None] & (lanes < D), 0.0)
    scores = tl.dot(queries, tl.trans(keys), input_precision="ieee")
    if softcap is None:
        scores *= scale * _LOG2_E
    else:
        scores = _tanh(scores * (scale / softcap)) * (softcap * _LOG2_E)
    scores = tl.where(seen, scores, -float("inf"))
    new_peak = tl.maximum(peak, tl.max(scores, 1))
    weights = tl.exp2(scores - new_peak[:, None])
    decay = tl.exp2(peak - new_peak)
    v_lanes = tl.arange(0, summed.shape[1])[None, :]
    values = tl.load(
        at(caches[1], (slot, head, index[:, None], v_lanes)), stored[:, None] & (v_lanes < DV), 0.0
    )
    summed = tl.dot(weights.to(values.dtype), values, summed * decay[:, None], input_precision="ieee")
    return new_peak, mass * decay + tl.sum(weights, 1), summed


@jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """The interpreter has none. Near zero the exponential form cancels, and a cap would magnify that."""
    square = x * x
    series = x * (1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))))
    return tl.where(square < 0.09, series, 1 - 2 / (tl.exp(2 * x) + 1))


@jit
def _attention_kernel(
    q: tl.tuple,
    fresh: tl.tuple,
    caches: tl.tuple,
    results: tl.tuple,
    rotates: tl.tensor,
    slots: tl.tensor,
    lengths: tl.tensor,
    mask: tl.tensor,
    mask_b: tl.tensor,
    mask_n: tl.tensor,
    mask_t: tl.tensor,
    depths: tl.tensor,
    depths_b: tl.tensor,
    depths_t: tl.tensor,
    new: tl.tensor,
    total: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    softcap: tl.tensor,
    sinks: tl.tensor,
    HKV: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    DV: tl.constexpr,
    LANES: tl.constexpr,
    V_LANES: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    """A row is a query head of a node. A tile's rows share a KV head, so its keys are read once for all."""
    split, request, kv_head = tl.program_id(1), tl.program_id(2) // HKV, tl.program_id(2) % HKV
    rows = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    live = rows < new * GROUP
    node, head = tl.minimum(rows // GROUP, new - 1), kv_head * GROUP + rows % GROUP
    lanes = tl.arange(0, LANES)[None, :]
    queries = tl.load(at(q, (request, node[:, None], head[:, None], lanes)), lanes < D, 0.0)
    slot, length = tl.load(slots + request), tl.load(lengths + request).to(tl.int32)
    depths += request * depths_b
    start = 0
    if window is not None:
        # Each row's earliest visible position. In the prefix, a position is an index.
        horizon = length + tl.load(depths + (total - new + node) * depths_t).to(tl.int32) - window + 1
        start = tl.minimum(tl.maximum(tl.min(horizon, 0), 0), length)

    # The blocks of the live prefix, and then the tree's, are shared out evenly among the splits.
    in_prefix = tl.cdiv(length - start, KEYS)
    blocks = in_prefix + tl.cdiv(total, KEYS)
    first, last = split * blocks // tl.num_programs(1), (split + 1) * blocks // tl.num_programs(1)

    if fresh is not None:  # noqa: SIM102 (this test is made when compiling, and the next when running)
        if rotates != 0:
            queries = rope_store.rotated(q, fresh[2], (request, node[:, None], head[:, None]), D, LANES)
            if last > in_prefix:
                # Each program that reads new entries stores them first, all alike, so none has to wait.
                each = tl.arange(0, _SHORT_PASS)[:, None]
                where, place = (request, tl.minimum(each, new - 1), kv_head), length + total - new + each
                rope_store.store_entries(fresh, caches, where, slot, place, each < new, D, DV, LANES, V_LANES)
            tl.debug_barrier()

    peak = tl.full([ROWS], splits.FLOOR, tl.float32)
    mass = tl.zeros([ROWS], tl.float32)
    summed = tl.zeros([ROWS, V_LANES], tl.float32)
    if sinks is not None:
        sink = tl.where(split == 0, tl.load(sinks + head).to(tl.float32) * _LOG2_E, -float("inf"))
        peak = tl.maximum(peak, sink)
        mass = tl.exp2(sink - peak)

    for block in range(first, tl.minimum(last, in_prefix)):
        index = start + block * KEYS + tl.arange(0, KEYS)
        seen = index[None, :] < length
        if window is not None:
            seen = seen & (index[None, :] >= horizon[:, None])
        peak, mass, summed = _attend(
            (peak, mass, summed),
            queries,
            caches,
            (slot, kv_head, index),
            index < length,
            seen,
            scale,
            softcap,
            D,
            DV,
        )

    for block in range(tl.maximum(first, in_prefix), last):
        entry = (block - in_prefix) * KEYS + tl.arange(0, KEYS)
        stored = entry < total
        cells = at((mask, mask_b, mask_n, mask_t), (request, node[:, None], entry[None, :]))
        allowed = tl.load(cells, stored[None, :], 0) != 0
        if window is not None:
            position = length + tl.load(depths + entry * depths_t, stored, 0).to(tl.int32)
            allowed = allowed & (position[None, :] >= horizon[:, None])
        if tl.max(allowed.to(tl.int32)) > 0:  # skips the upper half of a prompt chunk
            entries = (slot, kv_head, length + entry)
            peak, mass, summed = _attend(
                (peak, mass, summed), queries, caches, entries, stored, allowed, scale, softcap, D, DV
            )

    splits.store(results, ((request * new + node) * HKV * GROUP + head), live, peak, mass, summed, DV)


def launch(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    fresh: tuple[Tensor, ...] = (),
) -> Tensor:
    """With `fresh`, which is k, v, cos and sin, it does the work of `rope_store` first."""
    batch, new, heads, size = q.shape
    if fresh and new > SHORT_PASS:
        k, v, cos, sin = fresh
        q = rope_store.launch(q, k, v, cos, sin, k_cache, v_cache, layout)
    kv_heads, v_size, total = k_cache.shape[1], v_cache.shape[3], layout.mask.shape[2]
    group = heads // kv_heads
    lanes, v_lanes = max(padded(size), 16), max(padded(v_size), 16)
    # Two tile heights only, so that a warm-up meets every variant. Float32 has no tensor cores to fill.
    half = q.element_size() == 2
    rows = 16 if new * group <= 16 else 64 if half else 32
    keys = min(64, max(16, 16384 // (max(lanes, v_lanes) * q.element_size())))
    tiles = cdiv(new * group, rows)
    reach = total + (layout.bound if window is None else min(layout.bound, window))
    count = splits.choose(q.device, tiles * batch * kv_heads, cdiv(reach, keys))
    out = q.new_empty(batch, new, heads, v_size)
    results = splits.buffers(out, count)
    run(
        _attention_kernel,
        q.device,
        (tiles, count, batch * kv_heads),
        *(view(q), rope_store.operands(*fresh) if fresh else None, (view(k_cache), view(v_cache))),
        *(results, int(new <= SHORT_PASS)),
        *(layout.slots.contiguous(), layout.lengths.contiguous(), *view(layout.mask), *view(layout.depths)),
        *(
            new,
            total,
            float(scale),
            window,
            softcap and float(softcap),
            sinks if sinks is None else sinks.contiguous(),
        ),
        *(kv_heads, group, size, v_size, lanes, v_lanes, rows, keys),
        num_warps=8 if rows * v_lanes > 8192 or not half else 4,
        num_stages=3 if half and max(lanes, v_lanes) <= 128 else 2,
    )
    splits.combine(results)
    return out
