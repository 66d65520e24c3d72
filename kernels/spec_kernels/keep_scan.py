"""Advance the states of recurrent layers along an accepted path, from the records of `tree_scan`."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from spec_kernels.launch import at, cdiv, jit, padded, run, tl, view

COLUMNS = 32  # of a state, for each program


def twin(states: Tensor, records: Tensor, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    """Folds entries path[:, :counts] into states [layers, slots, H, K, V]. A count may be zero.

    records [layers, slots, entries, H, K + V + (1 or K)]; slots, counts [B]; path [B, P].
    """
    kept = torch.arange(path.shape[1], device=path.device) < counts[:, None]
    for state, entries in zip(states, records, strict=True):  # All at once would copy every state.
        steps = entries[slots[:, None], path].where(kept[:, :, None, None], 0)
        state[slots] = advanced(state[slots], steps.transpose(1, 2))


def split(records: Tensor, matrix: Tensor) -> tuple[Tensor, ...]:
    """k, u and g, for a state `matrix` [..., K, V]."""
    keys, values = matrix.shape[-2:]
    return records.split_with_sizes([keys, values, records.shape[-1] - keys - values], -1)


def decays_after(g: Tensor) -> tuple[Tensor, Tensor]:
    """For a chain's g [..., T, G]: what is left at its end of the state [..., 1, G], and of each token.

    Sums run from the end. Differences of sums from the start would lose a weak decay after a strong one.
    """
    left = F.pad(g, (0, 0, 0, 1)).flip(-2).cumsum(-2).flip(-2).exp()
    return left[..., :1, :], left[..., 1:, :]


def advanced(matrix: Tensor, chain: Tensor) -> Tensor:
    """The state [B, H, K, V] after a chain's records [B, H, T, K + V + G]."""
    k, u, g = split(chain, matrix)
    from_state, from_token = decays_after(g)
    return from_state.mT * matrix + (from_token * k).mT @ u


@jit
def _keep_scan_kernel(
    states: tl.tuple,
    records: tl.tuple,
    slots: tl.tensor,
    path: tl.tensor,
    counts: tl.tensor,
    heads: tl.tensor,
    longest: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    G: tl.constexpr,
    KEYS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    layer, head, request = tl.program_id(0) // heads, tl.program_id(0) % heads, tl.program_id(1)
    keys = tl.arange(0, KEYS)[:, None]
    columns = tl.program_id(2) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    slot, count = tl.load(slots + request), tl.load(counts + request).to(tl.int32)
    place, live = at(states, (layer, slot, head, keys, columns)), (keys < K) & (columns < V)
    if count == 0:
        return
    matrix = tl.load(place, live, 0.0)
    for step in range(count):
        entry = tl.load(path + request * longest + step)
        k = tl.load(at(records, (layer, slot, entry, head, keys)), keys < K, 0.0)
        u = tl.load(at(records, (layer, slot, entry, head, K + columns)), columns < V, 0.0)
        g = tl.load(at(records, (layer, slot, entry, head, K + V + keys % G)))
        matrix = tl.exp(g) * matrix + k * u
    tl.store(place, matrix, live)


def launch(states: Tensor, records: Tensor, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    layers, _, heads, keys, values = states.shape
    batch, longest = path.shape
    indices = [tensor.contiguous() for tensor in (slots, path, counts)]
    sizes = keys, values, records.shape[4] - keys - values, padded(keys), COLUMNS
    grid = layers * heads, batch, cdiv(values, COLUMNS)
    run(_keep_scan_kernel, states.device, grid, view(states), view(records), *indices, heads, longest, *sizes)
