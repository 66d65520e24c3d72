"""The one patch to transformers: the functions that its recurrent layers call to mix tokens.

They have no registry as attention has, so we replace these globals of a model's Python module. Outside our
own passes each calls its original. The signatures here follow transformers', whose callers use keywords.
"""

import math
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import wraps
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F
from transformers.activations import ACT2FN

from harness.engine.attention import DryRun, Step
from harness.engine.recurrent import Convolutions, Part, Recurrence, Scans


class UnsupportedLayerError(Exception):
    """A recurrent layer does something that we can't do over a tree. The message says what."""


@dataclass
class _Pass:
    step: Step | DryRun
    layer: int = -1

    def mix(self, kind: type[Recurrence], *inputs: Any, **options: Any) -> Tensor:
        if isinstance(self.step, DryRun) and (self.layer, kind) in self.step.footprints:
            raise UnsupportedLayerError(f"it has several {kind.__name__.lower()} in a layer")
        return self.step.mix(self.layer, kind, *inputs, **options)


# Some models drop the keyword that carries the step before it reaches these functions.
_CURRENT: ContextVar[_Pass | None] = ContextVar("current_pass", default=None)


def _convolution(
    current: _Pass,
    /,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **_: Any,
) -> Tensor:
    """[B, C, N] in and out."""
    if dilation != 1:
        raise UnsupportedLayerError("it has a dilated convolution")
    silu = activation in ("silu", "swish")
    output = current.mix(Convolutions, hidden_states.mT, weight, bias, silu=silu).mT
    return output if silu or activation is None else ACT2FN[activation](output)


def _delta_rule(
    current: _Pass,
    /,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    g: Tensor,
    beta: Tensor,
    *,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[Tensor, None]:
    """The second of the pair is the state for transformers' cache, which is off."""
    if not use_qk_l2norm_in_kernel:
        raise UnsupportedLayerError("its delta rule does not normalise its keys")
    return current.mix(Scans, query, key, value, g, beta, delta=True), None


def _mamba2(
    current: _Pass,
    /,
    hidden_states: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    **_: Any,
) -> Tensor:
    if z is not None:
        raise UnsupportedLayerError("its Mamba-2 scan has a gate inside")
    dt = dt.float() if dt_bias is None else dt.float() + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)
    return current.mix(Scans, C, B, hidden_states, dt * A, dt, delta=False, skip=D)


def _mamba1(_current: _Pass, /, *_args: Any, **_: Any) -> None:
    raise UnsupportedLayerError("it has Mamba-1 layers")


REPLACEMENTS: dict[str, Callable[..., Any]] = {
    "causal_conv1d_fn": _convolution,
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
    "mamba_selective_scan": _mamba1,
}


def attach(module: nn.Module) -> None:
    """Make the module's recurrent layers, if it has any, follow `serving`."""
    for mixer in module.modules():
        if any(isinstance(child, nn.Conv1d) for child in mixer.children()):
            names = vars(sys.modules[type(mixer).__module__])
            if known := REPLACEMENTS.keys() & names.keys():
                names.update({name: _wrapped(names[name], REPLACEMENTS[name]) for name in known})
                mixer.register_forward_pre_hook(_enter)


@contextmanager
def serving(step: Step | DryRun) -> Iterator[None]:
    """Within the block, attached layers run on this step."""
    token = _CURRENT.set(_Pass(step))
    try:
        yield
    finally:
        _CURRENT.reset(token)


def unwrapped_scans(module: nn.Module, parts: Collection[Part]) -> list[int]:
    """The layers that have a decay and ran no scan of ours. Weights that forget fast would hide that."""
    decaying = {getattr(mixer, "layer_idx", -1) for mixer in module.modules() if hasattr(mixer, "A_log")}
    return sorted(layer for layer in decaying if layer >= 0 and (layer, Scans) not in parts)


def _enter(mixer: nn.Module, _args: Any) -> None:
    if current := _CURRENT.get():
        current.layer = getattr(mixer, "layer_idx", -1)


def _wrapped(original: Callable[..., Any], replacement: Callable[..., Any]) -> Callable[..., Any]:
    if getattr(original, "replacement", None) is replacement:
        return original

    @wraps(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        current = _CURRENT.get()
        return replacement(current, *args, **kwargs) if current else original(*args, **kwargs)

    call.replacement = replacement  # type: ignore[attr-defined]
    return call
