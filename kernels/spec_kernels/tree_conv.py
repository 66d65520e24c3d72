"""A short causal convolution over a tree: each node's window is its ancestors, and then the state."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional as F

from spec_kernels.layout import Layout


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
