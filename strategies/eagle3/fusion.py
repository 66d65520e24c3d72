"""For decoding, swaps a network's layers for the engine's fused ones. A step is small, so launches count."""

from typing import Any

from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from harness.engine.fusion.layers import FusedMLP, FusedNorm, JoinedProjections
from harness.engine.fusion.rotary import RotaryTable
from harness.engine.linear import join
from spec_kernels import Backend
from strategies.eagle3.network import Network, Projections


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
            inputs = (module.q_proj, module.k_proj, module.v_proj)
            heads = [linear.out_features // module.head_size for linear in inputs]
            network.set_submodule(name, JoinedProjections(module, inputs, heads))
