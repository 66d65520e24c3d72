"""The state of convolutions and recurrences, and the cache of a model that has them.

A pass only reads the state, and leaves a record for each node. Keeping a path folds its records in.
"""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from harness.engine.cache import Geometry, KVCache, LayerState
from spec_kernels import Backend, Layout

LEAST_GROWTH = 16


class Footprint(NamedTuple):
    """What one convolution or recurrence holds for a request, and for each node of a pass."""

    state: tuple[int, ...]
    record: tuple[int, ...]
    dtype: torch.dtype

    def size(self, entries: int) -> int:
        """In bytes, with the snapshot."""
        return (2 * math.prod(self.state) + entries * math.prod(self.record)) * self.dtype.itemsize


class Recurrence(LayerState):
    """Layers of one footprint, stacked so that they keep a path in one launch.

    Folding can't be undone, so a slot can only go back to its snapshot, or to the beginning.
    """

    def __init__(
        self, layers: list[int], footprint: Footprint, slots: int, entries: int, device: torch.device
    ) -> None:
        self._rows = {layer: row for row, layer in enumerate(layers)}
        self.states = torch.zeros(len(layers), slots, *footprint.state, dtype=footprint.dtype, device=device)
        self.records = self.states.new_zeros(len(layers), slots, entries, *footprint.record)
        self.snapshots = torch.empty_like(self.states)
        self._snapshot_lengths = [0] * slots
        self._outgrown: list[Tensor] = []

    @staticmethod
    @abstractmethod
    def footprint(*inputs: Any) -> Footprint:
        """Of a layer that stages these."""

    def tensors(self, layer: int, entries: int) -> tuple[Tensor, Tensor]:
        """One layer's states and records, with room for `entries`. A drafter can't tell those beforehand."""
        old = self.records
        if entries > old.shape[2]:
            room = max(LEAST_GROWTH, 1 << (entries - 1).bit_length())
            self.records = old.new_zeros(*old.shape[:2], room, *old.shape[3:])
            self.records[:, :, : old.shape[2]] = old
            if old.is_cuda:  # The graphs of a smaller tree still write there.
                self._outgrown.append(old)
        return self.states[self._rows[layer]], self.records[self._rows[layer]]

    def snapshot(self, slot: int, length: int) -> None:
        self.snapshots[:, slot], self._snapshot_lengths[slot] = self.states[:, slot], length

    def resumable(self, slot: int, length: int) -> int:
        return self._snapshot_lengths[slot] if self._snapshot_lengths[slot] <= length else 0

    def rewind(self, slot: int, length: int) -> None:
        self.states[:, slot] = self.snapshots[:, slot] if length else 0
        self._snapshot_lengths[slot] = length


class Convolutions(Recurrence):
    """Short convolutions. The state is their last inputs."""

    @staticmethod
    def footprint(*inputs: Any) -> Footprint:
        x, weight, _ = inputs
        channels, width = weight.shape
        return Footprint((width - 1, channels), (channels,), x.dtype)

    def stage(
        self, backend: Backend, layer: int, layout: Layout, final: int, *inputs: Any, **options: Any
    ) -> Tensor:
        """The inputs and options are those of `tree_conv`."""
        held = self.tensors(layer, layout.mask.shape[2] - final)
        arguments: Any = (*inputs, *held, layout)
        return backend.tree_conv(*arguments, **dict[str, Any](options, fold=final))

    def keep(self, backend: Backend, slots: Tensor, lengths: Tensor, path: Tensor, last: Tensor) -> None:
        backend.keep_conv(self.states, self.records, slots, path, last + 1)


class Scans(Recurrence):
    """The gated delta rule and Mamba-2. The state is a matrix for each head, which would drift in 16 bits."""

    @staticmethod
    def footprint(*inputs: Any) -> Footprint:
        _, k, v, g, _ = inputs
        (heads, value_size), key_size, decays = v.shape[2:], k.shape[3], math.prod(g.shape[3:])
        record = heads, key_size + value_size + decays
        return Footprint((heads, key_size, value_size), record, torch.float32)

    def stage(
        self, backend: Backend, layer: int, layout: Layout, final: int, *inputs: Any, **options: Any
    ) -> Tensor:
        """The inputs and options are those of `tree_scan`."""
        held = self.tensors(layer, layout.mask.shape[2] - final)
        arguments: Any = (*inputs, *held, layout)
        return backend.tree_scan(*arguments, **dict[str, Any](options, fold=final))

    def keep(self, backend: Backend, slots: Tensor, lengths: Tensor, path: Tensor, last: Tensor) -> None:
        backend.keep_scan(self.states, self.records, slots, path, last + 1)


Part = tuple[int, type[Recurrence]]
"""A layer's convolution or its scan. Most recurrent layers have both."""


class HybridCache(KVCache):
    """Keys and values for the layers that attend, and a `Recurrence` for each of the others."""

    recurrent = True

    def __init__(
        self,
        layers: Mapping[int, Geometry],
        footprints: Mapping[Part, Footprint],
        slots: int,
        capacity: int,
        entries: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__(layers, slots, capacity, dtype, device)
        alike: dict[tuple[type[Recurrence], Footprint], list[int]] = defaultdict(list)
        for (layer, kind), footprint in footprints.items():
            alike[kind, footprint].append(layer)
        stacks = {key: key[0](members, key[1], slots, entries, device) for key, members in alike.items()}
        self.stacks = list(stacks.values())
        self.parts = {part: stacks[part[1], footprint] for part, footprint in footprints.items()}
        self.lengths = torch.zeros(slots, dtype=torch.long, device=device)
        """How many tokens each slot's state has folded."""

    def keep(self, backend: Backend, slots: Tensor, lengths: Tensor, path: Tensor, last: Tensor) -> None:
        """A `last` of -1 keeps nothing."""
        super().keep(backend, slots, lengths, path, last.clamp(min=0))
        for stack in self.stacks:
            stack.keep(backend, slots, lengths, path, last)
        self.lengths[slots] = lengths + last + 1

    def snapshot(self, slot: int, length: int) -> None:
        for stack in self.stacks:
            stack.snapshot(slot, length)

    def resumable(self, slot: int, length: int) -> int:
        return min(stack.resumable(slot, length) for stack in self.stacks)

    def rewind(self, slot: int, length: int) -> None:
        for stack in self.stacks:
            stack.rewind(slot, length)
        self.lengths[slot] = length
