"""Everything that can be settled before a model loads: trees, datasets, checkpoints and names."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

from harness.config import Cell
from harness.config.sweep import Sweep, baseline_of
from harness.engine import Shape
from harness.engine.adapter import Adapter
from harness.engine.checkpoint import check_files
from harness.errors import IncompatibleError, UserError
from harness.experiment import plugins
from harness.experiment.inputs import Inputs, reads_answers
from harness.experiment.names import name_cells
from harness.workloads import Workload

FALSE_ALARMS = 5e-4  # the chance that any correct sampled cell of a sweep is called a fault


@dataclass(frozen=True)
class Job:
    """A cell that is ready to run, or the reason why it cannot."""

    name: str
    cell: Cell
    baseline: str  # the name of its baseline
    shape: Shape | None
    workload: Workload
    revisions: dict[str, str]  # of the target, its adapter and the drafter, by path
    fingerprint: str
    alpha: float  # its share of FALSE_ALARMS
    obstacle: str | None


def make_jobs(sweep: Sweep, inputs: Inputs | None = None) -> list[Job]:
    """A job for each distinct cell, in the sweep's order."""
    inputs = inputs or Inputs(sweep)
    settled: dict[str, tuple[Cell, Shape | None, str | None]] = {}
    for asked in sweep.cells:
        shape, obstacle = None, None
        try:
            shape = _shape(asked)
            _check(asked, shape)
        except IncompatibleError as error:
            if sweep.single:
                raise
            obstacle = str(error)
        cell = replace(asked, draft_length=shape.depth) if shape and not asked.draft_length else asked
        settled.setdefault(cell.identity, (cell, shape, obstacle))

    cells = [cell for cell, _, _ in settled.values()]
    runnable = [cell for cell, _, obstacle in settled.values() if not obstacle]
    for runner in dict.fromkeys(map(runner_class, runnable)):
        runner.check_together([cell for cell in runnable if runner_class(cell) is runner])
    targets = [(cell.model.path, cell.model.revision) for cell in cells if not reads_answers(cell)]
    for path, revision in dict.fromkeys([*targets, *((cell.drafter_path, None) for cell in cells)]):
        if path:
            check_files(path, revision)
    for adapter in filter(None, dict.fromkeys(cell.model.adapter for cell in cells)):
        Adapter(adapter)
    for cell in {(c.strategy.target, c.drafter_path): c for c in cells if c.drafter_path}.values():
        if check := getattr(plugins.resolve(cell.strategy, "strategy"), "check_checkpoint", None):
            check(cell.drafter_path)
    alpha = FALSE_ALARMS / max(1, sum(cell.sampling.temperature > 0 for cell in cells))
    names = dict(zip(settled, name_cells(cells), strict=True))
    return [
        Job(
            names[identity],
            cell,
            names[baseline_of(cell).identity],
            shape,
            inputs.workload(cell),
            dict(inputs.weights(cell)[::-1]),  # A target that drafts for itself keeps its own revision.
            inputs.fingerprint(cell),
            alpha,
            obstacle,
        )
        for identity, (cell, shape, obstacle) in settled.items()
    ]


def target_key(cell: Cell) -> Hashable:
    return repr((cell.runner, cell.model, cell.device, cell.backend))


def drafter_key(cell: Cell) -> Hashable:
    return repr((target_key(cell), cell.strategy))


def _shape(cell: Cell) -> Shape | None:
    if cell.tree is None:
        return None
    if unset := plugins.unset_keys(cell.tree, "tree"):
        raise UserError(f"tree={cell.tree.name} needs a value for tree.{unset[0]}. Add it to the command.")
    return plugins.resolve(cell.tree, "tree")(cell.draft_length, **cell.tree.options)


def _check(cell: Cell, shape: Shape | None) -> None:
    for group, part in (("runner", cell.runner), ("strategy", cell.strategy)):
        unset = plugins.unset_keys(part, group) if part.target else []
        if (group, unset) == ("strategy", ["path"]):
            raise IncompatibleError(
                f"{cell.model.path} has no drafter for strategy={part.name}. "
                f"Give a hub id or folder as model.drafters.{part.name}=..."
            )
        if unset:
            raise UserError(
                f"{group}={part.name} needs a value for {', '.join(f'{group}.{k}' for k in unset)}."
            )
    runner_class(cell).check(cell, shape)


def runner_class(cell: Cell) -> Any:
    found = plugins.resolve(cell.runner, "runner")
    if not all(hasattr(found, name) for name in ("check", "load", "steps")):
        raise UserError(f"{cell.runner.target} is not a runner. Derive it from harness.runners.Runner.")
    return found
