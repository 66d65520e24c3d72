"""The drafter's layers, named as in its checkpoints. Training and decoding differ only in `Attend`."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding


class ResidualNorm(LlamaRMSNorm):
    def add(self, x: Tensor, delta: Tensor) -> Tensor:
        """A sum that this norm is given next. The fused norm does both in one launch."""
        return x + delta


class NoNorm(nn.Identity):
    add = staticmethod(torch.add)


@dataclass(frozen=True)
class Architecture:
    llama: Any  # a LlamaConfig: sizes, activation and RoPE
    tap_count: int  # 0 for a drafter that reads the final state
    tap_size: int
    windows: tuple[int | None, ...] = (None,)  # by layer
    biased: Collection[str] = ()  # the names of the projections that have a bias, the MLP's aside
    qk_norm: bool = False
    norm_before_residual: bool = False
    norm_before_fc: bool = False
    fc_norm: bool = False
    norm_output: bool = False
    # EAGLE-1 and EAGLE-2: `fc` joins embedding and state at every step, and neither end has a norm.
    joins: bool = False

    def norm(self, size: int | None = None) -> ResidualNorm:
        return ResidualNorm(size or self.llama.hidden_size, self.llama.rms_norm_eps)

    def linear(self, name: str, inputs: int, outputs: int) -> nn.Linear:
        return nn.Linear(inputs, outputs, bias=name in self.biased)


class Attend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate q and k, remember k and v, and attend. q, k, v and the result are [B, N, heads, d]."""


class Projections(nn.Module):
    def __init__(self, spec: Architecture, inputs: int) -> None:
        super().__init__()
        llama = spec.llama
        self.head_size: int = llama.head_dim
        queries, keys = llama.num_attention_heads * llama.head_dim, llama.num_key_value_heads * llama.head_dim
        self.q_proj = spec.linear("q_proj", inputs, queries)
        self.k_proj = spec.linear("k_proj", inputs, keys)
        self.v_proj = spec.linear("v_proj", inputs, keys)
        self.o_proj = spec.linear("o_proj", queries, llama.hidden_size)
        self.q_norm = spec.norm(llama.head_dim) if spec.qk_norm else nn.Identity()
        self.k_norm = spec.norm(llama.head_dim) if spec.qk_norm else nn.Identity()

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = (p(x).unflatten(-1, (-1, self.head_size)) for p in (self.q_proj, self.k_proj, self.v_proj))
        return self.q_norm(q), self.k_norm(k), v


class Layer(nn.Module):
    """EAGLE-3's first reads the embedding beside the state. Others are ordinary decoder blocks."""

    def __init__(self, spec: Architecture, index: int) -> None:
        super().__init__()
        self.index, self.norm_before_residual = index, spec.norm_before_residual
        wide = index == 0 and not spec.joins
        self.input_layernorm = spec.norm() if index or wide else NoNorm()
        self.hidden_norm = spec.norm() if wide else None
        self.self_attn = Projections(spec, spec.llama.hidden_size * (2 if wide else 1))
        self.post_attention_layernorm = spec.norm()
        self.mlp = LlamaMLP(spec.llama)

    def forward(
        self,
        embedding: Tensor,
        state: Tensor,
        cos: Tensor,
        sin: Tensor,
        attend: Attend,
        following: ResidualNorm | NoNorm,
    ) -> Tensor:
        """`following` is the norm that takes the result."""
        if self.hidden_norm is None:
            x = self.input_layernorm(state)
        else:
            normed = self.hidden_norm(state)
            x = torch.cat([self.input_layernorm(embedding), normed], -1)
            state = normed if self.norm_before_residual else state
        q, k, v = self.self_attn.project(x)
        attended = self.self_attn.o_proj(attend(self.index, q, k, v, cos, sin).flatten(2))
        state = self.post_attention_layernorm.add(state, attended)
        return following.add(state, self.mlp(self.post_attention_layernorm(state)))


class Network(nn.Module):
    """Everything between the embedding and the output head, both of which may be the target's."""

    def __init__(self, spec: Architecture) -> None:
        super().__init__()
        self.spec = spec
        taps = spec.tap_count * spec.tap_size
        inputs = 2 * spec.llama.hidden_size if spec.joins else taps
        self.fc = spec.linear("fc", inputs, spec.llama.hidden_size) if inputs else nn.Identity()
        self.input_norm = spec.norm(taps) if spec.norm_before_fc else nn.Identity()
        self.fc_norm = nn.ModuleList(spec.norm(spec.tap_size) for _ in range(spec.tap_count * spec.fc_norm))
        self.layers = nn.ModuleList(Layer(spec, index) for index in range(len(spec.windows)))
        self.norm = NoNorm() if spec.joins else spec.norm()
        with torch.device("cpu"):  # Its frequencies are in no checkpoint, so they can't be left on `meta`.
            self.rotary: Any = LlamaRotaryEmbedding(spec.llama)

    def combine(self, features: Tensor) -> Tensor:
        """The target's taps [B, N, taps * Ht] as a state [B, N, H]."""
        features = self.input_norm(features)
        if self.fc_norm:
            taps = features.chunk(len(self.fc_norm), -1)
            features = torch.cat(
                [norm(tap.contiguous()) for norm, tap in zip(self.fc_norm, taps, strict=True)], -1
            )
        return features if self.spec.joins else self.fc(features)

    def forward(
        self, embedding: Tensor, state: Tensor, positions: Tensor, attend: Attend
    ) -> tuple[Tensor, Tensor]:
        """One step: what the output head reads, and the state for the next step."""
        if self.spec.joins:
            state = self.fc(torch.cat([embedding, state], -1))
        cos, sin = self.rotary(state, positions)
        norms = [*(layer.input_layernorm for layer in self.layers), self.norm]
        for layer, following in zip(self.layers, norms[1:], strict=True):
            state = layer(embedding, state, cos, sin, attend, following)
        normed = self.norm(state)
        return normed, normed if self.spec.norm_output else state
