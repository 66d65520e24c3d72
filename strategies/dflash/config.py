"""The config.json of each trainer's block drafters, read into one form."""

import logging
import math
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import LlamaConfig

from harness.engine import FINAL, Model
from harness.errors import IncompatibleError, UserError
from strategies.dflash.network import BlockArchitecture, Sight
from strategies.layout import rope_parameters

log = logging.getLogger(__name__)

GEMMA, MUSE = "Gemma4DSparkModel", "muse_glimmer_assistant"
# What a layout means by a key that it leaves out. Each is known by the name in `architectures`, or by
# its `speculators_model_type` or `model_type`.
DFLASH2 = {"conv_kernel_size": 2, "conv_group_size": 16, "selector_top_k": 16, "selector_rank": 256}
LAYOUTS: dict[str, dict[str, Any]] = {
    "DFlashDraftModel": {},
    "DFlash2DraftModel": DFLASH2,
    "DSparkDraftModel": {"sample_from_anchor": True},
    "Qwen3DSparkModel": {"sample_from_anchor": True},
    GEMMA: {"sample_from_anchor": True, "hidden_activation": "gelu_pytorch_tanh"},
    "dflash": {},
    "dflash2": DFLASH2,
    "dspark": {},
    MUSE: {
        "is_causal": False,
        "max_window_layers": 0,
        "use_sliding_window": True,
        "sliding_window": 2048,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500000.0,
    },
}
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "block_size")
# Keys that we know, with the only value that we implement.
FIXED: dict[str, Any] = {
    **dict.fromkeys(("attention_sink_bias", "add_swa_attention_sink_bias", "rope_interleave"), False),
    **dict.fromkeys(("shift_label", "norm_before_fc", "fc_norm", "enable_moe_block"), False),
    **dict.fromkeys(("attention_value_scale", "partial_rotary_factor", "logits_scaling"), 1.0),
    **dict.fromkeys(("embedding_multiplier", "residual_multiplier"), 1.0),
    **dict.fromkeys(("attn_logit_softcapping", "query_pre_attn_scalar", "attention_multiplier"), None),
    **dict.fromkeys(("quantization_config", "clip_qkv"), None),
    "is_neox_style": True,
    "use_aux_hidden_state": True,
    "projector_type": "dspark",
    "hidden_size_per_layer_input": 0,
}
SCALES = ("input_embedding_scale", "output_multiplier", "logit_scale", "final_logit_softcapping")
FLAGS = (
    *(
        "sample_from_anchor",
        "is_causal",
        "causal",
        "use_swa",
        "use_sliding_window",
        "sliding_window_non_causal",
    ),
    *("attention_k_eq_v", "enable_confidence_head", "confidence_head_with_markov"),
)
# A Gemma 4 drafter copies these from its target. In another layout they would describe layers that we lack.
GEMMA_KEYS = (
    *("hidden_activation", "global_head_dim", "num_global_key_value_heads", "per_layer_config"),
    *("num_kv_shared_layers", "use_double_wide_mlp", "use_bidirectional_attention"),
)
KNOWN = {
    *GEMMA_KEYS,
    *SIZES,
    *FLAGS,
    *FIXED,
    *SCALES,
    *DFLASH2,
    *("layout", "dflash_config", "transformer_layer_config", "speculators_model_type"),
    *("target_layer_ids", "aux_hidden_state_layer_ids", "num_target_layers", "target_hidden_size"),
    *("vocab_size", "draft_vocab_size", "mask_token_id", "num_key_value_heads", "head_dim", "rms_norm_eps"),
    *("hidden_act", "attention_bias", "mlp_bias", "max_position_embeddings"),
    *("rope_theta", "rope_scaling", "rope_parameters"),
    *("layer_types", "sliding_window", "swa_window_size", "max_window_layers", "markov_rank"),
    "markov_head_type",
    # These don't bear on decoding, or only through the tensors' shapes.
    *("speculators_config", "speculators_version", "has_no_defaults_at_init", "num_anchors", "max_anchors"),
    *("attention_dropout", "initializer_range", "pretraining_tp", "target_model_type"),
    *("target_text_model_type", "vocab_size_per_layer_input", "confidence_head_alpha", "loss_decay_gamma"),
}


def flatten(path: str, config: Mapping[str, Any]) -> dict[str, Any]:
    """Nested keys over the top level's, over the layout's defaults, without nulls. `layout` names it."""
    layout = _layout(path, config)
    layers = (config, config.get("transformer_layer_config") or {}, config.get("dflash_config") or {})
    given = {key: value for layer in layers for key, value in layer.items() if value is not None}
    flat = LAYOUTS[layout] | given | {"layout": layout}
    if config.get("is_causal") is not None:
        flat["is_causal"] = config["is_causal"]
    unbuilt = [key for key, value in FIXED.items() if flat.get(key, value) != value]
    if layout != GEMMA:
        unbuilt += [
            key for key in GEMMA_KEYS if flat.get(key) and flat[key] != flat.get("hidden_act", "silu")
        ]
    for key in unbuilt:
        raise UserError(
            f"{path} sets {key}={flat[key]}, which specsweep doesn't implement. Use another drafter."
        )
    if unknown := sorted(layers[-1].keys() & given.keys() - KNOWN):
        raise UserError(
            f"The dflash_config of {path} has {', '.join(unknown)}, which specsweep doesn't know. Keys there "
            "usually change the arithmetic. If these don't, delete them from a copy of its config.json."
        )
    flat.setdefault("sample_from_anchor", "projector_type" in flat and "speculators_model_type" not in flat)
    _check_values(path, flat)
    return flat


def _check_values(path: str, config: Mapping[str, Any]) -> None:
    least = {key: 1 for key in (*DFLASH2, "head_dim", "num_key_value_heads", "vocab_size") if key in config}
    least |= dict.fromkeys(SIZES, 1) | ({"markov_rank": 0} if "markov_rank" in config else {})
    least |= {"mask_token_id": 0, "block_size": 1 if config["sample_from_anchor"] else 2}
    wrong = {
        key: f"a whole number of at least {bound}"
        for key, bound in least.items()
        if type(config.get(key)) is not int or config[key] < bound
    }
    wrong |= {key: "true or false" for key in FLAGS if config.get(key, False) not in (True, False)}
    wrong |= {
        key: "a finite number, not below 0"
        for key in SCALES
        if type(value := config.get(key, 0)) not in (int, float) or not 0 <= value < math.inf
    }
    for key, wanted in wrong.items():
        raise UserError(
            f"The config.json of {path} has {key}={config.get(key)!r}, and needs {wanted}. "
            "Restore it from the checkpoint's source."
        )


def _layout(path: str, config: Mapping[str, Any]) -> str:
    """Tensors can't tell which row predicts which token, so a layout that we don't know is refused."""
    names = [config.get("speculators_model_type")]
    if not names[0]:
        names = [*(config.get("architectures") or ()), config.get("model_type")]
    if "dflash_config" in config and not config.get("architectures"):
        names.append("DFlashDraftModel")
    if known := [name for name in names if name in LAYOUTS]:
        return known[0]
    raise UserError(
        f"{path} is a {' / '.join(filter(None, names)) or 'nameless model'}, which specsweep doesn't read as "
        "a block drafter. Give a DFlash, DFlash 2 or DSpark drafter: docs/block-drafters.md has the layouts."
    )


def architecture(config: Mapping[str, Any], inputs: int) -> BlockArchitecture:
    heads, gemma = config["num_attention_heads"], config.get("layout") == GEMMA
    # LlamaConfig wants the heads to divide the hidden size even when `head_dim` is given, so they follow.
    llama = LlamaConfig(
        hidden_size=config["hidden_size"],
        intermediate_size=config["intermediate_size"],
        num_attention_heads=1,
        head_dim=config.get("head_dim", config["hidden_size"] // heads),
        hidden_act=config["hidden_activation"] if gemma else config.get("hidden_act", "silu"),
        rms_norm_eps=config.get("rms_norm_eps", 1e-6),
        attention_bias=config.get("attention_bias", False),
        mlp_bias=config.get("mlp_bias", False),
        max_position_embeddings=config.get("max_position_embeddings", 32768),
        rope_parameters=_rope_parameters(config),
    )
    llama.num_attention_heads, llama.num_key_value_heads = heads, config.get("num_key_value_heads", heads)
    convolution = None
    if config.keys() & {"conv_kernel_size", "conv_group_size"}:
        sizes = DFLASH2 | dict(config)
        convolution = sizes["conv_kernel_size"], sizes["conv_group_size"]
    if heads % llama.num_key_value_heads or (convolution and llama.hidden_size % convolution[1]):
        raise ValueError("its heads or channels don't divide into their groups")
    shared = config.get("attention_k_eq_v", False)
    return BlockArchitecture(llama, inputs, _sights(config), convolution, gemma, shared)


def _rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Gemma 4 has a set for each type of layer, and its drafters use one of them throughout."""
    rope = config.get("rope_parameters", {})
    if config.get("layout") == GEMMA:
        rope = rope.get("full_attention", rope)
    if any(isinstance(each, dict) for each in rope.values()):
        raise ValueError("its rope_parameters differ by layer")
    # Proportional RoPE gives the rest of a head the frequency 0, so its partial factor needs nothing of us.
    return (
        rope
        if rope.get("rope_type") == "proportional"
        else rope_parameters({**config, "rope_parameters": rope})
    )


def _sights(config: Mapping[str, Any]) -> tuple[Sight, ...]:
    """A layer that is marked as sliding is causal, and the others are not, unless a key says otherwise."""
    count = config["num_hidden_layers"]
    first = config.get("max_window_layers", 28) if config.get("use_sliding_window") else count
    kinds = config.get("layer_types") or [
        ("full", "sliding")[i >= first] + "_attention" for i in range(count)
    ]
    if len(kinds) != count or not set(kinds) <= {"full_attention", "sliding_attention"}:
        raise ValueError(f"layer_types is {kinds}, for {count} layers of full or sliding attention")
    marked = [kind == "sliding_attention" for kind in kinds]
    sliding = marked if any(marked) else [bool(config.get("use_swa"))] * count
    window: Any = config.get("swa_window_size", config.get("sliding_window"))
    if any(sliding) and (type(window) is not int or window < 1):
        raise ValueError(f"it has sliding layers, and sliding_window is {window}")
    if any(sliding) and config.get("layout") == MUSE:  # transformers' two-sided window includes its ends.
        window += 1
    causal = config.get("is_causal", config.get("causal"))
    usual = not config.get("sliding_window_non_causal")
    return tuple(
        Sight(bool(mark and usual if causal is None else causal), window if slides else None)
        for mark, slides in zip(marked, sliding, strict=True)
    )


def spaced_taps(count: int, layers: int) -> list[int]:
    """The taps of z-lab's drafters where they name none: from near the first block to near the last."""
    ids = [layers // 2] if count == 1 else [round(1 + i * (layers - 4) / (count - 1)) for i in range(count)]
    return [index + 1 for index in ids]


def named_taps(config: Mapping[str, Any]) -> list[int] | None:
    """Block boundaries, in the order that `fc` reads them. Ids that count block outputs are one less."""
    key = "aux_hidden_state_layer_ids" if "aux_hidden_state_layer_ids" in config else "target_layer_ids"
    if not (ids := config.get(key)):
        return None
    shift = int(key == "target_layer_ids")
    if not isinstance(ids, list) or not all(type(index) is int and index + shift >= 0 for index in ids):
        raise ValueError(f"{key} is {ids!r}, not a list of layers")
    return [index + shift for index in ids]


def choose_taps(
    path: str, config: Mapping[str, Any], target: Model, override: Sequence[int] | None
) -> tuple[int, ...]:
    layers, boundaries = target.layer_count, "aux_hidden_state_layer_ids" in config
    if not (override or named_taps(config)) and "speculators_model_type" in config:
        raise UserError(f"{path} has no aux_hidden_state_layer_ids. Give them as strategy.taps.")
    taps = list(override or named_taps(config) or spaced_taps(config["num_hidden_layers"], layers))
    if not all(tap == FINAL or 0 <= tap <= layers for tap in taps):
        raise IncompatibleError(
            f"{path} taps the block boundaries {taps}, and those of {target.path} run from 0 to {layers}. "
            "Use a drafter made for this target, or set strategy.taps."
        )
    if layers in taps and not (override or boundaries):
        raw, normed = (
            ",".join(str(last if tap == layers else tap) for tap in taps) for last in (layers, FINAL)
        )
        raise IncompatibleError(
            f"{path} reads layer {layers - 1}, the target's last, which some trainers take before the final "
            f"norm and some after. Set strategy.taps=[{raw}] for the first, or [{normed}] for the second."
        )
    log.info("%s reads the inputs of the target's blocks %s.", path, taps)
    return tuple(taps)
