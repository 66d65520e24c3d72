"""For decoding, swaps a drafter's layers for the engine's fused ones. A step is small, so launches count."""

from typing import Any

from transformers.models.llama.modeling_llama import LlamaMLP, LlamaRMSNorm

from harness.engine.fusion.layers import FusedMLP, FusedNorm
from harness.engine.fusion.rotary import RotaryTable
from harness.engine.linear import join
from spec_kernels import Backend


def fuse_layers(network: Any, backend: Backend) -> None:
    """Its `rotary`, and Llama's norms and MLPs."""
    network.rotary = RotaryTable(network.rotary)
    for name, module in list(network.named_modules()):
        if isinstance(module, LlamaRMSNorm):
            network.set_submodule(name, FusedNorm(module.weight, module.variance_epsilon, backend))
        elif isinstance(module, LlamaMLP) and module.config.hidden_act == "silu":
            network.set_submodule(
                name, FusedMLP(join([module.gate_proj, module.up_proj]), module.down_proj, backend)
            )
