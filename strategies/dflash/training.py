"""Training a DFlash drafter: a block under every root of a sequence, each with the context before it."""

import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import register_parametrization
from transformers.models.llama.modeling_llama import rotate_half

from harness.engine import Model
from harness.engine.trainee import Batch
from harness.errors import UserError
from strategies.dflash.config import architecture, spaced_taps
from strategies.dflash.network import Backbone
from strategies.dflash.reader import target_embedding
from strategies.dflash.warm_start import RootSample, warm_start
from strategies.distillation import Depth, Discount, Distillation, InputScale, Weight, plain_tensors

DEFAULT_TAPS = 5


class Blocks:
    """Attention in one sequence. The block under position i sees the context up to i, and its own rows."""

    def __init__(self, network: Backbone, features: Tensor, roots: Tensor, rows: int) -> None:
        positions = torch.arange(len(features) + rows, device=roots.device)
        cos, sin = network.rotary(features, positions[None])
        self._angles = torch.stack([cos[0], sin[0]])[:, :, None]
        self._rows, self._scale = roots[:, None] + 1 + positions[:rows], network.spec.scale
        positions = positions[: len(features)]
        self._context = [(self._rotate(k, positions), v) for k, v in network.context(features)]
        self._future = (positions > roots[:, None])[:, None]

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Axes: b blocks, r and s rows, g KV heads, h a group's query heads, t the context, d a head."""
        keys, values = self._context[layer]
        q = (self._rotate(q, self._rows) * self._scale).unflatten(2, (k.shape[2], -1))
        past = torch.einsum("brghd,tgd->gbrht", q, keys).masked_fill(self._future[:, None], -math.inf)
        own = torch.einsum("brghd,bsgd->gbrhs", q, self._rotate(k, self._rows))
        past, own = torch.cat([past, own], -1).softmax(-1).split([len(keys), k.shape[1]], -1)
        mixed = torch.einsum("gbrht,tgd->brghd", past, values) + torch.einsum("gbrhs,bsgd->brghd", own, v)
        return mixed.flatten(2, 3)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        cos, sin = self._angles[:, positions]
        return x * cos + rotate_half(x) * sin


class DFlashTrainee(Distillation):
    """Its export has no embedding or output head, so it drafts over the target's whole vocabulary."""

    def __init__(
        self,
        target: Model,
        depth: Depth = 7,
        discount: Discount = 0.78,
        loss_vocabulary: PositiveInt | None = None,
        state_weight: Weight = 0.0,
        taps: Annotated[Sequence[int], Field(max_length=64)] | None = None,
        layers: Annotated[int, Field(ge=1, le=16)] = 2,
        intermediate_size: Annotated[int, Field(ge=1, le=2**18)] | None = None,
        heads: Annotated[int, Field(ge=1, le=1024)] | None = None,
        kv_heads: PositiveInt | None = None,
        head_size: Annotated[int, Field(ge=4, le=1024)] | None = None,
        rope_theta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e6,
    ) -> None:
        super().__init__(target, depth, discount, target.vocab_size, loss_vocabulary, state_weight)
        blocks = target.layer_count
        self.taps = tuple(
            taps or sorted({min(max(tap, 1), blocks - 1) for tap in spaced_taps(DEFAULT_TAPS, blocks)})
        )
        if not all(0 < tap < blocks for tap in self.taps):
            raise UserError(
                f"recipe.taps is {list(self.taps)}, and servers agree only on the inputs of blocks 1 to "
                f"{blocks - 1} of {target.path}. Choose among those."
            )
        heads, kv_heads, head_size = self.attention_sizes(heads, kv_heads, head_size)
        if heads % kv_heads or head_size % 4:
            raise UserError(
                "The recipe's sizes don't fit. Make recipe.heads a multiple of recipe.kv_heads, and "
                "recipe.head_size a multiple of 4."
            )
        self.config: dict[str, Any] = {
            "architectures": ["DFlashDraftModel"],
            "model_type": "qwen3",
            "block_size": depth + 1,
            "dflash_config": {"target_layer_ids": [tap - 1 for tap in self.taps]},
            "num_target_layers": blocks,
            "num_hidden_layers": layers,
            "layer_types": ["full_attention"] * layers,
            "hidden_size": target.hidden_size,
            "intermediate_size": intermediate_size
            or getattr(target.config, "intermediate_size", 4 * target.hidden_size),
            "hidden_act": "silu",
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_size,
            "attention_bias": False,
            "rms_norm_eps": 1e-6,
            "rope_theta": float(rope_theta),
            "max_position_embeddings": min(target.context_limit, 2**20),
            "vocab_size": target.vocab_size,
            "tie_word_embeddings": False,
        }
        self.network = Backbone(architecture(self.config, len(self.taps) * target.hidden_size))
        self._scale = InputScale(len(self.taps) * target.hidden_size)
        register_parametrization(self.network.fc, "weight", self._scale)

    @torch.no_grad()
    def initialise(self, counts: Tensor, sample: Sequence[Batch]) -> None:
        super().initialise(counts, sample)
        # The mask is a token that answers don't use. Padding rows of an embedding may be 0, and say nothing.
        rarest = (counts == counts.min()).nonzero().flatten()[-1024:].to(self.target.device)
        self.mask = self.config["dflash_config"]["mask_token_id"] = int(
            rarest[self._embed(rarest).norm(dim=1).argmax()]
        )
        rows = [
            (b.features[roots], b.next_tokens[roots], b.final[roots + 1])
            for b in sample
            for roots in b.reach.nonzero(as_tuple=True)
        ]
        features, roots, next_states = map(torch.cat, zip(*rows, strict=True))
        self._scale.fit(features)
        root, mask = (
            F.rms_norm(self._embed(roots), next_states.shape[1:]),
            self._embed(roots.new_tensor(self.mask)),
        )
        for layer in self.network.layers:
            nn.init.zeros_(layer.self_attn.o_proj.weight)
            nn.init.zeros_(layer.mlp.down_proj.weight)
        warm_start(
            self.network, RootSample(features * self._scale.scale, root, next_states), mask, self.depth
        )

    def states(self, batch: Batch, roots: Tensor, counts: Sequence[int]) -> list[Tensor]:
        network, rows = self.network, self.depth + 1
        z = self._embed(F.pad(batch.next_tokens[roots, None], (0, self.depth), value=self.mask))
        attend = Blocks(network, batch.features, roots, rows)
        *earlier, last = network.layers
        for layer in earlier:
            z = layer.feed(layer.mix(z, attend))
        z = last.mix(z, attend)
        # No row reads another from here on, so only those that the loss wants go further.
        wanted = torch.cat([z[:count, depth] for depth, count in enumerate(counts, 1)])
        return list(network.norm(last.feed(wanted)).split(list(counts)))

    def export(self, compact: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
        return self.config, plain_tensors(self.network)

    @torch.no_grad()
    def _embed(self, tokens: Tensor) -> Tensor:
        return target_embedding(self.target)(tokens).float()
