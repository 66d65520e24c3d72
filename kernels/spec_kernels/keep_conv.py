"""Advance the states of short convolutions along an accepted path, from the records of `tree_conv`."""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels.launch import at, cdiv, jit, padded, run, tl, view

LANES = 512


def twin(states: Tensor, records: Tensor, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    """Appends entries path[:, :counts] to states [layers, slots, W - 1, C], and drops as many old inputs.

    records [layers, slots, entries, C]; slots, counts [B]; path [B, P]. A count may be zero.
    """
    inputs = torch.cat([states[:, slots], records[:, slots[:, None], path]], 2)
    latest = counts[:, None] + torch.arange(states.shape[2], device=path.device)
    states[:, slots] = inputs[:, torch.arange(len(slots), device=path.device)[:, None], latest]


@jit
def _keep_conv_kernel(
    states: tl.tuple,
    records: tl.tuple,
    slots: tl.tensor,
    path: tl.tensor,
    counts: tl.tensor,
    longest: tl.tensor,
    C: tl.constexpr,
    HELD: tl.constexpr,
    ROWS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    layer, request = tl.program_id(0), tl.program_id(1)
    rows = tl.arange(0, ROWS)[:, None]
    lanes = tl.program_id(2) * LANES + tl.arange(0, LANES)[None, :]
    slot, steps = tl.load(slots + request), tl.load(counts + request) + rows - HELD
    live = (rows < HELD) & (lanes < C)
    entries = tl.load(path + request * longest + steps, (rows < HELD) & (steps >= 0), 0)
    old = tl.load(at(states, (layer, slot, HELD + steps, lanes)), live & (steps < 0))
    new = tl.load(at(records, (layer, slot, entries, lanes)), live & (steps >= 0))
    tl.debug_barrier()  # one warp's destination is another's source
    tl.store(at(states, (layer, slot, rows, lanes)), tl.where(steps < 0, old, new), live)


def launch(states: Tensor, records: Tensor, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    layers, _, held, channels = states.shape
    batch, longest = path.shape
    indices = [tensor.contiguous() for tensor in (slots, path, counts)]
    args = (view(states), view(records), *indices, longest, channels, held, padded(held), LANES)
    run(_keep_conv_kernel, states.device, (layers, batch, cdiv(channels, LANES)), *args)
