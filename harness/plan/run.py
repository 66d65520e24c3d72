"""A whole plan: record, time, search, then confirm the best few as an ordinary sweep."""

import logging
import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rich.console import Console

from harness.analysis import Results, store
from harness.analysis.stored_plan import PLAN_FILE, Candidate
from harness.config import Cell
from harness.config.composer import Composer
from harness.config.sweep import Sweep, baseline_of
from harness.engine import Drafter
from harness.engine.checkpoint import bundled_drafters, tensor_files
from harness.engine.shapes import DEFAULT_WIDTH, FixedShape, chain
from harness.errors import IncompatibleError, UserError
from harness.experiment import folder
from harness.experiment.inputs import digest, reads_answers
from harness.experiment.jobs import Job, drafter_key, make_jobs, runner_class
from harness.experiment.loader import Loader, Parts
from harness.experiment.memory import is_out_of_memory
from harness.experiment.names import name_drafters
from harness.experiment.progress import progress_bar, quiet_loading, say
from harness.experiment.sweep import run_jobs
from harness.plan import choice
from harness.plan.config import Command
from harness.plan.costs import Costs, read_costs
from harness.plan.outcome import clear_outcome, write_outcome
from harness.plan.recorder import Recorder, Recording
from harness.plan.server_costs import ServerRun

log = logging.getLogger(__name__)


def run_plan(composer: Composer, command: Command) -> Results:
    command = without_absent(command)
    console, sweep, loader = Console(), command.sweep, Loader()
    quiet_loading(sweep.cells)
    options, server = command.options, None
    if options.costs_are_a_run:
        server = ServerRun(
            str(options.costs), next(c for c in sweep.cells if not c.is_baseline), options.server
        )
        sweep = _priced(console, sweep, server)
        options = replace(options, batch_sizes=options.batch_sizes or server.batch_sizes)
        command = replace(command, sweep=sweep, options=options)
    supplied = _supplied(command, server)
    asked = [job for job in make_jobs(replace(sweep, single=False)) if not job.cell.is_baseline]
    leads = _leads(command, asked)
    with folder.claim(sweep.output_dir):
        store.update_manifest(sweep.output_dir, {})
        recorder = Recorder(command, _costs_file(command, [*leads.values(), *asked]))
        recordings = [
            recording
            for name, job in leads.items()
            if (recording := _recording(console, recorder, loader, name, job, _named(command, asked, job)))
        ]
        if server:
            recorder.notes += [*server.notes, *(note for each in recordings for note in server.doubts(each))]
        costs = supplied or Costs(recorder.costs)
        candidates = [
            candidate
            for each in recordings
            for candidate in choice.candidates(
                each,
                server.costs(each) if server else costs,
                command,
                [shape.paths for shape in _named(command, asked, each.job)],
            )
        ]
        sweep = replace(sweep, cells=_cells(command, asked, recordings, candidates), single=False)
        jobs = make_jobs(sweep)
        if recordings or not recorder.left_to_measure:
            source = server.source(recordings) if server else None
            write_outcome(recorder, recordings, costs, candidates, jobs, source)
        else:
            clear_outcome(sweep.output_dir)
        return run_jobs(console, composer, sweep, jobs, loader)


def without_absent(command: Command) -> Command:
    def has_drafter(cell: Cell) -> bool:
        # Looking may fetch the weights, which recorded answers can do without.
        if cell.strategy.name == "mtp" and not cell.drafter_path and not reads_answers(cell):
            return bool(
                bundled_drafters(tensor_files(cell.model.path, cell.model.revision)) - {"medusa_head."}
            )
        return bool(cell.drafter_path)

    kept = [c for c in command.sweep.cells if c.strategy.name not in command.optional or has_drafter(c)]
    return replace(command, sweep=replace(command.sweep, cells=kept))


def _priced(console: Console, sweep: Sweep, server: ServerRun) -> Sweep:
    """Without the drafters that the server's run has no costs for."""
    kept = [cell for cell in sweep.cells if cell.is_baseline or server.has(cell)]
    lacking = ", ".join(dict.fromkeys(cell.strategy.name for cell in sweep.cells if cell not in kept))
    cause = f"{server.path} timed no chain of {lacking} with the same drafter and options"
    if all(cell.is_baseline for cell in kept):
        raise UserError(f"{cause}. Sweep that on the server, or plan a strategy that the run has.")
    if lacking:
        server.notes.append(f"Not planned: {cause}.")
        say(console, f"Warning: {server.notes[-1]}", "yellow")
    return replace(sweep, cells=kept)


def _supplied(command: Command, server: ServerRun | None) -> Costs | None:
    if not (path := command.options.costs):
        return None
    if server and Path(path).expanduser().resolve() == command.sweep.output_dir.resolve():
        raise UserError(f"The plan would replace the cells of {path}. Give it another output_dir.")
    costs, size = server.plain if server else read_costs(path), command.run_sizes[0]
    if math.isnan(costs.verify(size, 0, 0)):
        raise UserError(f"{path} has no plain step at batch size {size}. Add that, or set batch_size.")
    return costs


def _leads(command: Command, asked: Sequence[Job]) -> dict[str, Job]:
    """A job for each drafter, by name. Its chain makes the fingerprint tell depths apart, and no trees."""
    first = {drafter_key(job.cell): job.cell for job in reversed(asked)}
    cells = [first[key] for key in dict.fromkeys(drafter_key(job.cell) for job in asked)]
    cells = [choice.with_tree(cell, "chain", command.depth, command.run_sizes[0]) for cell in cells]
    jobs = make_jobs(replace(command.sweep, cells=[baseline_of(cells[0]), *cells], single=False))[1:]
    return dict(zip(name_drafters([job.cell for job in jobs]), jobs, strict=True))


def _named(command: Command, asked: Sequence[Job], lead: Job) -> list[FixedShape]:
    """The fixed trees that the user named for a drafter."""
    own = [job for job in asked if command.named_trees and drafter_key(job.cell) == drafter_key(lead.cell)]
    return [job.shape for job in own if isinstance(job.shape, FixedShape)]


def _costs_file(command: Command, jobs: Sequence[Job]) -> Path:
    """Named for all that its times depend on, so that a resumed plan takes them up and no other does."""
    trees = command.named_trees, command.options.max_nodes, command.options.chains_only
    key = digest([job.fingerprint for job in jobs], command.batch_sizes, command.run_sizes, trees)
    return (command.sweep.output_dir / PLAN_FILE).with_name(f"costs-{key}.csv")


def _recording(
    console: Console, recorder: Recorder, loader: Loader, name: str, job: Job, named: Sequence[FixedShape]
) -> Recording | None:
    """None for a drafter that can only be measured, or cannot run at all."""
    try:
        parts = loader.prepare(job)
        drafter = parts.new_drafter()
        if drafter is None or not _can_replay(parts, drafter):
            recorder.left_to_measure.append(name)
            raise IncompatibleError("It is not replayable, so it is measured with the tree that you gave.")
        say(console, f"Recording {name}", "dim")
        with progress_bar(console, name) as report:
            recording = recorder.record(name, parts, drafter, report)
        if not recorder.command.options.costs:
            say(console, f"Timing the rounds of {name}", "dim")
            recorder.time(recording, parts, drafter, named)
        if any(shape.depth > recorder.command.depth for shape in named):
            recorder.notes.append(f"Your tree for {name} has no prediction. Set draft_length to its depth.")
        return recording
    except IncompatibleError as error:
        reason = str(error)
    except UserError:
        raise
    except Exception as error:  # As in a sweep: one drafter's crash must not cost the rest.
        if not is_out_of_memory(error):
            log.exception("%s failed", name)
        recorder.left_to_measure.append(name)
        reason = f"Recording or timing it failed, so it is measured. {type(error).__name__}: {error}"
    recorder.notes.append(f"{name} is not planned. {reason}")
    say(console, f"Warning: {recorder.notes[-1]}", "yellow")
    return None


def _can_replay(parts: Parts, drafter: Drafter) -> bool:
    """A drafter with its own `propose` need not fill the tree that it is given.

    The runner tries another instance, as for a cell: it checks the answers, and finds any hidden memory.
    """
    if not drafter.replayable or type(drafter).propose is not Drafter.propose:
        return False
    depth = parts.job.cell.draft_length or 1
    job = replace(parts.job, shape=chain(min(depth, drafter.max_depth or depth)))
    return not runner_class(job.cell)(replace(parts, job=job), **job.cell.runner.options).remembers


def _cells(
    command: Command, asked: Sequence[Job], recordings: Sequence[Recording], candidates: Sequence[Candidate]
) -> list[Cell]:
    """The best few, a dynamic tree as large as the best, and whatever could not be planned or was named."""
    leads = {each.name: each.job.cell for each in recordings}
    cells = []
    for size in command.run_sizes:
        few = choice.shortlist(candidates, size, command.options.confirm)
        cells += [choice.planned_cell(leads[each.drafter], each) for each in few]
        if few and few[0].nodes > few[0].depth > 1:
            options = {"nodes": few[0].nodes, "width": DEFAULT_WIDTH}
            cells.append(choice.with_tree(leads[few[0].drafter], "dynamic", few[0].depth, size, **options))
    planned = {drafter_key(cell) for cell in leads.values()}
    cells += [job.cell for job in asked if command.named_trees or drafter_key(job.cell) not in planned]
    return [*(cell for cell in command.sweep.cells if cell.is_baseline), *cells]
