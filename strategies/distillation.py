"""The loss that every trainee shares: match the target's distribution at each depth."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn import functional as F

from harness.engine import Model
from harness.engine.trainee import Batch, Trainee
from harness.errors import UserError
from strategies.vocabulary import target_rows

GOLDEN = 0.6180339887
RIDGE = 3e-2

# The trainer checks a recipe's keys against their annotations, before it loads the target.
Depth = Annotated[int, Field(ge=1, le=64)]
Discount = Annotated[float, Field(gt=0, le=1)]
Weight = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Distillation(Trainee):
    """The output head is the target's, cut to the commonest tokens and frozen.

    A drafter's states therefore live in the target's final space. `state_weight` adds a squared error
    there, which gives a small corpus far more to learn from than its tokens do, and lets the exported
    `vocabulary` be wider than the `loss_vocabulary` that the softmax is paid for.
    """

    token_ids: Tensor  # [Vd], ascending
    head: Tensor  # [Vd, hidden]
    loss_ids: Tensor
    loss_head: Tensor
    spread: Tensor  # [hidden]: the standard deviation of the target's final state

    def __init__(
        self,
        target: Model,
        depth: int,
        discount: float,
        vocabulary: int,
        loss_vocabulary: int | None,
        state_weight: float,
    ) -> None:
        super().__init__()
        self.target, self.depth, self.discount, self.state_weight = target, depth, discount, state_weight
        self.vocabulary = min(vocabulary, target.vocab_size)
        self._loss_vocabulary = loss_vocabulary or self.vocabulary

    def attention_sizes(
        self, heads: int | None, kv_heads: int | None, head_size: int | None
    ) -> tuple[int, int, int]:
        """Those that the recipe leaves out follow the target's first attention layer."""
        if heads and kv_heads and head_size:
            return heads, kv_heads, head_size
        if not (first := next(iter(self.target.geometry.values()), None)):
            raise UserError(
                f"{self.target.path} has no attention layer for the drafter's to follow. "
                "Set recipe.heads, recipe.kv_heads and recipe.head_size."
            )
        own = self.target.config.num_attention_heads
        return heads or own, kv_heads or first.heads, head_size or first.key_size

    @abstractmethod
    def states(self, batch: Batch, roots: Tensor, counts: Sequence[int]) -> list[Tensor]:
        """For each depth, what the output head reads under the first `counts[depth]` roots."""

    def initialise(self, counts: Tensor, sample: Sequence[Batch]) -> None:
        # Ties go to low ids, which in a BPE vocabulary are the commoner tokens.
        ranked = counts.argsort(descending=True, stable=True).to(self.target.device)
        self.token_ids, self.loss_ids = (
            ranked[: self.vocabulary].sort().values,
            ranked[: self._loss_vocabulary],
        )
        self.head, self.loss_head = (
            target_rows(self.target, ids).float() for ids in (self.token_ids, self.loss_ids)
        )
        spread = torch.cat([batch.final[batch.reach > 0] for batch in sample]).std(0).nan_to_num(1.0)
        self.spread = spread.clamp(min=1e-3 * float(spread.mean()) + 1e-12)

    def loss(self, batch: Batch) -> Tensor:
        """Depth j weighs discount^j. Training gets that by running only that share of the roots there."""
        roots = batch.reach.nonzero().flatten()
        weights = [self.discount**step for step in range(self.depth)]
        counts = [len(roots)] * self.depth
        if self.training:
            roots = roots[(roots * GOLDEN).frac().argsort(stable=True)]  # Every prefix is evenly spread.
            weights, counts = [1.0] * self.depth, [math.ceil(len(roots) * weight) for weight in weights]
        labels = batch.final.new_zeros(len(batch.final), len(self.loss_ids))
        labels[roots + 1] = F.linear(batch.final[roots + 1], self.loss_head).float().softmax(-1)
        known = torch.isin(batch.next_tokens, self.loss_ids)
        total = batch.final.new_zeros(())
        for step, states in enumerate(self.states(batch, roots, counts)):
            inside = batch.reach[roots[: len(states)]] > step
            states, ahead = states[inside], roots[: len(inside)][inside] + step + 1
            error = ((states - batch.final[ahead]) / self.spread).square().mean(-1).sum()
            logits = F.linear(states[known[ahead]], self.loss_head).float()
            entropy = F.cross_entropy(logits, labels[ahead[known[ahead]]], reduction="sum")
            total = total + weights[step] * (entropy + self.state_weight * error)
        return total

    def predict(self, batch: Batch) -> Tensor:
        roots = batch.reach.nonzero().flatten()
        states = self.states(batch, roots, [len(roots)] * self.depth)
        best = torch.stack([F.linear(each, self.head).argmax(-1) for each in states], 1)
        return best.new_full((len(batch.reach), self.depth), -1).index_copy(0, roots, self.token_ids[best])


class InputScale(nn.Module):
    """Parametrises a weight for inputs of unit size. A residual stream's channels differ a hundredfold."""

    scale: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones(size))

    def fit(self, inputs: Tensor) -> None:
        size = inputs.square().mean(0).sqrt()
        self.scale.copy_(1 / size.clamp(min=1e-3 * float(size.median()) + 1e-12))

    def forward(self, weight: Tensor) -> Tensor:
        return weight * self.scale


def plain_tensors(network: nn.Module) -> dict[str, Tensor]:
    """A network's weights under their usual names, with every parametrisation folded in."""
    return {
        f"{name}.{kind}": tensor.detach().bfloat16()
        for name, module in network.named_modules()
        for kind in ("weight", "bias")
        if isinstance(tensor := getattr(module, kind, None), Tensor)
    }


def regress(inputs: Tensor, outputs: Tensor) -> Tensor:
    """The ridge regression W [out, in] of outputs [n, out] on inputs [n, in]."""
    gram = inputs.T @ inputs
    gram.diagonal().add_(RIDGE * gram.diagonal().mean() + 1e-12)
    return torch.linalg.solve(gram, inputs.T @ outputs).T
