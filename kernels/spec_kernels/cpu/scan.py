"""The gated delta rule and Mamba-2, node by node. A thread takes a head, whose state stays in its cache."""

import math
from typing import Any

import numpy as np
import torch
from numba.extending import register_jitable
from torch import Tensor

from spec_kernels.cpu.launch import REFUSED, Task, arguments, claim
from spec_kernels.cpu.operands import LAYOUT_WORDS, check, dense, layout_words, require
from spec_kernels.cpu.vectors import flags, floats, fma, load, longs, shifted, splat, store, total
from spec_kernels.layout import Layout
from spec_kernels.tree_scan import EPSILON

_LANES, _COLUMNS = 16, 32


@register_jitable
def _dot(left: Any, right: Any, size: int) -> Any:
    whole, sums = size - size % _LANES, splat(0, _LANES)
    for i in range(0, whole, _LANES):
        sums = fma(load(left, i, _LANES), load(right, i, _LANES), sums)
    result = total(sums)
    for i in range(whole, size):
        result += left[i] * right[i]
    return result


@register_jitable
def _decay(probes: Any, g: Any, keys: int, decays: int) -> None:
    """A decay of the state is a decay of what reads it: q and k, side by side in `probes`."""
    factor = math.exp(g[0])
    for i in range(keys):
        if decays > 1:
            factor = math.exp(g[i])
        probes[i] *= factor
        probes[keys + i] *= factor


@register_jitable
def _read_record(reads: Any, probes: Any, record: Any, keys: int, values: int) -> None:
    by_q, by_k = _dot(probes, record, keys), _dot(shifted(probes, keys), record, keys)
    for i in range(values):
        reads[i] += by_q * record[keys + i]
        reads[values + i] += by_k * record[keys + i]


@register_jitable
def _read_state(reads: Any, probes: Any, state: Any, keys: int, values: int) -> None:
    whole = values - values % _COLUMNS
    for i in range(0, whole, _COLUMNS):
        by_q, by_k = load(reads, i, _COLUMNS), load(reads, values + i, _COLUMNS)
        for row in range(keys):
            part = load(state, row * values + i, _COLUMNS)
            by_q = fma(splat(probes[row], _COLUMNS), part, by_q)
            by_k = fma(splat(probes[keys + row], _COLUMNS), part, by_k)
        store(reads, i, by_q)
        store(reads, values + i, by_k)
    for i in range(whole, values):
        for row in range(keys):
            reads[i] += probes[row] * state[row * values + i]
            reads[values + i] += probes[keys + row] * state[row * values + i]


@register_jitable
def _advance(state: Any, record: Any, keys: int, values: int, decays: int) -> None:
    u, g = shifted(record, keys), shifted(record, keys + values)
    whole, factor = values - values % _COLUMNS, math.exp(g[0])
    for row in range(keys):
        if decays > 1:
            factor = math.exp(g[row])
        line, left, k = shifted(state, row * values), splat(factor, _COLUMNS), splat(record[row], _COLUMNS)
        for i in range(0, whole, _COLUMNS):
            store(line, i, fma(k, load(u, i, _COLUMNS), left * load(line, i, _COLUMNS)))
        for i in range(whole, values):
            line[i] = record[row] * u[i] + factor * line[i]


@Task
def scan(words: Any) -> None:
    batch, new, count, slots, slots_b, _, _, mask, mask_b, mask_n, mask_t = arguments(words, 0, 11)
    qs, ks, vs, gs, betas, skips, out, workspace = arguments(words, LAYOUT_WORDS, 8)
    key_heads, delta, fold = arguments(words, LAYOUT_WORDS + 8, 3)
    states, records, slot_count, entries, heads, keys, values, size = arguments(words, LAYOUT_WORDS + 11, 8)
    decays, old = size - keys - values, count - new
    while True:
        item = claim(words)
        if item >= batch * heads:
            return
        b, head = item // heads, item % heads
        slot = longs(slots)[b * slots_b]
        if not 0 <= slot < slot_count:
            words[REFUSED] = 1
            return
        state = floats(states + 4 * (slot * heads + head) * keys * values)
        first = floats(records + 4 * (slot * entries * heads + head) * size)
        probes = floats(workspace + 4 * item * 3 * size)
        reads, spare = shifted(probes, 2 * keys), shifted(probes, 2 * size)
        for n in range(new):
            place, entry = (b * new + n) * heads + head, old + n - fold
            shared = 4 * (place // (heads // key_heads)) * keys
            q, k, v = floats(qs + shared), floats(ks + shared), floats(vs + 4 * place * values)
            g = floats(gs + 4 * place * decays)
            record = spare if n < fold else shifted(first, entry * heads * size)
            q_scale = k_scale = np.float32(1)
            if delta:
                q_scale = np.float32(1 / math.sqrt((_dot(q, q, keys) + EPSILON) * keys))
                k_scale = np.float32(1 / math.sqrt(_dot(k, k, keys) + EPSILON))
            for i in range(keys):
                probes[i] = q[i] * q_scale
                probes[keys + i] = record[i] = k[i] * k_scale
            for i in range(decays):
                record[keys + values + i] = g[i]
            for i in range(2 * values):
                reads[i] = 0
            own = _dot(probes, record, keys)

            _decay(probes, g, keys, decays)
            for earlier in range(entry - 1, -1, -1):
                if flags(mask)[b * mask_b + n * mask_n + (fold + earlier) * mask_t]:
                    ancestor = shifted(first, earlier * heads * size)
                    _read_record(reads, probes, ancestor, keys, values)
                    _decay(probes, shifted(ancestor, keys + values), keys, decays)
            _read_state(reads, probes, state, keys, values)

            beta, skip = floats(betas)[place], floats(skips)[head] if skips else np.float32(0)
            y = floats(out + 4 * place * values)
            for i in range(values):
                record[keys + i] = u = beta * (v[i] - reads[values + i] if delta else v[i])
                y[i] = reads[i] + own * u + skip * v[i]
            if n < fold:
                _advance(state, record, keys, values, decays)


@Task
def keep(words: Any) -> None:
    layers, batch, longest, slots, path, counts = arguments(words, 0, 6)
    states, records, slot_count, entries, heads, keys, values, size = arguments(words, 6, 8)
    while True:
        item = claim(words)
        if item >= layers * batch * heads:
            return
        layer, b, head = item // (batch * heads), item // heads % batch, item % heads
        slot = longs(slots)[b]
        row = layer * slot_count + slot
        for step in range(min(longs(counts)[b], longest)):
            entry = longs(path)[b * longest + step]
            if not (0 <= slot < slot_count and 0 <= entry < entries):
                words[REFUSED] = 1
                return
            state = floats(states + 4 * (row * heads + head) * keys * values)
            record = floats(records + 4 * ((row * entries + entry) * heads + head) * size)
            _advance(state, record, keys, values, size - keys - values)


def tree_scan(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor,
    records: Tensor,
    layout: Layout,
    delta: bool,
    skip: Tensor | None = None,
    fold: int = 0,
) -> Tensor:
    """As `spec_kernels.tree_scan.twin`."""
    places, stored = layout_words(layout), _state_words(state, records)
    (batch, new, count), (entries, heads, keys, values, size) = places[:3], stored[3:]
    key_heads = q.shape[2]
    require(
        q.shape == k.shape == (batch, new, key_heads, keys)
        and v.shape == (batch, new, heads, values)
        and g.shape[:3] == beta.shape == (batch, new, heads)
        and g.numel() == beta.numel() * (size - keys - values)
        and heads % key_heads == 0
        and (skip is None or skip.shape == (heads,))
        and state.dim() == 4,
        "inputs that match the layout and the state",
    )
    require(0 <= fold <= (new if new == count else 0), "a chain with no earlier entries to fold")
    require(count - fold <= entries, "a record for every entry")
    inputs = [None if x is None else dense(x.float()) for x in (q, k, v, g, beta, skip)]
    out, workspace = q.new_empty(v.shape), q.new_empty(batch, heads, 3 * size)
    addresses = (0 if x is None else x.data_ptr() for x in (*inputs, out, workspace))
    scan(4 * keys * out.numel(), *places, *addresses, key_heads, delta, fold, *stored)
    return out.to(v.dtype)


def keep_scan(states: Tensor, records: Tensor, slots: Tensor, path: Tensor, counts: Tensor) -> None:
    """As `spec_kernels.keep_scan.twin`."""
    stored = _state_words(states, records)
    require(states.dim() == 5 and slots.shape == counts.shape == path.shape[:1], "a path for each slot")
    indices = [check(x, torch.int64).contiguous() for x in (slots, path, counts)]
    keep(states.numel(), len(states), *path.shape, *(x.data_ptr() for x in indices), *stored)


def _state_words(state: Tensor, records: Tensor) -> tuple[int, ...]:
    """Their addresses; then slots, entries, heads, K, V and the size of a record."""
    *leading, heads, keys, values = check(state).shape
    entries, _, size = check(records).shape[-3:]
    require(
        records.shape == (*leading, entries, heads, size) and size - keys - values in (1, keys),
        "records that match the state",
    )
    require(state.is_contiguous() and records.is_contiguous(), "a contiguous state and records")
    return state.data_ptr(), records.data_ptr(), leading[-1], entries, heads, keys, values, size
