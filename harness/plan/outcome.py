"""What a plan leaves in its folder: `plan.json` and `best_tree.json`."""

import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from harness.analysis import store
from harness.analysis.stored_plan import (
    PLAN_FILE,
    Candidate,
    CostSource,
    PlannedDrafter,
    StoredPlan,
    write_plan,
)
from harness.errors import UserError
from harness.experiment.jobs import Job, drafter_key
from harness.experiment.records import drafter_options
from harness.plan import choice
from harness.plan.costs import Costs
from harness.plan.ranks import contexts
from harness.plan.recorder import Recorder, Recording
from harness.plan.replay import Replay

BEST_TREE = "best_tree.json"


def write_outcome(
    recorder: Recorder,
    recordings: Sequence[Recording],
    costs: Costs,
    candidates: Sequence[Candidate],
    jobs: Sequence[Job],
    server: CostSource | None = None,
) -> None:
    command = recorder.command
    notes = [*recorder.notes, *_gaps(recorder, recordings, candidates)]
    if not (leading := choice.shortlist(candidates, command.run_sizes[0], 1)):
        raise UserError("\n".join(["No tree can be planned.", *notes]))
    best, by_name = leading[0], {each.name: each for each in recordings}
    names = {drafter_key(each.job.cell): each.name for each in recordings}
    runs = {
        (names.get(drafter_key(job.cell)), job.cell.batch_size, job.shape.paths): job.name
        for job in jobs
        if job.shape and not job.obstacle
    }
    chosen, held_out = choice.halves(recordings[0])
    context = float(contexts(recordings[0].turns).mean())
    plain_ms = {size: costs.verify(size, context, 0) for size in command.batch_sizes}
    plan = StoredPlan(
        cells={job.name: job.fingerprint for job in jobs},
        drafters={name: _described(each) for name, each in by_name.items()},
        batch_size=best.batch_size,
        best_joint=Replay(by_name[best.drafter].at(best.depth)).joint(best.paths),
        own_costs=bool(command.options.costs),
        chosen=chosen,
        held_out=held_out,
        files=[path.name for path in recorder.files],
        notes=notes,
        candidates=[replace(c, cell=runs.get((c.drafter, c.batch_size, c.paths))) for c in candidates],
        chains_only=command.options.chains_only,
        plain_ms={size: ms for size, ms in plain_ms.items() if math.isfinite(ms)},
        server=server,
    )
    write_plan(command.sweep.output_dir, plan)
    described = {key: value for key, value in vars(best).items() if key not in ("searched", "cell")}
    with store.replacing(command.sweep.output_dir / BEST_TREE) as staging:
        staging.write_text(json.dumps(described) + "\n", encoding="utf-8")


def clear_outcome(output_dir: Path) -> None:
    """An earlier plan's. Its ranks and costs stay, so its command brings it back."""
    for name in (PLAN_FILE, BEST_TREE):
        (output_dir / name).unlink(missing_ok=True)


def _described(recording: Recording) -> PlannedDrafter:
    cell = recording.job.cell
    return PlannedDrafter(cell.strategy.name, cell.drafter_path, drafter_options(cell))


def _gaps(
    recorder: Recorder, recordings: Sequence[Recording], candidates: Sequence[Candidate]
) -> Iterator[str]:
    """What has no prediction, and why."""
    supplied = recorder.command.options.costs
    cause = "plan.costs needs its rows, and verify rows with nodes" if supplied else "memory ran out"
    if recorder.command.options.costs_are_a_run:
        cause = "plan.costs needs its chains at that size or on both sides of it, within draft_length"
    for recording in recordings:
        priced = {each.batch_size for each in candidates if each.drafter == recording.name}
        if missing := [str(size) for size in recorder.command.batch_sizes if size not in priced]:
            yield f"{recording.name} has no prediction at batch size {', '.join(missing)}: {cause}."
