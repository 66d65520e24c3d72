"""What layers remember between passes, and the preallocated KV cache that is attention's case of it."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from spec_kernels import Backend, Layout, store_kv


class LayerState(ABC):
    """The memory of some layers, for every slot. It stages a pass, keeps a path, and rewinds if it can."""

    @abstractmethod
    def stage(
        self, backend: Backend, layer: int, layout: Layout, final: int, *inputs: Any, **options: Any
    ) -> Tensor:
        """One layer's output for the new nodes. The first `final` of a chain are kept at once."""

    @abstractmethod
    def keep(self, backend: Backend, slots: Tensor, lengths: Tensor, path: Tensor, last: Tensor) -> None:
        """Add the staged entries `path[:, :last + 1]` to each request's prefix."""

    @abstractmethod
    def snapshot(self, slot: int, length: int) -> None:
        """The slot holds `length` tokens, and may later be rewound to them."""

    @abstractmethod
    def resumable(self, slot: int, length: int) -> int:
        """The most tokens, up to `length`, that the slot can be rewound to."""

    @abstractmethod
    def rewind(self, slot: int, length: int) -> None:
        """Forget all after a length that is `resumable`."""


class Geometry(NamedTuple):
    """What one layer stores per token."""

    heads: int
    key_size: int
    value_size: int


class KVCache(LayerState):
    """Keys and values of every layer, each [slots, heads, capacity, head size].

    Layers of one shape share a tensor, so most models compact in a single launch. An entry past a
    request's length is never read, so any length can be resumed with no work.
    """

    recurrent = False
    """Whether it also has state that must be told of every kept token, and can't rewind at will."""

    def __init__(
        self,
        layers: Mapping[int, Geometry],
        slots: int,
        capacity: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.capacity = capacity
        counts = Counter((g.heads, size) for g in layers.values() for size in (g.key_size, g.value_size))
        # Zeros, because a masked entry is still multiplied by its zero weight and must be finite.
        self._blocks = {
            (heads, size): torch.zeros(count, slots, heads, capacity, size, dtype=dtype, device=device)
            for (heads, size), count in counts.items()
        }
        free = {shape: iter(block) for shape, block in self._blocks.items()}
        self.layers: dict[int, tuple[Tensor, Tensor]] = {
            index: (next(free[g.heads, g.key_size]), next(free[g.heads, g.value_size]))
            for index, g in layers.items()
        }

    def stage(
        self, backend: Backend, layer: int, layout: Layout, final: int, *inputs: Any, **options: Any
    ) -> Tensor:
        """Store k and v, then attend under the tree. The inputs q, k and v are [B, N, heads, head size]."""
        (q, k, v), (k_cache, v_cache) = inputs, self.layers[layer]
        store_kv(k, v, k_cache, v_cache, layout)
        return backend.tree_attention(q, k_cache, v_cache, layout, **options)

    def keep(self, backend: Backend, slots: Tensor, lengths: Tensor, path: Tensor, last: Tensor) -> None:
        """Move entries `path[:, :last + 1]` of each request's tree to just after its prefix."""
        for block in self._blocks.values():
            backend.compact_kv(block, slots, lengths, path, last)

    def snapshot(self, slot: int, length: int) -> None:
        pass

    def resumable(self, slot: int, length: int) -> int:
        return length

    def rewind(self, slot: int, length: int) -> None:
        pass
