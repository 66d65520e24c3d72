"""Whether a model can be decoded under a tree is decided by trying it.

Recurrent and hybrid models run under our attention without an error and give wrong logits.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.attention import chain_layout
from harness.engine.model import Model
from harness.engine.reference import NOISE_MARGIN, NOISE_PASSES
from harness.engine.tree import ancestry
from harness.errors import IncompatibleError, UserError
from spec_kernels import Layout

PREFIX = 5
PARENTS = (-1, 0, 0, 1, 2)
PATH = (0, 2, 4)
# Of the logits' spread. Rounding stays well under these; a node that sees a sibling does not.
TOLERANCE = {torch.float32: 1e-3, torch.float16: 3e-2, torch.bfloat16: 1e-1}
MOST_EXCUSED = 5  # times the tolerance. Beyond it, noise would hide such a node.


class Probe:
    """Plain passes through the model's own attention, to compare ours with afterwards."""

    @torch.inference_mode()
    def __init__(self, module: nn.Module, vocab_size: int, device: torch.device) -> None:
        size = PREFIX + len(PARENTS) + 1
        ids = torch.randint(vocab_size, (1, size), generator=torch.Generator().manual_seed(0)).to(device)
        self.prefix, self.nodes, self.after = ids.split([PREFIX, len(PARENTS), 1], dim=1)
        plain = torch.cat([self.prefix, self.nodes[:, PATH], self.after], 1)
        self.ids: list[int] = plain[0].tolist()
        logits, rows = _plain_pass(module, input_ids=plain)
        self.expected = logits[0, PREFIX:].float()
        positions = torch.arange(plain.shape[1], device=device)[None]
        self._counts_from_zero = rows == _plain_pass(module, input_ids=plain, position_ids=positions)[1]

    @torch.inference_mode()
    def check(self, model: Model, precision: torch.dtype) -> None:
        """Score a tree, keep its second branch, and go on by one token."""
        if not self.expected.isfinite().all():
            raise non_finite(model)
        if model.context_limit < len(self.ids):
            needs = f"{model.path} needs a context of at least {len(self.ids)} tokens."
            raise IncompatibleError(" ".join([*model.notes[:1], needs]))
        if len(model.geometry) < model.layer_count:
            raise cannot_roll_back(
                model.path, "some of its layers don't use transformers' attention interface"
            )
        if model.attention_calls > len(model.geometry):
            raise cannot_roll_back(model.path, "some of its layers attend more than once in a pass")
        if not self._counts_from_zero:  # as RoBERTa, whose error 16-bit rounding can hide
            raise cannot_roll_back(model.path, "it numbers its positions in its own way")
        slot = torch.zeros(1, dtype=torch.long, device=model.device)
        cache = model.new_cache(1, PREFIX + len(PARENTS))
        model.score(self.prefix, chain_layout(slot, slot, PREFIX, 0), cache)
        mask, depths = ancestry(slot.new_tensor([PARENTS]))
        tree = model.score(self.nodes, Layout(slot, slot + PREFIX, mask, depths, PREFIX), cache).logits
        cache.keep(model.backend, slot, slot + PREFIX, slot.new_tensor([PATH]), slot + len(PATH) - 1)
        length = PREFIX + len(PATH)
        after = model.score(self.after, chain_layout(slot, slot + length, 1, length), cache).logits
        found = torch.cat([tree[0, PATH, :], after[0]]).float()
        error, allowed = self._error(found), TOLERANCE[precision]
        if not (error <= allowed or (error <= MOST_EXCUSED * allowed and self._is_noise(model, error))):
            raise cannot_roll_back(
                model.path, f"its logits under a tree are not its plain ones ({error:.1%} off)"
            )

    def _error(self, logits: Tensor) -> float:
        return float((logits - self.expected).std() / self.expected.std().clamp(min=1e-12))

    def _is_noise(self, model: Model, error: float) -> bool:
        """Whether rounding alone moves the model's own logits about as far."""
        reference = model.reference()
        plain, *others = (
            torch.cat(list(reference.logits([*self.ids, 0], PREFIX + 1, jitter)))
            for jitter in range(NOISE_PASSES + 1)
        )
        return error <= NOISE_MARGIN * max(self._error(self.expected + other - plain) for other in others)


def _plain_pass(module: nn.Module, **inputs: Tensor) -> tuple[Tensor, list[Any]]:
    """The logits, and the sum of each row that was looked up in an embedding table."""
    rows: list[Any] = []

    def note(_table: nn.Module, _args: Any, found: Any) -> None:
        rows.extend(found.sum(-1).flatten().tolist() if isinstance(found, Tensor) else ())

    with ExitStack() as hooks:
        for table in (layer for layer in module.modules() if isinstance(layer, nn.Embedding)):
            hooks.enter_context(table.register_forward_hook(note))
        return module(**inputs, use_cache=False).logits, rows


def cannot_roll_back(path: str, symptom: str) -> IncompatibleError:
    return IncompatibleError(
        f"{path} can't score a tree and roll back: {symptom}. Recurrent and hybrid models, and models with "
        "their own attention code, keep state that we can't undo. Choose an attention-only model."
    )


def non_finite(model: Any) -> UserError:
    return UserError(
        f"{model.path} gave non-finite logits in {model.dtype}. Check that its weights are intact; "
        "if they are, set model.dtype=bfloat16 or float32."
    )
