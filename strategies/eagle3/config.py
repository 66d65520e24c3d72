"""The config.json of each trainer's EAGLE-3 and EAGLE drafters, read into one form."""

import logging
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from transformers import LlamaConfig

from harness.engine import Model
from harness.errors import IncompatibleError, UserError
from harness.taps import TAPS, default_taps, named_taps
from strategies.eagle3.network import Architecture
from strategies.layout import rope_parameters

log = logging.getLogger(__name__)

SIZES = ("hidden_size", "intermediate_size", "num_attention_heads", "vocab_size")
LLAMA_KEYS = (
    *SIZES,
    "num_key_value_heads",
    "head_dim",
    "rms_norm_eps",
    "max_position_embeddings",
    "hidden_act",
)
# Keys that we know, with the only value that we implement.
FIXED: dict[str, Any] = {
    "speculators_model_type": "eagle3",
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
    "parallel_draft_step": 1,
    "parallel_drafting": False,
    "is_causal": True,
    "logit_scale": 1.0,
    "partial_rotary_factor": 1.0,
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "quantization_config": None,
}
# The same for EAGLE-1 and EAGLE-2, which read the final state and have none of the later norms.
FIXED_IN_EAGLE = (
    FIXED
    | dict.fromkeys(["use_input_layernorm_in_first_layer", "use_last_layernorm", "layernorms"], False)
    | dict.fromkeys(["norm_before_residual", "norm_before_fc", "fc_norm", "norm_output"], False)
    | dict.fromkeys(["return_hidden_post_norm", "use_aux_hidden_state"], False)
    | dict.fromkeys([TAPS, "target_layer_ids", "layer_ids"])
    | {"speculators_model_type": "eagle"}
)
KNOWN = {
    *LLAMA_KEYS,
    *FIXED_IN_EAGLE,
    *(TAPS, "target_layer_ids", "layer_ids", "num_target_layers", "num_aux_hidden_states"),
    *("num_hidden_layers", "draft_vocab_size", "target_hidden_size", "use_aux_hidden_state"),
    *("rope_theta", "rope_scaling", "rope_parameters", "sliding_window", "use_sliding_window", "layer_types"),
    *("norm_before_residual", "norm_before_fc", "fc_norm", "norm_output", "return_hidden_post_norm"),
    *("attention_bias", "mlp_bias", "bias", "qkv_bias", "eagle_config", "transformer_layer_config"),
    # These don't bear on decoding.
    *("speculators_config", "speculators_version", "embed_requires_grad", "has_no_defaults_at_init"),
    *("attention_dropout", "initializer_range", "pretraining_tp", "max_window_layers"),
    *("target_model_name_or_path", "ttt_length", "step_loss_decay", "draft_num_hidden_layers"),
}


def flatten(path: str, config: Mapping[str, Any], fixed: Mapping[str, Any] = FIXED) -> dict[str, Any]:
    """Nested keys beside the top level's, without nulls. Only the top level's tap ids are kept."""
    nested = {key: value for key, value in (config.get("eagle_config") or {}).items() if key != TAPS}
    layers = (config, nested, config.get("transformer_layer_config") or {})
    flat = {key: value for layer in layers for key, value in layer.items() if value is not None}
    for key, value in fixed.items():
        if flat.get(key, value) != value:
            raise UserError(
                f"{path} sets {key}={flat[key]}, which specsweep doesn't implement. Use another drafter."
            )
    if missing := [key for key in SIZES if type(flat.get(key)) is not int or flat[key] < 1]:
        raise UserError(f"The config.json of {path} lacks {', '.join(missing)}. Give a drafter's path.")
    return flat


def choose_taps(
    path: str, config: Mapping[str, Any], target: Model, override: Sequence[int] | None, notes: list[str]
) -> tuple[int, ...]:
    """Block boundaries, from the first key that has some."""
    layers = target.layer_count
    found = {} if override else named_taps(path, config, layers)
    taps = sorted(override or next(iter(found.values()), default_taps(layers)))
    if any(each != taps for each in found.values()):
        notes.append(
            f"The keys of {path} name different taps, {found}. The first is used; see strategy.taps."
        )
    if not all(type(tap) is int and 0 <= tap <= layers for tap in taps):
        raise IncompatibleError(
            f"{path} taps the block boundaries {taps}, and those of {target.path} run from 0 to {layers}. "
            "Use a drafter made for this target, or set strategy.taps."
        )
    log.info("%s reads the inputs of the target's blocks %s.", path, taps)
    return tuple(taps)


def architecture(
    config: Mapping[str, Any],
    tap_count: int,
    tap_size: int,
    tensors: Collection[str] = (),
    rope_theta: float | None = None,
    joins: bool = False,
) -> Architecture:
    """Biases, and norms on queries and keys, are those among `tensors`."""
    # LlamaConfig wants the heads to divide the hidden size even when `head_dim` is given, so they follow.
    llama = LlamaConfig(
        **{key: config[key] for key in LLAMA_KEYS if key in config and not key.endswith("heads")},
        num_attention_heads=1,
        mlp_bias=config.get("mlp_bias", False),
        rope_parameters=rope_parameters(config) | ({} if rope_theta is None else {"rope_theta": rope_theta}),
    )
    heads = llama.num_attention_heads = config["num_attention_heads"]
    llama.num_key_value_heads = config.get("num_key_value_heads", heads)
    kinds = config.get("layer_types") or ["sliding_attention" * config.get("use_sliding_window", True)]
    return Architecture(
        llama,
        tap_count,
        tap_size,
        windows=tuple(
            config.get("sliding_window") if kinds[layer % len(kinds)] == "sliding_attention" else None
            for layer in range(config.get("num_hidden_layers", 1))
        ),
        joins=joins,
        biased={name.split(".")[-2] for name in tensors if name.endswith(".bias")},
        qk_norm="layers.0.self_attn.q_norm.weight" in tensors,
        norm_before_residual=config.get("norm_before_residual", False),
        norm_before_fc=config.get("norm_before_fc", False),
        fc_norm=config.get("fc_norm", False),
        norm_output=config.get("norm_output", False) or config.get("return_hidden_post_norm", False),
    )
