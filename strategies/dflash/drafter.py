"""Decoding with a block drafter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.engine import Commit, Drafter, Frontier, Model, Ranking
from harness.engine.attention import chain_layout
from harness.engine.cache import Geometry, KVCache
from harness.errors import UserError
from spec_kernels import Layout
from strategies.dflash.reader import Stored, read, read_network
from strategies.layout import announce, check_strategy


class BlockDrafter(Drafter, ABC):
    """One pass over the root and a row of masks gives a state for every depth.

    Cache entry i holds keys and values made from the target's features at position i. A block's own follow
    them, and the next commit overwrites those. `taps` and `sample_from_anchor` override the config.
    """

    samples = True
    capturable = True
    _memory: Tensor  # the Markov head's, for the nodes of the last frontier

    def __init__(
        self,
        target: Model,
        path: str,
        taps: Sequence[int] | None = None,
        sample_from_anchor: bool | None = None,
        full_block: bool = False,
    ) -> None:
        super().__init__(target)
        self.checkpoint = checkpoint = read(path, self._read(path), target, taps)
        self._network: Any = checkpoint.network
        self._selector, self._markov, self._confidence = (
            getattr(self._network, name, None)
            for name in ("candidate_selector", "markov_head", "confidence_head")
        )
        anchored = checkpoint.sample_from_anchor if sample_from_anchor is None else sample_from_anchor
        self._idle_rows, self._full_block = int(not anchored), full_block
        self.taps, self.max_depth = checkpoint.taps, checkpoint.block_size - self._idle_rows
        self.context_limit = self._network.spec.llama.max_position_embeddings
        self.independent = self._selector is None and self._markov is None
        # Where rows see later rows, a shorter block drafts differently.
        self.sees_depth = not (full_block or all(sight.causal for sight in self._network.spec.sights))
        self.notes += announce(checkpoint.notes)

    @classmethod
    def check_checkpoint(cls, path: str) -> None:  # type: ignore[override]
        cls._read(path)

    @staticmethod
    @abstractmethod
    def _read(path: str) -> Stored:
        """Refuses the other kind, whose results would go under the wrong name."""

    def allocate(self, slots: int, capacity: int) -> None:
        spec, target = self._network.spec, self.target
        geometry = Geometry(spec.llama.num_key_value_heads, spec.llama.head_dim, spec.llama.head_dim)
        layers, rows = dict.fromkeys(range(len(spec.sights)), geometry), self.checkpoint.block_size
        self._cache = KVCache(layers, slots, capacity + rows, target.dtype, target.device)
        self._masks = {sight: sight.within(rows, target.device) for sight in spec.sights}

    def observe(self, commit: Commit) -> None:
        layout = chain_layout(commit.slots, commit.starts, commit.tokens.shape[1], commit.bound)
        angles = self._angles(commit.features, layout)
        for layer, (k, v) in enumerate(self._network.context(commit.features)):
            # The context has no queries, so its keys stand in for them.
            self.target.backend.rope_store(k, k, v, *angles, *self._cache.layers[layer], layout)

    def rank(self, frontier: Frontier) -> Ranking:
        depth, tokens, ids = frontier.depth, frontier.tokens, self.checkpoint.token_ids
        if depth == 0:
            self._states = self._fill(frontier)
            self._logits = self.checkpoint.logits(self._states[:, : frontier.deepest].contiguous())
        state, logits = self._states[:, depth, None], self._logits[:, depth, None]
        each, embedded = state.expand(-1, tokens.shape[1], -1), None
        if self._selector:
            logits, best = logits.topk(self._selector.top_k)
            ids = best if ids is None else ids[best]
            logits = logits.float() + self._selector(state, tokens, ids[:, 0])
        elif self._markov:
            embedded = self._markov.markov_w1(tokens)
            parents = frontier.parents[..., None]
            memory = self._memory.take_along_dim(parents, 1) if depth else torch.zeros_like(embedded)
            code, self._memory = self._markov(each, embedded, memory)
            logits = logits.float() + self._markov.markov_w2(code)
        confidence = self._confidence(each, embedded) if self._confidence and frontier.rated else None
        return Ranking(logits.log_softmax(-1, dtype=torch.float32), ids, confidence)

    def _fill(self, root: Frontier) -> Tensor:
        """[B, depths, H]: what the output head reads at each depth."""
        spec, backend, at = self._network.spec, self.target.backend, root.layout
        rows = self.checkpoint.block_size
        if root.deepest and not self._full_block:
            rows = min(rows, root.deepest + self._idle_rows)
        z = self.checkpoint.embed(F.pad(root.tokens, (0, rows - 1), value=self.checkpoint.mask_token_id))
        depths = torch.arange(rows, device=z.device).expand(len(z), -1)
        layouts = {
            sight: Layout(at.slots, at.lengths, mask[:rows, :rows].expand(len(z), -1, -1), depths, at.bound)
            for sight, mask in self._masks.items()
        }
        angles = self._angles(z, layouts[spec.sights[0]])

        def attend(layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            sight, caches = spec.sights[layer], self._cache.layers[layer]
            return backend.rope_attention(q, k, v, *angles, *caches, layouts[sight], spec.scale, sight.window)

        return self._network(z, attend)[:, self._idle_rows :]

    def _angles(self, like: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        self._network.rotary.serve(self._cache)
        return self._network.rotary(like, layout.positions)


class DFlash(BlockDrafter):
    """DFlash, whose depths are scored alone, and DFlash 2, whose selector links each to the last."""

    replayable = True

    @staticmethod
    def _read(path: str) -> Stored:
        check_strategy(path, "dflash", "dspark")
        stored = read_network(path)
        if hasattr(stored.network, "markov_head"):
            raise UserError(f"{path} has a Markov head, so it is a DSpark drafter. Use strategy=dspark.")
        return stored


class DSpark(BlockDrafter):
    """DFlash's backbone, with a Markov head on the token before, and a head that estimates acceptance."""

    replayable = True

    @staticmethod
    def _read(path: str) -> Stored:
        check_strategy(path, "dspark", "dflash")
        stored = read_network(path)
        if not hasattr(stored.network, "markov_head"):
            if "dspark" not in f"{stored.config['layout']} {stored.config.get('projector_type')}".lower():
                raise UserError(f"{path} has no Markov head, and is a DFlash drafter. Use strategy=dflash.")
            stored.notes.append(f"{path} has no Markov head (markov_rank is 0), so it drafts as DFlash does.")
        return stored
