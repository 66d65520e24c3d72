"""The gated delta rule and Mamba-2 over a tree, from one state for each request.

A token decays a head's state S [K, V] by exp(g), adds k uᵀ, and reads Sᵀq. In Mamba-2, u = βv. In the
delta rule, u = β(v - Sᵀk), with S already decayed. A pass leaves S alone and records (k, u, g) for each
node. That is all that a descendant needs, and all that `keep_scan` needs to advance S along a path.
"""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels.keep_scan import advanced, decays_after, split
from spec_kernels.layout import Layout

EPSILON = 1e-6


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
    state [slots, H, K, V] and records [slots, entries, H, K + V + (1 or K)] are float32.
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
