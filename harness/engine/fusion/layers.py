"""The fused layers. Each is called as the transformers layer that it replaces."""

from typing import Any

from torch import Tensor, nn

from harness.engine.attention import Step
from spec_kernels import Backend


class FusedNorm(nn.Module):
    def __init__(self, weight: Tensor, eps: float, backend: Backend) -> None:
        super().__init__()
        self.weight, self.eps, self.backend = weight, eps, backend

    def forward(self, x: Tensor) -> Tensor:
        return self.backend.rms_norm(x, self.weight, self.eps)


class FusedMLP(nn.Module):
    def __init__(self, gate_up_proj: nn.Module, down_proj: nn.Module, backend: Backend) -> None:
        super().__init__()
        self.gate_up_proj, self.down_proj, self.backend = gate_up_proj, down_proj, backend

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.backend.silu_mul(self.gate_up_proj(x)))


class FusedAttention(nn.Module):
    """One projection, optional norms over each head, half-split RoPE, and attention under the step's tree."""

    def __init__(
        self,
        qkv_proj: nn.Module,
        q_norm: nn.Module | None,
        k_norm: nn.Module | None,
        o_proj: nn.Module,
        layer: int,
        heads: tuple[int, int, int],
        options: dict[str, Any],
    ) -> None:
        super().__init__()
        self.qkv_proj, self.q_norm, self.k_norm, self.o_proj = qkv_proj, q_norm, k_norm, o_proj
        self.layer, self.heads, self.options = layer, heads, options

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor],
        *_: Any,
        step: Step,
        **__: Any,
    ) -> tuple[Tensor, None]:
        q = self.project(hidden_states, *position_embeddings, step)
        mixed = step.backend.tree_attention(q, *step.cache.layers[self.layer], step.layout, **self.options)
        return self.o_proj(mixed.flatten(2)), None

    def project(self, x: Tensor, cos: Tensor, sin: Tensor, step: Step) -> Tensor:
        """Stores the keys and values of x [B, N, hidden size], and returns its queries [B, N, Hq, D]."""
        q, k, v = self.qkv_proj(x).unflatten(2, (sum(self.heads), -1)).split_with_sizes(self.heads, 2)
        if self.q_norm is not None:
            q = self.q_norm(q)
        if self.k_norm is not None:
            k = self.k_norm(k)
        return step.backend.rope_store(q, k, v, cos, sin, *step.cache.layers[self.layer], step.layout)
