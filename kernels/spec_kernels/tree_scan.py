"""The gated delta rule and Mamba-2 over a tree, from one state for each request.

A token decays a head's state S [K, V] by exp(g), adds k uᵀ, and reads Sᵀq. In Mamba-2, u = βv. In the
delta rule, u = β(v - Sᵀk), with S already decayed. A pass leaves S alone and records (k, u, g) for each
node. That is all that a descendant needs, and all that `keep_scan` needs to advance S along a path.
"""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels.keep_scan import COLUMNS, advanced, decays_after, split
from spec_kernels.launch import at, cdiv, constant, jit, padded, run, tl, view
from spec_kernels.layout import Layout

EPSILON = 1e-6
_EPSILON = constant(EPSILON)
ROWS, KEYS = 16, 32


def twin(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    records: Tensor,
    layout: Layout,
    delta: bool,
    skip: Tensor | None = None,
    fold: int = 0,
) -> Tensor:
    """q, k [B, N, key heads, K]; v [B, N, H, V]; beta [B, N, H] -> [B, N, H, V], plus v times skip [H].

    g is [B, N, H], or [B, N, H, K] for a decay in each channel. `delta` normalises q and k, and scales q.
    state [slots, H, K, V] and records [slots, entries, H, K + V + (1 or K)] are contiguous float32.
    The first `fold` tokens of a chain go straight into the state, and the next one is entry 0.
    """
    _, new, total = layout.mask.shape
    q, k = q.float(), k.float()
    if delta:
        q, k = _unit(q) * q.shape[3] ** -0.5, _unit(k)
    q, k = (x[:, :, :, None].expand(-1, -1, -1, v.shape[2] // x.shape[2], -1).flatten(2, 3) for x in (q, k))
    inputs = [x.float().view(*v.shape[:3], -1).transpose(1, 2) for x in (q, k, v, g, beta)]
    chunk = 64 if inputs[3].shape[3] == 1 else 16  # Its cost is quadratic, and K times that for channels.

    matrix, outputs = state[layout.slots], []
    known = records[layout.slots, : total - new].transpose(1, 2)
    for begin in range(0, fold, chunk):
        rows = slice(begin, min(begin + chunk, fold))
        output, fresh = _nodes(
            [x[:, :, rows] for x in inputs], matrix, known, layout.mask[:, rows, rows], delta
        )
        matrix = advanced(matrix, fresh)
        outputs.append(output)
    if fold:
        state[layout.slots] = matrix
    for begin in range(fold, new, chunk):
        rows = slice(begin, min(begin + chunk, new))
        mask = layout.mask[:, rows, fold : total - new + rows.stop]
        output, fresh = _nodes([x[:, :, rows] for x in inputs], matrix, known, mask, delta)
        known = torch.cat([known, fresh], 2)
        outputs.append(output)
    records[layout.slots, total - new : total - fold] = known[:, :, total - new :].transpose(1, 2)

    result = torch.cat(outputs, 2).transpose(1, 2)
    if skip is not None:
        result = result + skip.float()[:, None] * v.float()
    return result.to(v.dtype).contiguous()


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + EPSILON).rsqrt()


def _nodes(
    inputs: list[Tensor], matrix: Tensor, known: Tensor, mask: Tensor, delta: bool
) -> tuple[Tensor, Tensor]:
    """The outputs and records of N nodes after `known` records, under mask [B, N, T]. Heads are axis 1."""
    q, k, v, g, beta = inputs
    old = known.shape[2]
    known = known.where(mask[:, None, :, :old].any(2)[..., None], 0)  # NaN would survive a weight of zero.
    old_k, old_u, old_g = split(known, matrix)
    keys, seen = torch.cat([old_k, k], 2), mask[:, None, :, :, None]
    from_state, from_node = decays_after(torch.cat([old_g, g], 2)[:, :, None].where(seen, 0))
    from_state, from_node = from_state[..., 0, :], from_node.where(seen, 0)

    def weights(x: Tensor) -> Tensor:
        """[B, H, N, T]: how much of each entry's u a row of x reads."""
        if g.shape[3] == 1:
            return (x @ keys.mT) * from_node[..., 0]
        return ((from_node * keys[:, :, None]) @ x[..., None])[..., 0]

    u = beta * v
    if delta:
        overlaps = beta * weights(k)
        u = u - (beta * from_state * k) @ matrix - overlaps[..., :old] @ old_u
        u = torch.linalg.solve_triangular(overlaps[..., old:], u, upper=False, unitriangular=True)
    return (from_state * q) @ matrix + weights(q) @ torch.cat([old_u, u], 2), torch.cat([k, u, g], 3)


@jit
def _tree_scan_kernel(
    qs: tl.tuple,
    ks: tl.tuple,
    vs: tl.tuple,
    skip: tl.tuple,
    state: tl.tuple,
    records: tl.tuple,
    out: tl.tuple,
    gs: tl.tensor,
    betas: tl.tensor,
    slots: tl.tensor,
    mask: tl.tensor,
    mask_b: tl.tensor,
    mask_n: tl.tensor,
    mask_t: tl.tensor,
    new: tl.tensor,
    old: tl.tensor,
    fold: tl.tensor,
    DELTA: tl.constexpr,
    GROUP: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    G: tl.constexpr,
    LANES: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """A program takes some columns of one head's state through the nodes, ROWS at a time.

    What a node reads is a sum over key channels. They are taken KEYS at a time, to fit the registers.
    """
    request, head = tl.program_id(0), tl.program_id(1)
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    slot, sight = tl.load(slots + request), (mask, mask_b, mask_n, mask_t)
    folded = (fold + ROWS - 1) // ROWS
    for block in range(folded + (new - fold + ROWS - 1) // ROWS):
        begin = tl.where(block < folded, block * ROWS, fold + (block - folded) * ROWS)
        end = tl.where(block < folded, fold, new)
        nodes = begin + down
        live, entries = nodes < end, old + nodes - fold
        token = (request * new + nodes).to(tl.int64) * tl.num_programs(1) + head
        q_rows, k_rows = at(qs, (request, nodes, head // GROUP)), at(ks, (request, nodes, head // GROUP))
        q_scale, k_scale = 1.0, 1.0
        if DELTA:
            every = tl.arange(0, LANES)[None, :]
            whole_q, whole_k = _read(q_rows, every, K, live), _read(k_rows, every, K, live)
            q_scale = tl.rsqrt((tl.sum(whole_q * whole_q, 1)[:, None] + _EPSILON) * K)
            k_scale = tl.rsqrt(tl.sum(whole_k * whole_k, 1)[:, None] + _EPSILON)
        v = _read(at(vs, (request, nodes, head)), columns, V, live)
        seen = tl.load(at(sight, (request, nodes, old + begin + across)), live & (across <= down), 0) != 0
        own_q, own_k = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS, ROWS), tl.float32)
        by_q, by_k = tl.zeros_like(v), tl.zeros_like(v)

        # From each node upwards: this block, the earlier entries from the last, and then the state.
        for start in range(0, K, KEYS):
            keys, decays = _channels(start, G, KEYS)
            q, k = _read(q_rows, keys, K, live) * q_scale, _read(k_rows, keys, K, live) * k_scale
            g = _read(gs + token * G, decays, G, live)
            for_q, for_k, decay = _weights(q, k, k, g, seen, tl.zeros_like(g), ROWS)
            own_q, own_k = own_q + for_q, own_k + for_k
            for stop in range(tl.where(block < folded, 0, old + begin - fold), 0, -ROWS):
                first = stop - ROWS
                there = live & (first + across >= 0)
                sees = tl.load(at(sight, (request, nodes, fold + first + across)), there, 0) != 0
                needed = tl.max(sees.to(tl.int32), 0)[:, None] > 0  # NaN would survive a weight of zero.
                known = at(records, (slot, first + down, head))
                old_k, old_g = _read(known, keys, K, needed), _read(known + K + V, decays, G, needed)
                for_q, for_k, decay = _weights(q, k, old_k, old_g, sees, decay, ROWS)
                old_u = _read(known + K, columns, V, needed)
                by_q, by_k = by_q + _product(for_q, old_u), by_k + _product(for_k, old_u)
            matrix = _read(at(state, (slot, head, tl.trans(keys))), columns, V, tl.trans(keys) < K)
            by_q += _product(q * tl.exp(decay), matrix)
            by_k += _product(k * tl.exp(decay), matrix)

        beta = tl.load(betas + token, live, 0.0).to(tl.float32)
        u = beta * v
        if DELTA:
            u -= beta * by_k
            for row in range(tl.minimum(end - begin, ROWS) - 1):  # forward substitution
                factors = tl.sum(tl.where((across == row) & (down > row), own_k, 0.0), 1)[:, None]
                u -= beta * factors * _row(u, row, ROWS)
        y = by_q + _product(own_q, u)
        if skip is not None:
            y += tl.load(at(skip, (head,))).to(tl.float32) * v
        tl.store(at(out, (request, nodes, head, columns)), y, live & (columns < V))

        tl.debug_barrier()  # Warps write here what others have read above, and will read for the next block.
        record = at(records, (slot, entries, head))
        tl.store(record + K + columns, u, live & (nodes >= fold) & (columns < V))
        for start in range(0, K, KEYS):
            keys, decays = _channels(start, G, KEYS)
            k, g = _read(k_rows, keys, K, live) * k_scale, _read(gs + token * G, decays, G, live)
            if block < folded:
                later = _product((across > down).to(tl.float32), g + tl.zeros_like(k))
                lines, inside = at(state, (slot, head, tl.trans(keys))), tl.trans(keys) < K
                matrix = tl.exp(tl.sum(g, 0))[:, None] * _read(lines, columns, V, inside)
                matrix += _product(tl.trans(k * tl.exp(later)), u)
                tl.store(lines + columns, matrix, inside & (columns < V))
            else:  # Every program of a head writes the same k and g, so that none waits for another.
                tl.store(record + keys, k, live & (keys < K))
                tl.store(record + K + V + decays, g, live & (decays < G))
        tl.debug_barrier()


@jit
def _channels(start: tl.tensor, G: tl.constexpr, KEYS: tl.constexpr) -> tl.tuple:
    """Some key channels, and the channels of g that decay them."""
    keys = start + tl.arange(0, KEYS)[None, :]
    return keys, tl.zeros((1, 1), tl.int32) if G == 1 else keys


@jit
def _read(rows: tl.tensor, lanes: tl.tensor, SIZE: tl.constexpr, live: tl.tensor) -> tl.tensor:
    return tl.load(rows + lanes, live & (lanes < SIZE), 0.0).to(tl.float32)


@jit
def _weights(
    q: tl.tensor,
    k: tl.tensor,
    keys: tl.tensor,
    g: tl.tensor,
    seen: tl.tensor,
    decay: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """How much of each of ROWS entries q and k read; and the log `decay` since the last, now with theirs."""
    down, across = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    if g.shape[1] == 1:
        passed = tl.where(seen, tl.trans(g), 0.0)
        left = tl.where(seen, tl.exp(decay + _product(passed, (down > across).to(tl.float32))), 0.0)
        for_q, for_k = left * _product(q, tl.trans(keys)), left * _product(k, tl.trans(keys))
        decay += tl.sum(passed, 1)[:, None]
    else:  # The decays are inside the products, which are therefore no matrix product.
        for_q, for_k = tl.zeros((ROWS, ROWS), tl.float32), tl.zeros((ROWS, ROWS), tl.float32)
        for entry in range(ROWS - 1, -1, -1):
            here, key = seen & (across == entry), tl.exp(decay) * _row(keys, entry, ROWS)
            for_q = tl.where(here, tl.sum(q * key, 1)[:, None], for_q)
            for_k = tl.where(here, tl.sum(k * key, 1)[:, None], for_k)
            decay += tl.where(tl.max(here.to(tl.int32), 1)[:, None] > 0, _row(g, entry, ROWS), 0.0)
    return for_q, for_k, decay


@jit
def _row(tile: tl.tensor, row: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.where(tl.arange(0, ROWS)[:, None] == row, tile, 0.0), 0)[None, :]


@jit
def _product(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    """Three TF32 products have about float32's precision. One would let the state drift."""
    return tl.dot(left, right, input_precision="tf32x3")


def launch(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    records: Tensor,
    layout: Layout,
    delta: bool,
    skip: Tensor | None = None,
    fold: int = 0,
) -> Tensor:
    (batch, new, total), (_, heads, keys, values) = layout.mask.shape, state.shape
    decays, out = records.shape[3] - keys - values, v.new_empty(v.shape)
    q, k, v = (x if x.stride(3) == 1 else x.contiguous() for x in (q, k, v))
    tensors = (None if x is None else view(x) for x in (q, k, v, skip, state, records, out))
    args = (*tensors, *(x.contiguous() for x in (g, beta, layout.slots)), *view(layout.mask))
    sizes = heads // q.shape[2], keys, values, decays, padded(keys), KEYS, COLUMNS, ROWS
    grid = batch, heads, cdiv(values, COLUMNS)
    run(_tree_scan_kernel, v.device, grid, *args, new, total - new, fold, delta, *sizes, num_stages=1)
    return out
