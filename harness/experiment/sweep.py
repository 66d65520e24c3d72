"""A whole sweep: make its jobs, run what is not yet done, and publish.

Importing torch takes seconds, which a finished sweep need not wait for. So what needs it is imported late.
"""

from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from rich.console import Console

from harness.analysis import Results, print_summary, publish, store
from harness.config.composer import Composer, uses_launcher
from harness.config.sweep import Sweep
from harness.errors import UserError
from harness.experiment import folder, provenance
from harness.experiment.inputs import Inputs
from harness.experiment.progress import Progress, progress_bar, quiet_loading, say

if TYPE_CHECKING:
    from harness.experiment.jobs import Job
    from harness.experiment.loader import Loader


def run_sweep(composer: Composer, sweep: Sweep) -> Results:
    console, inputs = Console(), Inputs(sweep)
    say(console, "Reading the prompts and checkpoints", "dim")
    quiet_loading(sweep.cells)
    asked = [inputs.fingerprint(cell) for cell in sweep.cells]
    if done := folder.finished_cells(sweep.output_dir, asked):
        say(console, f"Running 0 of {done} cells into {sweep.output_dir}")
        return _publish(console, sweep)
    from harness.experiment.jobs import make_jobs
    from harness.experiment.loader import Loader
    from harness.experiment.memory import sparing_what_exists

    jobs = make_jobs(sweep, inputs)
    with folder.claim(sweep.output_dir), sparing_what_exists():
        results = run_jobs(console, composer, sweep, jobs, Loader())
        folder.mark_finished(sweep.output_dir, asked)
        return results


def run_jobs(
    console: Console, composer: Composer, sweep: Sweep, jobs: Sequence["Job"], loader: "Loader"
) -> Results:
    """Bring a claimed folder up to date with `jobs`."""
    from harness.experiment.worker import Worker, WorkerSettings

    output_dir = sweep.output_dir
    done, remarks = folder.resume(
        output_dir, {job.name: job.fingerprint for job in jobs}, _manifest(sweep, jobs)
    )
    pending = [job for job in jobs if job.name not in done]
    say(console, f"Running {len(pending)} of {len(jobs)} cells into {output_dir}")
    for remark in dict.fromkeys([*remarks, *(note for job in pending for note in job.workload.notes)]):
        say(console, remark, "yellow")
    try:
        if uses_launcher(sweep.config):
            _launch(console, composer, sweep, jobs, pending)
        else:
            with progress_bar(console, "Sweep") as report:
                worker = Worker(WorkerSettings(output_dir, sweep.single, sweep.memory_share), jobs, loader)
                worker.run(pending, Progress(console, len(pending), report))
    except (KeyboardInterrupt, UserError):
        if store.cell_names(output_dir):
            with suppress(OSError):  # the first error is the one to show
                publish(output_dir, report=sweep.report)
        if folder.holds_results(output_dir):
            say(console, f"Finished work is kept. To resume, run again with output_dir={output_dir}")
        raise
    return _publish(console, sweep)


def succeeded(results: Results) -> bool:
    summary = results.summary
    return not ((summary["status"] == "failed") | (summary["lossless"] == "fault")).any()


def _publish(console: Console, sweep: Sweep) -> Results:
    results = publish(sweep.output_dir, report=sweep.report, say=partial(say, console, style="dim"))
    print_summary(results, console)
    say(console, f"Results: {sweep.output_dir}")
    if sweep.report:
        say(console, f"Report:  {sweep.output_dir / 'report.html'}")
    return results


def _launch(
    console: Console, composer: Composer, sweep: Sweep, jobs: Sequence["Job"], pending: Sequence["Job"]
) -> None:
    """One launcher job for each cell that can run. A job that dies leaves its cell marked as failed."""
    from harness.experiment import records
    from harness.experiment.worker import WorkerSettings, run_remotely

    settings = WorkerSettings(sweep.output_dir.resolve(), sweep.single, sweep.memory_share)
    lost = "Its job has not stored a result. If it is no longer queued or running, see the logs in launcher/."
    for job in pending:
        record = records.unmeasured(job, "skipped" if job.obstacle else "failed", job.obstacle or lost)
        store.write_cell(settings.output_dir, record)
    named = {job.name: job for job in jobs}
    tasks = [
        partial(run_remotely, settings, job, named[job.baseline], composer.config_dir)
        for job in pending
        if not job.obstacle
    ]
    if sweep.config.hydra.launcher._target_.endswith(".SlurmLauncher"):
        from harness.experiment.slurm import watch_the_queue

        watch_the_queue()
    try:
        if tasks:
            composer.launch(sweep.config, tasks, settings.output_dir / "launcher")
    except RuntimeError as error:  # submitit's, for a job that was refused, killed or timed out
        say(console, f"A job gave no result: {error}", "red")


def _manifest(sweep: Sweep, jobs: Sequence["Job"]) -> dict[str, Any]:
    manifest = {
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": provenance.commit(),
        "packages": provenance.packages(),
        "models": {path: revision for job in jobs for path, revision in job.revisions.items()},
        "datasets": {job.workload.digest: job.workload.name for job in jobs},
    }
    return manifest if uses_launcher(sweep.config) else manifest | {"hardware": provenance.hardware()}
