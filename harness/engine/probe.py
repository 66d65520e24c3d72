"""Whether a model can be decoded under a tree is decided by trying it.

A layer that mixes tokens in some way that we don't know raises no error, and gives wrong logits.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from harness.engine.attention import chain_layout
from harness.engine.mixers import unwrapped_scans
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
STATELESS = ("mlp", "moe")  # among a config's layer_types: a whole block that mixes no tokens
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
        if _uncovered(model):
            raise cannot_roll_back(
                model.path, "some of its layers use neither transformers' attention interface nor its scans"
            )
        if layers := unwrapped_scans(model.module, model.footprints):
            raise cannot_roll_back(model.path, f"its layer {layers[0]} has a scan that we don't know")
        if model.attention_calls > len(model.geometry):
            raise cannot_roll_back(model.path, "some of its layers attend more than once in a pass")
        if not self._counts_from_zero:  # as RoBERTa, whose error 16-bit rounding can hide
            raise cannot_roll_back(model.path, "it numbers its positions in its own way")
        if model.footprints and not _keeps_rows_apart(model):
            raise cannot_roll_back(
                model.path,
                "its own code mixes the rows of a one-token batch (as Falcon-H1's does with mamba_rms_norm, "
                "in older versions of transformers)",
            )
        found = self._walk(model)
        error, allowed = self._error(found), TOLERANCE[precision]
        if not (error <= allowed or (error <= MOST_EXCUSED * allowed and self._is_noise(model, error))):
            raise cannot_roll_back(
                model.path, f"its logits under a tree are not its plain ones ({error:.1%} off)"
            )

    def _walk(self, model: Model) -> Tensor:
        """The logits along the path. Recurrent layers get another request beside it, which must not leak."""
        rows = 2 if model.footprints else 1
        slots = torch.arange(rows, device=model.device).flip(0)
        prefix, nodes, after = (
            torch.cat([ids, ids // 2])[:rows] for ids in (self.prefix, self.nodes, self.after)
        )
        cache, zero = model.new_cache(rows, PREFIX + len(PARENTS), len(PARENTS)), torch.zeros_like(slots)
        model.score(prefix, chain_layout(slots, zero, PREFIX, 0), cache, final=PREFIX)
        mask, depths = ancestry(slots.new_tensor([PARENTS] * rows))
        tree = model.score(nodes, Layout(slots, zero + PREFIX, mask, depths, PREFIX), cache).logits
        cache.keep(model.backend, slots, zero + PREFIX, slots.new_tensor([PATH] * rows), zero + len(PATH) - 1)
        length = PREFIX + len(PATH)
        last = model.score(after, chain_layout(slots, zero + length, 1, length), cache, final=1).logits
        return torch.cat([tree[0, PATH, :], last[0]]).float()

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


def _uncovered(model: Model) -> bool:
    """Whether some layer may mix tokens without us."""
    kinds = getattr(model.config, "layer_types", None) or ()
    covered = {*model.geometry, *(layer for layer, _ in model.footprints)}
    return len(covered) + sum(kind in STATELESS for kind in kinds) < model.layer_count


def _keeps_rows_apart(model: Model) -> bool:
    """A layer that squeezes away an axis of length 1 broadcasts the rows against each other."""
    ids = torch.zeros(2, 1, dtype=torch.long, device=model.device)
    try:
        return model.reference().module(input_ids=ids, use_cache=False).logits.shape[:2] == ids.shape
    except torch.OutOfMemoryError:
        raise
    except RuntimeError:
        return False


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
        f"{path} can't score a tree and roll back: {symptom}. We run transformers' attention, short "
        "convolutions, the gated delta rule and Mamba-2. Choose a model made of these (see docs/models.md)."
    )


def non_finite(model: Any) -> UserError:
    return UserError(
        f"{model.path} gave non-finite logits in {model.dtype}. Check that its weights are intact; "
        "if they are, set model.dtype=bfloat16 or float32."
    )
