"""Decoding with a target's MTP layers."""

from contextlib import suppress

import torch
from pydantic import PositiveInt
from torch import Tensor

from harness.engine import FINAL, Model, Ranking
from harness.engine.attention import Step
from harness.engine.cache import KVCache
from harness.errors import IncompatibleError
from spec_kernels import Layout
from strategies.layout import announce, check_strategy, well_formed
from strategies.mtp.config import read_settings
from strategies.mtp.layer import build_layer
from strategies.mtp.reader import read_layers
from strategies.slots import SlotDrafter


class Mtp(SlotDrafter):
    """`path` is for layers that are stored apart from the target. `layers` uses only the first few."""

    taps = (FINAL,)
    samples = True
    capturable = True
    replayable = True

    def __init__(self, target: Model, path: str | None = None, layers: PositiveInt | None = None) -> None:
        super().__init__(target)
        if path:
            self.check_checkpoint(path)
        own = path in (None, target.path)
        path, revision = path or target.path, target.revision if own else None
        with well_formed(path):
            stored = read_layers(path, revision)
            config, notes = read_settings(path, revision, target, own, len(stored))
            if layers and layers > len(stored):
                raise IncompatibleError(f"{path} has {len(stored)} MTP layers. Lower strategy.layers.")
            self.layers = [build_layer(path, each, config, target, notes) for each in stored[:layers]]
        for key in ("adapter", "quantize"):
            if getattr(target, key):
                notes.append(f"The MTP layer is as {path} stores it: model.{key} is not applied to it.")
        self.notes += announce(list(dict.fromkeys(notes)))
        self.state_size = target.hidden_size
        self._embed, self._head = target.module.get_input_embeddings(), target.module.get_output_embeddings()

    @staticmethod
    def check_checkpoint(path: str) -> None:
        check_strategy(path, "mtp", "draft")
        with well_formed(path), suppress(IncompatibleError):  # That skips its own cells, and no others.
            read_layers(path)

    def new_caches(self, slots: int, capacity: int) -> list[KVCache]:
        target = self.target
        return [KVCache(each.geometry, slots, capacity, target.dtype, target.device) for each in self.layers]

    def step(self, stage: int, tokens: Tensor, states: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        # A node past the limit never reaches the output, but must not change dynamic RoPE's frequencies.
        positions = layout.positions.clamp(max=self.target.context_limit - 1)
        step = Step(self.target.backend, self.caches[stage], layout)
        normed = self.layers[stage].advance(self._embed(tokens), states, positions, step)
        return normed, normed

    def ranking(self, outputs: Tensor) -> Ranking:
        logits = self._head(outputs)[..., : self.target.vocab_size]
        return Ranking(logits.log_softmax(-1, dtype=torch.float32))
