"""Top-k, then top-p. The kernel finds each row's edge by bisection, with no sort."""

from __future__ import annotations

import math

import numpy as np
import torch
from torch import Tensor

from spec_kernels import host
from spec_kernels.chunked_argmax import load_row
from spec_kernels.launch import at, jit, padded, run, tl, view


def twin(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    """Logits [..., V], not yet tempered, with -inf outside top-k (0 for all) and top-p. Edge ties stay."""
    if not top_k and top_p < 1:
        shares = (logits.float() / temperature).softmax(-1)
        # Tokens under this share hold less than 1 - top_p together, so none of them is kept.
        ranked = _descending(shares, (1 - top_p) / logits.shape[-1])
        return logits.masked_fill(shares < ranked.gather(-1, _last(ranked, top_p)), -math.inf)
    ranked = logits.topk(min(top_k or logits.shape[-1], logits.shape[-1])).values
    edge = ranked[..., -1:]
    if top_p < 1:
        edge = ranked.gather(-1, _last((ranked.float() / temperature).softmax(-1), top_p))
    return logits.masked_fill(logits < edge, -math.inf)


def _last(ranked: Tensor, top_p: float) -> Tensor:
    """[..., 1]: where descending probabilities first add up to `top_p`."""
    return (ranked.cumsum(-1)[..., :-1] < top_p).sum(-1, keepdim=True)


def _descending(shares: Tensor, floor: float) -> Tensor:
    """Each row in order. In host memory only the shares from `floor` up are sorted, and zeros follow."""
    if not host.readable(shares):
        return shares.sort(descending=True).values
    rows = [np.sort(row[row >= floor])[::-1] for row in shares.view(-1, shares.shape[-1]).numpy(force=True)]
    ranked = np.zeros((len(rows), max(map(len, rows)) + 1), np.float32)
    for padded_row, row in zip(ranked, rows, strict=True):
        padded_row[: len(row)] = row
    return torch.from_numpy(ranked).view(*shares.shape[:-1], -1)


@jit
def _split(
    logits: tl.tuple, pivot: tl.tensor, softmax: tl.tuple, V: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """One pass: the count, mass and least of this row's logits from `pivot` up, and the greatest below."""
    peak, temperature = softmax
    count, mass = tl.zeros([WIDTH], tl.float32), tl.zeros([WIDTH], tl.float32)
    least, greatest = tl.full([WIDTH], float("inf"), tl.float32), tl.full([WIDTH], -float("inf"), tl.float32)
    for start in range(0, V, WIDTH):
        x = load_row(logits, tl.program_id(0), start + tl.arange(0, WIDTH), V)
        kept = (x >= pivot) & (x > -float("inf"))
        count += kept.to(tl.float32)
        mass += tl.where(kept, tl.exp((x - peak) / temperature), 0.0)
        least = tl.where(kept, tl.minimum(least, x), least)
        greatest = tl.where(x < pivot, tl.maximum(greatest, x), greatest)
    return tl.sum(count, 0), tl.sum(mass, 0), tl.min(least, 0), tl.max(greatest, 0)


@jit
def _edge(
    logits: tl.tuple,
    low: tl.tensor,
    wanted: tl.tensor,
    softmax: tl.tuple,
    MEASURE: tl.constexpr,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """The greatest logit, `low` or more, from which the count (MEASURE 0) or the mass (1) reaches `wanted`.

    Both ends move to logits that the row holds, so the search ends once a single value is left.
    """
    high = softmax[0]
    while low < high:
        middle = low * 0.5 + high * 0.5
        found = _split(logits, tl.where(middle > low, middle, high), softmax, V, WIDTH)
        enough = found[MEASURE] >= wanted
        low, high = tl.where(enough, found[2], low), tl.where(enough, high, found[3])
    return low


@jit
def _filter_kernel(
    logits: tl.tuple,
    out: tl.tuple,
    temperature: tl.tensor,
    top_k: tl.tensor,
    top_p: tl.tensor,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    softmax = (_split(logits, float("inf"), (0.0, temperature), V, WIDTH)[3], temperature)
    count, mass, edge, _ = _split(logits, -float("inf"), softmax, V, WIDTH)
    if top_k < count:
        edge = _edge(logits, edge, top_k, softmax, 0, V, WIDTH)
        tied = _split(logits, edge, softmax, V, WIDTH)
        # Ties at the edge stay, but top-p weighs k tokens and no more.
        mass = tied[1] - (tied[0] - top_k) * tl.exp((edge - softmax[0]) / temperature)
    if top_p < 1:
        edge = _edge(logits, edge, top_p * mass, softmax, 1, V, WIDTH)
    for start in range(0, V, WIDTH):
        ids = start + tl.arange(0, WIDTH)
        x = load_row(logits, row, ids, V)
        tl.store(at(out, (row, ids)), tl.where(x < edge, -float("inf"), x), ids < V)


def launch(logits: Tensor, temperature: float, top_k: int, top_p: float) -> Tensor:
    size = logits.shape[-1]
    rows, out = logits.reshape(-1, size), logits.new_empty(logits.shape)
    settings = float(temperature), float(min(top_k or size, size)), float(top_p)
    args = (view(rows), view(out.view(-1, size)), *settings, size, min(padded(size), 4096))
    run(_filter_kernel, logits.device, (len(rows),), *args, num_warps=16)
    return out
