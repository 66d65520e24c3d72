"""A model as transformers runs it, with its own attention, masks and cache: the witness for ours."""

import copy
import inspect
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig

from harness.engine.linear import precision

# Eager attention holds a score for every query, key and head, so long contexts go in shorter chunks.
MAX_ROWS = 256
MAX_SCORES = 2**23
RECURRENT = frozenset({"linear_attention", "mamba", "hybrid"})  # among a config's layer_types
# Fusion replaces these layers by one, with their outputs side by side.
JOINED = {"qkv_proj": ("q_proj", "k_proj", "v_proj"), "gate_up_proj": ("gate_proj", "up_proj")}
# In units of the dtype's epsilon. 16-bit kernels round once per operation, float32 at every step of a sum.
JITTER_UNITS = {torch.float32: 16, torch.float16: 1, torch.bfloat16: 1}
# A difference is put down to rounding if it is within this many times the largest in so many jittered passes.
NOISE_MARGIN = 2
NOISE_PASSES = 8


@dataclass(frozen=True)
class Reference:
    """Scores tokens with a plain transformers model."""

    module: Any
    dtype: torch.dtype
    eos_ids: frozenset[int]
    context_limit: int
    takes_chunks: bool = field(default=False, kw_only=True)  # known of every layer that the engine runs

    @cached_property
    def precision(self) -> torch.dtype:
        """As `Model.precision`."""
        return precision(self.module, self.dtype)

    def logits(self, ids: Sequence[int], start: int, jitter: int = 0) -> Iterator[Tensor]:
        """As `Model.logits`."""
        return jittered(self._chunks(ids[:-1], start - 1), self.module, jitter)

    def _chunks(self, ids: Sequence[int], start: int) -> Iterator[Tensor]:
        tokens = torch.tensor([ids], device=self.module.device)
        accepted = inspect.signature(self.module.forward).parameters
        name = next((name for name in ("cache", "cache_params") if name in accepted), "past_key_values")
        cache = None
        chunks = spans(len(ids), start, max(1, min(MAX_ROWS, MAX_SCORES // len(ids))))
        layers = getattr(self.module.config.get_text_config(), "layer_types", None) or ()
        recurrent = not RECURRENT.isdisjoint(layers)
        if recurrent and not self.takes_chunks:  # Mamba-1 carries its state into single tokens only.
            chunks = pairwise([0, *range(max(1, start), len(ids) + 1)])
        for begin, end in chunks:
            options: dict[str, Any] = {name: cache, "logits_to_keep": int(begin < start)}
            if recurrent and "position_ids" in accepted:  # Bamba leaves the counting to `generate`.
                options["position_ids"] = torch.arange(begin, end, device=tokens.device)[None]
            with torch.inference_mode():
                output = self.module(input_ids=tokens[:, begin:end], use_cache=True, **options)
            cache = getattr(output, name)
            if begin >= start:
                yield output.logits[0].float()


def spans(length: int, start: int, size: int) -> Iterator[tuple[int, int]]:
    """The chunks of a sequence, one of which begins at `start`."""
    return pairwise([*range(0, start, size), *range(start, length, size), length])


def jittered(chunks: Iterator[Tensor], module: Any, seed: int) -> Iterator[Tensor]:
    """The chunks of a pass through `module`, with the embeddings' last bits redrawn unless `seed` is 0.

    Every later operation then rounds differently, as it does in a pass that sums in another order.
    """
    generator = torch.Generator().manual_seed(seed)

    def nudge(_layer: nn.Module, _args: Any, rows: Tensor) -> Tensor:
        size = JITTER_UNITS[rows.dtype] * torch.finfo(rows.dtype).eps
        factors = torch.empty(rows.shape).uniform_(1 - size, 1 + size, generator=generator)
        return (rows * factors.to(rows.device)).to(rows.dtype)

    while seed:
        with module.get_input_embeddings().register_forward_hook(nudge):
            chunk = next(chunks, None)
        if chunk is None:
            break
        yield chunk
    yield from chunks


class Blueprint:
    """A model's layers as they were before we changed them. It keeps no matrix that fusion joins."""

    def __init__(self, module: nn.Module) -> None:
        self._widths: dict[str, int] = {}
        self._shell: Any = self._copy(module, "", {})
        self._shell.config._attn_implementation = "eager"

    def build(self, fused: nn.Module) -> nn.Module:
        """The original model, computing with the linear layers of its fused self."""
        layers = dict(fused.named_modules(remove_duplicate=False))
        for name in self._widths:
            parent, _, child = name.rpartition(".")
            layer = layers[name] if name in layers else self._part(layers, parent, child)
            setattr(self._shell.get_submodule(parent), child, layer)
        return self._shell

    def _part(self, layers: dict[str, nn.Module], parent: str, child: str) -> nn.Module:
        joined, parts = next(item for item in JOINED.items() if child in item[1])
        edges = [0, *accumulate(self._widths[f"{parent}.{part}"] for part in parts)]
        index = parts.index(child)
        if isinstance(whole := layers[f"{parent}.{joined}"], nn.ModuleList):  # They could not be joined.
            return whole[index]
        return Columns(whole, slice(edges[index], edges[index + 1]))

    def _copy(self, layer: nn.Module | None, name: str, configs: dict[int, Any]) -> Any:
        if layer is None or isinstance(layer, nn.Linear):
            return layer
        shell = copy.copy(layer)
        for key, value in vars(layer).items():
            if isinstance(value, PreTrainedConfig):
                vars(shell)[key] = copy.deepcopy(value, configs)
            elif isinstance(value, dict):  # its children, tensors and hooks
                vars(shell)[key] = copy.copy(value)
        for key, child in layer._modules.items():
            shell._modules[key] = self._copy(child, f"{name}.{key}" if name else key, configs)
        for parts in JOINED.values():
            if all(isinstance(layer._modules.get(part), nn.Linear) for part in parts):
                self._widths |= {f"{name}.{part}": shell._modules.pop(part).out_features for part in parts}  # type: ignore[union-attr,misc]
        return shell


class Columns(nn.Module):
    """One of the layers that fusion joined."""

    def __init__(self, joined: nn.Module, columns: slice) -> None:
        super().__init__()
        self.joined, self.columns = joined, columns

    def forward(self, x: Tensor) -> Tensor:
        return self.joined(x)[..., self.columns].contiguous()
