"""The means to compare two layers: how the model calls one, revealing inputs, and a tolerance."""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.attention import DryRun, Step, chain_layout
from harness.engine.cache import Geometry, KVCache
from spec_kernels import Backend

TOKENS = 9
FAR_POSITION = 1_000_000
# Of each row's length. Rounding stays well under these; GELU in place of SiLU does not.
TOLERANCE = {torch.float32: 1e-4, torch.float16: 5e-3, torch.bfloat16: 2.5e-2}


def noise(like: Tensor, *shape: int) -> Tensor:
    """Leaves the global generator alone, so that loading a model changes no later draw."""
    return torch.randn(shape or like.shape, generator=torch.Generator().manual_seed(0)).to(like)


def agree(found: Any, expected: Any, precision: torch.dtype | None = None) -> bool:
    """To within the rounding of `precision`, by default their own dtype's."""
    if not isinstance(expected, Tensor) or (found.shape, found.dtype) != (expected.shape, expected.dtype):
        return False
    error = (found.double() - expected.double()).norm(dim=-1)
    tolerance = TOLERANCE[precision or found.dtype]
    allowed = tolerance * expected.double().norm(dim=-1) + torch.finfo(found.dtype).tiny
    return bool((error <= allowed).all())


@dataclass(frozen=True)
class Call:
    """The arguments that a layer received in a real pass."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @property
    def hidden(self) -> Tensor:
        return self.args[0] if self.args else self.kwargs["hidden_states"]

    @property
    def unary(self) -> bool:
        return len(self.args) == 1 and isinstance(self.args[0], Tensor) and not self.kwargs

    def ladder(self) -> Tensor:
        """[1, TOKENS, width]: rows from tiny, which show an epsilon, to huge, which show any clipping."""
        hidden = self.hidden
        reach = 4 if hidden.dtype == torch.float16 else 10
        scales = torch.logspace(-reach, reach, TOKENS, base=2).to(hidden)
        return noise(hidden, 1, TOKENS, hidden.shape[-1]) * scales[:, None]

    def stressed(self, step: Any) -> "Call":
        """With the ladder as input, and far positions, at which some models scale their queries."""
        kwargs = self.kwargs | {"step": step}
        for name in ("position_ids", "cache_position"):
            if kwargs.get(name) is not None:
                kwargs[name] = kwargs[name] * FAR_POSITION
        if self.args:
            return Call((self.ladder(), *self.args[1:]), kwargs)
        return Call((), kwargs | {"hidden_states": self.ladder()})

    def __call__(self, layer: nn.Module) -> Any:
        return layer(*self.args, **self.kwargs)


def short_pass(module: nn.Module, step: Step | DryRun, device: torch.device) -> Tensor:
    """The last logits of a chain of TOKENS."""
    ids = torch.arange(TOKENS, device=device)[None]
    return module(input_ids=ids % 2, position_ids=ids, use_cache=False, logits_to_keep=1, step=step).logits


def observe_calls(module: nn.Module, run: DryRun, device: torch.device) -> dict[str, Call]:
    """The call of each layer that one pass reaches, by name."""
    calls: dict[str, Call] = {}

    def keep(name: str, _layer: nn.Module, args: Any, kwargs: Any) -> None:
        calls[name] = Call(args, dict(kwargs))

    with ExitStack() as hooks:
        for name, layer in module.named_modules():
            hooks.enter_context(layer.register_forward_pre_hook(partial(keep, name), with_kwargs=True))
        short_pass(module, run, device)
    return calls


@dataclass
class Witness:
    """Stands in for a `Step`, and notes what an attention layer passes to it.

    Its answer is noise: a softmax over huge scores would magnify rounding into a false difference.
    """

    seen: list[tuple[int, Tensor, Tensor, Tensor, dict[str, Any]]] = field(default_factory=list)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        self.seen.append((layer, q, k, v, options))
        return noise(q, *q.shape[:3], v.shape[3])


def fresh_step(backend: Backend, layers: Mapping[int, Geometry], like: Tensor) -> Step:
    """A chain of TOKENS in an empty cache."""
    zero = torch.zeros(1, dtype=torch.long, device=like.device)
    cache = KVCache(layers, 1, TOKENS, like.dtype, like.device)
    return Step(backend, cache, chain_layout(zero, zero, TOKENS, 0))
