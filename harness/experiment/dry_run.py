"""Takes every cell as far as its warm-up, to learn whether it would run and in how much memory."""

from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from typing import Literal

import psutil
import torch
from rich.console import Console
from rich.table import Column, Table

from harness.config.sweep import Sweep
from harness.engine import Model
from harness.errors import CellError, IncompatibleError, NoBaselineError
from harness.experiment import records
from harness.experiment.group import Group, in_order
from harness.experiment.jobs import Job, make_jobs
from harness.experiment.loader import Loader
from harness.experiment.memory import OUT_OF_MEMORY, is_out_of_memory
from harness.experiment.progress import quiet_loading, say


@dataclass(frozen=True)
class CellForecast:
    cell: str
    outcome: Literal["runs", "skipped", "fails"]
    remarks: str
    prompts: str = ""
    cache_bytes: int | None = None  # the target's, with the interleaved baseline's
    total_bytes: int | None = None


def dry_run(sweep: Sweep) -> list[CellForecast]:
    quiet_loading(sweep.cells)
    loader, forecasts = Loader(), []
    jobs = {job.name: job for job in make_jobs(sweep)}
    for job in in_order(list(jobs.values())):
        try:
            forecasts.append(_warm_up(loader, job, jobs[job.baseline]))
        except (IncompatibleError, NoBaselineError) as error:
            forecasts.append(CellForecast(job.name, "skipped", str(error)))
        except CellError as error:
            forecasts.append(CellForecast(job.name, "fails", str(error)))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            forecasts.append(CellForecast(job.name, "fails", OUT_OF_MEMORY))
    return forecasts


def print_forecasts(forecasts: Sequence[CellForecast]) -> None:
    console = Console()
    table = Table(Column("cell", overflow="fold"), "outcome", "prompts", "KV cache", "memory", box=None)
    for each in forecasts:
        table.add_row(each.cell, each.outcome, each.prompts, _size(each.cache_bytes), _size(each.total_bytes))
    console.print(table)
    for remarks in dict.fromkeys(each.remarks for each in forecasts if each.remarks):
        cells = ", ".join(each.cell for each in forecasts if each.remarks == remarks)
        say(console, f"{cells}: {remarks}", "yellow")
    running = sum(each.outcome == "runs" for each in forecasts)
    available = f"{_size(psutil.virtual_memory().total)} of memory"
    if torch.cuda.is_available():
        available += f", and {_size(torch.cuda.mem_get_info()[1])} on the GPU"
    say(console, f"{running} of {len(forecasts)} cells would run. This machine has {available}.")


def _warm_up(loader: Loader, job: Job, baseline: Job) -> CellForecast:
    loader.keep_only(job)
    cell, others = job.cell, []
    with closing(Group(loader)) as group:
        own = group.add(job)
        if cell.interleave:
            with suppress(NoBaselineError):
                others.append(group.add(baseline))
    target, prompts = own.parts.target, own.parts.prompts
    cache = None
    if isinstance(target, Model):
        trees = [job.shape.nodes if job.shape else 0, *[0] * (len(group.members) - 1)]
        cache = sum(target.cache_bytes(cell.batch_size, prompts.max_length + 1 + n, n) for n in trees)
    remarks = " ".join(records.all_notes(own.parts, own.runner.notes))
    total = own.meter.peak + sum(other.meter.held for other in others)
    return CellForecast(job.name, "runs", remarks, f"{prompts.count} of {prompts.total}", cache, total)


def _size(count: int | None) -> str:
    if count is None:
        return ""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.1f} MiB"
