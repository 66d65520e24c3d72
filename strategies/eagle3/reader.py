"""Reads an EAGLE-3 checkpoint of any layout, for one target."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine import Model
from harness.engine.checkpoint import assign, read_config, read_tensors
from harness.engine.linear import prepare
from harness.errors import UserError
from strategies.eagle3.config import architecture, choose_taps, flatten
from strategies.eagle3.fusion import fuse_network
from strategies.eagle3.network import Network
from strategies.vocabulary import borrowed_head, check_ids, check_size

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Eagle3Checkpoint:
    network: Network
    embed: nn.Module
    head: nn.Module
    token_ids: Tensor | None  # [Vd]: the target's id for each of the head's outputs
    taps: tuple[int, ...]


def read(
    path: str, target: Model, taps: Sequence[int] | None, rope_theta: float | None, norm_output: bool | None
) -> Eagle3Checkpoint:
    config = flatten(path, read_config(path))
    hidden, vocabulary = config["hidden_size"], config["vocab_size"]
    tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in read_tensors(path).items()}
    taps = choose_taps(path, config, target, taps)
    if "fc.weight" in tensors and "target_hidden_size" not in config and "embed_tokens.weight" in tensors:
        config["target_hidden_size"] = tensors["fc.weight"].shape[-1] // len(taps)
    check_size(
        path, target, "target's hidden size", config.get("target_hidden_size", hidden), target.hidden_size
    )
    check_size(path, target, "vocabulary size", vocabulary, target.vocab_size)
    token_ids = _token_ids(path, tensors.pop("d2t", None), tensors.pop("t2d", None), target)
    outputs = vocabulary if token_ids is None else len(token_ids)
    if config.get("draft_vocab_size", outputs) != outputs:
        raise UserError(f"{path} sets draft_vocab_size, and has no d2t of that size. Export it again.")

    spec = architecture(_with_theta(config, rope_theta), taps, tensors)
    if norm_output is not None:
        spec = replace(spec, norm_output=norm_output)
    elif config.get("norm_output") and "LlamaForCausalLMEagle3" in config.get("architectures", ()):
        log.warning(
            "%s sets norm_output, so its normalised state is fed back, as servers do. SpecForge's trainer "
            "means something else by that key: if it trained this drafter, set strategy.norm_output=false.",
            path,
        )
    with torch.device("meta"):
        network = Network(spec)
        # The target's stand in for these only where they are as wide.
        if "embed_tokens.weight" in tensors or hidden != target.hidden_size:
            network.embed_tokens = nn.Embedding(vocabulary, hidden)
        if "lm_head.weight" in tensors or hidden != target.hidden_size:
            network.lm_head = nn.Linear(hidden, outputs, bias=False)
    assign(network, tensors, path)
    prepare(network, target.dtype, target.device)
    fuse_network(network, target.backend)
    return Eagle3Checkpoint(
        network,
        getattr(network, "embed_tokens", None) or target.module.get_input_embeddings(),
        getattr(network, "lm_head", None) or borrowed_head(target, token_ids),
        None if token_ids is None else token_ids.to(target.device),
        taps,
    )


def _with_theta(config: dict[str, Any], theta: float | None) -> dict[str, Any]:
    if theta is None:
        return config
    nested = {
        key: config[key] | {"rope_theta": theta}
        for key in ("rope_parameters", "rope_scaling")
        if key in config
    }
    return config | nested | {"rope_theta": theta}


def _token_ids(path: str, offsets: Tensor | None, members: Tensor | None, target: Model) -> Tensor | None:
    """`d2t` holds each draft id's offset to its target id, and `t2d` marks the same ids."""
    marked = None if members is None else members.nonzero().flatten()
    ids = marked if offsets is None else offsets + torch.arange(len(offsets))
    if ids is None:
        return None
    check_ids(path, ids, target)
    if torch.equal(ids, torch.arange(target.vocab_size)):
        return None
    if marked is not None and not torch.equal(marked, ids.sort().values):
        raise UserError(f"The d2t and t2d of {path} name different tokens. Export it again.")
    return ids
