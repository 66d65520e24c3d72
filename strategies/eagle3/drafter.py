"""Decoding with an EAGLE-3 drafter."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from harness.engine import Commit, Drafter, Frontier, Model, Ranking
from harness.engine.attention import chain_layout
from harness.engine.cache import Geometry, KVCache
from spec_kernels import Layout
from strategies.eagle3.reader import Eagle3Checkpoint, read, read_network
from strategies.eagle3.untrained import mend
from strategies.layout import announce, well_formed


class Eagle3(Drafter):
    """Cache entry i pairs the target's features at position i with token i + 1, and predicts token i + 2.

    `taps`, `rope_theta` and `norm_output` override a config that misdescribes how the drafter was trained.
    """

    samples = True
    capturable = True
    replayable = True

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
        self.checkpoint = read(path, target, taps, rope_theta, norm_output)
        self.taps = self.checkpoint.taps
        self._spec = self.checkpoint.network.spec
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

    def allocate(self, slots: int, capacity: int) -> None:
        llama, target = self._spec.llama, self.target
        geometry = Geometry(llama.num_key_value_heads, llama.head_dim, llama.head_dim)
        layers = dict.fromkeys(range(len(self._spec.windows)), geometry)
        self._cache = KVCache(layers, slots, capacity, target.dtype, target.device)
        self._root_outputs, self._root_states = torch.zeros(
            2, slots, 1, llama.hidden_size, dtype=target.dtype, device=target.device
        )

    def observe(self, commit: Commit) -> None:
        """The target's features replace every speculative entry, the accepted ones too."""
        layout = chain_layout(commit.slots, commit.starts, commit.tokens.shape[1], commit.bound)
        outputs, states = self._step(
            commit.next_tokens, self.checkpoint.network.combine(commit.features), layout
        )
        self._root_outputs[commit.slots] = commit.last(outputs)
        self._root_states[commit.slots] = commit.last(states)

    def rank(self, frontier: Frontier) -> Ranking:
        layout = frontier.layout
        if frontier.depth == 0:
            outputs, self._states = self._root_outputs[layout.slots], self._root_states[layout.slots]
        else:
            states = self._states.take_along_dim(frontier.parents[..., None], 1)
            # The root's entry is one before its position: it is the last that `observe` wrote.
            outputs, self._states = self._step(
                frontier.tokens, states, replace(layout, lengths=layout.lengths - 1)
            )
        return Ranking(
            self.checkpoint.head(outputs).log_softmax(-1, dtype=torch.float32), self.checkpoint.token_ids
        )

    def _step(self, tokens: Tensor, states: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        backend = self.target.backend

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
            options = q.shape[-1] ** -0.5, self._spec.windows[layer]
            return backend.rope_attention(q, k, v, cos, sin, *self._cache.layers[layer], layout, *options)

        self.checkpoint.network.rotary.serve(self._cache)
        return self.checkpoint.network(self.checkpoint.embed(tokens), states, layout.positions, attend)
