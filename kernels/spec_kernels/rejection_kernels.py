"""The rejection rule in Triton, with every node judged at once.

After any number of rejections the residual is (p - c q)+ / Z, for two scalars. A rejection adds Z / Q to c,
where Q is the mass left in q, and the new Z costs one pass over the vocabulary. So no residual is stored,
and a node's last child costs no pass: a chain needs none.
"""

from __future__ import annotations

import torch
from torch import Tensor

from spec_kernels import chunked_argmax
from spec_kernels.launch import at, constant, jit, padded, run, tl, view
from spec_kernels.noise import ACCEPT, EMIT, kernel_gumbel, kernel_uniform
from spec_kernels.verdict import Emission, Verdict

# At a low temperature the mass left in q can be subnormal. Scaling q keeps Z / Q finite.
_LIFT = constant(2.0**60)


@jit
def _draft(q: tl.tuple, row: tl.tensor, ids: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(at(q, (row, ids)), live, 0.0).to(tl.float32) * _LIFT


@jit
def _any(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32), 0) > 0


@jit
def _pick(values: tl.tensor, flag: tl.tensor) -> tl.tensor:
    return tl.sum(tl.where(flag, values, 0), 0)


@jit
def _sums_kernel(
    inputs: tl.tuple,
    sums: tl.tensor,
    count: tl.tensor,
    temperature: tl.tensor,
    V: tl.constexpr,
    NODES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """For a chunk of a node with children: its softmax's peak and mass, and q's mass outside the children."""
    logits, q, tokens, parents, _, _ = inputs
    row, chunk = tl.program_id(0), tl.program_id(1)
    request, node = row // count, row % count
    _nodes, node_tokens, node_parents = chunked_argmax.load_tree(tokens, parents, request, count, NODES)
    children = (node_parents == node) & (node_tokens >= 0)
    if _any(children):
        ids = chunk * WIDTH + tl.arange(0, WIDTH)
        scores = chunked_argmax.load_row(logits, row, ids, V) / temperature
        peak = tl.maximum(tl.max(scores, 0), -3e38)
        # Summed rather than taken from 1, which would cancel when the children hold nearly all of q.
        spare = _draft(q, row, ids, ids < V)
        children = children & (node_tokens // WIDTH == chunk)
        while _any(children):
            token = tl.max(tl.where(children, node_tokens, -1), 0)
            spare = tl.where(ids == token, 0.0, spare)
            children = children & (node_tokens != token)
        cell = sums + (row * tl.num_programs(1) + chunk) * 3
        tl.store(cell, peak)
        tl.store(cell + 1, tl.sum(tl.exp(scores - peak), 0))
        tl.store(cell + 2, tl.sum(spare, 0))


@jit
def _judge_kernel(
    inputs: tl.tuple,
    sums: tl.tensor,
    successors: tl.tensor,
    residuals: tl.tensor,
    count: tl.tensor,
    depth: tl.tensor,
    temperature: tl.tensor,
    V: tl.constexpr,
    NODES: tl.constexpr,
    CHUNKS: tl.constexpr,
    LANES: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Per node: the accepted child or itself; the last two values of c; its softmax's peak and mass."""
    logits, q, tokens, parents, keys, positions = inputs
    row = tl.program_id(0)
    request, node = row // count, row % count
    nodes, node_tokens, node_parents = chunked_argmax.load_tree(tokens, parents, request, count, NODES)
    level = chunked_argmax.level_of(parents + request * count, node, depth)
    pending = (node_parents == node) & (node_tokens >= 0)
    successor = node
    c = 0.0
    earlier_c = 0.0
    if _any(pending) & (level < depth):
        lanes = tl.arange(0, LANES)
        cells = sums + (row * CHUNKS + lanes) * 3
        peaks = tl.load(cells, lanes < CHUNKS, -3e38)
        peak = tl.max(peaks, 0)
        mass = tl.sum(tl.load(cells + 1, lanes < CHUNKS, 0.0) * tl.exp(peaks - peak), 0)
        spare = tl.sum(tl.load(cells + 2, lanes < CHUNKS, 0.0), 0)
        tl.store(residuals + row * 4 + 2, peak)
        tl.store(residuals + row * 4 + 3, mass)

        wanted = chunked_argmax.load_row(logits, row, tl.where(pending, node_tokens, 0), V)
        wanted = tl.exp(wanted / temperature - peak) / mass
        offered = _draft(q, row, node_tokens, pending)
        unseen = pending
        while _any(unseen):  # a repeated token was no draw, and neither was one outside q's support
            first = nodes == tl.min(tl.where(unseen, nodes, NODES), 0)
            same = node_tokens == _pick(node_tokens, first)
            offered = tl.where(same & ~first, 0.0, offered)
            unseen = unseen & ~same
        pending = offered > 0

        key, position = tl.load(keys + request), tl.load(positions + request) + level
        z = 1.0
        sibling = 0
        while _any(pending):
            child = tl.min(tl.where(pending, nodes, NODES), 0)
            left = spare + _pick(offered, pending)
            share = _pick(offered, nodes == child)
            excess = _pick(wanted, nodes == child) - c * share
            passed = kernel_uniform(key, position, ACCEPT, sibling) * (share / left) < excess / z
            successor = tl.where(passed, child, successor)
            pending = pending & (nodes > tl.where(passed, NODES, child))
            earlier_c = c
            c += z / left
            sibling += 1
            if _any(pending):
                summed = tl.zeros([WIDTH], tl.float32)
                for start in range(0, V, WIDTH):
                    ids = start + tl.arange(0, WIDTH)
                    p = tl.exp(chunked_argmax.load_row(logits, row, ids, V) / temperature - peak) / mass
                    summed += tl.maximum(p - c * _draft(q, row, ids, ids < V), 0.0)
                new_z = tl.sum(summed, 0)
                c = tl.where(new_z > 0, c, earlier_c)
                z = tl.where(new_z > 0, new_z, z)
    tl.store(successors + row, successor)
    tl.store(residuals + row * 4, c)
    tl.store(residuals + row * 4 + 1, earlier_c)


@jit
def _draw_kernel(
    inputs: tl.tuple,
    successors: tl.tensor,
    residuals: tl.tensor,
    chunks: tl.tuple,
    verdict: tl.tuple,
    count: tl.tensor,
    depth: tl.tensor,
    temperature: tl.tensor,
    V: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    """Follow the successors. Draw from the last residual, and from the one before in case that is empty."""
    logits, q, _, _, keys, positions = inputs
    request, writes = tl.program_id(0), tl.program_id(1) == 0
    node = 0
    accepted = 0
    for level in range(depth + 1):
        tl.store(verdict[0] + request * (depth + 1) + level, node, writes)
        successor = tl.load(successors + request * count + node)
        accepted += (successor != node).to(tl.int32)
        node = successor
    tl.store(verdict[1] + request, accepted, writes)

    row, ids = request * count + node, tl.program_id(1) * WIDTH + tl.arange(0, WIDTH)
    noise = kernel_gumbel(tl.load(keys + request), tl.load(positions + request) + accepted, EMIT, ids)
    scores = chunked_argmax.load_row(logits, row, ids, V) / temperature
    for back in tl.static_range(2):
        c = tl.load(residuals + row * 4 + back)
        logs = scores  # with nothing rejected, exactly the baseline's draw
        if c > 0:
            p = tl.exp(scores - tl.load(residuals + row * 4 + 2)) / tl.load(residuals + row * 4 + 3)
            logs = tl.log(tl.maximum(p - c * _draft(q, row, ids, ids < V), 0.0))
        chunked_argmax.store_chunk(chunks, request * 2 + back, logs + noise, ids)


@jit
def _bonus_kernel(chunks: tl.tuple, bonus: tl.tensor, CHUNKS: tl.constexpr, LANES: tl.constexpr) -> None:
    request = tl.program_id(0)
    best, token = chunked_argmax.reduce_row(chunks, request * 2, CHUNKS, LANES)
    fallback = chunked_argmax.reduce_row(chunks, request * 2 + 1, CHUNKS, LANES)[1]
    tl.store(bonus + request, tl.where(best > -float("inf"), token, fallback))


def launch(logits: Tensor, tokens: Tensor, parents: Tensor, depth: int, draw: Emission, q: Tensor) -> Verdict:
    """As the twin, but tokens, parents, keys and positions must be contiguous."""
    temperature, keys, positions = draw
    device, (batch, count, size) = logits.device, logits.shape
    width, across = chunked_argmax.chunking(size)
    inputs = (view(logits.flatten(0, 1)), view(q.flatten(0, 1)), tokens, parents, keys, positions)
    sums = logits.new_empty(batch, count, across, 3, dtype=torch.float32)
    successors, residuals = sums.new_empty(batch, count, dtype=torch.int32), sums.new_empty(batch, count, 4)
    chunks, verdict = chunked_argmax.empty(logits, 2), Verdict.empty(tokens, depth)
    nodes, lanes, stride = chunked_argmax.node_lanes(count), padded(across), min(padded(size), 16384)
    run(_sums_kernel, device, (batch * count, across), inputs, sums, count, temperature, size, nodes, width)
    judging = (sums, successors, residuals, count, depth, temperature, size, nodes, across, lanes, stride)
    run(_judge_kernel, device, (batch * count,), inputs, *judging, num_warps=16)
    drawing = (successors, residuals, chunks, tuple(verdict), count, depth, temperature, size, width)
    run(_draw_kernel, device, (batch, across), inputs, *drawing)
    run(_bonus_kernel, device, (batch,), chunks, verdict.bonus, across, lanes, num_warps=1)
    return verdict
