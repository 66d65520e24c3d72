"""Random drafters for a synthetic target, each in a published layout, so that the real readers load them."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, PreTrainedConfig

Sizes = dict[str, tuple[int, ...]]  # of weights, by the name before `.weight`
SHARED_KEYS = (
    *("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"),
    *("vocab_size", "max_position_embeddings"),
)
BLOCK_LAYERS, BLOCK_ROWS, MARKOV_RANK = 5, 16, 256  # as in the published block drafters


class DrafterBlueprint(NamedTuple):
    config: dict[str, Any]
    weights: Sizes
    others: dict[str, torch.Tensor] | None = None  # tensors that are not random


def write(strategy: str, target: PreTrainedConfig, folder: Path) -> None:
    """The config comes last, so a folder that has one is whole."""
    config, sizes, others = BLUEPRINTS[strategy](target)
    torch.manual_seed(0)
    tensors = {f"{name}.weight": _weight(size, target.initializer_range) for name, size in sizes.items()}
    folder.mkdir(exist_ok=True)
    save_file(tensors | (others or {}), folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


def _eagle3(target: PreTrainedConfig) -> DrafterBlueprint:
    hidden, vocabulary = target.hidden_size, min(32000, target.vocab_size // 4)
    weights = _layer("midlayer", target, 2 * hidden, "hidden_norm", "input_layernorm")
    weights |= {"fc": (hidden, 3 * hidden), "norm": (hidden,), "lm_head": (vocabulary, hidden)}
    config = _config(target, num_hidden_layers=1, draft_vocab_size=vocabulary)
    return DrafterBlueprint(config, weights, {"d2t": torch.zeros(vocabulary, dtype=torch.long)})


def _eagle(target: PreTrainedConfig) -> DrafterBlueprint:
    hidden = target.hidden_size
    weights = _layer("layers.0", target, hidden) | {"fc": (hidden, 2 * hidden)}
    return DrafterBlueprint(_config(target, num_hidden_layers=1, bias=False), weights)


def _mtp(target: PreTrainedConfig) -> DrafterBlueprint:
    """Under Qwen's names, around a block like the target's last."""
    with torch.device("meta"):
        block = AutoModelForCausalLM.from_config(target).model.layers[-1]
    weights = {
        f"mtp.layers.0.{name.removesuffix('.weight')}": tuple(weight.shape)
        for name, weight in block.named_parameters()
    }
    hidden, norms = target.hidden_size, ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    weights |= {f"mtp.{name}": (hidden,) for name in norms} | {"mtp.fc": (hidden, 2 * hidden)}
    return DrafterBlueprint({"mtp_num_hidden_layers": 1}, weights)


def _dflash(target: PreTrainedConfig) -> DrafterBlueprint:
    hidden, head = target.hidden_size, target.hidden_size // target.num_attention_heads
    count = min(BLOCK_LAYERS, target.num_hidden_layers - 1)
    weights: Sizes = {"fc": (hidden, count * hidden), "hidden_norm": (hidden,), "norm": (hidden,)}
    for index in range(count):
        weights |= _layer(f"layers.{index}", target, hidden, "input_layernorm")
        weights |= {f"layers.{index}.self_attn.{name}_norm": (head,) for name in "qk"}
    taps = [index * (target.num_hidden_layers - 1) // count for index in range(count)]
    own = {"mask_token_id": 0, "target_layer_ids": taps, "block_size": BLOCK_ROWS}
    config = _config(target, architectures=["DFlashDraftModel"], num_hidden_layers=count, dflash_config=own)
    return DrafterBlueprint(config, weights)


def _dspark(target: PreTrainedConfig) -> DrafterBlueprint:
    config, weights, _ = _dflash(target)
    config["dflash_config"] |= {"projector_type": "dspark", "markov_rank": MARKOV_RANK}
    weights |= {f"markov_head.markov_w{index}": (target.vocab_size, MARKOV_RANK) for index in (1, 2)}
    weights["confidence_head.proj"] = (1, target.hidden_size + MARKOV_RANK)
    bias = {"confidence_head.proj.bias": torch.tensor([-8.0]).bfloat16()}  # unsure, as the others are
    return DrafterBlueprint(config | {"architectures": ["DSparkDraftModel"]}, weights, bias)


def _config(target: PreTrainedConfig, **own: Any) -> dict[str, Any]:
    return {key: getattr(target, key) for key in SHARED_KEYS} | own


def _layer(prefix: str, target: PreTrainedConfig, inputs: int, *norms: str) -> Sizes:
    """A Llama block whose attention reads `inputs` channels, with these norms before it."""
    hidden, inner = target.hidden_size, target.intermediate_size
    keys = hidden // target.num_attention_heads * target.num_key_value_heads
    sizes: Sizes = {
        "self_attn.q_proj": (hidden, inputs),
        "self_attn.k_proj": (keys, inputs),
        "self_attn.v_proj": (keys, inputs),
        "self_attn.o_proj": (hidden, hidden),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.down_proj": (hidden, inner),
        **dict.fromkeys((*norms, "post_attention_layernorm"), (hidden,)),
    }
    return {f"{prefix}.{name}": size for name, size in sizes.items()}


def _weight(size: tuple[int, ...], spread: float) -> torch.Tensor:
    return (torch.ones(size) if len(size) == 1 else spread * torch.randn(size)).bfloat16()


BLUEPRINTS: dict[str, Callable[[PreTrainedConfig], DrafterBlueprint]] = {
    "eagle": _eagle,
    "eagle3": _eagle3,
    "mtp": _mtp,
    "dflash": _dflash,
    "dspark": _dspark,
}
