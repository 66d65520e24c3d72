"""`model.adapter`: a LoRA adapter, which peft merges into the target's weights as they load."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.checkpoint import ADAPTER_FILES, check_json, read_json, read_tensors
from harness.errors import IncompatibleError, UserError
from harness.sources import ADAPTER_CONFIG, locate

TOKENIZER_FILES = ("tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "chat_template.*")
UNAPPLIED = ("generation_config.json", "chat_template.jinja", "chat_template.json", "tokenizer.json")


class Adapter:
    """An adapter's files, read and checked without its base model."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.folder = locate(path, files=[*ADAPTER_FILES, *TOKENIZER_FILES, *UNAPPLIED])
        if not (self.folder / ADAPTER_CONFIG).exists():
            raise UserError(
                f"model.adapter={path} has no {ADAPTER_CONFIG}. Give the folder or hub id of an adapter "
                "that peft saved. A model that is merged already goes in model.path."
            )
        check_json(self.folder)
        self.config = read_json(self.folder / ADAPTER_CONFIG)
        self.tensors: Mapping[str, Tensor] = read_tensors(str(self.folder), ADAPTER_FILES[1:])

    @property
    def tokenizer_folder(self) -> Path | None:
        """A trainer saves the tokenizer beside the adapter, with any tokens and template that it added."""
        return self.folder if (self.folder / "tokenizer_config.json").exists() else None

    @property
    def is_multimodal(self) -> bool:
        """Whether its names are those of a language model inside a larger one."""
        return any(".language_model." in name for name in self.tensors)

    def merge(self, module: Any, base: str) -> list[str]:
        """Changes `module` in place, and returns notes."""
        from peft import PeftConfig, PeftModel  # It takes seconds to import.

        if getattr(module.config, "quantization_config", None):
            raise IncompatibleError(
                f"{base} is quantised, and merging {self.path} into it would round the adapter away. "
                "Give the unquantised model as model.path."
            )
        try:
            config = PeftConfig.from_pretrained(str(self.folder))
            if unknown := self._unknown_keys(config):
                raise ValueError(f"this release of peft would ignore its {', '.join(unknown)}")
            if config.is_prompt_learning or config.is_adaption_prompt:
                raise ValueError("it adds to the prompt, and not to the weights")
            self._fit_vocabulary(module)
            embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
            with torch.random.fork_rng([]):  # peft draws initial weights, and then replaces them.
                tuned = PeftModel.from_pretrained(
                    module, str(self.folder), config=config, torch_device="cpu", strict_adapter_check="error"
                )
            layers = (module.get_input_embeddings(), module.get_output_embeddings())
            if head.weight is embedding.weight and layers != (embedding, head):
                head.weight = nn.Parameter(head.weight.clone())  # Merging into one would change both.
            tuned.merge_and_unload(safe_merge=True)
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # A wrong value in its config can raise anything.
            raise IncompatibleError(
                f"Can't merge the adapter {self.path} into {base}: {' '.join(str(error).split())[:400]}\n"
                "Check that it is a LoRA adapter, that it was trained on this model, and that peft is "
                "up to date."
            ) from error
        return self._notes(base)

    def _unknown_keys(self, config: Any) -> list[str]:
        """A later peft writes each of its options, and most are off."""
        known = {field.name for field in dataclasses.fields(config)}
        return sorted(key for key, value in self.config.items() if value and key not in known)

    def _fit_vocabulary(self, module: Any) -> None:
        """A fine-tune that added tokens saves the whole embedding."""
        embedding = module.get_input_embeddings()
        own = next(name for name, layer in module.named_modules() if layer is embedding)
        for name, tensor in self.tensors.items():
            saved = name.replace(".base_layer.", ".").endswith(f".{own}.weight")
            if saved and tensor.shape[1:] == embedding.weight.shape[1:]:
                module.resize_token_embeddings(len(tensor), mean_resizing=False)

    def _notes(self, base: str) -> list[str]:
        notes = [f"The adapter {self.path} is merged into {base}."]
        trained_on = str(self.config.get("base_model_name_or_path") or base)
        if PurePath(trained_on).name != PurePath(base).name:
            notes.append(f"{self.path} says that it was trained on {trained_on}.")
        if self.tokenizer_folder:
            notes.append(f"The tokenizer and any chat template are those saved with {self.path}.")
        unapplied = UNAPPLIED[:1] if self.tokenizer_folder else UNAPPLIED
        if names := ", ".join(name for name in unapplied if (self.folder / name).exists()):
            notes.append(f"These files of {self.path} are not applied, to any cell: {names}.")
        return notes
