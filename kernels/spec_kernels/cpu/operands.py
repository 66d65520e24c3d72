"""Checks on the tensors whose addresses a task receives. A task trusts them, so a misuse must raise here."""

import torch
from torch import Tensor

from spec_kernels.layout import Layout


def require(condition: bool, expectation: str) -> None:
    if not condition:
        raise ValueError(f"The CPU kernels need {expectation}.")


def check(tensor: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    if tensor.dtype is not dtype or not tensor.is_cpu:
        raise ValueError(f"The CPU kernels need {dtype} on the CPU, not {tensor.dtype} on {tensor.device}.")
    return tensor


def widened(tensor: Tensor) -> Tensor:
    """The kernels compute in float32. Those that take bfloat16 round their results to it."""
    return tensor.float() if tensor.dtype is torch.bfloat16 else tensor


def dense(tensor: Tensor) -> Tensor:
    """A contiguous float32 input. Keep the result alive until the task has run: it may be a copy."""
    return check(tensor).contiguous()


def dense_rows(tensor: Tensor) -> Tensor:
    """Like `dense`, but only the last dimension need be contiguous."""
    return check(tensor) if tensor.stride(-1) == 1 else dense(tensor)


def cache_words(k_cache: Tensor, v_cache: Tensor) -> tuple[int, ...]:
    """Slots, heads and capacity; then for keys and for values: address, three strides and head size.

    The last is the size of an element, float32 or bfloat16.
    """
    dtype = torch.bfloat16 if k_cache.dtype is torch.bfloat16 else torch.float32
    k_shape, v_shape = check(k_cache, dtype).shape, check(v_cache, dtype).shape
    require(len(k_shape) == len(v_shape) == 4 and k_shape[:3] == v_shape[:3], "two caches [slots, Hkv, S, D]")
    *k_strides, k_unit = k_cache.stride()
    *v_strides, v_unit = v_cache.stride()
    require(k_unit == v_unit == 1, "caches whose last dimension is contiguous")
    return (
        *k_shape[:3],
        k_cache.data_ptr(),
        *k_strides,
        k_shape[3],
        v_cache.data_ptr(),
        *v_strides,
        v_shape[3],
        dtype.itemsize,
    )


def layout_words(layout: Layout) -> tuple[int, ...]:
    """B, N and T; then the address and strides of slots, lengths, mask and depths."""
    batch, new, total = check(layout.mask, torch.bool).shape
    slots, lengths, depths = (
        check(each, torch.int64) for each in (layout.slots, layout.lengths, layout.depths)
    )
    require(
        slots.shape == lengths.shape == (batch,) and depths.shape == (batch, total) and new <= total,
        "a layout of slots [B], lengths [B], mask [B, N, T] and depths [B, T]",
    )
    words = [batch, new, total]
    for tensor in (slots, lengths, layout.mask, depths):
        words += (tensor.data_ptr(), *tensor.stride())
    return tuple(words)


CACHE_WORDS, LAYOUT_WORDS = 14, 14
