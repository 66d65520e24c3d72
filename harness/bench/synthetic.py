"""Random weights in real shapes, made with no network. They tell a round's cost, never its acceptance."""

import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from filelock import FileLock
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast, Qwen3_5TextConfig

from harness.bench import steps, synthetic_drafters
from harness.engine.loading import choose_device

CACHE = Path("results/runs/synthetic")
TEMPLATE = "{% for message in messages %}{{ message.role }}: {{ message.content }}\n{% endfor %}assistant: "


@dataclass(frozen=True)
class Dimensions:
    layers: int
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    vocabulary: int
    spread: float  # of the weights

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    @property
    def state(self) -> tuple[int, int]:
        """The heads of a recurrent layer in a model of this width, and their size."""
        return self.heads, self.head_size

    def sizes(self) -> dict[str, Any]:
        return {
            "hidden_size": self.hidden,
            "intermediate_size": self.inner,
            "num_attention_heads": self.heads,
            "num_key_value_heads": self.kv_heads,
            "vocab_size": self.vocabulary,
            "max_position_embeddings": 131072,
        }

    def config(self) -> Any:
        return LlamaConfig(
            **self.sizes(), num_hidden_layers=self.layers, initializer_range=self.spread, eos_token_id=None
        )


@dataclass(frozen=True)
class HybridDimensions(Dimensions):
    """A Qwen3.5: three layers of the gated delta rule to one of attention, whose heads are twice as wide."""

    @property
    def state(self) -> tuple[int, int]:
        return 2 * self.heads, self.head_size

    def config(self) -> Any:
        heads, size = self.state
        settings = self.sizes() | {
            "num_hidden_layers": self.layers,
            "head_dim": 2 * size,
            "linear_num_key_heads": heads,
            "linear_num_value_heads": heads,
            "linear_key_head_dim": size,
            "linear_value_head_dim": size,
            "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        }
        return Qwen3_5TextConfig(**settings, tie_word_embeddings=True, initializer_range=self.spread)


LLAMA_8B = "synthetic-llama-3.1-8b"
SHAPES = {
    # A small spread, so that a deep random network does not magnify 16-bit rounding past the load-time probe.
    LLAMA_8B: Dimensions(32, 4096, 14336, 32, 8, 128256, spread=0.005),
    # Its attention is far from uniform, so that reading the wrong keys changes its tokens.
    "synthetic-small": Dimensions(4, 1024, 2048, 8, 2, 128256, spread=0.04),
    "synthetic-tiny": Dimensions(3, 32, 48, 2, 1, 256, spread=0.1),
    "synthetic-qwen3.5-0.8b": HybridDimensions(24, 1024, 3584, 8, 2, 248320, spread=0.01),
    "synthetic-tiny-hybrid": HybridDimensions(4, 32, 48, 2, 1, 256, spread=0.1),
}


def checkpoint(name: str, drafters: Iterable[str] = ("eagle3",)) -> Path:
    """A target with a tokenizer of bytes, and a folder for each of `drafters`. All are written once."""
    shape, folder = SHAPES[name], (CACHE / name).resolve()
    CACHE.mkdir(parents=True, exist_ok=True)
    done = folder / "shape.txt"
    with FileLock(CACHE / f".{name}.lock"):
        if not (done.exists() and done.read_text() == repr(shape)):
            print(f"Writing random weights to {folder}")
            shutil.rmtree(folder, ignore_errors=True)
            steps.call(partial(_write, shape, folder))  # apart, so that it is in no section's peak memory
            done.write_text(repr(shape))
        if lacking := [each for each in drafters if not (folder / each / "config.json").exists()]:
            steps.call(partial(_write_drafters, shape, folder, lacking))
    return folder


def _write(shape: Dimensions, folder: Path) -> None:
    torch.manual_seed(0)
    with choose_device("auto"):
        module = AutoModelForCausalLM.from_config(shape.config(), dtype=torch.bfloat16)
    module.save_pretrained(folder, max_shard_size="4GB")
    _tokenizer().save_pretrained(folder)


def _write_drafters(shape: Dimensions, folder: Path, drafters: list[str]) -> None:
    for strategy in drafters:
        synthetic_drafters.write(strategy, shape.config(), folder / strategy)


def _tokenizer() -> Any:
    tokens = {char: index for index, char in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(tokens, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE)
