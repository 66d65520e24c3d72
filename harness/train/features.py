"""The target's features for conversations whose tokens are known."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from harness.engine import Model
from harness.engine.attention import chain_layout
from harness.train.store import Example, Features, split_taps

ROWS = 1024  # tokens in a pass
GRAIN = 16  # A matmul library builds a kernel for each new shape, so lengths are rounded up.


def compute_features(target: Model, examples: Sequence[Example], taps: Sequence[int]) -> list[Features]:
    """Examples of like length share a pass, because a short one alone waits for the weights to be read."""
    sequences = [torch.tensor(example.ids[:-1], device=target.device) for example in examples]
    waiting = sorted(range(len(sequences)), key=lambda number: -len(sequences[number]))
    found: dict[int, Features] = {}
    while waiting:
        length = min(-(-len(sequences[waiting[0]]) // GRAIN) * GRAIN, target.context_limit)
        size = max(1, ROWS // length)
        group, waiting = waiting[:size], waiting[size:]
        tokens = pad_sequence([sequences[number] for number in group], batch_first=True)
        tokens = torch.nn.functional.pad(tokens, (0, length - tokens.shape[1]))
        for number, rows in zip(group, torch.cat(list(_passes(target, tokens, taps)), 1), strict=True):
            found[number] = split_taps(rows[: len(sequences[number])], taps)
    return [found[number] for number in range(len(sequences))]


@torch.inference_mode()
def _passes(target: Model, tokens: Tensor, taps: Sequence[int]) -> Iterator[Tensor]:
    cache, slots = target.new_cache(*tokens.shape), torch.arange(len(tokens), device=target.device)
    for start in range(0, tokens.shape[1], ROWS):
        chunk = tokens[:, start : start + ROWS]
        layout = chain_layout(slots, torch.full_like(slots, start), chunk.shape[1], start)
        yield target.score(chunk, layout, cache, taps, last_only=True, final=chunk.shape[1]).features
