"""Trainers name tensors in their own ways, and configs misdescribe them. The tensors decide."""

import logging
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from huggingface_hub.errors import StrictDataclassError
from torch import Tensor
from transformers import PreTrainedConfig

from harness.errors import UserError

log = logging.getLogger(__name__)

# What compiling, sharding and activation checkpointing leave anywhere in a name.
WRAPPERS = re.compile(r"(_orig_mod|_\w+_wrapped_module)\.")
BOOKKEEPING_KEYS = frozenset(
    {*PreTrainedConfig().to_dict(), "torch_dtype", "auto_map", "use_cache", "specsweep_format"}
    | {"bos_token_id", "eos_token_id", "pad_token_id", "tie_word_embeddings"}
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
