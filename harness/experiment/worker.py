"""Runs jobs one after another in this process, and stores each as it ends."""

import logging
from collections.abc import Callable
from pathlib import Path

from harness.analysis import store
from harness.config.composer import import_from
from harness.engine import Completion
from harness.errors import IncompatibleError, UserError
from harness.experiment import provenance, records
from harness.experiment.jobs import Job
from harness.experiment.loader import Loader, Parts
from harness.experiment.lossless import Judgement, judge_greedy, judge_lossy, judge_sampled
from harness.experiment.measure import Measurement, measure
from harness.experiment.memory import OUT_OF_MEMORY, is_out_of_memory

log = logging.getLogger(__name__)


class Worker:
    """With `strict`, a combination that cannot work raises; otherwise it is stored as skipped."""

    def __init__(self, output_dir: Path, strict: bool, loader: Loader) -> None:
        self._output_dir, self._strict, self._loader = output_dir, strict, loader
        self._baselines: dict[str, list[list[Completion]]] = {}  # of the baseline cells that ran here

    def run(self, job: Job, report: Callable[[float], None] = lambda share: None) -> store.CellFacts:
        try:
            record = self._record(job, report)
        except IncompatibleError as error:
            if self._strict:
                raise
            record = records.unmeasured(job, "skipped", str(error))
        except UserError:
            raise
        except Exception as error:  # One cell's crash, perhaps in a user's drafter, must not cost the rest.
            if is_out_of_memory(error):
                reason = OUT_OF_MEMORY
            else:
                log.exception("%s failed", job.name)
                reason = f"{type(error).__name__}: {error}"
            record = records.unmeasured(job, "failed", reason)
        store.write_cell(self._output_dir, record)
        return record.facts

    def _record(self, job: Job, report: Callable[[float], None]) -> store.CellRecord:
        cell = job.cell
        parts = self._loader.prepare(job)
        # Without a baseline from this very process, neither its tokens nor its times can be relied on.
        paired = not cell.is_baseline and (cell.interleave or job.baseline not in self._baselines)
        result = measure(parts, paired, report)
        if cell.is_baseline:
            self._baselines[job.name] = result.completions
        return records.measured(parts, result, self._judge(parts, result))

    def _judge(self, parts: Parts, result: Measurement) -> Judgement:
        job, target, sampling, first = parts.job, parts.target, parts.sampling, result.completions[0]
        if result.rule == "typical":
            return judge_lossy(target, first)
        if not sampling.greedy:
            return judge_sampled(target, sampling, first, job.alpha)
        baselines = [first] * job.cell.repeats if job.cell.is_baseline else result.baselines
        return judge_greedy(target, result.completions, baselines or self._baselines[job.baseline])


def run_remotely(job: Job, output_dir: Path, strict: bool, config_dir: Path | None) -> None:
    """One job on a launcher's machine, which may not be like the others."""
    if config_dir:
        import_from(config_dir)
    hardware = provenance.hardware()
    store.update_manifest(output_dir, {"hardware": hardware, "hardware_by_cell": {job.name: hardware}})
    Worker(output_dir, strict, Loader()).run(job)
