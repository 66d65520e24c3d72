"""A frontier's children, from a drafter's scores: the best ranked, or draws without replacement."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from spec_kernels import host
from spec_kernels.chunked_argmax import best_of
from spec_kernels.launch import at, constant, jit, run, tl, view
from spec_kernels.noise import DRAFT, Purpose, gumbel, kernel_gumbel
from spec_kernels.verdict import ABSENT

_ABSENT = constant(ABSENT)
_WIDTH = constant(4096)
# Less than any token's share of the likeliest one's weight: the mass is at most the count of tokens.
_SMALL = constant(2.0**-32)


class Draw(NamedTuple):
    """The nodes of one depth share their noise, which is sound because a round visits only one of them."""

    temperature: float
    keys: Tensor  # [B]
    lengths: Tensor  # [B]: the position of the root
    depth: int  # of the frontier
    vocab_size: int


class Children(NamedTuple):
    tokens: Tensor  # [B, W, k], best or first drawn first
    scores: Tensor  # [B, W, k]
    q: Tensor | None  # [B, W, V]: what they were drawn from


def twin(
    scores: Tensor, ids: Tensor | None, parents: Tensor, count: int, draw: Draw | None = None
) -> Children:
    """`count` children of each of the tokens `parents` [B, W]. A missing one is ABSENT, and scores -inf.

    scores [B, W or 1, C]; the candidates' ids [C] or [B, W or 1, C], or None for the whole vocabulary.
    In a draw, a token that is listed twice counts once, with its better score. If a node has a score of NaN
    or +inf, all its children are ABSENT and score +inf, so that the caller can tell it from an empty one.
    """
    q = peak = None
    if draw is not None:
        peak = scores.amax(-1, keepdim=True)
        scores = scores.float() / draw.temperature
        if ids is not None:
            whole = scores.new_full((*scores.shape[:2], draw.vocab_size), -math.inf)
            scores, ids = whole.scatter_reduce_(-1, ids.expand_as(scores), scores, "amax"), None
        q = scores.softmax(-1).nan_to_num_(0.0)
        noise = gumbel(draw.keys, draw.lengths + draw.depth + 1, Purpose.DRAFT, draw.vocab_size)
        scores, q = torch.where(q > 0, scores + noise[:, None], -math.inf), q.expand(*parents.shape, -1)
    if count > scores.shape[-1]:
        best, choice = scores.sort(descending=True, stable=True)
        padding = (0, count - scores.shape[-1])
        best, choice = F.pad(best, padding, value=-math.inf), F.pad(choice, padding)
    elif count == 1:
        choice = host.argmax(scores)[..., None]
        best = scores.gather(-1, choice)
    else:
        best, choice = scores.topk(count)
    if ids is not None:
        choice = ids.expand_as(scores).gather(-1, choice)
    # A NaN ranks first, and fails every comparison.
    best = torch.where((best[..., :1] if peak is None else peak) < math.inf, best, math.inf)
    best = torch.where((parents != ABSENT)[..., None], best, -math.inf)
    return Children(torch.where(best.abs() < math.inf, choice, ABSENT), best, q)


@jit
def _candidates(row: tl.tuple, ids: tl.tensor, start: tl.tensor) -> tl.tuple:
    """A block's places, scores and tokens. A NaN scores +inf: as in torch, it wins and gives no child."""
    scores, size = row
    places = start + tl.arange(0, _WIDTH)
    values = tl.load(scores + places, places < size, -float("inf")).to(tl.float32)
    tokens = places
    if ids is not None:
        tokens = tl.load(ids + places, places < size, 0).to(tl.int32)
    return places, tl.where(values != values, float("inf"), values), tokens


@jit
def _raise_to(cells: tl.tensor, values: tl.tensor, live: tl.tensor) -> tl.tensor:
    """Raises non-negative floats, which are ordered as their bits are. Returns how far each rose."""
    bits = cells.to(tl.pointer_type(tl.int32))
    old = tl.atomic_max(bits, values.to(tl.int32, bitcast=True), live, sem="relaxed")
    return tl.where(live, tl.maximum(values - old.to(tl.float32, bitcast=True), 0.0), 0.0)


@jit
def _perturb(
    row: tl.tuple, ids: tl.tensor, race: tl.tensor, q: tl.tensor, draw: tl.tuple, V: tl.constexpr
) -> tl.tensor:
    """Write q, and in `race` scores whose descending order is a sequence of draws. Returns the peak."""
    size = row[1]
    temperature, key, position = draw
    peaks = tl.full([_WIDTH], -float("inf"), tl.float32)
    for start in range(0, size, _WIDTH):
        peaks = tl.maximum(peaks, _candidates(row, ids, start)[1])
    peak = tl.max(peaks, 0)
    masses = tl.zeros([_WIDTH], tl.float32)
    for start in range(0, size, _WIDTH):
        places, values, tokens = _candidates(row, ids, start)
        weights = tl.exp((values - peak) / temperature)
        if ids is not None:
            # A token listed twice raises its cell of q in two steps, which add up to its better weight.
            live = (weights > 0) & (tokens >= 0) & (tokens < V)
            weights = _raise_to(q + tokens, weights * _SMALL, live) / _SMALL
        masses += weights
    mass = tl.sum(masses, 0)
    for start in range(0, size, _WIDTH):
        places, values, tokens = _candidates(row, ids, start)
        shares = tl.exp((values - peak) / temperature) / mass
        live = (shares > 0) & (tokens >= 0) & (tokens < V)
        if ids is None:
            tl.store(q + places, tl.where(live, shares, 0.0), places < V)
        else:
            _raise_to(q + tokens, shares, live)
        perturbed = values / temperature + kernel_gumbel(key, position, DRAFT, tokens)
        tl.store(race + places, tl.where(live, perturbed, -float("inf")), places < size)
    return peak


@jit
def _children_kernel(
    scores: tl.tensor,
    scores_b: tl.tensor,
    scores_w: tl.tensor,
    ids: tl.tensor,
    ids_b: tl.tensor,
    ids_w: tl.tensor,
    parents: tl.tensor,
    parents_b: tl.tensor,
    parents_w: tl.tensor,
    children: tl.tuple,
    race: tl.tensor,
    q: tl.tensor,
    temperature: tl.tensor,
    keys: tl.tensor,
    lengths: tl.tensor,
    depth: tl.tensor,
    size: tl.tensor,
    count: tl.tensor,
    V: tl.constexpr,
) -> None:
    """A program for each node, and a pass for each child. A chosen candidate is struck from `race`."""
    request, node = tl.program_id(0), tl.program_id(1)
    where = (request, node)
    cell = request.to(tl.int64) * tl.num_programs(1) + node
    scores, race = at((scores, scores_b, scores_w), where), race + cell * size
    if ids is not None:
        ids = at((ids, ids_b, ids_w), where)
    peak = -float("inf")
    if q is not None:
        draw = temperature, tl.load(keys + request), tl.load(lengths + request) + depth + 1
        peak = _perturb((scores, size), ids, race, q + cell * V, draw, V)
    has_parent = tl.load(at((parents, parents_b, parents_w), where)) != _ABSENT
    chosen = -1
    for child in range(count):
        tl.debug_barrier()  # `race` is read by other threads than wrote it
        leaders, names = tl.full([_WIDTH], -float("inf"), tl.float32), tl.zeros([_WIDTH], tl.int32)
        for start in range(0, size, _WIDTH):
            if q is not None:
                places, values, labels = _candidates((race, size), ids, start)
            elif child == 0:
                places, values, labels = _candidates((scores, size), None, start)
            else:
                places, values, labels = _candidates((race, size), None, start)
            values = tl.where(labels == chosen, -float("inf"), values)
            if child + 1 < count:
                tl.store(race + places, values, places < size)
            names = tl.where(values > leaders, labels, names)
            leaders = tl.maximum(leaders, values)
        best, chosen = best_of(leaders, names)
        token = chosen.to(tl.int64)
        if q is None and ids is not None:
            token = tl.load(ids + chosen).to(tl.int64)
        peak = tl.maximum(peak, best)
        best = tl.where(has_parent, tl.where(peak < float("inf"), best, peak), -float("inf"))
        present = tl.abs(best) < float("inf")
        tl.store(children[0] + cell * count + child, tl.where(present, token, _ABSENT))
        tl.store(children[1] + cell * count + child, best)


def launch(
    scores: Tensor, ids: Tensor | None, parents: Tensor, count: int, draw: Draw | None = None
) -> Children:
    """No size but the vocabulary's is a constant: a drafter may rank any number of candidates."""
    nodes, size = parents.shape, scores.shape[-1]

    def rows(values: Tensor) -> tuple:
        return view(values.contiguous().expand(*nodes, size))[:3]

    race = scores.new_empty(*nodes, size, dtype=torch.float32)
    children = parents.new_empty(*nodes, count), race.new_empty(*nodes, count)
    q, vocabulary = None, 0
    drawing: tuple = (None,) * 4
    if draw is not None:
        vocabulary = draw.vocab_size
        q = (race.new_empty if ids is None and size == vocabulary else race.new_zeros)(*nodes, vocabulary)
        drawing = float(draw.temperature), draw.keys.contiguous(), draw.lengths.contiguous(), draw.depth
    inputs = (*rows(scores), *((None, 0, 0) if ids is None else rows(ids)), *view(parents))
    args = (*inputs, children, race, q, *drawing, size, count, vocabulary)
    run(_children_kernel, scores.device, tuple(nodes), *args, num_warps=16)
    return Children(*children, q)
