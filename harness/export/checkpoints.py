"""What this machine knows of a checkpoint, without the network and without loading it."""

import hashlib
import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PurePath
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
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

    @cached_property
    def is_compact(self) -> bool:
        """Whether it is the trainer's copy without output heads, which only specsweep can rebuild."""
        if self.folder and "specsweep_format" in self.config:
            with (
                suppress(OSError, SafetensorError),
                safe_open(self.folder / "model.safetensors", "np") as file,
            ):
                names = file.keys()
                return not any(name.startswith("lm_head") for name in names)
        return self.path.startswith(SHIPPED)
