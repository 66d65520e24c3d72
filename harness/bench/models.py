"""What is measured: a target and its drafters."""

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.bench import synthetic
from harness.config.composer import Composer
from harness.engine import Model, load_model
from harness.sources import locate
from spec_kernels.quantised import SCHEMES

PRETRAINED = ("smollm2-360m", "smollm2-1.7b")  # of conf/model
FULL = "16-bit"  # weights as they are stored, under model.dtype=auto
DRAFT_LENGTH = 3  # wherever formats are compared


@dataclass(frozen=True)
class Options:
    device: str
    backend: str = "auto"
    prompts: int = 3
    tokens: int = 32
    repeats: int = 5
    llama_bench: str = ""
    gguf: tuple[str, ...] = ()  # the last model with 16-bit, int8 and int4 weights

    @property
    def formats(self) -> dict[str, dict[str, str]]:
        """The keys of `model` for each. A GPU computes in 16 bits already."""
        narrow = {"bfloat16": {"dtype": "bfloat16"}} if self.device == "cpu" else {}
        return {FULL: {}, **narrow, **{scheme: {"quantize": scheme} for scheme in SCHEMES}}


@dataclass(frozen=True)
class BenchModel:
    """A checkpoint at `path`, or with `shape`, a synthetic model and its drafters."""

    name: str
    path: str = ""
    drafters: dict[str, str] = field(default_factory=dict)  # by strategy
    shape: synthetic.Dimensions | None = None

    @classmethod
    def named(cls, name: str) -> "BenchModel":
        if name in synthetic.SHAPES:
            return cls(name, shape=synthetic.SHAPES[name])
        if name in PRETRAINED:
            preset = Composer([]).preset("model", name)
            return cls(name, preset["path"], dict(preset["drafters"]))
        # A folder is labelled by its last part, so that the report holds no path of this machine.
        return cls(Path(name).resolve().name if Path(name).exists() else name, name)

    def on_disk(self, drafters: Collection[str] = ("eagle3",)) -> "BenchModel":
        if not self.shape:
            return self
        folder = synthetic.checkpoint(self.name, drafters)
        return replace(self, path=str(folder), drafters={name: str(folder / name) for name in drafters})

    @property
    def strategies(self) -> list[str]:
        """Random weights give n-gram nothing to find."""
        return ["baseline", *self.drafters, *([] if self.shape else ["ngram"])]

    def load(self, options: Options, **keys: Any) -> Model:
        return load_model(self.path, device=options.device, backend=options.backend, **keys)

    def weight_bytes(self) -> tuple[int, int]:
        """At 16 bits a weight: all of them, and those that every pass reads whole."""
        config = self.shape.config() if self.shape else AutoConfig.from_pretrained(locate(self.path))
        with torch.device("meta"):
            module = AutoModelForCausalLM.from_config(config)
        table = module.get_input_embeddings().weight
        looked_up = 0 if table is module.get_output_embeddings().weight else table.numel()
        return 2 * module.num_parameters(), 2 * (module.num_parameters() - looked_up)
