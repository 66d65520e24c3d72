"""Tiny hybrid models whose logits depend on their state. With stock weights, they hardly do."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.tiny import SIZES, save

MIXED = ["linear_attention", "full_attention", "linear_attention"]
# Sizes and counts differ, so that no two can be swapped unnoticed.
DELTA = {
    "layer_types": MIXED,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 10,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
SHARED = {"shared_expert_intermediate_size": 16}
ROPE = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.75, "mrope_section": [1, 1, 1]}
SHORT = {"layer_types": ["conv", "full_attention", "conv"], "tie_word_embeddings": False}
MAMBA = {"mamba_n_heads": 4, "mamba_n_groups": 2, "mamba_d_state": 6, "mamba_chunk_size": 16}
FAMILIES = {
    "qwen3_5_text": DELTA | {"rope_parameters": ROPE},
    "qwen3_5_moe_text": DELTA | EXPERTS | SHARED | {"rope_parameters": ROPE},
    "qwen3_next": DELTA | EXPERTS | SHARED,
    "olmo_hybrid": DELTA,
    "kimi_linear": {
        "layer_types": MIXED,
        "mlp_layer_types": ["dense", "sparse", "dense"],
        "linear_num_heads": 3,
        "linear_head_dim": 6,
        "num_key_value_heads": 4,
        "head_dim": ...,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "kv_lora_rank": 16,
        "qk_rope_head_dim": 4,
        "qk_nope_head_dim": 8,
        "v_head_dim": 10,
    },
    "lfm2": SHORT | {"block_auto_adjust_ff_dim": False, "conv_bias": True},
    "lfm2_moe": SHORT | EXPERTS | {"num_dense_layers": 1},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention", "linear_attention", "moe"],
        "num_hidden_layers": ...,
        "mamba_num_heads": 4,
        "mamba_head_dim": 10,
        "n_groups": 2,
        "ssm_state_size": 6,
        "chunk_size": 16,
        "n_routed_experts": 4,
        "moe_intermediate_size": 16,
        "moe_shared_expert_intermediate_size": 16,
    },
    "granitemoehybrid": MAMBA
    | {"layer_types": MIXED, "num_local_experts": 4, "shared_intermediate_size": 16},
    "bamba": MAMBA | {"attn_layer_indices": [1]},
    "falcon_h1": MAMBA | {"num_hidden_layers": 2, "mamba_d_ssm": 40},
}


def hybrid_module(kind="qwen3_5_text", noise=0.0, **config):
    """`noise` makes a draft model for the same call without it, which is often wrong."""
    torch.manual_seed(0)
    sizes = SIZES | {"num_hidden_layers": 3} | FAMILIES.get(kind, {}) | config
    module = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(kind, **{key: value for key, value in sizes.items() if value is not ...})
    )
    remember(module.requires_grad_(False))
    for parameter in module.parameters():
        if noise and parameter.ndim == 2:
            parameter += noise * parameter.std() * torch.randn_like(parameter)
    return module.eval()


def hybrid_model(folder, kind="qwen3_5_text", dtype=torch.float32, noise=0.0, **config):
    """Saves a `hybrid_module` with a tokenizer, and returns its path."""
    return save(hybrid_module(kind, noise, **config).to(dtype), folder)


@torch.no_grad()
def remember(module):
    """Draws weights under which every layer matters, and a state decays slowly."""
    for parameter in module.parameters():
        if parameter is module.get_input_embeddings().weight:
            parameter.normal_()
        elif parameter.ndim > 1:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter += 0.2 * torch.randn_like(parameter)
    decay_slowly(module)


@torch.no_grad()
def decay_slowly(module):
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(0.01, 0.3).log_()
        elif name.endswith("dt_bias"):
            parameter.uniform_(-1, 0)
        elif name.endswith(".D"):
            parameter.uniform_(0.2, 0.6)
