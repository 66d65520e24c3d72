"""`python -m strategies.plain`: copy a drafter into the layout that servers read. Export runs it."""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from harness.engine.checkpoint import read_config, read_tensors
from harness.engine.loading import read_model
from harness.errors import UserError
from harness.taps import TAPS, tap_keys
from strategies.eagle3 import reader as eagle3
from strategies.eagle3.config import LLAMA_KEYS
from strategies.layout import well_formed
from strategies.medusa import reader as medusa

Checkpoint = tuple[dict[str, Any], dict[str, Tensor]]
Rows = Callable[[Tensor | None], Tensor]  # of the target's output head, by token id, or all of them


def plain_eagle3(
    path: str,
    rows: Rows,
    taps: Sequence[int] | None = None,
    layers: int | None = None,
    rope_theta: float | None = None,
    norm_output: bool | None = None,
) -> Checkpoint:
    """SpecForge's layout, with each flag in every place where a server looks. `layers` are the target's."""
    network, read, ids, _ = eagle3.read_network(path, rope_theta)
    spec, tensors = network.spec, dict(network.state_dict())
    size = read["vocab_size"]
    if len(spec.windows) == 1:
        tensors = {name.replace("layers.0.", "midlayer."): tensor for name, tensor in tensors.items()}
    if ids is not None and len(ids) == size == int(ids.max()) + 1:  # vLLM rejects a d2t of every token.
        tensors |= {name: tensor[ids.argsort()] for name, tensor in tensors.items() if "lm_head" in name}
        ids = None
    if ids is not None:
        if "lm_head.weight" not in tensors:
            tensors["lm_head.weight"] = rows(ids)
        tensors |= {"d2t": ids - torch.arange(len(ids)), "t2d": torch.isin(torch.arange(size), ids)}
    rope = dict(spec.llama.rope_parameters)
    flags = {name: getattr(spec, name) for name in ("norm_before_residual", "norm_before_fc", "fc_norm")}
    flags["norm_output"] = bool(spec.norm_output if norm_output is None else norm_output)
    config: dict[str, Any] = {
        "architectures": ["Eagle3Qwen3ForCausalLM" if spec.qk_norm else "LlamaForCausalLMEagle3"],
        "model_type": "qwen3" if spec.qk_norm else "llama",
        **{key: getattr(spec.llama, key) for key in LLAMA_KEYS},
        **{key: read[key] for key in ("num_hidden_layers", "attention_bias", "mlp_bias")},
        **{key: read[key] for key in ("sliding_window", "layer_types") if any(spec.windows) and key in read},
        "rope_theta": rope.pop("rope_theta"),
        "rope_scaling": None if rope["rope_type"] == "default" else rope,
        # For a null, servers take the target's output head.
        "draft_vocab_size": len(tensors["lm_head.weight"]) if "lm_head.weight" in tensors else None,
        "target_hidden_size": spec.tap_size,
        "tie_word_embeddings": False,
        **({"bias": True} if "fc.bias" in tensors else {}),
        **flags,
        **(tap_keys(taps, layers) if taps and spec.tap_count else {}),
    }
    nested = {"norm_before_fc": flags["norm_before_fc"], "return_hidden_post_norm": flags["norm_output"]}
    nested["use_aux_hidden_state"] = bool(spec.tap_count)
    if TAPS in config and spec.tap_count != 3:
        config["num_aux_hidden_states"] = spec.tap_count
    return config | {"eagle_config": config.get("eagle_config", {}) | nested}, tensors


def plain_medusa(path: str, rows: Rows) -> Checkpoint:
    """vLLM's layout, with an output head for each block."""
    network, read, ids = medusa.read_network(path)
    count, state = len(network.blocks), network.state_dict()
    tensors = {name: tensor for name, tensor in state.items() if name.startswith("blocks.")}
    heads = [tensor for name, tensor in state.items() if name.startswith("lm_heads.")] or [rows(ids)]
    for k in range(count):
        head, mix = heads[k % len(heads)], state.get(f"mixes.{k}.weight")
        tensors[f"lm_heads.{k}.weight"] = head if mix is None else (head.float() @ mix.float()).to(mix.dtype)
    config = {
        "architectures": ["MedusaModel"],
        "model_type": "medusa",
        "hidden_size": network.size,
        "vocab_size": len(heads[0]) if ids is None else read.get("vocab_size") or len(rows(None)),
        "truncated_vocab_size": len(heads[0]),
        "num_heads": count,
        "num_hidden_layers": sum(name.endswith(".weight") for name in state if name.startswith("blocks.0.")),
        "medusa_fc_bias": "blocks.0.layers.0.bias" in tensors,
    }
    return config, tensors | ({} if ids is None else {"token_map": ids})


def plain_eagle(path: str, rows: Rows, architecture: str) -> Checkpoint:
    """Its authors' config names an ordinary model, and SGLang would load it as one."""
    return read_config(path) | {"architectures": [architecture]}, read_tensors(path)


COPIES: dict[str, Callable[..., Checkpoint]] = {
    "eagle3": plain_eagle3,
    "medusa": plain_medusa,
    "eagle": plain_eagle,
}


def write(folder: Path, config: dict[str, Any], tensors: dict[str, Tensor]) -> None:
    """Whole or not at all, since a folder that exists is taken for done."""
    dtype = max(tensors.values(), key=lambda tensor: tensor.is_floating_point() * tensor.numel()).dtype
    config = {key: value for key, value in config.items() if key != "dtype"}
    config["torch_dtype"] = str(dtype).removeprefix("torch.")
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=folder.parent) as scratch:
        staging = Path(scratch, "copy")
        staging.mkdir()
        (staging / "config.json").write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
        apart = {name: each.clone(memory_format=torch.contiguous_format) for name, each in tensors.items()}
        save_file(apart, staging / "model.safetensors", {"format": "pt"})
        staging.rename(folder)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m strategies.plain", description=__doc__)
    parser.add_argument("strategy", choices=COPIES)
    parser.add_argument("drafter", help="a folder or hub id")
    parser.add_argument("--target", required=True, help="loaded only for output rows that the drafter lacks")
    parser.add_argument("--revision", help="the target's")
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--options", type=json.loads, default={}, help="what to write into its config")
    parser.add_argument("--out", required=True, type=Path, help="a new folder")
    args = parser.parse_args(argv)

    def rows(ids: Tensor | None) -> Tensor:
        module, *_ = read_model(args.target, None, torch.device("cpu"), args.revision, args.trust_remote_code)
        weight = module.get_output_embeddings().weight.detach()
        return weight if ids is None else weight[ids]

    try:
        with well_formed(args.drafter):
            checkpoint = COPIES[args.strategy](args.drafter, rows, **args.options)
        write(args.out, *checkpoint)
    except (UserError, OSError) as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
