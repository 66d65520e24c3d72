"""Reads an EAGLE-3 or EAGLE checkpoint of any layout, and fits it to one target."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import gcd
from typing import Any, Literal

import torch
from torch import Tensor, nn

from harness.engine import FINAL, Model
from harness.engine.checkpoint import assign, read_config, read_tensors
from harness.engine.fusion.layers import JoinedProjections
from harness.engine.linear import prepare
from harness.errors import IncompatibleError, UserError
from strategies.eagle3.config import FIXED, FIXED_IN_EAGLE, KNOWN, architecture, choose_taps, flatten
from strategies.eagle3.network import Network, Projections
from strategies.fusion import fuse_layers
from strategies.layout import check_strategy, config_notes, rename
from strategies.vocabulary import borrowed_head, check_size, check_vocabulary, draft_ids

FIRST_PARTS = r"midlayer|layers\.\d+|fc|fc_norm|input_norm|norm|embed_tokens|lm_head|d2t|t2d|draft_id_to_\w+"
ALIASES = {r"^midlayer\.": "layers.0.", "^draft_id_to_target_id$": "d2t"}
FREQUENCIES = "rotary_emb.inv_freq"
Kind = Literal["eagle3", "eagle"]


@dataclass(frozen=True)
class Eagle3Checkpoint:
    network: Network
    embed: nn.Module
    head: nn.Module
    token_ids: Tensor | None  # [Vd]: the target's id for each of the head's outputs
    taps: tuple[int, ...]
    notes: list[str]


def read_network(
    path: str, rope_theta: float | None = None, kind: Kind = "eagle3"
) -> tuple[Network, dict[str, Any], Tensor | None, list[str]]:
    """All that needs no target: the network, its config, its draft vocabulary and notes."""
    check_strategy(path, kind)
    joins = kind == "eagle"
    config = flatten(path, read_config(path), FIXED_IN_EAGLE if joins else FIXED)
    tensors = rename(path, read_tensors(path), FIRST_PARTS, ALIASES)
    if any(".kv_a_proj" in name for name in tensors):
        raise UserError(
            f"{path} has latent attention, as Kimi's EAGLE-3.1 does, which specsweep doesn't implement in "
            "this strategy. Use a drafter with a Llama layer."
        )
    # Older releases of transformers saved RoPE's frequencies with each layer.
    frequencies = {name: tensors.pop(name) for name in list(tensors) if name.endswith(FREQUENCIES)}
    token_ids = draft_ids(path, tensors.pop("d2t", None), tensors.pop("t2d", None))
    measured = _measure(config, tensors, token_ids)
    if joins:
        biases = {"bias": "fc.bias" in tensors, "qkv_bias": measured["attention_bias"]}
        measured |= biases | {"use_aux_hidden_state": False}
    notes = config_notes(path, config, KNOWN, measured)
    config |= measured
    hidden, outputs = config["hidden_size"], config["draft_vocab_size"]
    if token_ids is None and outputs != config["vocab_size"]:
        raise UserError(f"{path} has an output head of {outputs} tokens, and no d2t. Export it again.")

    inputs = tensors["fc.weight"].shape[-1] if "fc.weight" in tensors else 3 * hidden
    size = gcd(inputs, len(tensors.get("fc_norm.0.weight", ())) or config.get("target_hidden_size", hidden))
    count = inputs // size if config.get("use_aux_hidden_state", True) else 0
    with torch.device("meta"):
        network = Network(architecture(config, count, size, tensors, rope_theta, joins))
        if "embed_tokens.weight" in tensors:
            network.embed_tokens = nn.Embedding(config["vocab_size"], hidden)
        if "lm_head.weight" in tensors:
            network.lm_head = nn.Linear(hidden, outputs, bias="lm_head.bias" in tensors)
    assign(network, tensors, path)
    for name, stored in frequencies.items() if rope_theta is None else ():
        ours = network.rotary.inv_freq
        if stored.shape != ours.shape or not torch.allclose(stored.float(), ours, rtol=0.01, atol=1e-6):
            notes.append(
                f"{name} in {path} is not its config's RoPE, which is used. See strategy.rope_theta."
            )
    return network, config, token_ids, notes


def read(
    path: str,
    target: Model,
    taps: Sequence[int] | None,
    rope_theta: float | None,
    norm_output: bool | None,
    kind: Kind = "eagle3",
) -> Eagle3Checkpoint:
    network, config, token_ids, notes = read_network(path, rope_theta, kind)
    # The target's embedding and head stand in only where they are as wide.
    whole = hasattr(network, "embed_tokens") and hasattr(network, "lm_head") and network.spec.tap_count
    if size := config.get("target_hidden_size"):
        check_size(path, target, "target's hidden size", size, target.hidden_size)
    if not whole:
        check_size(path, target, "hidden size", config["hidden_size"], target.hidden_size)
    if token_ids is None or config["vocab_size"] != len(token_ids):  # Some configs give the draft's size.
        check_size(path, target, "vocabulary size", config["vocab_size"], target.vocab_size)
    layers = target.layer_count
    check_size(path, target, "target's number of layers", config.get("num_target_layers", layers), layers)
    token_ids = check_vocabulary(path, token_ids, target)

    taps = choose_taps(path, config, target, taps, notes) if network.spec.tap_count else (FINAL,)
    inputs = network.spec.tap_count * network.spec.tap_size
    if inputs not in (0, len(taps) * target.hidden_size):
        raise IncompatibleError(
            f"The fc of {path} reads {inputs / target.hidden_size:g} states of the size of {target.path}'s, "
            f"and its taps are {list(taps)}. Set strategy.taps to those that it was trained on, unless it "
            "was made for another target."
        )
    if norm_output is not None:
        network.spec = replace(network.spec, norm_output=norm_output)
    elif config.get("norm_output") and "LlamaForCausalLMEagle3" in config.get("architectures", ()):
        notes.append(
            f"{path} sets norm_output, so its normalised state is fed back, as servers do. SpecForge's "
            "trainer means something else by it: if it trained this drafter, set strategy.norm_output=false."
        )
    prepare(network, target.dtype, target.device)
    _fuse(network, target)
    embed = getattr(network, "embed_tokens", None) or target.module.get_input_embeddings()
    head = getattr(network, "lm_head", None) or borrowed_head(target, token_ids)
    return Eagle3Checkpoint(network, embed, head, token_ids, taps, notes)


def _fuse(network: Network, target: Model) -> None:
    fuse_layers(network, target.backend)
    for name, module in list(network.named_modules()):
        if isinstance(module, Projections):
            inputs = (module.q_proj, module.k_proj, module.v_proj)
            heads = [linear.out_features // module.head_size for linear in inputs]
            network.set_submodule(name, JoinedProjections(module, inputs, heads))


def _measure(
    config: Mapping[str, Any], tensors: Mapping[str, Tensor], token_ids: Tensor | None
) -> dict[str, Any]:
    """Config keys as the tensors show them. A norm or an `fc` that is declared and absent stays missing."""

    def rows(name: str) -> int:
        return next(iter(tensors[f"{name}.weight"].shape), 0) if f"{name}.weight" in tensors else 0

    queries, keys = rows("layers.0.self_attn.q_proj"), rows("layers.0.self_attn.k_proj")
    normed = rows("layers.0.self_attn.q_norm")
    size = normed or config.get("head_dim") or queries // config["num_attention_heads"] or 1
    vocabulary = rows("embed_tokens") or config["vocab_size"]
    found = {
        "num_hidden_layers": len({name.split(".")[1] for name in tensors if name.startswith("layers.")}),
        "intermediate_size": rows("layers.0.mlp.up_proj"),
        "head_dim": size,
        "num_attention_heads": normed and queries // size,
        "num_key_value_heads": keys // size,
        "vocab_size": vocabulary,
        "draft_vocab_size": rows("lm_head") or vocabulary if token_ids is None else len(token_ids),
        "use_aux_hidden_state": rows("fc") > 0,
        "norm_before_fc": rows("input_norm") > 0,
        "fc_norm": rows("fc_norm.0") > 0,
    }
    return {key: value for key, value in found.items() if value} | {
        "attention_bias": "layers.0.self_attn.q_proj.bias" in tensors,
        "mlp_bias": "layers.0.mlp.up_proj.bias" in tensors,
    }
