"""An argmax over the vocabulary in two stages, shared by the verifiers.

One program per row would leave most of a GPU idle. So each program takes a chunk of a row and writes its
best score and id, and a later kernel reduces the chunks of the rows that it needs.
"""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels.launch import at, cdiv, jit, padded, run, tl, view
from spec_kernels.noise import EMIT, kernel_gumbel
from spec_kernels.verdict import Emission, Verdict


def chunking(vocabulary: int) -> tuple[int, int]:
    """The width of a chunk, and how many make a row."""
    width = min(padded(vocabulary), 2048)
    return width, cdiv(vocabulary, width)


def node_lanes(count: int) -> int:
    """The same for every tree that the engine allows, so that a tree of a new size compiles nothing."""
    return max(padded(count), 2048)


def empty(logits: Tensor, rows: int) -> tuple[Tensor, Tensor]:
    """Room for the chunks' scores and ids, each [B, rows, chunks], of logits [B, N, V]."""
    shape = (len(logits), rows, chunking(logits.shape[2])[1])
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


@jit
def load_row(rows: tl.tuple, row: tl.tensor, ids: tl.tensor, V: tl.constexpr) -> tl.tensor:
    """Float32 logits of rows [B * N, V], and -inf beyond the vocabulary."""
    return tl.where(ids < V, tl.load(at(rows, (row, ids)), ids < V).to(tl.float32), -float("inf"))


@jit
def best_of(scores: tl.tensor, ids: tl.tensor) -> tl.tuple:
    scores = tl.where(scores != scores, float("inf"), scores)  # NaN wins, as in torch, so the id is valid
    best = tl.max(scores, 0)
    return best, tl.min(tl.where(scores == best, ids, 2**31 - 1), 0)


@jit
def store_chunk(chunks: tl.tuple, row: tl.tensor, scores: tl.tensor, ids: tl.tensor) -> None:
    """The first stage. The grid's second axis counts chunks."""
    best, token = best_of(scores, ids)
    cell = row * tl.num_programs(1) + tl.program_id(1)
    tl.store(chunks[0] + cell, best)
    tl.store(chunks[1] + cell, token)


@jit
def reduce_row(chunks: tl.tuple, row: tl.tensor, CHUNKS: tl.constexpr, LANES: tl.constexpr) -> tl.tuple:
    """The second stage: the row's best score and its lowest id."""
    cells = row * CHUNKS + tl.minimum(tl.arange(0, LANES), CHUNKS - 1)
    return best_of(tl.load(chunks[0] + cells), tl.load(chunks[1] + cells))


@jit
def load_tree(
    tokens: tl.tensor, parents: tl.tensor, request: tl.tensor, count: tl.tensor, NODES: tl.constexpr
) -> tl.tuple:
    """One request's node indices, tokens and parents, padded with absent nodes."""
    nodes = tl.arange(0, NODES)
    cells = request * count + nodes
    return nodes, tl.load(tokens + cells, nodes < count, -1), tl.load(parents + cells, nodes < count, -1)


@jit
def level_of(parents: tl.tensor, node: tl.tensor, depth: tl.tensor) -> tl.tensor:
    """A node's depth, or `depth` if that is less. `parents` points at its request's row."""
    level = 0
    while (node > 0) & (level < depth):
        node = tl.load(parents + node).to(tl.int32)
        level += 1
    return level


@jit
def _argmax_kernel(
    logits: tl.tuple,
    chunks: tl.tuple,
    parents: tl.tensor,
    temperature: tl.tensor,
    keys: tl.tensor,
    positions: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    ids = tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    scores = load_row(logits, row, ids, V)
    if keys is not None:  # Nodes of one depth share their noise: at most one of them is reached.
        request = row // count
        position = tl.load(positions + request) + level_of(parents + request * count, row % count, depth)
        scores = scores / temperature + kernel_gumbel(tl.load(keys + request), position, EMIT, ids)
    store_chunk(chunks, row, scores, ids)


@jit
def _descend_kernel(
    chunks: tl.tuple,
    tokens: tl.tensor,
    parents: tl.tensor,
    verdict: tl.tuple,
    count: tl.tensor,
    depth: tl.tensor,
    NODES: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
) -> None:
    request = tl.program_id(0)
    nodes, node_tokens, node_parents = load_tree(tokens, parents, request, count, NODES)
    path = verdict[0] + request * (depth + 1)
    node = 0
    accepted = 0
    for level in range(depth):
        tl.store(path + level, node)
        choice = reduce_row(chunks, request * count + node, CHUNKS, LANES)[1]
        child = tl.min(tl.where((node_parents == node) & (node_tokens == choice), nodes, NODES), 0)
        accepted += (child < NODES).to(tl.int32)
        node = tl.where(child < NODES, child, node)
    tl.store(path + depth, node)
    tl.store(verdict[1] + request, accepted)
    tl.store(verdict[2] + request, reduce_row(chunks, request * count + node, CHUNKS, LANES)[1])


def descend(
    logits: Tensor, tokens: Tensor, parents: Tensor, depth: int, draw: Emission | None = None
) -> Verdict:
    """Walk down from the root while a node's likeliest token, or else its draw, is a child."""
    batch, count, size = logits.shape
    width, across = chunking(size)
    chunks, verdict, parents = empty(logits, count), Verdict.empty(tokens, depth), parents.contiguous()
    args = (view(logits.flatten(0, 1)), chunks, parents, *(draw or [None] * 3), count, depth)
    run(_argmax_kernel, tokens.device, (batch * count, across), *args, size, width)
    args = (chunks, tokens.contiguous(), parents, tuple(verdict), count, depth)
    run(_descend_kernel, tokens.device, (batch,), *args, node_lanes(count), across, padded(across))
    return verdict
