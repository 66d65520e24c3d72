"""Whole models with quantised weights: what may be asked for, what was left out, and copies of a target."""

from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.linear import (
    PackedLinear,
    dense_weight,
    is_plain_linear,
    join,
    pack,
    scheme_of,
)
from harness.engine.model import Model
from harness.engine.reference import Blueprint, Columns
from harness.errors import IncompatibleError, UserError
from spec_kernels.quantised import INPUT_GROUP, SCHEMES, fits

_PIECE = 2**24  # weights of the target that are unpacked at a time, roughly


def check_scheme(scheme: str | None, key: str = "strategy.quantize") -> None:
    if scheme is not None and scheme not in SCHEMES:
        raise UserError(f"{key}={scheme} is unknown. Use {' or '.join(SCHEMES)}, or leave it unset.")


def coverage_notes(module: nn.Module, scheme: str, path: str) -> list[str]:
    """Names the matrices of a prepared model that are not quantised. Refuses one in which none is."""
    done, left = 0, dict[str, int]()
    for name, layer in module.named_modules():
        if isinstance(layer, PackedLinear) and scheme_of(layer):
            done += layer.in_features * layer.out_features
        elif isinstance(layer, PackedLinear):
            left[name] = layer.in_features * layer.out_features
        elif not isinstance(layer, nn.Embedding | nn.Conv1d):  # No product reads these whole.
            own = layer.named_parameters(name, recurse=False)
            left |= {key.removesuffix(".weight"): weight.numel() for key, weight in own if weight.dim() > 1}
    rule = f"Only plain linear layers whose inputs are a multiple of {INPUT_GROUP} can be."
    if not done:
        raise IncompatibleError(
            f"No layer of {path} is quantised. {rule} Unset model.quantize and strategy.quantize."
        )
    if not left:
        return []
    kinds = ", ".join(sorted({name.rpartition(".")[2] for name in left}))
    share = sum(left.values()) / (sum(left.values()) + done)
    return [f"{share:.1%} of the weights in the matrices of {path} are not {scheme} ({kinds}). {rule}"]


def quantised_copy(target: Model, scheme: str) -> nn.Module:
    """The target's unfused module, with linear layers of its own. Every other tensor is the target's."""
    original = target.reference().module
    module = Blueprint(original).build(original)
    for name, layer in [*module.named_modules(remove_duplicate=False)]:
        if isinstance(layer, Columns):
            rows = torch.arange(layer.columns.start, layer.columns.stop)
            module.set_submodule(name, _copy_rows(layer.joined, rows, target, scheme))
    for name, each in [*module.named_modules(remove_duplicate=False)]:
        whole: Any = each
        linear = isinstance(whole, PackedLinear) or is_plain_linear(whole)
        if linear and fits(whole.in_features) and scheme_of(whole) != scheme:
            module.set_submodule(name, _copy_rows(whole, torch.arange(whole.out_features), target, scheme))
    return module


def _copy_rows(source: Any, rows: Tensor, target: Model, scheme: str) -> nn.Module:
    pieces = []
    for part in rows.split(max(1, _PIECE // source.in_features // 64) * 64):
        piece = nn.Linear(source.in_features, len(part), bias=False, device="meta")
        piece.weight = nn.Parameter(dense_weight(source, part), requires_grad=False)
        if source.bias is not None:
            piece.bias = nn.Parameter(source.bias[part.to(source.bias.device)], requires_grad=False)
        pack(piece, target.dtype, target.device, scheme)
        pieces.append(piece)
    return join(pieces)
