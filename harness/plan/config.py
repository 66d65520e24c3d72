"""The planner's command line: a sweep's overrides, and the keys under `plan`."""

import dataclasses
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from hydra.core.override_parser.types import OverrideType
from pydantic import Field, StrictBool
from pydantic.dataclasses import dataclass

from harness.config import Cell, structure
from harness.config.composer import Composer, uses_launcher
from harness.config.schema import CLOSED, ENGINE, Text
from harness.config.sweep import BASELINE, Sweep, expand
from harness.errors import UserError

USUAL = ("draft", "ngram", "medusa", "eagle3")
FURTHER = ("eagle", "mtp", "dflash", "dspark")
REPLAY = "harness.runners.replay.ReplayRunner"
DEFAULT_DEPTH = 6
MOST_DEPTH, MOST_SIZES = 32, 32


@dataclass(frozen=True, config=CLOSED)
class PlanConfig:
    """conf/plan.yaml describes each key."""

    max_nodes: Annotated[int, Field(strict=True, ge=1, le=256)]
    batch_sizes: tuple[Annotated[int, Field(strict=True, ge=1, le=4096)], ...]
    confirm: Annotated[int, Field(strict=True, ge=0, le=100)]
    chains_only: StrictBool
    costs: Text | None
    server: Text | None = None

    @property
    def costs_are_a_run(self) -> bool:
        return bool(self.costs and Path(self.costs).expanduser().is_dir())


@dataclasses.dataclass(frozen=True)
class Command:
    sweep: Sweep
    options: PlanConfig
    named_trees: bool  # whether the user chose the sweep's trees, which then run beside the planned ones
    optional: tuple[str, ...] = ()  # the strategies to drop if the target has no such drafter

    @property
    def depth(self) -> int:
        lengths = [cell.draft_length for cell in self.sweep.cells if cell.draft_length]
        return max(lengths, default=DEFAULT_DEPTH)

    @property
    def run_sizes(self) -> list[int]:
        """The batch sizes to confirm at. `best_tree.json` is for the first."""
        return sorted({cell.batch_size for cell in self.sweep.cells})

    @property
    def batch_sizes(self) -> list[int]:
        return sorted({*self.run_sizes, *self.options.batch_sizes})


def read_command(composer: Composer) -> Command:
    own = [o for o in composer.overrides if o.key_or_group.partition(".")[0] == "plan"]
    composer.overrides = [o for o in composer.overrides if o not in own]
    if swept := [o.input_line for o in own if o.is_sweep_override()]:
        raise UserError(f"{swept[0]} gives several values. Give one, or a list as plan.batch_sizes=[1,8].")
    given = {o.key_or_group for o in composer.overrides}
    if "tree.nodes" in given and not given & {"tree", "experiment"}:
        raise UserError("tree.nodes is for a tree that you name. To bound the search, set plan.max_nodes.")
    if unasked := not given & {"strategy", "experiment"}:
        composer.overrides += composer.parse([f"strategy={','.join(USUAL + FURTHER)}"])
    composer.multirun |= any(o.is_sweep_override() for o in composer.overrides)
    sweep = expand(composer, extra=("plan",))
    composer.apply([replace(o, type=OverrideType.FORCE_ADD) for o in own], sweep.config)
    options = structure(PlanConfig, sweep.config.plan, "plan")
    if options.costs_are_a_run:
        sized = any(o.key_or_group == "plan.batch_sizes" for o in own)  # Otherwise the run's are taken.
        options = replace(options, chains_only=True, batch_sizes=options.batch_sizes if sized else ())
    elif options.server:
        raise UserError("plan.server chooses among the runners of a run. Give its folder as plan.costs.")
    _check(sweep, options)
    default_tree = composer.compose([]).hydra.runtime.choices.tree
    named = "tree" in given or any(cell.tree and cell.tree.name != default_tree for cell in sweep.cells)
    command = Command(sweep, options, named, FURTHER if unasked else ())
    if command.depth > MOST_DEPTH:
        raise UserError(f"A plan searches to a depth of {MOST_DEPTH} at most. Lower draft_length.")
    if len(command.batch_sizes) > MOST_SIZES:
        raise UserError(f"A plan times {MOST_SIZES} batch sizes at most. Give fewer, such as powers of two.")
    return command


def _check(sweep: Sweep, options: PlanConfig) -> None:
    if uses_launcher(sweep.config):
        raise UserError("A plan measures the device that it runs on. Drop the launcher, and run it there.")
    runners = (ENGINE.target, REPLAY) if options.costs else (ENGINE.target,)
    if others := [cell.runner.name for cell in sweep.cells if cell.runner.target not in runners]:
        raise UserError(
            f"A plan times the engine's own rounds, so it cannot use runner={others[0]}. To plan for a "
            "server, sweep on it with python -m harness, and give that run as plan.costs, with runner=replay."
        )
    if all(cell.is_baseline for cell in sweep.cells):
        raise UserError("The baseline has no tree to plan. Choose another strategy, or give none.")
    drafted = [cell for cell in sweep.cells if not cell.is_baseline]
    if any(cell.verify == "typical" for cell in drafted):
        raise UserError(
            "verify=typical changes the output, so no replay holds. Plan with verify=match or auto."
        )
    free: dict[str, Any] = {"strategy": BASELINE, "tree": None, "draft_length": None, "batch_size": 1}
    first, *rest = (replace(cell, **free) for cell in drafted)
    keys = [field.name for field in dataclasses.fields(Cell) if field.compare]
    if swept := [key for key in keys if any(getattr(cell, key) != getattr(first, key) for cell in rest)]:
        raise UserError(
            f"A plan is for one target and workload, and this command sweeps {swept[0]}. Plan each value "
            "in its own output_dir; strategies, trees and batch_size may be swept."
        )
