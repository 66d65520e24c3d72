"""For decoding, swaps a network's layers for the engine's fused ones. A step is small, so launches count."""

from typing import Any

from torch import Tensor, nn
from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from harness.engine.fusion.layers import FusedMLP, FusedNorm
from harness.engine.fusion.rotary import RotaryTable
from harness.engine.linear import join
from spec_kernels import Backend
from strategies.eagle3.network import Network, Projections


class JoinedProjections(nn.Module):
    def __init__(self, parts: Projections) -> None:
        super().__init__()
        linears = (parts.q_proj, parts.k_proj, parts.v_proj)
        self.heads = [linear.out_features // parts.head_size for linear in linears]
        self.qkv_proj, self.o_proj = join(linears), parts.o_proj
        self.q_norm, self.k_norm = parts.q_norm, parts.k_norm

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = self.qkv_proj(x).unflatten(-1, (sum(self.heads), -1)).split_with_sizes(self.heads, -2)
        return self.q_norm(q), self.k_norm(k), v


def fuse_network(network: Network, backend: Backend) -> None:
    network.rotary = RotaryTable(network.rotary)
    modules: list[tuple[str, Any]] = list(network.named_modules())
    for name, module in reversed(modules):  # Children first, so that a fused parent takes fused children.
        if isinstance(module, LlamaRMSNorm):
            network.set_submodule(name, FusedNorm(module.weight, module.variance_epsilon, backend))
        elif isinstance(module, LlamaMLP) and module.config.hidden_act == "silu":
            network.set_submodule(
                name, FusedMLP(join([module.gate_proj, module.up_proj]), module.down_proj, backend)
            )
        elif isinstance(module, Projections):
            network.set_submodule(name, JoinedProjections(module))
