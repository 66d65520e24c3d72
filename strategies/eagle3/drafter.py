"""Decoding with an EAGLE-3 drafter."""

from collections.abc import Sequence

import torch
from torch import Tensor

from harness.engine import Drafter, Model, Ranking
from harness.engine.cache import Geometry, KVCache
from spec_kernels import Layout
from strategies.eagle3.reader import Eagle3Checkpoint, Kind, read, read_network
from strategies.eagle3.untrained import mend
from strategies.layout import announce, well_formed
from strategies.slots import SlotDrafter


class Eagle3(SlotDrafter):
    """`taps`, `rope_theta` and `norm_output` override a config that misdescribes how it was trained."""

    samples = True
    capturable = True
    replayable = True
    kind: Kind = "eagle3"

    def __init__(
        self,
        target: Model,
        path: str,
        taps: Sequence[int] | None = None,
        rope_theta: float | None = None,
        norm_output: bool | None = None,
        keep_untrained: bool = False,
    ) -> None:
        super().__init__(target)
        self.checkpoint = read(path, target, taps, rope_theta, norm_output, self.kind)
        self.taps = self.checkpoint.taps
        self._spec = self.checkpoint.network.spec
        self.state_size = self._spec.llama.hidden_size
        self.context_limit = self._spec.llama.max_position_embeddings
        if not keep_untrained:
            self._use(mend(path, self.checkpoint, target, self._use))
        self.notes += announce(self.checkpoint.notes)

    @staticmethod
    def check_checkpoint(path: str) -> None:
        with well_formed(path):
            read_network(path)

    def _use(self, checkpoint: Eagle3Checkpoint) -> Drafter:
        self.checkpoint = checkpoint
        return self

    def new_caches(self, slots: int, capacity: int) -> list[KVCache]:
        llama, target = self._spec.llama, self.target
        geometry = Geometry(llama.num_key_value_heads, llama.head_dim, llama.head_dim)
        layers = dict.fromkeys(range(len(self._spec.windows)), geometry)
        return [KVCache(layers, slots, capacity, target.dtype, target.device)]

    def combine(self, features: Tensor) -> Tensor:
        return self.checkpoint.network.combine(features)

    def step(self, stage: int, tokens: Tensor, states: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        backend, cache = self.target.backend, self.caches[stage]

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            options = q.shape[-1] ** -0.5, self._spec.windows[layer]
            return backend.rope_attention(q, k, v, cos, sin, *cache.layers[layer], layout, *options)

        self.checkpoint.network.rotary.serve(cache)
        return self.checkpoint.network(self.checkpoint.embed(tokens), states, layout.positions, attend)

    def ranking(self, outputs: Tensor) -> Ranking:
        scores = self.checkpoint.head(outputs).log_softmax(-1, dtype=torch.float32)
        return Ranking(scores, self.checkpoint.token_ids)
