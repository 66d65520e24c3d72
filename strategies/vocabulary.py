"""Reduced vocabularies, and output heads borrowed from the target."""

import torch
from torch import Tensor, nn

from harness.engine import Model
from harness.engine.linear import dense_weight, prepare
from harness.errors import IncompatibleError, UserError


def target_rows(target: Model, ids: Tensor | None) -> Tensor:
    """The rows of the target's output head for `ids`, or all of them."""
    return dense_weight(target.module.get_output_embeddings(), ids)


def borrowed_head(target: Model, ids: Tensor | None) -> nn.Module:
    if ids is None:
        return target.module.get_output_embeddings()
    head = nn.Linear(target.hidden_size, len(ids), bias=False, device="meta")
    head.weight = nn.Parameter(target_rows(target, ids), requires_grad=False)
    prepare(head, target.dtype, target.device, target.quantize)
    return head


def check_ids(path: str, ids: Tensor | None) -> None:
    if ids is None:
        return
    if ids.ndim != 1 or ids.is_floating_point() or not 0 < len(ids.unique()) == len(ids) or ids.min() < 0:
        raise UserError(f"The draft vocabulary of {path} is not a list of distinct ids. Export it again.")


def check_vocabulary(path: str, ids: Tensor | None, target: Model) -> Tensor | None:
    """A draft vocabulary on the target's device, or None if it is the target's own."""
    if ids is None or torch.equal(ids.long(), torch.arange(target.vocab_size)):
        return None
    largest = int(ids.max())
    check_size(path, target, "largest token id", max(largest, target.vocab_size - 1), target.vocab_size - 1)
    return ids.to(target.device, torch.long)


def check_size(path: str, target: Model, what: str, found: int, wanted: int) -> None:
    if found != wanted:
        raise IncompatibleError(
            f"{path} was made for another target: its {what} is {found}, and that of {target.path} is "
            f"{wanted}. Use a drafter made for this target, or train one with `python -m harness.train`."
        )


def draft_ids(path: str, offsets: Tensor | None, members: Tensor | None) -> Tensor | None:
    """`d2t` holds each draft id's offset to its target id, and `t2d` marks the same ids."""
    marked = None if members is None else members.nonzero().flatten()
    ids = marked if offsets is None else offsets + torch.arange(offsets.numel())
    check_ids(path, ids)
    if ids is not None and marked is not None and not torch.equal(marked, ids.sort().values):
        raise UserError(f"The d2t and t2d of {path} name different tokens. Export it again.")
    return ids
