"""Advance the states of short convolutions along an accepted path, from the records of `tree_conv`."""

from __future__ import annotations

import torch
from torch import Tensor


def twin(states: Tensor, records: Tensor, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    """Appends entries path[:, :counts] to states [layers, slots, W - 1, C], and drops as many old inputs.

    records [layers, slots, entries, C]; slots, counts [B]; path [B, P]. A count may be zero.
    """
    inputs = torch.cat([states[:, slots], records[:, slots[:, None], path]], 2)
    latest = counts[:, None] + torch.arange(states.shape[2], device=path.device)
    states[:, slots] = inputs[:, torch.arange(len(slots), device=path.device)[:, None], latest]
