"""A short causal convolution over a tree: each node's window is its ancestors, and then the state."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from spec_kernels.launch import at, cdiv, jit, padded, run, tl, view
from spec_kernels.layout import Layout

ROWS, LANES = 16, 64


def twin(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    records: Tensor,
    layout: Layout,
    silu: bool,
    fold: int = 0,
) -> Tensor:
    """x [B, N, C]; weight [C, W]; bias [C] -> [B, N, C]. Each node's input is its record.

    state [slots, W - 1, C] holds the last committed inputs, oldest first; records [slots, entries, C].
    The first `fold` tokens of a chain go straight into the state, and the next one is entry 0.
    """
    batch, new, total = layout.mask.shape
    slots, width = layout.slots, weight.shape[1]
    inputs = torch.cat([state[slots], records[slots, : total - new], x], 1)
    records[slots, total - new : total - fold] = x[:, fold:]
    if fold:
        state[slots] = inputs[:, fold : fold + width - 1]
        taps = [inputs[:, tap : tap + new] for tap in range(width)]
    else:
        taps = [*inputs[torch.arange(batch, device=x.device)[:, None], _windows(layout, width)]]
    y = (torch.stack(taps).float() * weight.T[:, None, None].float()).sum(0)
    if bias is not None:
        y = y + bias
    return (F.silu(y) if silu else y).to(x.dtype)


def _windows(layout: Layout, width: int) -> Tensor:
    """[W, B, N]: where each tap is, among the state's inputs and then the entries."""
    steps = torch.arange(1 - width, 1, device=layout.depths.device)
    depths = layout.depths[:, -layout.mask.shape[1] :] + steps[:, None, None]
    ancestors = (layout.mask & (layout.depths[:, None] == depths[..., None])).to(torch.uint8).argmax(3)
    return depths.where(depths < 0, ancestors) + width - 1


@jit
def _tree_conv_kernel(
    x: tl.tuple,
    weight: tl.tuple,
    bias: tl.tuple,
    state: tl.tuple,
    records: tl.tuple,
    out: tl.tuple,
    slots: tl.tensor,
    mask: tl.tensor,
    mask_b: tl.tensor,
    mask_n: tl.tensor,
    mask_t: tl.tensor,
    new: tl.tensor,
    old: tl.tensor,
    fold: tl.tensor,
    SILU: tl.constexpr,
    C: tl.constexpr,
    W: tl.constexpr,
    HELD: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    """One program takes its channels through every node, so that no other reads the state that it moves."""
    request = tl.program_id(0)
    lanes = tl.program_id(1) * LANES + tl.arange(0, LANES)[None, :]
    slot, sight = tl.load(slots + request), (mask, mask_b, mask_n, mask_t)
    for begin in range(0, new, ROWS):
        nodes = begin + tl.arange(0, ROWS)[:, None]
        live = (nodes < new) & (lanes < C)
        own = tl.load(at(x, (request * new + nodes, lanes)), live, 0.0)
        tl.store(at(records, (slot, old + nodes - fold, lanes)), own, live & (nodes >= fold))
        y = own.to(tl.float32) * tl.load(at(weight, (lanes, W - 1)), lanes < C, 0.0).to(tl.float32)
        entries = old + nodes  # Below zero, they count back from the end of the state.
        for step in tl.static_range(1, W):
            if fold > 0:
                entries -= 1
            else:
                entries = _parents(sight, request, nodes, entries, new, old + begin + ROWS, LANES)
            fresh = tl.load(at(x, (request * new + entries - old, lanes)), live & (entries >= old), 0.0)
            known = tl.load(at(records, (slot, entries, lanes)), live & (entries >= 0) & (entries < old), 0.0)
            held = tl.load(at(state, (slot, W - 1 + entries, lanes)), live & (entries < 0), 0.0)
            gain = tl.load(at(weight, (lanes, W - 1 - step)), lanes < C, 0.0).to(tl.float32)
            y += (fresh.to(tl.float32) + known.to(tl.float32) + held.to(tl.float32)) * gain
        if bias is not None:
            y += tl.load(at(bias, (lanes,)), lanes < C, 0.0).to(tl.float32)
        if SILU:
            y *= tl.sigmoid(y)
        tl.store(at(out, (request * new + nodes, lanes)), y, live)

    if fold == 0:
        return
    rows = tl.arange(0, HELD)[:, None]
    tokens, moves = fold + rows - (W - 1), (rows < W - 1) & (lanes < C)
    staying = tl.load(at(state, (slot, fold + rows, lanes)), moves & (tokens < 0))
    arriving = tl.load(at(x, (request * new + tokens, lanes)), moves & (tokens >= 0))
    tl.debug_barrier()  # one warp's destination is another's source
    tl.store(at(state, (slot, rows, lanes)), tl.where(tokens < 0, staying, arriving), moves)


@jit
def _parents(
    sight: tl.tuple,
    request: tl.tensor,
    nodes: tl.tensor,
    entries: tl.tensor,
    new: tl.tensor,
    end: tl.tensor,
    BLOCK: tl.constexpr,
) -> tl.tensor:
    """The last entry that each node sees before its one of `entries`, or the next step into the state."""
    parents = tl.minimum(entries, 0) - 1
    for begin in range(0, end, BLOCK):
        columns = begin + tl.arange(0, BLOCK)[None, :]
        seen = tl.load(at(sight, (request, nodes, columns)), (nodes < new) & (columns < entries), 0) != 0
        parents = tl.max(tl.where(seen, columns, parents), 1)[:, None]
    return parents


def launch(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    records: Tensor,
    layout: Layout,
    silu: bool,
    fold: int = 0,
) -> Tensor:
    (batch, new, total), (channels, width) = layout.mask.shape, weight.shape
    x = x.reshape(-1, channels)  # A lone token's stride could be anything, and would compile anew.
    out = x.new_empty(x.shape)
    tensors = (None if each is None else view(each) for each in (x, weight, bias, state, records, out))
    args = (*tensors, layout.slots.contiguous(), *view(layout.mask), new, total - new, fold)
    sizes = channels, width, padded(width - 1), ROWS, LANES
    run(_tree_conv_kernel, x.device, (batch, cdiv(channels, LANES)), *args, silu, *sizes)
    return out.view(batch, new, channels)
