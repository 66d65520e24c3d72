"""Exact verification under sampling: the match rule here, and the rejection rule in `rejection`."""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels import chunked_argmax, host, rejection, rejection_kernels
from spec_kernels.noise import Purpose, gumbel
from spec_kernels.verdict import Verdict


def twin(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    depth: int,
    temperature: float,
    keys: Tensor,
    positions: Tensor,
    q: Tensor | None = None,
) -> Verdict:
    """logits [B, N, V], already -inf outside top-k and top-p; tokens, parents [B, N]; keys, positions [B].

    `positions` is that of the token after the root. Without `q` this is the match rule. With it, the
    rejection rule: row n of q [B, N, V] is what node n's children were drawn from, without replacement.
    """
    if q is not None:
        return rejection.twin(logits, tokens, parents, depth, (temperature, keys, positions), q)
    rows = torch.arange(len(tokens), device=tokens.device)
    node, accepted = torch.zeros_like(rows), torch.zeros_like(rows)
    path = [node]
    while True:
        # A request that has stopped repeats its last draw, and so stays where it is.
        noise = gumbel(keys, positions + accepted, Purpose.EMIT, logits.shape[2])
        drawn = host.argmax(noise.add_(logits[rows, node].float() / temperature))
        found, child = ((parents == node[:, None]) & (tokens == drawn[:, None])).max(1)
        if len(path) > depth or host.known_false(found):
            return Verdict(torch.stack(path + [node] * (depth + 1 - len(path)), 1), accepted, drawn)
        node, accepted = torch.where(found, child, node), accepted + found
        path.append(node)


def launch(
    logits: Tensor,
    tokens: Tensor,
    parents: Tensor,
    depth: int,
    temperature: float,
    keys: Tensor,
    positions: Tensor,
    q: Tensor | None = None,
) -> Verdict:
    tokens, parents, keys, positions = (tensor.contiguous() for tensor in (tokens, parents, keys, positions))
    draw = (float(temperature), keys, positions)
    if q is None:
        return chunked_argmax.descend(logits, tokens, parents, depth, draw)
    return rejection_kernels.launch(logits, tokens, parents, depth, draw, q)
