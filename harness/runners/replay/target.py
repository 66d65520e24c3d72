"""What replayed cells share: the target, whose weights are read only if something asks for them."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoConfig, PreTrainedConfig

from harness.config import Cell
from harness.engine import Model
from harness.engine.adapter import Adapter
from harness.engine.checkpoint import check_encoding, read_json
from harness.engine.context import declared_limit
from harness.engine.generation import declared_stops, token_ids
from harness.engine.linear import auto_dtype
from harness.engine.loading import DTYPES, choose_device, read_tokenizer
from harness.errors import IncompatibleError, UserError
from harness.runners.replay.answers import TargetAnswers
from harness.runners.replay.states import States
from harness.sources import local_path, locate, revision_of
from spec_kernels import Backend


class SharedTarget:
    """Stands for a `Model`, which it loads when asked for an attribute that it lacks."""

    def __init__(self, load: Callable[[], Model]) -> None:
        self._load = load
        self.states = States(self)
        self.answers: dict[str, TargetAnswers] = {}  # by their baseline's identity

    @cached_property
    def model(self) -> Model:
        return self._load()

    def __getattr__(self, name: str) -> Any:
        if name == "model" or name.startswith("_"):
            raise AttributeError(name)
        return getattr(self.model, name)


class WeightlessTarget(SharedTarget):
    """Has of its own whatever the tokenizer and the config files tell. `load` takes the dtype's name."""

    def __init__(self, cell: Cell, load: Callable[[str], Model]) -> None:
        self.path, self.device = cell.model.path, choose_device(cell.device)
        folder = locate(self.path, cell.model.revision)
        check_encoding(folder)
        try:
            self.backend = Backend(cell.backend, self.device)
        except ValueError as error:
            raise UserError(str(error)) from error
        try:
            self.stored_dtype = self._read(cell, folder)
        except UserError:
            raise
        except Exception as error:  # A wrong value in a file can raise anything.
            raise UserError(
                f"Can't load the tokenizer and config of {self.path}: {type(error).__name__}: {error}\n"
                "If a file is missing or damaged, download it again."
            ) from error
        # Settled here and not by the tensors, so that it is the same whichever cell first needs them.
        self.dtype = DTYPES.get(cell.model.dtype) or auto_dtype(self.stored_dtype, self.device)
        super().__init__(lambda: self._weights(load))

    def _read(self, cell: Cell, folder: Path) -> torch.dtype:
        """Returns the dtype that the config states."""
        name = folder if local_path(self.path).is_dir() else self.path
        source = {
            "revision": revision_of(folder) or cell.model.revision,
            "trust_remote_code": cell.model.trust_remote_code,
        }
        adapter = Adapter(cell.model.adapter) if cell.model.adapter else None
        written, generation = (
            read_json(file) if file.exists() else {}
            for file in (folder / "config.json", folder / "generation_config.json")
        )
        # An architecture that transformers lacks is no obstacle, as it never runs.
        known = written.get("model_type") in CONFIG_MAPPING
        text = written.get("text_config") or written
        config = (
            AutoConfig.from_pretrained(name, **source).get_text_config()
            if known
            else PreTrainedConfig(**text)
        )
        self.tokenizer = read_tokenizer(self.path, folder, source, adapter)
        stops, _ = declared_stops(generation.get("eos_token_id"), written, self.tokenizer)
        self.eos_ids = frozenset(stops + token_ids(self.tokenizer.eos_token_id))
        self.vocab_size: int = text.get("vocab_size") or len(self.tokenizer)
        if adapter:  # It may have added tokens.
            self.vocab_size = max(self.vocab_size, len(self.tokenizer))
        self.context_limit = declared_limit(config)
        self.notes = [] if written else [f"{self.path} has no config.json, so no context limit is applied."]
        return config.dtype or torch.float32

    def _weights(self, load: Callable[[str], Model]) -> Model:
        try:
            return load(str(self.dtype).removeprefix("torch."))
        except UserError as error:
            raise IncompatibleError(
                f"This strategy reads the target's states or weights, and a tokenizer is not enough. Give "
                f"the whole model as model.path, or use strategy=ngram. {error}"
            ) from error
