"""Reads a block drafter of any layout, and fits it to one target."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine import Model
from harness.engine.checkpoint import assign, read_config, read_tensors
from harness.engine.linear import prepare
from harness.errors import IncompatibleError, UserError
from harness.sources import locate
from strategies.dflash.config import DFLASH2, GEMMA, KNOWN, architecture, choose_taps, flatten, named_taps
from strategies.dflash.heads import MARKOV_HEADS, ConfidenceHead, Selector
from strategies.dflash.network import Backbone
from strategies.fusion import fuse_layers
from strategies.layout import config_notes, rename, well_formed
from strategies.vocabulary import borrowed_head, check_size, check_vocabulary, draft_ids

FIRST_PARTS = (
    r"layers\.\d+|fc|hidden_norm|output_norm_enc|norm|embed_tokens|lm_head|d2t|t2d|draft_id_to_target_id"
    r"|candidate_selector|markov_head|confidence_head"
)
ALIASES = {
    r"^output_norm_enc\.": "hidden_norm.",
    "^draft_id_to_target_id$": "d2t",
    r"(?<=_codebook)$": ".weight",
}
TRAINING_COPIES = ("verifier_norm.weight", "verifier_lm_head.weight")  # of the target's, for its labels
MASK_FILE = "mask_embedding.pt"


class Stored(NamedTuple):
    """All of a checkpoint that needs no target."""

    network: Backbone  # with the file's heads and embedding, under their own names
    config: dict[str, Any]
    token_ids: Tensor | None
    notes: list[str]


@dataclass(frozen=True)
class BlockCheckpoint:
    network: Backbone
    embed: Callable[[Tensor], Tensor]
    logits: Callable[[Tensor], Tensor]
    token_ids: Tensor | None  # [Vd]: the target's id for each of the head's outputs
    taps: tuple[int, ...]
    block_size: int
    mask_token_id: int
    sample_from_anchor: bool
    notes: list[str]


def read_network(path: str) -> Stored:
    with well_formed(path):
        config = flatten(path, given := read_config(path))
        if (locate(path, files=[MASK_FILE]) / MASK_FILE).exists():
            raise UserError(
                f"{path} has a separate mask embedding ({MASK_FILE}), which specsweep doesn't implement. "
                "Use another drafter."
            )
        tensors = rename(path, read_tensors(path), FIRST_PARTS, ALIASES)
        if any(".qkv_proj." in name for name in tensors):
            raise UserError(
                f"{path} has a fused qkv_proj, as Laguna's drafters do, which specsweep doesn't implement. "
                "Use another drafter."
            )
        tensors = {name: tensor for name, tensor in tensors.items() if name not in TRAINING_COPIES}
        token_ids = draft_ids(path, tensors.pop("d2t", None), tensors.pop("t2d", None))
        notes = config_notes(path, config, KNOWN, {})
        if config["layout"] == "dspark" and given.get("sample_from_anchor") is None:
            notes.append(
                f"{path} has no sample_from_anchor, which servers read as false. If its first row was "
                "trained to draft, as speculators does by default, set strategy.sample_from_anchor=true."
            )
        config = _unstated(config, tensors) | config | _global_heads(config, tensors)
        named_taps(config)
        if (layers := config["num_hidden_layers"]) > len(tensors):  # before that many are built
            raise ValueError(f"num_hidden_layers is {layers}, and it has {len(tensors)} tensors")
        with torch.device("meta"):
            network = Backbone(architecture(config, _size(tensors, "fc", -1) or 1))
            _add_heads(path, network, config, tensors, token_ids)
        assign(network, tensors, path)
        return Stored(network, config, token_ids, notes)


def read(path: str, stored: Stored, target: Model, taps: Sequence[int] | None) -> BlockCheckpoint:
    network, config, token_ids, notes = stored
    if size := config.get("target_hidden_size"):
        check_size(path, target, "target's hidden size", size, target.hidden_size)
    if not (hasattr(network, "embed_tokens") and hasattr(network, "lm_head")):
        check_size(path, target, "hidden size", config["hidden_size"], target.hidden_size)
    vocabulary, layers, mask = target.vocab_size, target.layer_count, config["mask_token_id"]
    check_size(path, target, "vocabulary size", config.get("vocab_size", vocabulary), vocabulary)
    check_size(path, target, "target's number of layers", config.get("num_target_layers", layers), layers)
    if mask >= vocabulary:
        raise IncompatibleError(
            f"The mask_token_id of {path} is {mask}, and {target.path} has {vocabulary} tokens. "
            "Use a drafter made for this target."
        )
    token_ids, taps = check_vocabulary(path, token_ids, target), choose_taps(path, config, target, taps)
    if network.spec.inputs != len(taps) * target.hidden_size:
        raise IncompatibleError(
            f"The fc of {path} reads {network.spec.inputs / target.hidden_size:g} states of the size of "
            f"{target.path}'s, and its taps are {list(taps)}. Set strategy.taps to those that it was trained "
            "on, unless it was made for another target."
        )
    prepare(network, target.dtype, target.device)
    fuse_layers(network, target.backend)
    head = getattr(network, "lm_head", None) or borrowed_head(target, token_ids)
    embed, logits = _scaled_embedding(network, config, target), _scaled_head(head, config)
    anchored = bool(config["sample_from_anchor"])
    return BlockCheckpoint(
        network, embed, logits, token_ids, taps, config["block_size"], mask, anchored, notes
    )


def target_embedding(target: Model) -> Callable[[Tensor], Tensor]:
    """As block drafters are trained on it: with Gemma's scale, but without Muse Glimmer's norm."""
    table = target.module.get_input_embeddings()
    return (lambda ids: F.embedding(ids, table.weight)) if hasattr(table, "embed_norm") else table


def _scaled_embedding(
    network: Backbone, config: Mapping[str, Any], target: Model
) -> Callable[[Tensor], Tensor]:
    """A stored table lacks the scale that the target's applies. A config that states it adds none."""
    own = float(getattr(target.module.get_input_embeddings(), "scalar_embed_scale", 1.0))
    wanted = config["hidden_size"] ** 0.5 if network.spec.gemma else own
    if not math.isclose(stated := config.get("input_embedding_scale", 1.0), wanted, rel_tol=1e-2):
        wanted *= stated
    stored = getattr(network, "embed_tokens", None)
    table, scale = (stored, wanted) if stored else (target_embedding(target), wanted / own)
    return table if scale == 1 else lambda ids: table(ids) * scale


def _scaled_head(head: nn.Module, config: Mapping[str, Any]) -> Callable[[Tensor], Tensor]:
    scale = config.get("output_multiplier", 1.0) * config.get("logit_scale", 1.0)
    if cap := config.get("final_logit_softcapping"):
        return lambda states: cap * (head(states).float() * (scale / cap)).tanh()
    return head if scale == 1 else lambda states: head(states).float() * scale


def _size(tensors: Mapping[str, Tensor], name: str, axis: int) -> int:
    return tensors[f"{name}.weight"].shape[axis] if f"{name}.weight" in tensors else 0


def _unstated(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, Any]:
    """Keys as the tensors show them, for a config that leaves them out."""
    gated, recurrent = (f"markov_head.{name}.weight" in tensors for name in ("gate_proj", "joint_proj"))
    confident = _size(tensors, "confidence_head.proj", -1)
    tables = ("embed_tokens", "markov_head.markov_w1", "candidate_selector.predecessor_codebook")
    found = {
        "vocab_size": max(_size(tensors, name, 0) for name in tables),
        "head_dim": _size(tensors, "layers.0.self_attn.q_norm", 0),
        "markov_rank": _size(tensors, "markov_head.markov_w1", -1),
        "markov_head_type": "gated" if gated else "rnn" if recurrent else "vanilla",
        "enable_confidence_head": confident > 0,
        "confidence_head_with_markov": confident > config["hidden_size"],
    }
    return {key: value for key, value in found.items() if value}


def _global_heads(config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> dict[str, int]:
    """Gemma 4's drafters have the heads of its global layers, which configs state in several ways."""
    size, keys = (_size(tensors, f"layers.0.self_attn.{name}", 0) for name in ("q_norm", "k_proj"))
    if config["layout"] != GEMMA or not size or keys < size:
        return {}
    return {"head_dim": size, "num_key_value_heads": keys // size}


def _add_heads(
    path: str, network: Backbone, config: Mapping[str, Any], tensors: Mapping[str, Tensor], ids: Tensor | None
) -> None:
    hidden, rank = config["hidden_size"], config.get("markov_rank", 0)
    vocabulary = config.get("vocab_size") or _size(tensors, "lm_head", 0)
    outputs = vocabulary if ids is None else len(ids)
    if ids is None and config.get("draft_vocab_size", outputs) != outputs:
        raise UserError(f"{path} has a draft vocabulary of {config['draft_vocab_size']} tokens, and no d2t.")
    if "embed_tokens.weight" in tensors:
        network.embed_tokens = nn.Embedding(vocabulary, hidden)
    if "lm_head.weight" in tensors:
        network.lm_head = nn.Linear(hidden, outputs, bias=False)
    if config.keys() & {"selector_rank", "selector_top_k"}:
        sizes = DFLASH2 | dict(config)
        top_k = min(sizes["selector_top_k"], outputs)
        network.candidate_selector = Selector(vocabulary, hidden, sizes["selector_rank"], top_k)
    if rank:
        if (kind := config["markov_head_type"]) not in MARKOV_HEADS or hasattr(network, "candidate_selector"):
            raise UserError(
                f"{path} sets markov_head_type={kind}, and specsweep implements {', '.join(MARKOV_HEADS)}, "
                "without DFlash 2's selector. Use another drafter."
            )
        network.markov_head = MARKOV_HEADS[kind](vocabulary, outputs, hidden, rank)
    if config.get("enable_confidence_head"):
        network.confidence_head = ConfidenceHead(
            hidden, rank * bool(config.get("confidence_head_with_markov"))
        )
