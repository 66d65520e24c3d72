"""What this machine knows of a checkpoint, without the network and without loading it."""

import json
import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError, safe_open

HUB_ID = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
SHIPPED = "pkg://strategies/heads/"


@dataclass(frozen=True)
class ModelFiles:
    path: str
    revision: str | None = None  # the one that the user asked for
    hashed: bool = False  # the manifest holds a hash of its files, so it was a folder

    @property
    def on_hub(self) -> bool:
        return bool(HUB_ID.fullmatch(self.path)) and not self.hashed and not Path(self.path).is_dir()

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
