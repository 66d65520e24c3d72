"""Tree attention that reads each live prefix in place, with a running softmax over blocks of keys.

A node takes its ancestors as if they followed the prefix with no others between. So it sums in the order that
plain decoding would, and gets the same bits in any tree. Quantised layers would magnify any difference.
"""

import math
from typing import Any

import numpy as np
from numba.extending import register_jitable
from torch import Tensor

from spec_kernels.cpu.launch import REFUSED, Task, arguments, claim, from_bits, to_bits
from spec_kernels.cpu.operands import (
    CACHE_WORDS,
    LAYOUT_WORDS,
    cache_words,
    check,
    dense,
    dense_rows,
    layout_words,
    require,
    widened,
)
from spec_kernels.cpu.vectors import (
    eight_dots,
    exp,
    flags,
    floats,
    fma,
    get,
    largest,
    load,
    long_scratch,
    longs,
    scratch,
    shifted,
    shorts,
    splat,
    store,
    total,
)
from spec_kernels.layout import Layout

_KEYS = 64  # a block: its keys and values stay in the first-level cache while the rows take turns
_ROWS = 16  # (node, query head) pairs of one KV head in a work item
_NO_WINDOW = 1 << 62


@register_jitable
def _score(scores: Any, query: Any, keys: Any, places: Any, stride: int, size: int, count: int) -> None:
    """Adds the query's dot products with the keys at `count` places, and up to seven more."""
    for j in range(0, count, 8):
        store(scores, j, load(scores, j, 8) + eight_dots(query, keys, shifted(places, j), stride, size >> 3))
    for i in range(size & -8, size):
        for j in range(count):
            scores[j] += query[i] * get(keys, places[j] * stride + i)


@register_jitable
def _mix(
    out: Any, keep: float, weights: Any, values: Any, places: Any, stride: int, size: int, count: int
) -> None:
    """out = keep * out + weights @ values[places]."""
    for i in range(0, size & -64, 64):
        wide = load(out, i, 64) * splat(keep, 64)
        for j in range(count):
            wide = fma(splat(weights[j], 64), load(values, places[j] * stride + i, 64), wide)
        store(out, i, wide)
    for i in range(size & -64, size & -8, 8):
        narrow = load(out, i, 8) * splat(keep, 8)
        for j in range(count):
            narrow = fma(splat(weights[j], 8), load(values, places[j] * stride + i, 8), narrow)
        store(out, i, narrow)
    for i in range(size & -8, size):
        single = out[i] * keep
        for j in range(count):
            single += weights[j] * get(values, places[j] * stride + i)
        out[i] = single


@register_jitable
def _mask(
    scores: Any, places: Any, cursor: Any, words: Any, b: int, n: int, length: int, start: int, window: int
) -> int:
    """Lists the places of node n's next block of keys. A score is 0 inside the window, and otherwise -inf.

    `cursor` holds the first entry that no block has looked at. Returns the last key seen, plus 1.
    """
    _, new, entries = arguments(words, 0, 3)
    mask, mask_b, mask_n, mask_t, depths, depths_b, depths_t = arguments(words, 7, 7)
    sees, depth = flags(mask + b * mask_b + n * mask_n), longs(depths + 8 * b * depths_b)
    horizon = length + depth[(entries - new + n) * depths_t] - window
    listed = min(max(length - start, 0), _KEYS)
    for j in range(listed):
        places[j] = start + j
    if horizon < start and listed == _KEYS:
        store(scores, 0, splat(0, _KEYS))
        return _KEYS
    store(scores, 0, splat(-np.inf, _KEYS))
    for j in range(max(horizon + 1 - start, 0), listed):
        scores[j] = 0
    count, t = listed if start + listed - 1 > horizon else 0, cursor[0]
    while listed < _KEYS and t < entries:
        if sees[t * mask_t]:
            places[listed] = length + t
            if length + depth[t * depths_t] > horizon:
                scores[listed], count = 0, listed + 1
            listed += 1
        t += 1
    cursor[0] = t
    for j in range(count, (count + 7) & -8):
        places[j] = places[count - 1]
    return count


@Task
def attend(words: Any) -> None:
    batch, new, entries, slots, slots_b, lengths, lengths_b = arguments(words, 0, 7)
    slot_count, kv_heads, capacity = arguments(words, LAYOUT_WORDS, 3)
    k_cache, k_b, k_h, k_s, size, v_cache, v_b, v_h, v_s, v_size, itemsize = arguments(
        words, LAYOUT_WORDS + 3, 11
    )
    q, q_b, q_n, q_h, result, heads, scale, window, cap, sinks = arguments(
        words, LAYOUT_WORDS + CACHE_WORDS, 10
    )
    scores, peaks, masses = scratch(_KEYS), scratch(_ROWS), scratch(_ROWS)
    places, cursors = long_scratch(_KEYS), long_scratch(_ROWS)
    group = heads // kv_heads
    parts = -(-new * group // _ROWS)
    while True:
        item = claim(words)
        if item >= batch * kv_heads * parts:
            return
        b, kv_head, part = item // (kv_heads * parts), item // parts % kv_heads, item % parts
        slot, length = longs(slots)[b * slots_b], longs(lengths)[b * lengths_b]
        if not (0 <= slot < slot_count and 0 <= length <= capacity - entries):
            words[REFUSED] = 1
            return
        first = new * group * part // parts
        rows = new * group * (part + 1) // parts - first
        end = length + entries
        keys = k_cache + itemsize * (slot * k_b + kv_head * k_h)
        values = v_cache + itemsize * (slot * v_b + kv_head * v_h)
        for start in range(0, end, _KEYS):
            for row in range(rows):
                n, head = (first + row) // group, kv_head * group + (first + row) % group
                out = floats(result + 4 * ((b * new + n) * heads + head) * v_size)
                if start == 0:
                    # A sink is a key with no value.
                    peaks[row] = floats(sinks)[head] if sinks else np.float32(-np.inf)
                    masses[row], cursors[row] = 1 if sinks else 0, 0
                    for i in range(v_size):
                        out[i] = 0
                count = _mask(scores, places, shifted(cursors, row), words, b, n, length, start, window)
                if count:
                    query = floats(q + 4 * (b * q_b + n * q_n + head * q_h))
                    if itemsize == 4:
                        _score(scores, query, floats(keys), places, k_s, size, count)
                    else:
                        _score(scores, query, shorts(keys), places, k_s, size, count)
                    store(scores, 0, load(scores, 0, _KEYS) * splat(from_bits(scale), _KEYS))
                    for j in range(count if cap else 0):
                        if scores[j] > -np.inf:
                            scores[j] = from_bits(cap) * math.tanh(scores[j] / from_bits(cap))
                    peak = max(peaks[row], largest(load(scores, 0, _KEYS)))
                    for j in range(0, _KEYS, 16):
                        store(scores, j, exp(load(scores, j, 16) - splat(peak, 16)))
                    keep = total(exp(splat(peaks[row] - peak, 1)))
                    peaks[row], masses[row] = peak, masses[row] * keep + total(load(scores, 0, _KEYS))
                    if itemsize == 4:
                        _mix(out, keep, scores, floats(values), places, v_s, v_size, count)
                    else:
                        _mix(out, keep, scores, shorts(values), places, v_s, v_size, count)
                if start + _KEYS >= end and masses[row] > 0:
                    for i in range(v_size):
                        out[i] /= masses[row]


def option_words(
    heads: int, scale: float, window: int | None, softcap: float | None, sinks: Tensor | None
) -> tuple[int, ...]:
    """The last arguments of `attend`."""
    require(scale > 0, "a scale above 0")
    require(sinks is None or (check(sinks).shape == (heads,) and sinks.is_contiguous()), "sinks [Hq]")
    reach = _NO_WINDOW if window is None else window
    return heads, to_bits(scale), reach, to_bits(softcap or 0.0), 0 if sinks is None else sinks.data_ptr()


def tree_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    layout: Layout,
    scale: float,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """q [B, N, Hq, D] over caches [slots, Hkv, S, D] that already hold the new entries -> [B, N, Hq, Dv]."""
    words = (*layout_words(layout), *cache_words(k_cache, v_cache))
    require(q.dtype == k_cache.dtype, "queries of the cache's dtype")
    q, sinks = dense_rows(widened(q)), None if sinks is None else dense(widened(sinks))
    batch, new, heads, size = q.shape
    _, kv_heads, _, k_size = k_cache.shape
    require(words[:2] == (batch, new) and size == k_size, "q [B, N, Hq, D] to match the layout and the cache")
    require(heads % kv_heads == 0, "a whole number of query heads per KV head")
    out = q.new_empty((batch, new, heads, v_cache.shape[3]))
    options = option_words(heads, scale, window, softcap, sinks)
    work = 4 * q.numel() * (layout.bound + words[2])
    attend(work, *words, q.data_ptr(), *q.stride()[:3], out.data_ptr(), *options)
    return out.to(k_cache.dtype)
