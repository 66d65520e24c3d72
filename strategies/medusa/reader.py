"""Reads Medusa heads of any layout, for one target."""

import re
from dataclasses import dataclass
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine import Model
from harness.engine.checkpoint import MODEL_FILES, assign, read_config, read_tensors
from harness.engine.linear import prepare
from harness.errors import UserError
from strategies.layout import check_strategy, config_notes, rename
from strategies.medusa.compact import MIXES, restore
from strategies.medusa.network import MedusaNetwork
from strategies.vocabulary import borrowed_head, check_ids, check_size, check_vocabulary

FILES = ("medusa_lm_head.safetensors", "medusa_lm_head.pt", *MODEL_FILES)
MERGED_PREFIX = "medusa_head."
FIRST_PARTS = rf"\d+\.\d+|blocks|lm_heads?|{MIXES}|token_map"
# To vLLM's names.
ALIASES = {
    r"^(\d+)\.(\d+)\.linear\.": r"blocks.\1.layers.\2.",
    r"^(\d+)\.\d+\.weight$": r"lm_heads.\1.weight",
    r"^lm_head\.": "lm_heads.0.",
}
KNOWN = {
    *("medusa_num_heads", "medusa_num_layers", "base_model_name_or_path", "version"),
    *("num_heads", "num_hidden_layers", "hidden_size", "vocab_size"),
    *("truncated_vocab_size", "medusa_fc_bias", "rope_theta", "rope_scaling"),
    *("original_lm_head", "logit_scale", "max_paths", "topk", "max_seq_len"),
}


@dataclass(frozen=True)
class MedusaCheckpoint:
    network: MedusaNetwork
    heads: list[nn.Module]  # one for each block; they may all be the same
    token_ids: Tensor | None  # [Vd]: the target's id for each of a head's outputs
    notes: list[str]


def read_network(path: str) -> tuple[MedusaNetwork, dict[str, Any], Tensor | None]:
    """All that needs no target: the blocks, with any `lm_heads` and mixes; the config; and the vocabulary."""
    config = read_config(path)
    check_strategy(path, "medusa")
    if config.get("logit_scale", 1.0) != 1.0:
        raise UserError(f"{path} sets logit_scale, which specsweep doesn't implement. Use other heads.")
    stored = rename(path, restore(read_tensors(path, FILES, MERGED_PREFIX)), FIRST_PARTS, {})
    tensors = rename(path, _untied(stored), FIRST_PARTS, ALIASES)
    places = [m for name in tensors if (m := re.fullmatch(r"blocks\.(\d+)\.layers\.(\d+)\.weight", name))]
    if not places:
        raise UserError(f"{path} holds no Medusa heads. Give the folder or hub id of a Medusa checkpoint.")
    count, layers = (len({place[group] for place in places}) for group in (1, 2))
    size, mixed = tensors[places[0][0]].shape[-1], f"{MIXES}.0.weight" in tensors
    token_ids = tensors.pop("token_map", None)
    check_ids(path, token_ids)

    own = sorted(name for name in tensors if re.fullmatch(r"lm_heads\.\d+\.weight", name))
    for name in own:
        if token_ids is not None and len(tensors[name]) > max(len(token_ids), int(token_ids.max())):
            tensors[name] = tensors[name][token_ids]
    if (
        len(own) > 1
        and config.get("original_lm_head")
        and all(tensors[own[0]].equal(tensors[n]) for n in own)
    ):
        tensors = {name: tensor for name, tensor in tensors.items() if name not in own[1:]}
        own = own[:1]  # A shared projection may have been saved once for each head.
    # vLLM's layout has projections unless it says otherwise, so there their absence is damage.
    borrows = mixed or places[0][0] not in stored or config.get("original_lm_head") or "version" in config
    wanted = len(own) if len(own) == 1 or (borrows and not own) else count
    outputs = len(token_ids) if token_ids is not None else len(tensors[own[0]]) if own else 0
    with torch.device("meta"):
        bias = config.get("medusa_fc_bias") or "blocks.0.layers.0.bias" in tensors
        network = MedusaNetwork(size, count, layers, bias)
        network.lm_heads.extend(nn.Linear(size, outputs or 1, bias=False) for _ in range(wanted))
        network.mixes.extend(nn.Linear(size, size, bias=False) for _ in range(count * mixed))
    assign(network, tensors, path)
    return network, config, token_ids


def read(path: str, target: Model) -> MedusaCheckpoint:
    """Heads and layers are counted from the tensors, because published configs miscount them."""
    network, config, token_ids = read_network(path)
    check_size(path, target, "hidden size", network.size, target.hidden_size)
    heads: list[Any] = list(network.lm_heads)
    if token_ids is None and heads and heads[0].out_features != target.vocab_size:
        if heads[0].out_features == config.get("truncated_vocab_size") != config.get("vocab_size"):
            raise UserError(f"{path} sets truncated_vocab_size, and has no token_map. Export it again.")
        check_size(path, target, "vocabulary size", heads[0].out_features, target.vocab_size)
    check_size(
        path, target, "vocabulary size", config.get("vocab_size", target.vocab_size), target.vocab_size
    )
    config["original_lm_head"] = bool(config.get("original_lm_head") or "version" in config or network.mixes)
    measured = {
        "truncated_vocab_size": target.vocab_size if token_ids is None else len(token_ids),
        "original_lm_head": len(heads) < len(network.blocks),
    }
    # A merged checkpoint's config is the target's, with Medusa's keys added.
    notes = config_notes(path, config, KNOWN | set(target.config.to_dict()), measured)
    token_ids = check_vocabulary(path, token_ids, target)
    prepare(network, target.dtype, target.device)
    if len(heads) <= 1:
        heads = (heads or [borrowed_head(target, token_ids)]) * len(network.blocks)
    if network.mixes:
        heads = [nn.Sequential(mix, head) for mix, head in zip(network.mixes, heads, strict=True)]
    return MedusaCheckpoint(network, heads, token_ids, notes)


def _untied(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Upstream ties a head's blocks, and a save may keep one. The projection's index says how many ran."""
    for name in list(tensors):
        if match := re.fullmatch(r"(\d+)\.(\d+)\.weight", name):
            for layer, kind in product(range(1, int(match[2])), ("weight", "bias")):
                if (first := tensors.get(f"{match[1]}.0.linear.{kind}")) is not None:
                    tensors.setdefault(f"{match[1]}.{layer}.linear.{kind}", first)
    return tensors
