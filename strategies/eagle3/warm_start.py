"""Initial weights, fitted by least squares, with which a drafter already reads its token and copies.

From random weights, attention needs millions of tokens to find two things. The newest token reaches the
state only through a head that attends to its own slot. And much of what a target writes repeats its context,
which one layer can exploit because slot i holds both token i (in its features) and token i + 1 (as its
embedding): a query for the newest token finds the slots of the same token, whose values are what came next.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from strategies.distillation import regress

SHARPNESS = 10.0  # the attention logit of a match
CODE_SIZE = 0.5  # in the state, whose other channels are of about unit size
COPY_SIZE = 0.25


class CorpusSample(NamedTuple):
    """Positions of the corpus. Embeddings are normalised."""

    features: Tensor  # [n, taps * H], scaled as `fc` sees them
    token: Tensor  # [n, H]
    next_token: Tensor  # [n, H]
    next_state: Tensor  # [n, H]: the target's final state, which the drafter should give


def warm_start(network: Any, sample: CorpusSample, vocabulary: Tensor, head: Tensor) -> None:
    """Even query heads copy, and odd ones read their own slot.

    `vocabulary` and `head` [Vd, H] are the normalised embeddings and the output rows of the draft vocabulary.
    """
    llama, attention = network.spec.llama, network.layers[0].self_attn
    hidden, size, heads = llama.hidden_size, llama.head_dim, llama.num_attention_heads
    groups = llama.num_key_value_heads
    # RoPE barely turns its slow half, which matches at any distance. Its fast half matches only close by.
    fast, slow = torch.arange(size, device=head.device).view(2, 2, -1).transpose(0, 1).flatten(1)
    coded = torch.arange(min(len(slow), hidden // 4), device=head.device)
    slow = slow[coded]
    to_slow, to_fast, to_value = (_code(vocabulary, n) for n in (len(slow), len(fast), groups * size))
    by_head = to_value.view(groups, size, hidden).repeat_interleave(heads // groups, 0)
    copied, read = by_head[0::2].flatten(0, 1), by_head[1::2].flatten(0, 1)

    spread = sample.next_state.square().mean(0).sqrt().clamp(min=1e-6)
    inputs = torch.cat([sample.features, sample.next_token @ read.T], 1)
    fitted = regress(inputs, torch.cat([sample.next_state / spread, sample.token @ to_slow.T], 1))
    fc, from_read = fitted[:hidden].split([sample.features.shape[1], len(read)], 1)
    fc[coded], from_read[coded] = CODE_SIZE * fitted[hidden:, : fc.shape[1]], 0
    from_copied = COPY_SIZE * regress(
        vocabulary @ copied.T, F.rms_norm((head - head.mean(0)) / spread, (hidden,))
    )
    network.fc.parametrizations.weight.original.copy_(fc)
    network.norm.weight.copy_(spread * _size(inputs @ fitted[:hidden].T))
    outputs = attention.o_proj.weight.view(hidden, heads, size)
    outputs[:, 0::2], outputs[:, 1::2] = (w.unflatten(1, (-1, size)) for w in (from_copied, from_read))
    attention.v_proj.weight.copy_(F.pad(to_value, (0, hidden)))

    queries = attention.q_proj.weight.view(heads, size, 2 * hidden).zero_()
    keys = attention.k_proj.weight.view(groups, size, 2 * hidden).zero_()
    slow_gain, fast_gain = (math.sqrt(SHARPNESS * math.sqrt(size) / len(dims)) for dims in (slow, fast))
    queries[0::2, slow, :hidden] = slow_gain * to_slow
    keys[:, slow, hidden + coded] = slow_gain * _size(sample.features @ fc.T) / CODE_SIZE
    queries[1::2, fast, :hidden] = keys[:, fast, :hidden] = fast_gain * to_fast


def _code(vocabulary: Tensor, size: int) -> Tensor:
    """A projection [size, H] under which different tokens are about orthogonal, and of unit size."""
    projection = regress(vocabulary, torch.randn(len(vocabulary), size, device=vocabulary.device))
    return projection / _size(vocabulary @ projection.T)


def _size(values: Tensor) -> Tensor:
    return values.square().mean().sqrt()
