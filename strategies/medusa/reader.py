"""Reads Medusa heads of any layout, for one target."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine import Model
from harness.engine.checkpoint import MODEL_FILES, assign, read_config, read_tensors, warn_unknown_keys
from harness.engine.linear import prepare
from harness.errors import UserError
from strategies.medusa.compact import MIXES, restore
from strategies.medusa.network import MedusaNetwork
from strategies.vocabulary import borrowed_head, check_ids, check_size

FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", *MODEL_FILES)
MERGED_PREFIX = "medusa_head."
KNOWN = {
    *("medusa_num_heads", "medusa_num_layers", "base_model_name_or_path", "version"),
    *("num_heads", "num_hidden_layers", "hidden_size", "vocab_size"),
    *("truncated_vocab_size", "medusa_fc_bias"),
    *("original_lm_head", "logit_scale", "max_paths", "topk", "max_seq_len"),
}


@dataclass(frozen=True)
class MedusaCheckpoint:
    network: MedusaNetwork
    heads: list[nn.Module]  # one for each block; they may all be the same
    token_ids: Tensor | None  # [Vd]: the target's id for each of a head's outputs


def read(path: str, target: Model) -> MedusaCheckpoint:
    """Heads and layers are counted from the tensors, because published configs miscount them."""
    config = read_config(path)
    # A merged checkpoint's config is the target's, with Medusa's keys added.
    warn_unknown_keys(path, config, KNOWN | set(target.config.to_dict()) | {"rope_theta", "rope_scaling"})
    if config.get("logit_scale", 1.0) != 1.0:
        raise UserError(f"{path} sets logit_scale, which specsweep doesn't implement. Use other heads.")
    stored = _untied(restore(read_tensors(path, FILES, MERGED_PREFIX)))
    tensors = {_vllm_name(name): tensor for name, tensor in stored.items()}
    places = [
        match for name in tensors if (match := re.fullmatch(r"blocks\.(\d+)\.layers\.(\d+)\.weight", name))
    ]
    if not places:
        raise UserError(f"{path} holds no Medusa heads. Give the folder or hub id of a Medusa checkpoint.")
    count, layers = (1 + max(int(place[group]) for place in places) for group in (1, 2))
    check_size(path, target, "hidden size", tensors[places[0][0]].shape[-1], target.hidden_size)
    check_size(
        path, target, "vocabulary size", config.get("vocab_size", target.vocab_size), target.vocab_size
    )

    token_ids = _token_ids(path, config, tensors, target)
    own_heads = _own_heads(config, tensors, count)
    for name in [name for name in tensors if name.startswith("lm_heads.")]:
        if token_ids is None:
            check_size(path, target, "vocabulary size", len(tensors[name]), target.vocab_size)
        elif len(tensors[name]) == target.vocab_size > len(token_ids):
            tensors[name] = tensors[name][token_ids]
    outputs = target.vocab_size if token_ids is None else len(token_ids)
    with torch.device("meta"):
        bias = config.get("medusa_fc_bias") or "blocks.0.layers.0.bias" in tensors
        network = MedusaNetwork(target.hidden_size, count, layers, bias)
        heads: list[nn.Module] = [
            nn.Linear(target.hidden_size, outputs, bias=False) for _ in range(own_heads)
        ]
        network.lm_heads = nn.ModuleList(heads)
        size, mixed = target.hidden_size, f"{MIXES}.0.weight" in tensors
        mixes = nn.ModuleList(nn.Linear(size, size, bias=False) for _ in range(count * mixed))
        network.add_module(MIXES, mixes)
    assign(network, tensors, path)
    prepare(network, target.dtype, target.device)
    if own_heads < count:
        heads = (heads or [borrowed_head(target, token_ids)]) * count
    if mixed:
        heads = [nn.Sequential(mix, head) for mix, head in zip(mixes, heads, strict=True)]
    return MedusaCheckpoint(network, heads, None if token_ids is None else token_ids.to(target.device))


def _untied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Upstream ties a head's blocks, and a save may keep one. The projection's index says how many ran."""
    for name in list(tensors):
        if match := re.fullmatch(r"(\d+)\.(\d+)\.weight", name):
            for layer, kind in product(range(1, int(match[2])), ("weight", "bias")):
                if (first := tensors.get(f"{match[1]}.0.linear.{kind}")) is not None:
                    tensors.setdefault(f"{match[1]}.{layer}.linear.{kind}", first)
    return tensors


def _vllm_name(name: str) -> str:
    name = re.sub(r"^(\d+)\.(\d+)\.linear\.", r"blocks.\1.layers.\2.", name.removeprefix("medusa_heads."))
    name = re.sub(r"^(\d+)\.\d+\.weight$", r"lm_heads.\1.weight", name)
    return "lm_heads.0.weight" if name == "lm_head.weight" else name


def _token_ids(
    path: str, config: Mapping[str, Any], tensors: dict[str, Tensor], target: Model
) -> Tensor | None:
    ids = tensors.pop("token_map", None)
    if ids is not None:
        check_ids(path, ids, target)
    size = target.vocab_size if ids is None else len(ids)
    if (config.get("truncated_vocab_size") or size) != size:
        raise UserError(
            f"{path} sets truncated_vocab_size, and has no token_map of that size. Export it again."
        )
    return ids


def _own_heads(config: Mapping[str, Any], tensors: dict[str, Tensor], count: int) -> int:
    """How many output projections the checkpoint must hold."""
    first = tensors.get("lm_heads.0.weight")
    if first is None and (str(config.get("version")) == "2" or f"{MIXES}.0.weight" in tensors):
        return 0
    if not config.get("original_lm_head"):
        return count
    for name in [f"lm_heads.{index}.weight" for index in range(1, count)]:
        if first is not None and name in tensors and torch.equal(tensors[name], first):
            del tensors[name]  # A shared projection may have been saved once for each head.
    return 1
