"""Shows a drafter a text that is already known, as decoding it would have."""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.engine.drafter import Commit, Drafter
from harness.engine.model import Model
from harness.engine.round import prompt_chunks


def tapped_states(target: Model, ids: Sequence[int], taps: Sequence[int]) -> Tensor:
    """The target's states at each of `ids`, [len(ids), taps * hidden size]. Without taps it does not run."""
    if not taps:
        return torch.zeros(len(ids), 0, dtype=target.dtype, device=target.device)
    return torch.cat([chunk.features[0] for chunk in target.passes(ids, len(ids), taps)])


def commit_prompt(drafter: Drafter, slot: int, ids: Sequence[int], features: Tensor, start: int = 0) -> None:
    """Tell a drafter of a prompt from `start` on, and of its first output token, as prefill does."""
    tokens = torch.tensor([ids], device=features.device)
    for begin, end in prompt_chunks(start, len(features), features.device):
        slots, starts, counts = tokens.new_tensor([[slot], [begin], [end - begin]])
        own, following = tokens[:, begin:end], tokens[:, begin + 1 : end + 1]
        drafter.observe(Commit(slots, starts, counts, own, following, features[None, begin:end], None, begin))
