"""Greedy verification: descend while the target's likeliest token is a child."""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels import chunked_argmax, host
from spec_kernels.verdict import Verdict


def twin(logits: Tensor, tokens: Tensor, parents: Tensor, depth: int) -> Verdict:
    """logits [B, N, V]; tokens, parents [B, N]. Of equal logits the lowest id wins."""
    if host.readable(logits):
        return _walk(logits, tokens, parents, depth)
    choices = logits.argmax(-1)
    nodes = torch.arange(tokens.shape[1], device=tokens.device)
    found, child = ((parents[:, None] == nodes[:, None]) & (tokens[:, None] == choices[:, :, None])).max(2)
    successor = torch.where(found, child, nodes)
    path = [torch.zeros_like(tokens[:, :1])]
    for _ in range(depth):
        path.append(successor.gather(1, path[-1]))
    return Verdict.along(torch.cat(path, 1), choices.gather(1, path[-1])[:, 0])


def _walk(logits: Tensor, tokens: Tensor, parents: Tensor, depth: int) -> Verdict:
    """In host memory, reading only the rows on the path takes a fraction of the time."""
    verdicts = []
    for rows, above, proposed in zip(
        logits.float().numpy(force=True), parents.tolist(), tokens.tolist(), strict=True
    ):
        edges, path = list(zip(above, proposed, strict=True)), [0]
        while (edge := (path[-1], int(rows[path[-1]].argmax()))) in edges and len(path) <= depth:
            path.append(edges.index(edge))
        verdicts.append((path + path[-1:] * (depth + 1 - len(path)), len(path) - 1, edge[1]))
    return Verdict(*map(torch.tensor, zip(*verdicts, strict=True)))


launch = chunked_argmax.descend
