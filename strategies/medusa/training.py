"""Training Medusa heads on a frozen target, with each head's loss discounted by its distance."""

from collections.abc import Sequence
from typing import Annotated, Any

import torch
from pydantic import Field, PositiveInt
from torch import Tensor, nn
from torch.nn.utils.parametrize import register_parametrization

from harness.engine import FINAL, Model
from harness.engine.trainee import Batch
from strategies.distillation import Depth, Discount, Distillation, InputScale, Weight, plain_tensors, regress
from strategies.medusa.compact import MIXES, shrink
from strategies.medusa.network import MedusaNetwork


class MedusaTrainee(Distillation):
    """`depth` is the number of heads.

    Each head's output projection is the target's times a square matrix, its `mix`. That is far fewer weights
    to learn than a free projection, and far more accurate than the target's own, through which a residual
    block would have to cancel the next token's prediction before it could make its own.
    """

    taps = (FINAL,)

    def __init__(
        self,
        target: Model,
        depth: Depth = 4,
        discount: Discount = 0.8,
        vocabulary: PositiveInt = 32000,
        loss_vocabulary: PositiveInt | None = None,
        state_weight: Weight = 0.0,
        layers: Annotated[int, Field(ge=1, le=16)] = 1,
    ) -> None:
        super().__init__(target, depth, discount, vocabulary, loss_vocabulary, state_weight)
        self.layers = layers
        self.network = MedusaNetwork(target.hidden_size, depth, layers)
        size = target.hidden_size
        self.mixes = nn.ModuleList(nn.Linear(size, size, bias=False) for _ in range(depth))
        self._scale = InputScale(size)
        for linear in [module for module in self.modules() if isinstance(module, nn.Linear)]:
            for parameter in linear.parameters():
                nn.init.zeros_(parameter)
            register_parametrization(linear, "weight", self._scale)

    @torch.no_grad()
    def initialise(self, counts: Tensor, sample: Sequence[Batch]) -> None:
        """Each mix starts as the least-squares map to the target's state that many tokens on."""
        super().initialise(counts, sample)
        final, reach = (torch.cat([getattr(batch, name) for batch in sample]) for name in ("final", "reach"))
        self._scale.fit(final[reach > 0])
        for ahead, mix in enumerate(self.mixes, 1):
            roots = (reach >= ahead).nonzero().flatten()
            fitted = regress(final[roots] * self._scale.scale, final[roots + ahead])
            mix.get_parameter("parametrizations.weight.original").copy_(fitted)

    def states(self, batch: Batch, roots: Tensor, counts: Sequence[int]) -> list[Tensor]:
        features, heads = batch.features[roots], zip(self.network.blocks, self.mixes, counts, strict=True)
        return [mix(block(features[:count])) for block, mix, count in heads]

    @torch.no_grad()
    def export(self, compact: bool) -> tuple[dict[str, Any], dict[str, Tensor]]:
        config = {
            "architectures": ["MedusaModel"],
            "model_type": "medusa",
            "hidden_size": self.target.hidden_size,
            "vocab_size": self.target.vocab_size,
            "truncated_vocab_size": self.vocabulary,
            "num_heads": self.depth,
            "num_hidden_layers": self.layers,
            "medusa_fc_bias": True,
        }
        tensors = plain_tensors(self.network)
        if self.vocabulary < self.target.vocab_size:
            tensors["token_map"] = self.token_ids
        mixes: list[Any] = [mix.weight for mix in self.mixes]
        if compact:
            tensors |= {f"{MIXES}.{k}.weight": mix for k, mix in enumerate(mixes)}
            return config, shrink(tensors)
        return config, tensors | {
            f"lm_heads.{k}.weight": (self.head @ mix).bfloat16() for k, mix in enumerate(mixes)
        }
