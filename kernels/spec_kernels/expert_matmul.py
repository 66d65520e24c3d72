"""A mixture of experts' projection, with fixed shapes and no host read. An unused expert is never read."""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels.launch import at, cdiv, jit, run, tl, view


def twin(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    """x [S, K], weights [E, K, N], experts [S] -> [S, N]: each row times its expert's matrix."""
    if len(x) <= len(weights):
        return torch.bmm(x[:, None], weights[experts])[:, 0]
    # A copy of a matrix for each row would now take more memory than running every expert does.
    parts = zip(x.split(256), experts.split(256), strict=True)
    return torch.cat([(rows @ weights).take_along_dim(ids[None, :, None], 0)[0] for rows, ids in parts])


@jit
def _experts_kernel(
    x: tl.tuple,
    weights: tl.tuple,
    out: tl.tuple,
    order: tl.tensor,
    starts: tl.tensor,
    K: tl.constexpr,
    N: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Some columns of one expert, whose rows of x are listed in `order` from its entry of `starts` on."""
    expert = tl.program_id(1)
    columns = tl.program_id(0) * TILE + tl.arange(0, TILE)
    end = tl.load(starts + expert + 1)
    for first in range(tl.load(starts + expert), end, TILE):
        places = first + tl.arange(0, TILE)
        rows, live = tl.load(order + places, places < end, 0)[:, None], (places < end)[:, None]
        summed = tl.zeros([TILE, TILE], tl.float32)
        for start in range(0, K, TILE):
            inner = start + tl.arange(0, TILE)
            left = tl.load(at(x, (rows, inner[None, :])), live & (inner < K)[None, :], 0.0)
            cells = at(weights, (expert, inner[:, None], columns[None, :]))
            right = tl.load(cells, (inner < K)[:, None] & (columns < N)[None, :], 0.0)
            summed = tl.dot(left, right, summed, input_precision="ieee")
        tl.store(at(out, (rows, columns[None, :])), summed, live & (columns < N)[None, :])


def launch(x: Tensor, weights: Tensor, experts: Tensor) -> Tensor:
    count, inputs, outputs = weights.shape
    ranked, order = experts.sort()
    starts = torch.searchsorted(ranked, torch.arange(count + 1, device=x.device), out_int32=True)
    out = x.new_empty(len(x), outputs)
    tile = 64 if x.element_size() == 2 else 32
    args = (view(x), view(weights), view(out), order, starts, inputs, outputs, tile)
    run(_experts_kernel, x.device, (cdiv(outputs, tile), count), *args, num_stages=4)
    return out
