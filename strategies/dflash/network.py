"""A block drafter's backbone, named as in checkpoints. Training and decoding differ in `BlockAttend`."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm, LlamaRotaryEmbedding


class Sight(NamedTuple):
    """What the rows of one layer attend to."""

    causal: bool = False
    window: int | None = None  # position p sees the t with |p - t| < window

    def within(self, rows: int, device: torch.device) -> Tensor:
        """[rows, rows]: whether row i of a block sees row j."""
        ahead = torch.arange(rows, device=device) - torch.arange(rows, device=device)[:, None]
        return (ahead.abs() < (self.window or rows)) & (ahead <= (0 if self.causal else rows))


@dataclass(frozen=True)
class BlockArchitecture:
    llama: Any  # a LlamaConfig: sizes, biases, activation and RoPE
    inputs: int  # the width of all the taps together
    sights: tuple[Sight, ...]  # by layer
    convolution: tuple[int, int] | None = None  # DFlash 2's kernel size and group size
    gemma: bool = False  # Gemma 4's layers in place of Qwen3's
    keys_as_values: bool = False

    @property
    def scale(self) -> float:
        return 1.0 if self.gemma else self.llama.head_dim**-0.5

    def norm(self, size: int | None = None) -> nn.Module:
        return LlamaRMSNorm(size or self.llama.hidden_size, self.llama.rms_norm_eps)


class BlockAttend(Protocol):
    def __call__(self, layer: int, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Rotate q and k, and attend to the context and the block. All are [blocks, rows, heads, d]."""


class BlockAttention(nn.Module):
    """The context and the block get their keys and values from the same weights."""

    def __init__(self, spec: BlockArchitecture) -> None:
        super().__init__()
        llama, self.spec = spec.llama, spec
        hidden, bias = llama.hidden_size, llama.attention_bias
        queries, keys = llama.num_attention_heads * llama.head_dim, llama.num_key_value_heads * llama.head_dim
        self.q_proj, self.k_proj = nn.Linear(hidden, queries, bias), nn.Linear(hidden, keys, bias)
        self.v_proj = None if spec.keys_as_values else nn.Linear(hidden, keys, bias)
        self.o_proj = nn.Linear(queries, hidden, bias)
        self.q_norm, self.k_norm = spec.norm(llama.head_dim), spec.norm(llama.head_dim)

    def keys_values(self, x: Tensor) -> tuple[Tensor, Tensor]:
        k = self._heads(self.k_proj(x))
        v = k if self.v_proj is None else self._heads(self.v_proj(x))
        if self.spec.gemma:
            v = F.rms_norm(v, v.shape[-1:], eps=self.spec.llama.rms_norm_eps)
        return self.k_norm(k), v

    def forward(self, x: Tensor, layer: int, attend: BlockAttend) -> Tensor:
        q = self.q_norm(self._heads(self.q_proj(x)))
        return self.o_proj(attend(layer, q, *self.keys_values(x)).flatten(2))

    def _heads(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.spec.llama.head_dim))


class Convolution(nn.Module):
    """DFlash 2's causal convolutions over a block's rows, one on each side of a sublayer."""

    def __init__(self, hidden: int, size: int, group: int) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.empty(2, size, hidden))
        self.kernel_projection = nn.Linear(hidden, 2 * size * (hidden // group), bias=False)

    def forward(self, x: Tensor, sublayer: Callable[[Tensor], Tensor]) -> Tensor:
        changes = self.kernel_projection(x).unflatten(-1, (*self.base_kernel.shape[:2], -1, 1))
        kernels = self.base_kernel.unflatten(-1, (changes.shape[-2], -1)) + changes
        before, after = kernels.flatten(-2).unbind(2)
        return _convolve(sublayer(_convolve(x, before)), after)


def _convolve(x: Tensor, kernels: Tensor) -> Tensor:
    """x [blocks, rows, H]; kernels [blocks, rows, T, H], of which t weighs the row t before."""
    size = kernels.shape[2]
    earlier = F.pad(x, (0, 0, size - 1, 0)).unfold(1, size, 1).flip(-1)
    return (earlier.mT * kernels).sum(2)


class BlockLayer(nn.Module):
    """Qwen3's decoder layer, in two halves. Rows meet only in the first, unless there is a convolution."""

    def __init__(self, spec: BlockArchitecture, index: int) -> None:
        super().__init__()
        self.index = index
        self.input_layernorm, self.self_attn = spec.norm(), BlockAttention(spec)
        self.post_attention_layernorm, self.mlp = spec.norm(), LlamaMLP(spec.llama)

    def mix(self, z: Tensor, attend: BlockAttend) -> Tensor:
        return z + self.self_attn(self.input_layernorm(z), self.index, attend)

    def feed(self, z: Tensor) -> Tensor:
        return z + self.mlp(self.post_attention_layernorm(z))


class ConvolvedLayer(BlockLayer):
    def __init__(self, spec: BlockArchitecture, index: int) -> None:
        super().__init__(spec, index)
        sizes: Any = spec.convolution
        self.attention_conv, self.mlp_conv = (Convolution(spec.llama.hidden_size, *sizes) for _ in range(2))

    def mix(self, z: Tensor, attend: BlockAttend) -> Tensor:
        x = self.input_layernorm(z)
        return z + self.attention_conv(x, lambda mixed: self.self_attn(mixed, self.index, attend))

    def feed(self, z: Tensor) -> Tensor:
        return z + self.mlp_conv(self.post_attention_layernorm(z), self.mlp)


class GemmaLayer(BlockLayer):
    """It norms what each sublayer gives too, so its `post_attention_layernorm` has another place."""

    def __init__(self, spec: BlockArchitecture, index: int) -> None:
        super().__init__(spec, index)
        self.pre_feedforward_layernorm, self.post_feedforward_layernorm = spec.norm(), spec.norm()
        self.layer_scalar = nn.Parameter(torch.ones(1))

    def mix(self, z: Tensor, attend: BlockAttend) -> Tensor:
        return z + self.post_attention_layernorm(self.self_attn(self.input_layernorm(z), self.index, attend))

    def feed(self, z: Tensor) -> Tensor:
        change = self.post_feedforward_layernorm(self.mlp(self.pre_feedforward_layernorm(z)))
        return (z + change) * self.layer_scalar


class Backbone(nn.Module):
    """Everything between the embedding and the output head, both of which may be the target's."""

    def __init__(self, spec: BlockArchitecture) -> None:
        super().__init__()
        self.spec = spec
        self.fc, self.hidden_norm = nn.Linear(spec.inputs, spec.llama.hidden_size, bias=False), spec.norm()
        kind = GemmaLayer if spec.gemma else ConvolvedLayer if spec.convolution else BlockLayer
        self.layers: Any = nn.ModuleList(kind(spec, index) for index in range(len(spec.sights)))
        self.norm = spec.norm()
        with torch.device("cpu"):  # Its frequencies are in no checkpoint, so they can't be left on `meta`.
            self.rotary: Any = LlamaRotaryEmbedding(spec.llama)

    def context(self, features: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
        """Each layer's keys, not yet rotated, and values for the taps. No `input_layernorm` applies."""
        state = self.hidden_norm(self.fc(features))
        return (layer.self_attn.keys_values(state) for layer in self.layers)

    def forward(self, z: Tensor, attend: BlockAttend) -> Tensor:
        """From the rows' embeddings [blocks, rows, H] to what the output head reads."""
        for layer in self.layers:
            z = layer.feed(layer.mix(z, attend))
        return self.norm(z)
