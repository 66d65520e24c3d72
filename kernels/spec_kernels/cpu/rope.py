"""Rotates queries and keys, and stores keys and values in the cache."""

from typing import Any

from numba.extending import register_jitable
from torch import Tensor

from spec_kernels.cpu.launch import REFUSED, Task, arguments, claim
from spec_kernels.cpu.operands import (
    CACHE_WORDS,
    LAYOUT_WORDS,
    cache_words,
    dense_rows,
    layout_words,
    require,
    widened,
)
from spec_kernels.cpu.vectors import floats, longs, put, rounded, shorts
from spec_kernels.layout import Layout


@register_jitable
def _rotate(y: Any, x: Any, cos: Any, sin: Any, half: int, narrow: bool) -> None:
    """In a block, x comes straight from a norm, so it is rounded here."""
    for i in range(half):
        first, second = rounded(x[i], narrow), rounded(x[half + i], narrow)
        put(y, i, rounded(first * cos[i] - second * sin[i], narrow))
    for i in range(half):
        first, second = rounded(x[i], narrow), rounded(x[half + i], narrow)
        put(y, half + i, rounded(second * cos[half + i] + first * sin[half + i], narrow))


@register_jitable
def _copy(y: Any, x: Any, size: int) -> None:
    for i in range(size):
        put(y, i, x[i])


@Task
def rotate_and_store(words: Any) -> None:
    batch, new, total, slots, slots_b, lengths, lengths_b = arguments(words, 0, 7)
    slot_count, kv_heads, capacity = arguments(words, LAYOUT_WORDS, 3)
    keys, keys_b, keys_h, keys_s, size = arguments(words, LAYOUT_WORDS + 3, 5)
    values, values_b, values_h, values_s, v_size, itemsize = arguments(words, LAYOUT_WORDS + 8, 6)
    own = LAYOUT_WORDS + CACHE_WORDS
    q, q_b, q_n, q_h, k, k_b, k_n, k_h, v, v_b, v_n, v_h = arguments(words, own, 12)
    cosines, cos_b, cos_n, sines, sin_b, sin_n, out, heads = arguments(words, own + 12, 8)
    half = size // 2
    while True:
        item = claim(words)
        if item >= batch * new:
            return
        b, n = item // new, item % new
        slot, length = longs(slots)[b * slots_b], longs(lengths)[b * lengths_b]
        if not (0 <= slot < slot_count and 0 <= length <= capacity - total):
            words[REFUSED] = 1
            return
        index = length + total - new + n
        cos, sin = floats(cosines + 4 * (b * cos_b + n * cos_n)), floats(sines + 4 * (b * sin_b + n * sin_n))
        for head in range(heads):
            x = floats(q + 4 * (b * q_b + n * q_n + head * q_h))
            _rotate(floats(out + 4 * (item * heads + head) * size), x, cos, sin, half, itemsize == 2)
        for head in range(kv_heads):
            key = floats(k + 4 * (b * k_b + n * k_n + head * k_h))
            value = floats(v + 4 * (b * v_b + n * v_n + head * v_h))
            key_place = keys + itemsize * (slot * keys_b + head * keys_h + index * keys_s)
            value_place = values + itemsize * (slot * values_b + head * values_h + index * values_s)
            if itemsize == 4:
                _rotate(floats(key_place), key, cos, sin, half, False)
                _copy(floats(value_place), value, v_size)
            else:
                _rotate(shorts(key_place), key, cos, sin, half, True)
                _copy(shorts(value_place), value, v_size)


def rope_store(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    layout: Layout,
) -> Tensor:
    """Half-split RoPE. q [B, N, Hq, D]; k, v [B, N, Hkv, D]; cos, sin [B, N, D]. Returns the rotated q."""
    words = [*layout_words(layout), *cache_words(k_cache, v_cache)]
    batch, new, heads, size = q.shape
    _, kv_heads, _, k_size = k_cache.shape
    require(words[:2] == [batch, new] and size == k_size and size % 2 == 0, "q [B, N, Hq, D] with an even D")
    require(k.shape == (batch, new, kv_heads, size), "k [B, N, Hkv, D]")
    require(v.shape == (batch, new, kv_heads, v_cache.shape[3]), "v [B, N, Hkv, Dv]")
    require(q.dtype == k.dtype == v.dtype == k_cache.dtype, "q, k and v of the cache's dtype")
    angles = cos.expand(batch, new, size), sin.expand(batch, new, size)
    inputs = [dense_rows(widened(each)) for each in (q, k, v, *angles)]
    for tensor in inputs:
        words += (tensor.data_ptr(), *tensor.stride()[:-1])
    out = inputs[0].new_empty(q.shape)
    rotate_and_store(8 * q.numel(), *words, out.data_ptr(), heads)
    return out.to(q.dtype)
