"""Initial weights with which a block's masks already read their root and the last state of the context.

A mask's row holds nothing of the text, so all that it knows comes through attention, which from random
weights needs millions of tokens to find those two entries. Here the first layer's keys say only what kind of
entry they belong to, its queries are fitted to pick by kind and distance, and the rest is least squares.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import rotate_half

from strategies.distillation import regress

REACH = 1024  # the entries of context among which the queries are fitted
SHARPEST = 48.0  # the attention logit of a query and a key that are alike
FITTING_STEPS = 200
INERTIA = 3.0  # Queries and keys are normed, so larger weights only make the first updates gentler.
DEPTH_SIZE = 0.1  # of the sign of a row's depth in its state, whose channels are of about unit size
CONTEXT, ROOT, MASK = range(3)


class RootSample(NamedTuple):
    """Positions of the corpus."""

    features: Tensor  # [n, taps * H], scaled as `fc` sees them
    root: Tensor  # [n, H]: the next token's embedding, normalised
    next_state: Tensor  # [n, H]: the target's final state, which depth 1 should give


def warm_start(network: Any, sample: RootSample, embedded: Tensor, depth: int) -> None:
    """Even query heads read the root, and odd ones the context. `embedded` [H] is the mask's embedding."""
    llama, attention = network.spec.llama, network.layers[0].self_attn
    hidden, size, heads = llama.hidden_size, llama.head_dim, llama.num_attention_heads
    groups, mask = llama.num_key_value_heads, F.rms_norm(embedded, (hidden,))

    # The context predicts the next state. Values are narrower than it, so its main directions come first.
    spread = sample.next_state.square().mean(0).sqrt().clamp(min=1e-6)
    wanted = sample.next_state / spread
    fitted = regress(sample.features, wanted)
    predicted = sample.features @ fitted.T
    squares, directions = (each.flip(-1) for each in torch.linalg.eigh(predicted.T @ predicted))
    fc = (directions * squares.clamp(min=1e-4 * float(squares[0]) + 1e-12) ** -0.25).T @ fitted
    fc /= _size(sample.features @ fc.T)
    context = F.rms_norm(sample.features @ fc.T, (hidden,))
    network.fc.parametrizations.weight.original.copy_(fc)
    to_value = torch.eye(hidden, device=mask.device)[torch.arange(groups * size) % hidden]
    attention.v_proj.weight.copy_(to_value)

    # Each kind of entry has a key of its own, and every mask asks the same queries.
    keys, queries = _fit_attention(network, depth, mask.device)
    entries = torch.cat([context, sample.root, mask.expand_as(context)])
    to_kind = regress(entries, torch.eye(3, device=mask.device).repeat_interleave(len(context), 0))
    attention.k_proj.weight.copy_(INERTIA * (keys.T @ to_kind).repeat(groups, 1))
    roles = torch.arange(heads, device=mask.device) % 2
    roles[-2:-1] = 2 if heads > 2 else 0
    attention.q_proj.weight.mul_(0.1).add_(INERTIA * queries[roles].flatten()[:, None] * mask / hidden)
    for norm in (attention.q_norm, attention.k_norm):
        norm.weight.fill_(math.sqrt(SHARPEST / math.sqrt(size)))

    # The heads' outputs also cancel the mask's own embedding, which a tied output head would read.
    by_head = to_value.view(groups, size, hidden).repeat_interleave(heads // groups, 0)
    sources = (sample.root, context, torch.zeros_like(context))
    read = torch.cat([sources[role] @ each.T for role, each in zip(roles, by_head, strict=True)], 1)
    outputs = regress(read, wanted - embedded)
    network.norm.weight.copy_(spread * _size(read @ outputs.T + embedded))
    counting = (roles == 2).repeat_interleave(size)
    attention.o_proj.weight.copy_(
        outputs + counting * torch.randn_like(outputs) * DEPTH_SIZE / math.sqrt(size)
    )


def _fit_attention(network: Any, depth: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """A key for each kind of entry [3, d], and three queries [3, d], all of unit size.

    The first query finds the root, and the second the entry before it. The third turns from the root to the
    masks as a row lies deeper, which is how rows that start alike can tell their depth.
    """
    size, rows = network.spec.llama.head_dim, torch.arange(1, depth + 1, device=device)
    kinds = torch.tensor([CONTEXT] * REACH + [ROOT] + [MASK] * depth, device=device)
    cos, sin = (
        each[0] for each in network.rotary(kinds.float(), torch.arange(len(kinds), device=device)[None])
    )
    goals = torch.zeros(3, depth, len(kinds), device=device)
    goals[0, :, REACH] = goals[1, :, REACH - 1] = 1
    goals[2, :, REACH] = 1 - (rows - 0.5) / depth
    goals[2, :, REACH + 1 :] = (1 - goals[2, :, REACH, None]) / depth
    free = torch.randn(2, 3, size, device=device).requires_grad_()
    optimiser = torch.optim.Adam([free], 0.1)
    with torch.enable_grad():
        for _ in range(FITTING_STEPS):
            keys, queries = F.rms_norm(free, (size,))
            k, q = keys[kinds], queries[:, None]
            k, q = k * cos + rotate_half(k) * sin, q * cos[-depth:] + rotate_half(q) * sin[-depth:]
            optimiser.zero_grad()
            (-(goals * (q @ k.T * (SHARPEST / size)).log_softmax(-1)).sum()).backward()
            optimiser.step()
    keys, queries = F.rms_norm(free.detach(), (size,))
    return keys, queries


def _size(values: Tensor) -> Tensor:
    return values.square().mean().sqrt().clamp(min=1e-12)
