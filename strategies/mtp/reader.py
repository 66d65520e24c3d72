"""Finds the MTP layers among a checkpoint's tensors, and gives every family's the same names."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from torch import Tensor

from harness.engine.checkpoint import bundled_drafters, read_some, tensor_files
from harness.errors import IncompatibleError, UserError

FRONT = ("embedding_norm", "state_norm", "projection")
PARTS = (*FRONT, "norm")
# The target's embedding and head, which some checkpoints store again.
COPIES = re.compile(r"(.*\.)?(embed_tokens|lm_head|shared_head\.head)\.weight")


class Family(NamedTuple):
    prefix: str  # a pattern
    parts: tuple[str, str, str, str]  # its names for PARTS
    state_first: bool = False  # in the projection's input
    attention: str | None = None  # the block's layer type, where it is not the target's last


MODEL = r"model\.(language_model\.)?"
MIMO = ("token_layernorm", "hidden_layernorm", "input_proj", "final_layernorm")
FAMILIES = {
    "Qwen": Family(
        rf"({MODEL})?mtp\.",
        ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"),
        False,
        "full_attention",
    ),
    "DeepSeek and GLM": Family(rf"{MODEL}layers\.\d+\.", ("enorm", "hnorm", "eh_proj", "shared_head.norm")),
    "MiMo-7B": Family(r"model\.mtp_layers\.\d+\.", MIMO, state_first=True),
    "MiMo-V2": Family(
        r"model\.mtp\.layers\.\d+\.",
        ("enorm", "hnorm", "eh_proj", "final_layernorm"),
        False,
        "sliding_attention",
    ),
    "speculators": Family(r"mtp_layers\.\d+\.", MIMO, attention="full_attention"),
}


class StoredLayer(NamedTuple):
    family: Family
    tensors: dict[str, Tensor]  # under PARTS, and the block's under `layers.0`


def read_layers(path: str, revision: str | None = None) -> list[StoredLayer]:
    """In the order of depth. Raises IncompatibleError if there is none that we can read."""
    names = tensor_files(path, revision).keys()
    family, prefixes = _find(path, names)
    _check_rest(path, [name for name in names if not name.startswith(prefixes)])
    tensors = read_some(path, lambda name: name.startswith(prefixes) and not COPIES.fullmatch(name), revision)
    return [StoredLayer(family, each) for prefix in prefixes for each in _layers(tensors, prefix, family)]


def _find(path: str, names: Collection[str]) -> tuple[Family, tuple[str, ...]]:
    for family in FAMILIES.values():
        pattern = re.compile(rf"({family.prefix})({'|'.join(family.parts[:3])})\.weight")
        if prefixes := {found[1] for name in names if (found := pattern.fullmatch(name))}:
            return family, tuple(sorted(prefixes, key=lambda prefix: (len(prefix), prefix)))
    if other := sorted(name for name in names if re.search(r"(?<![^.])mtp|nextn", name)):
        raise IncompatibleError(
            f"{path} has an MTP layer in a layout that specsweep doesn't implement ({other[0]}). "
            f"It reads those of {', '.join(FAMILIES)}. Use another strategy."
        )
    raise IncompatibleError(
        f"{path} has no MTP layer among its tensors. transformers drops one when it loads a model, so a "
        "fine-tuned or re-saved copy lacks it: give the original checkpoint as strategy.path. If the model "
        "never had one, use another strategy."
    )


def _check_rest(path: str, rest: Collection[str]) -> None:
    """The other tensors must be a whole model's, which its own loader accounts for, or else copies."""
    bundled = tuple(bundled_drafters(rest) - {"medusa_head."})
    if any(re.match(rf"{MODEL}layers\.0\.", name) for name in rest):
        rest = [name for name in rest if name.startswith(bundled)]
    if unknown := sorted(name for name in rest if not COPIES.fullmatch(name)):
        raise UserError(
            f"{path} can't be read whole: {', '.join(unknown[:5])} belong to no MTP layer that it holds. "
            "Restore it from its source."
        )


def _layers(tensors: Mapping[str, Tensor], prefix: str, family: Family) -> list[dict[str, Tensor]]:
    """Qwen numbers its blocks under one prefix, and they share the other parts."""
    parts: dict[str, Tensor] = {}
    blocks: dict[int, dict[str, Tensor]] = {}
    for name, tensor in tensors.items():
        if name.startswith(prefix):
            name = name.removeprefix(prefix).replace("pre_mlp_layernorm.", "post_attention_layernorm.")
            owner, _, leaf = name.rpartition(".")
            if owner in family.parts:
                parts[f"{PARTS[family.parts.index(owner)]}.{leaf}"] = tensor
            else:
                numbered = re.fullmatch(r"layers\.(\d+)\.(.+)", name)
                number, inner = (int(numbered[1]), numbered[2]) if numbered else (0, name)
                blocks.setdefault(number, {})[f"layers.0.{inner}"] = tensor
    return [parts | blocks.get(number, {}) for number in range(max(blocks, default=0) + 1)]
