"""The keys of conf/train.yaml."""

from pathlib import Path
from typing import Annotated, Any

from omegaconf import DictConfig, OmegaConf
from pydantic import Field, StrictBool
from pydantic.dataclasses import dataclass

from harness.config import Component, ModelConfig, structure
from harness.config.composer import Composer
from harness.config.schema import CLOSED, Count, Text
from harness.config.sweep import leave_preset
from harness.errors import UserError
from harness.workloads import DatasetConfig

NonNegative = Annotated[float, Field(ge=0)]


@dataclass(frozen=True, config=CLOSED)
class DataConfig:
    scripts: Annotated[Count, Field(le=1_000_000)]
    temperatures: Annotated[tuple[NonNegative, ...], Field(min_length=1)]
    regenerate: StrictBool
    max_new_tokens: Count
    max_length: Annotated[Count, Field(le=2**16)]
    batch_size: Count
    corpus: Text | None
    evaluation: tuple[Text, ...]
    held_out: Annotated[int, Field(strict=True, ge=0)]


@dataclass(frozen=True, config=CLOSED)
class OptimiserConfig:
    epochs: Annotated[Count, Field(le=1000)]
    learning_rate: Annotated[float, Field(gt=0)]
    weight_decay: NonNegative
    sequence_length: Annotated[Count, Field(le=2**16)]
    sequences_per_step: Annotated[Count, Field(le=4096)]
    evaluate_every: Count
    save_every: Count


@dataclass(frozen=True, config=CLOSED)
class TrainConfig:
    model: ModelConfig
    strategy: Component
    recipe: Component
    data: DataConfig
    optimiser: OptimiserConfig
    seed: Annotated[int, Field(strict=True, ge=0, lt=2**32)]
    device: Text
    output_dir: Text | None
    cache_dir: Text
    dataset: DatasetConfig | None = None

    @property
    def folder(self) -> Path:
        default = Path("results/runs/train", Path(self.model.path).name, self.strategy.name)
        return Path(self.output_dir).expanduser() if self.output_dir else default


def read_config(composer: Composer) -> TrainConfig:
    if composer.multirun or any(override.is_sweep_override() for override in composer.overrides):
        raise UserError("The trainer makes one drafter at a time. Run it once for each value.")
    config: DictConfig = composer.compose(composer.overrides)
    choices = config.hydra.runtime.choices
    if "recipe" not in config:
        trainable = ", ".join(composer.options("recipe"))
        raise UserError(f"strategy={choices.strategy} has nothing to train. Choose one of: {trainable}.")
    values: Any = OmegaConf.to_container(
        OmegaConf.masked_copy(config, [str(k) for k in config if k != "hydra"]), resolve=True
    )
    given = {override.key_or_group for override in composer.overrides}
    leave_preset(values["model"], composer.preset("model", choices.model), given)
    for group in ("strategy", "recipe"):
        options = values[group]
        values[group] = {"name": choices.strategy, "target": options.pop("_target_"), "options": options}
    return structure(TrainConfig, values)
