"""What this machine knows of a checkpoint, without the network and without loading it."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open
from tokenizers import Tokenizer

from harness.sources import local_path

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
DTYPES = ("float32", "bfloat16", "float16")
SHIPPED = "pkg://strategies/heads/"


@dataclass(frozen=True)
class ModelFiles:
    path: str
    revision: str | None = None  # the one that the user asked for
    weights: str = ""  # the hub's commit or the hash of its files, where the run noted one

    @property
    def on_hub(self) -> bool:
        was_folder = "sha256:" in self.weights
        return bool(HUB_ID.fullmatch(self.path)) and not was_folder and not Path(self.path).is_dir()

    @property
    def is_shipped(self) -> bool:
        return self.path.startswith(SHIPPED)

    def stem(self, *inputs: str) -> str:
        """For a file that is made from it and from `inputs`. Other weights give another name."""
        name = re.sub(r"[^\w.-]+", "_", PurePath(self.path).name).lstrip("-.") or "model"
        known = "\0".join(filter(None, (self.weights, *inputs)))
        return f"{name}-{hashlib.sha256(known.encode()).hexdigest()[:8]}" if known else name

    @property
    def argument(self) -> str:
        """The path as a server must get it. A bare folder name could pass for a flag, or a Python class."""
        if self.on_hub:
            return self.path
        path = os.path.expanduser(self.path)  # noqa: PTH111  # Path would drop a leading ./
        return f"./{path}" if "/" not in path or path.startswith("-") else path

    @cached_property
    def folder(self) -> Path | None:
        if self.is_shipped:
            return local_path(self.path)
        if not self.path:
            return None
        if not self.on_hub:
            return Path(self.argument)
        with suppress(OSError, ValueError):
            if isinstance(file := try_to_load_from_cache(self.path, "config.json", None, self.revision), str):
                return Path(file).parent
        return None

    @cached_property
    def config(self) -> dict[str, Any]:
        """Empty where the checkpoint is not on this machine."""
        with suppress(OSError, ValueError):
            config = self.folder and json.loads((self.folder / "config.json").read_bytes())
            if isinstance(config, dict):
                return config
        return {}

    @property
    def has_weights(self) -> bool:
        return bool(self.folder and any(any(self.folder.glob(kind)) for kind in ("*.safetensors", "*.bin")))

    @property
    def text_config(self) -> dict[str, Any]:
        """With the keys of a multimodal model's language model, or of a speculators drafter's layers."""
        inner = self.config.get("text_config") or self.config.get("transformer_layer_config")
        return self.config | inner if isinstance(inner, dict) else self.config

    def size(self, key: str) -> int | None:
        return value if type(value := self.text_config.get(key)) is int else None

    @property
    def stored_dtype(self) -> str | None:
        dtype = self.text_config.get("dtype") or self.text_config.get("torch_dtype")
        return dtype if dtype in DTYPES else None

    @property
    def scales_rope(self) -> bool:
        return "factor" in str([self.text_config.get(key) for key in ("rope_scaling", "rope_parameters")])

    @cached_property
    def tensors(self) -> frozenset[str]:
        """The names in its safetensors files."""
        names: set[str] = set()
        for path in self.folder.glob("*.safetensors") if self.folder else ():
            with suppress(OSError, SafetensorError), safe_open(path, "np") as file:
                names.update(file.keys())
        return frozenset(names)

    @property
    def is_compact(self) -> bool:
        """Whether it is the trainer's copy without output heads."""
        headless = self.tensors and not any(name.startswith("lm_head") for name in self.tensors)
        return self.is_shipped or bool("specsweep_format" in self.config and headless)


def differing_token(one: ModelFiles, other: ModelFiles) -> int | None:
    """The first id that their tokenizers give to different tokens, where both are on this machine."""
    if not (one.folder and other.folder):
        return None
    try:
        return _differing(*((files / "tokenizer.json").read_bytes() for files in (one.folder, other.folder)))
    except Exception:  # A file that is absent, or that tokenizers can't read. It raises a bare Exception.
        return None


@lru_cache(maxsize=4)
def _differing(one: bytes, other: bytes) -> int | None:
    ours, theirs = (
        {index: token for token, index in Tokenizer.from_buffer(text).get_vocab().items()}
        for text in (one, other)
    )
    return min((index for index, token in ours.items() if theirs.get(index, token) != token), default=None)
