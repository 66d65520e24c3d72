"""Trainers name tensors in their own ways, and configs misdescribe them. The tensors decide."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from harness.engine.checkpoint import bundled_drafters, read_config, tensor_files
from harness.errors import UserError

log = logging.getLogger(__name__)

# What compiling, sharding and activation checkpointing leave anywhere in a name.
WRAPPERS = re.compile(r"(_orig_mod|_\w+_wrapped_module)\.")
BOOKKEEPING_KEYS = frozenset(
    {*PreTrainedConfig().to_dict(), "torch_dtype", "auto_map", "use_cache", "specsweep_format"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings"}
)
# A tensor's name, or a word in a config's `architectures` or types, that only such a drafter has.
UNBUILT = {
    "a Gemma 4 assistant, which reads the target's own cache": r"gemma4\w*assistant|pre_projection\.weight",
    "a P-EAGLE drafter, which drafts several depths in one pass": r"peagle\w*|parallel_drafting|mask_hidden",
    "an EAGLE-3 drafter of Gemma 4 layers": r"gemma4\w*eagle3\w*",
}
# The first that fits is the checkpoint's kind: each has the marks of some later ones too.
KINDS = {
    "mtp": ("an MTP layer", r"(eh_proj|pre_fc_norm_embedding|token_layernorm)\.weight"),
    "eagle3": ("an EAGLE-3 drafter", r"midlayer\..+|layers\.0\.hidden_norm\.weight"),
    "dspark": ("a DSpark drafter", r"(markov_head|confidence_head)\..+"),
    "dflash": ("a DFlash drafter", r"(hidden_norm|output_norm_enc)\.weight"),
    "medusa": ("Medusa heads", r"\d+\.\d+\.linear\.weight|blocks\.\d+\.layers\.\d+\.weight"),
    "eagle": ("an EAGLE-1 or EAGLE-2 drafter", r"^(\w+\.)?(fusion_)?fc\.weight"),
}


def check_strategy(path: str, *accepted: str) -> None:
    """Names a checkpoint that is another strategy's, or none of ours. Its reader judges any other."""
    config, names = read_config(path), [WRAPPERS.sub("", name) for name in tensor_files(path)]
    types = [config.get(key) for key in ("architectures", "model_type", "speculators_model_type")]
    words = re.findall(r"\w+", str(types).lower()) + ["parallel_drafting"] * bool(
        config.get("parallel_drafting")
    )

    def has(pattern: str, among: Collection[str] = names) -> bool:
        return any(re.search(rf"(?<![^.])({pattern})$", name) for name in among)

    for what, pattern in UNBUILT.items():
        if has(pattern, [*names, *words]):
            raise UserError(f"{path} is {what}. specsweep doesn't implement those. Use another drafter.")
    fitting = [kind for kind, (_, pattern) in KINDS.items() if has(pattern)]
    kinds = [kind for kind in fitting if kind in ("mtp", "medusa")]  # which a whole model may hold as well
    bundled = tuple(bundled_drafters(names))
    rest = [name for name in names if not name.startswith(bundled)]
    if fitting and not kinds:
        kinds = fitting[:1]
    elif has(r"(\w*embed\w*|wte)\.weight", rest) and has(r"(layers|h)\.0\.\w+\..+", rest):
        kinds.append("draft")
    if kinds and not set(kinds) & set(accepted):
        what = KINDS[kinds[0]][0] if kinds[0] in KINDS else "a whole model"
        raise UserError(
            f"{path} holds {what}, which strategy={accepted[0]} can't read. Use strategy={kinds[0]}."
        )


def rename(
    path: str, tensors: Mapping[str, Tensor], first_parts: str, aliases: Mapping[str, str]
) -> dict[str, Tensor]:
    """Cut whatever stands before the pattern `first_parts` in each name, then substitute `aliases`."""
    stored: dict[str, str] = {}
    for original in tensors:
        name = WRAPPERS.sub("", original)
        if start := re.search(rf"(?<![^.])({first_parts})(\.|$)", name):
            name = name[start.start() :]
        for pattern, replacement in aliases.items():
            name = re.sub(pattern, replacement, name)
        if stored.setdefault(name, original) != original:
            raise UserError(
                f"{path} holds both {stored[name]} and {original}, and either could be the drafter's {name}. "
                "Save the drafter's tensors alone."
            )
    return {name: tensors[original] for name, original in stored.items()}


@contextmanager
def well_formed(path: str) -> Iterator[None]:
    """A config may hold any type under any key, and a file any shape under any name."""
    try:
        yield
    except (TypeError, ValueError, LookupError, AttributeError, StrictDataclassError) as error:
        raise UserError(
            f"{path} has a malformed config value or tensor ({error!r}). Restore it from its source."
        ) from error


def announce(notes: list[str]) -> list[str]:
    """A cell's notes are printed once it is measured, which may be hours away."""
    for note in notes:
        log.warning(note)
    return notes


def config_notes(
    path: str, config: Mapping[str, Any], known: Collection[str], measured: Mapping[str, Any]
) -> list[str]:
    """Names the keys that are not followed: unknown ones, and those that the tensors contradict."""
    unknown = sorted(config.keys() - known - BOOKKEEPING_KEYS)
    notes = [f"{path}: config keys that we don't know, and ignore: {', '.join(unknown)}."] if unknown else []
    return notes + [
        f"The config of {path} says {key}={config[key]}, and its tensors say {value}, which is used."
        for key, value in measured.items()
        if config.get(key) not in (None, value)
    ]


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """Multimodal RoPE gives text one position on all of its axes, which is plain RoPE."""
    rope = {"rope_theta": config.get("rope_theta", 10000.0)}
    for given in (config.get("rope_parameters", {}), config.get("rope_scaling", {})):
        rope |= given | ({"rope_type": given["type"]} if given.get("type") not in (None, "mrope") else {})
    rope = {key: value for key, value in rope.items() if "mrope" not in key and value != "mrope"}
    kind = rope.setdefault("rope_type", "default")
    if kind not in ("default", *ROPE_INIT_FUNCTIONS) or rope.get("partial_rotary_factor", 1) != 1:
        raise UserError(
            f"The drafter's RoPE is {rope}, which specsweep doesn't implement. Use another drafter."
        )
    return rope
