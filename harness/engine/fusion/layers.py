"""The fused layers. Each is called as the transformers layer that it replaces."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine.attention import Step
from harness.engine.linear import join
from spec_kernels import Backend, host

Angles = tuple[Tensor, Tensor]


class FusedNorm(nn.Module):
    """With `offset` it multiplies by 1 + weight, a sum that needs float32."""

    gain: Tensor

    def __init__(self, weight: Tensor, eps: float, backend: Backend, offset: bool = False) -> None:
        super().__init__()
        self.weight, self.eps, self.backend = weight, eps, backend
        self.register_buffer("gain", 1 + weight.float() if offset else weight.detach(), persistent=False)
        self._known: list[tuple[Tensor, Tensor]] = []

    def forward(self, x: Tensor) -> Tensor:
        if self._known:
            summed, normed = self._known.pop()
            if x is summed:
                return normed
        return self.backend.rms_norm(x, self.gain, self.eps)

    def add(self, x: Tensor, delta: Tensor) -> Tensor:
        """x + delta. The same launch finds its norm, which is kept for the next call."""
        if not self.backend.uses_triton or x.dtype != delta.dtype:
            return x + delta
        self._known[:] = [self.backend.add_rms_norm(x, delta, self.gain, self.eps)]
        return self._known[0][0]


class FusedGatedNorm(nn.Module):
    """A recurrent layer's norm, times the SiLU of a gate."""

    def __init__(self, weight: Tensor, eps: float, backend: Backend) -> None:
        super().__init__()
        self.weight, self.eps, self.backend = weight, eps, backend

    def forward(self, x: Tensor, gate: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps) * F.silu(gate)


class FusedMLP(nn.Module):
    def __init__(self, gate_up_proj: nn.Module, down_proj: nn.Module, backend: Backend) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.backend = gate_up_proj, down_proj, backend

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.backend.silu_mul(self.gate_up_proj(x)))


class JoinedProjections(nn.Module):
    """An attention layer's weights, with one product for its queries, keys and values."""

    def __init__(self, original: Any, inputs: Sequence[nn.Module], heads: Sequence[int]) -> None:
        super().__init__()
        self.qkv_proj, self.o_proj, self.heads = join(inputs), original.o_proj, heads
        self.q_norm, self.k_norm = getattr(original, "q_norm", None), getattr(original, "k_norm", None)

    def project(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """x [B, N, hidden size] -> queries, keys and values [B, N, heads, D], not yet rotated."""
        q, k, v = self.qkv_proj(x).unflatten(2, (sum(self.heads), -1)).split_with_sizes(self.heads, 2)
        return self.q_norm(q) if self.q_norm else q, self.k_norm(k) if self.k_norm else k, v


class FusedAttention(JoinedProjections):
    """Llama's attention, with Qwen3's optional norm over each head."""

    def __init__(
        self, original: Any, inputs: Sequence[nn.Module], heads: Sequence[int], layer: int, options: dict
    ) -> None:
        super().__init__(original, inputs, heads)
        self.layer, self.options = layer, options

    def forward(
        self, hidden_states: Tensor, position_embeddings: Angles, *_: Any, step: Step, **__: Any
    ) -> tuple[Tensor, None]:
        q, k, v = self.project(hidden_states)
        caches = step.cache.layers[self.layer]
        mixed = step.backend.rope_attention(
            q, k, v, *position_embeddings, *caches, step.layout, **self.options
        )
        return self.o_proj(mixed.flatten(2)), None


class FoldedBlock(nn.ModuleDict):
    """A decoder block's layers, with each addition left to the norm after it. It still returns the sum."""

    input_layernorm: nn.Module
    self_attn: FusedAttention
    post_attention_layernorm: FusedNorm
    mlp: nn.Module
    add_output: Callable[[Tensor, Tensor], Tensor] = staticmethod(torch.add)  # or the next norm's `add`

    def forward(
        self, hidden_states: Tensor, *_: Any, position_embeddings: Angles, step: Step, **__: Any
    ) -> Tensor:
        attended = self.self_attn(self.input_layernorm(hidden_states), position_embeddings, step=step)[0]
        x = self.post_attention_layernorm.add(hidden_states, attended)
        change = self.mlp(self.post_attention_layernorm(x))
        return self.add_output(x, change if isinstance(change, Tensor) else change[0])


class FusedExperts(nn.Module):
    """Experts that a CUDA graph can hold. PyTorch's grouped product reads the device on most GPUs."""

    def __init__(self, original: Any, backend: Backend) -> None:
        super().__init__()
        self.original, self.backend = original, backend
        self.first = "gate_up_proj" if original.has_gate else "up_proj"

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if host.readable(hidden_states) and not self.backend.uses_triton:
            return self.original(hidden_states, top_k_index, top_k_weights)
        return self.mix(hidden_states, top_k_index, top_k_weights)

    def mix(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """x [T, hidden size]; each token's experts and their weights [T, k]."""
        experts = chosen.flatten()
        rows = x[:, None].expand(*chosen.shape, -1).flatten(0, 1)
        activate = self.original._apply_gate if self.original.has_gate else self.original.act_fn
        inner = activate(self._project(self.first, rows, experts))
        outputs = self._project("down_proj", inner, experts).view(*chosen.shape, -1)
        return (outputs * weights[..., None]).sum(1).to(x.dtype)

    def _project(self, name: str, rows: Tensor, experts: Tensor) -> Tensor:
        original = self.original
        matrices = getattr(original, name)
        out = self.backend.expert_matmul(rows, matrices if original.is_transposed else matrices.mT, experts)
        return out + getattr(original, f"{name}_bias")[experts] if original.has_bias else out
