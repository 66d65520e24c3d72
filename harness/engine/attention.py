"""The one function that transformers calls in place of a model's own attention."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import eager_mask

from harness.engine.cache import Geometry, KVCache
from harness.engine.recurrent import Convolutions, Footprint, HybridCache, Part, Recurrence
from spec_kernels import Backend, Layout

IMPLEMENTATION = "specsweep"
EXAMINING = "specsweep_examining"
"""As IMPLEMENTATION, but the model builds its masks, and a `DryRun` learns what each layer is given."""

UNNEEDED = ("position_ids", "cache_position", "logits_to_keep")  # They reach attention, and are not for it.


@dataclass(frozen=True)
class Step:
    """The state of one pass. It reaches every layer as the keyword `step`."""

    backend: Backend
    cache: KVCache
    layout: Layout
    final: int = 0  # as `Model.score` takes it

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        return self.cache.stage(self.backend, layer, self.layout, self.final, q, k, v, **options)

    def mix(self, layer: int, kind: type[Recurrence], *inputs: Any, **options: Any) -> Tensor:
        """A layer's convolution or scan."""
        assert isinstance(self.cache, HybridCache)
        return self.cache.parts[layer, kind].stage(
            self.backend, layer, self.layout, self.final, *inputs, **options
        )


@dataclass
class DryRun:
    """Stands in for a `Step` once, to learn what each layer stores, and what it asks beyond our attention."""

    layers: dict[int, Geometry] = field(default_factory=dict)
    footprints: dict[Part, Footprint] = field(default_factory=dict)
    windows: dict[int, int | None] = field(default_factory=dict)
    mask_windows: dict[int, int | None] = field(default_factory=dict)  # the window or chunk of its mask
    own_masks: dict[int, Tensor] = field(default_factory=dict)  # those that the model's own code made
    ignored: set[str] = field(default_factory=set)  # the names of other tensors passed to attention
    calls: int = 0
    drops_queries: bool = False  # whether some layers skip the rows whose logits are not wanted

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        self.layers[layer] = Geometry(k.shape[2], k.shape[3], v.shape[3])
        self.windows[layer] = options["window"]
        self.calls += 1
        self.drops_queries |= q.shape[1] < k.shape[1]
        return q.new_zeros(*q.shape[:3], v.shape[3])

    def mix(self, layer: int, kind: type[Recurrence], *inputs: Any, **options: Any) -> Tensor:
        self.footprints[layer, kind] = kind.footprint(*inputs)
        return inputs[0 if kind is Convolutions else 2].contiguous()  # x or v, whose shape the output has


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    *,
    step: Step | DryRun,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """transformers' convention: [B, heads, N, head size] in, [B, N, heads, head size] out."""
    layer: Any = module.layer_idx
    if isinstance(step, DryRun):
        step.ignored |= {k for k, v in others.items() if isinstance(v, Tensor) and k not in UNNEEDED}
        if hasattr(attention_mask, "window"):
            step.mask_windows[layer] = attention_mask.window  # type: ignore[union-attr]
        elif attention_mask is not None:
            step.own_masks[layer] = attention_mask
    output = step.attend(
        layer,
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        scale=query.shape[-1] ** -0.5 if scaling is None else scaling,
        window=sliding_window,
        softcap=softcap,
        sinks=s_aux,
    )
    return output, None


def _labelled_mask(**arguments: Any) -> Tensor:
    mask = eager_mask(**arguments)
    if not arguments.get("use_vmap"):  # which is set where the model adds a rule of its own
        mask.window = arguments.get("local_size")
    return mask


AttentionInterface.register(IMPLEMENTATION, attention)
AttentionInterface.register(EXAMINING, attention)
AttentionMaskInterface.register(EXAMINING, _labelled_mask)


def chain_layout(slots: Tensor, lengths: Tensor, size: int, bound: int) -> Layout:
    """`size` consecutive tokens after each request's prefix."""
    depths = torch.arange(size, device=slots.device)
    mask = depths[:, None] >= depths
    return Layout(slots, lengths, mask.expand(len(slots), -1, -1), depths.expand(len(slots), -1), bound)
