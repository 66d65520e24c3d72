"""Training an EAGLE-3 drafter with the training-time test: later steps read the drafter's own states."""

import logging
import math
from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.parametrize import register_parametrization
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

from harness.engine import Model
from harness.engine.trainee import Batch
from harness.errors import UserError
from harness.taps import default_taps, is_portable, tap_keys
from strategies.distillation import Depth, Discount, Distillation, InputScale, Weight, plain_tensors
from strategies.eagle3.config import architecture, choose_taps
from strategies.eagle3.network import Network
from strategies.eagle3.warm_start import CorpusSample, warm_start

log = logging.getLogger(__name__)


class Rollout:
    """`Attend` for one sequence. Step 0 runs every slot, and each later step runs a prefix of `roots`.

    A later step sees the step-0 keys up to its slot, and its own slot's keys from the steps between.
    """

    def __init__(self, roots: Tensor) -> None:
        self._roots = roots
        self._keys: list[Tensor] = []
        self._values: list[Tensor] = []

    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        q, k = apply_rotary_pos_emb(q, k, cos, sin, unsqueeze_dim=2)
        q, k, v = (x.to(v.dtype)[0].transpose(0, 1) for x in (q, k, v))  # [heads, N, d]
        self._keys.append(k[:, None])
        self._values.append(v[:, None])
        if len(self._keys) == 1:
            return F.scaled_dot_product_attention(
                q[None], k[None], v[None], is_causal=True, enable_gqa=True
            ).transpose(1, 2)
        q = q.unflatten(0, (len(k), -1)) / math.sqrt(q.shape[-1])  # [KV heads, group, N, d]
        slots, count = self._keys[0].shape[2], q.shape[2]
        future = torch.arange(slots, device=q.device) > self._roots[:count, None]
        prefix = (q @ self._keys[0].mT).masked_fill(future, -math.inf)
        own = [(q * keys[:, :, :count]).sum(-1, keepdim=True) for keys in self._keys[1:]]
        weights = torch.cat([prefix, *own], -1).softmax(-1).to(v.dtype).split([slots, *[1] * len(own)], -1)
        output = weights[0] @ self._values[0] + sum(
            w * x[:, :, :count] for w, x in zip(weights[1:], self._values[1:], strict=True)
        )
        return output.flatten(0, 1).transpose(0, 1)[None]


def _taps(target: Model, given: Sequence[int] | None) -> tuple[int, ...]:
    layers = target.layer_count
    if not given and layers >= 4 and not is_portable(default_taps(layers), layers):
        given = 1, layers // 2, layers - 1  # In a shallow target, two of the usual ones coincide.
    taps = choose_taps("The recipe", {}, target, given, [])
    if not is_portable(taps, layers):
        log.warning(
            "Some servers cannot read the taps %s: llama.cpp needs exactly three, and feeds zeros for one "
            "after the last block. For a head that every server reads, give three different recipe.taps "
            "from 1 to %d.",
            list(taps),
            layers - 1,
        )
    return taps


class Eagle3Trainee(Distillation):
    """Sizes that are left unset follow the target's."""

    def __init__(
        self,
        target: Model,
        depth: Depth = 3,
        discount: Discount = 0.8,
        vocabulary: PositiveInt = 32000,
        loss_vocabulary: PositiveInt | None = None,
        state_weight: Weight = 0.0,
        taps: Annotated[Sequence[int], Field(max_length=64)] | None = None,
        intermediate_size: Annotated[int, Field(ge=1, le=2**18)] | None = None,
        heads: PositiveInt | None = None,
        kv_heads: PositiveInt | None = None,
        head_size: Annotated[int, Field(ge=4, le=1024)] | None = None,
        rope_theta: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1e6,
    ) -> None:
        super().__init__(target, depth, discount, vocabulary, loss_vocabulary, state_weight)
        self.taps = _taps(target, taps)
        heads, kv_heads, head_size = self.attention_sizes(heads, kv_heads, head_size)
        # vLLM reads the export through LlamaConfig, which insists that the heads divide the hidden size.
        if heads % kv_heads or target.hidden_size % heads or head_size % 4:
            raise UserError(
                f"The recipe's sizes don't fit. Make recipe.heads a divisor of {target.hidden_size} "
                "and a multiple of recipe.kv_heads, and recipe.head_size a multiple of 4."
            )
        self.config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "num_hidden_layers": 1,
            "hidden_size": target.hidden_size,
            "intermediate_size": intermediate_size
            or getattr(target.config, "intermediate_size", 4 * target.hidden_size),
            "hidden_act": "silu",
            "num_attention_heads": heads,
            "num_key_value_heads": kv_heads,
            "head_dim": head_size,
            "rms_norm_eps": 1e-5,
            "rope_theta": float(rope_theta),
            # vLLM sizes its RoPE table by this, so it is the target's limit and not the training length.
            "max_position_embeddings": min(target.context_limit, 2**20),
            "vocab_size": target.vocab_size,
            "draft_vocab_size": self.vocabulary,
            "tie_word_embeddings": False,
            **tap_keys(self.taps, target.layer_count),
        }
        self.network = Network(architecture(self.config, len(self.taps), target.hidden_size))
        self._scale = InputScale(len(self.taps) * target.hidden_size)
        register_parametrization(self.network.fc, "weight", self._scale)

    @torch.no_grad()
    def initialise(self, counts: Tensor, sample: Sequence[Batch]) -> None:
        super().initialise(counts, sample)
        rows = [
            (b.features[roots], b.tokens[roots], b.next_tokens[roots], b.final[roots + 1])
            for b in sample
            for roots in b.reach.nonzero(as_tuple=True)
        ]
        features, tokens, next_tokens, next_states = map(torch.cat, zip(*rows, strict=True))
        self._scale.fit(features)
        token, next_token, vocabulary = (
            F.rms_norm(self._embed(ids), next_states.shape[1:])
            for ids in (tokens, next_tokens, self.token_ids)
        )
        nn.init.zeros_(self.network.get_parameter("layers.0.mlp.down_proj.weight"))
        positions = CorpusSample(features * self._scale.scale, token, next_token, next_states)
        warm_start(self.network, positions, vocabulary, self.head)

    def states(self, batch: Batch, roots: Tensor, counts: Sequence[int]) -> list[Tensor]:
        embeddings, rollout = self._embed(batch.next_tokens)[None], Rollout(roots)
        slots = torch.arange(len(batch.next_tokens), device=roots.device)
        outputs, state = self.network(
            embeddings, self.network.combine(batch.features[None]), slots[None], rollout
        )
        found, state = [outputs[0, roots]], state[:, roots]
        for step, count in enumerate(counts[1:], 1):
            ahead = (roots[:count] + step).clamp(max=len(slots) - 1)
            outputs, state = self.network(embeddings[:, ahead], state[:, :count], ahead[None], rollout)
            found.append(outputs[0])
        return found

    def export(self, compact: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
        tensors = {
            name.replace("layers.0.", "midlayer."): t for name, t in plain_tensors(self.network).items()
        }
        ids = self.token_ids.cpu()
        if len(ids) < self.target.vocab_size:  # vLLM rejects a d2t of every token.
            tensors["d2t"] = ids - torch.arange(len(ids))
            if not compact:
                tensors["t2d"] = torch.isin(torch.arange(self.target.vocab_size), ids)
        if not compact:
            tensors["lm_head.weight"] = self.head.bfloat16()
        return self.config, tensors

    @torch.no_grad()
    def _embed(self, tokens: Tensor) -> Tensor:
        return self.target.module.get_input_embeddings()(tokens).float()
