"""The short convolution. A thread takes a block of channels through every node, and then moves its state."""

from typing import Any

from torch import Tensor

from spec_kernels.cpu.launch import REFUSED, Task, arguments, claim
from spec_kernels.cpu.operands import LAYOUT_WORDS, check, dense, dense_rows, layout_words, require
from spec_kernels.cpu.vectors import exp, flags, floats, load, longs, scratch, shifted, splat, store
from spec_kernels.layout import Layout

_LANES, _BLOCK = 16, 256


@Task
def convolve(words: Any) -> None:
    batch, new, total, slots, slots_b, _, _, mask, mask_b, mask_n, mask_t = arguments(words, 0, 11)
    xs, x_b, x_n, weights, biases, states, records, out = arguments(words, LAYOUT_WORDS, 8)
    slot_count, entries, channels, width, silu, fold = arguments(words, LAYOUT_WORDS + 8, 6)
    blocks, old, sums = -(-channels // _BLOCK), total - new, scratch(_BLOCK)
    zero, one = splat(0, _LANES), splat(1, _LANES)
    while True:
        item = claim(words)
        if item >= batch * blocks:
            return
        b, start = item // blocks, item % blocks * _BLOCK
        slot, size = longs(slots)[b * slots_b], min(_BLOCK, channels - start)
        if not 0 <= slot < slot_count:
            words[REFUSED] = 1
            return
        x, weight = floats(xs + 4 * (b * x_b + start)), floats(weights + 4 * start)
        state = floats(states + 4 * (slot * (width - 1) * channels + start))
        record = floats(records + 4 * (slot * entries * channels + start))
        for n in range(new):
            for i in range(_BLOCK):
                sums[i] = floats(biases)[start + i] if biases and i < size else 0
            entry = old + n  # Below zero, it counts back from the end of the state.
            for tap in range(width - 1, -1, -1):
                if entry >= old:
                    source = shifted(x, (entry - old) * x_n)
                elif entry >= 0:
                    source = shifted(record, entry * channels)
                else:
                    source = shifted(state, (width - 1 + entry) * channels)
                for i in range(size):
                    sums[i] += source[i] * weight[tap * channels + i]
                entry -= 1
                while entry >= 0 and not flags(mask)[b * mask_b + n * mask_n + entry * mask_t]:
                    entry -= 1
            for i in range(0, size if silu else 0, _LANES):
                store(sums, i, load(sums, i, _LANES) / (one + exp(zero - load(sums, i, _LANES))))
            y = floats(out + 4 * ((b * new + n) * channels + start))
            for i in range(size):
                y[i] = sums[i]
            for i in range(size if n >= fold else 0):
                record[(old + n - fold) * channels + i] = x[n * x_n + i]
        for row in range(width - 1 if fold else 0):
            n = fold + row - (width - 1)
            source = shifted(x, n * x_n) if n >= 0 else shifted(state, (fold + row) * channels)
            for i in range(size):
                state[row * channels + i] = source[i]


def tree_conv(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    state: Tensor,
    records: Tensor,
    layout: Layout,
    silu: bool,
    fold: int = 0,
) -> Tensor:
    """As `spec_kernels.tree_conv.twin`."""
    places = layout_words(layout)
    (batch, new, total), (channels, width), (slots, entries, _) = places[:3], weight.shape, records.shape
    require(
        x.shape == (batch, new, channels)
        and check(state).shape == (slots, width - 1, channels)
        and check(records).shape[2] == channels
        and (bias is None or bias.shape == (channels,)),
        "inputs that match the layout and the state",
    )
    require(state.is_contiguous() and records.is_contiguous(), "a contiguous state and records")
    require(0 <= fold <= (new if new == total else 0), "a chain with no earlier entries to fold")
    require(total - fold <= entries, "a record for every entry")
    x, out = dense_rows(x), x.new_empty(x.shape)
    weight, bias = dense(weight.T), None if bias is None else dense(bias)
    addresses = (0 if each is None else each.data_ptr() for each in (weight, bias, state, records, out))
    sizes = slots, entries, channels, width
    convolve(8 * width * x.numel(), *places, x.data_ptr(), *x.stride()[:2], *addresses, *sizes, silu, fold)
    return out
