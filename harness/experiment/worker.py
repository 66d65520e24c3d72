"""Runs jobs in this process, a group at a time, and stores each cell."""

import logging
from collections.abc import Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

from harness.analysis import store
from harness.config.composer import import_from
from harness.errors import CellError, IncompatibleError, NoBaselineError, UserError
from harness.experiment import provenance, records
from harness.experiment.folder import PROGRESS
from harness.experiment.group import Group, Member, group_key, in_order
from harness.experiment.jobs import Job, runner_class
from harness.experiment.loader import Loader
from harness.experiment.memory import OUT_OF_MEMORY, is_out_of_memory
from harness.experiment.progress import Progress
from harness.experiment.records import Measurement
from harness.experiment.saved import SavedProgress

log = logging.getLogger(__name__)

CAPTURED = {"round": 2, "target": 1}  # how much of a round each value of `graphs` replays


@dataclass(frozen=True)
class WorkerSettings:
    output_dir: Path
    strict: bool  # whether a combination that cannot work raises, or is stored as skipped
    memory_share: float


class Worker:
    """`jobs` hold the baselines of the jobs that it is to run. `name` sets its saved progress apart."""

    def __init__(
        self, settings: WorkerSettings, jobs: Sequence[Job], loader: Loader, name: str = "sweep"
    ) -> None:
        self._settings, self._jobs, self._loader = settings, {job.name: job for job in jobs}, loader
        self._saved = SavedProgress(settings.output_dir / PROGRESS / name)
        self._waiting: dict[str, Job] = {}
        self._alone: set[str] = set()  # the cells that ran out of memory beside others
        self._baselines: dict[str, Measurement] = {}  # whose stored rows were measured here

    def run(self, pending: Sequence[Job], progress: Progress | None = None) -> None:
        progress = progress or Progress()
        self._waiting = {job.name: job for job in in_order(pending)}
        while self._waiting:
            with closing(Group(self._loader, self._settings.memory_share)) as group:
                cells = self._gather(group, progress)
                timed = sum(name in self._waiting for name in group.members)
                group.run(self._saved, progress.timing(timed))
                self._conclude(group, len(cells) > 1, progress)
            del group  # before the next one is built
            self._saved.discard({j.fingerprint for j in self._jobs.values() if j.name not in self._waiting})

    def _gather(self, group: Group, progress: Progress) -> list[Job]:
        """Warm up as many cells as fit, with their baselines. Those that cannot be built are stored."""
        candidates, cells = self._candidates(), list[Job]()
        self._loader.keep_only(candidates[0])
        for job in candidates:
            needed = [self._jobs[job.baseline], job] if self._is_paired(job) else [job]
            new = [each for each in needed if each.name not in group.members]
            if cells and new and not job.obstacle and not group.has_room(new):
                break
            try:
                for each in [job] if job.obstacle else new:
                    progress.doing(f"Preparing {each.name}")
                    self._add(group, each, job)
                cells.append(job)
            except Exception as error:
                if cells and is_out_of_memory(error):
                    break
                self._store(self._unmeasured(job, error), progress)
        wanted = {name for job in cells for name in (job.name, job.baseline)}
        group.members = {name: member for name, member in group.members.items() if name in wanted}
        return cells

    def _add(self, group: Group, job: Job, needed_by: Job) -> None:
        try:
            group.add(job)
        except NoBaselineError:
            if job is needed_by:
                raise

    def _conclude(self, group: Group, had_company: bool, progress: Progress) -> None:
        """Judge and store each cell. One that ran out of memory beside others waits to run alone."""
        results: dict[str, Measurement | Exception] = {}
        for name, member in group.members.items():
            progress.doing(f"Checking {name}")
            results[name] = member.error or self._finish(member)
        for name, result in results.items():
            job = self._jobs[name]
            if name not in self._waiting:
                continue
            if job.cell.is_baseline and isinstance(result, Measurement):
                self._baselines[name] = result
            paired = job.baseline in results
            baseline = results[job.baseline] if paired else self._unpaired_baseline(job)
            errors = (each for each in (result, baseline) if isinstance(each, Exception))
            if had_company and any(map(is_out_of_memory, errors)):
                self._alone.add(name)
            else:
                self._store(self._record(group.members[name], result, baseline, paired), progress)

    def _unpaired_baseline(self, job: Job) -> Measurement | None:
        """None where its runner had no way to give one."""
        return None if self._is_paired(job) else self._baselines[job.baseline]

    def _store(self, record: store.CellRecord, progress: Progress) -> None:
        store.write_cell(self._settings.output_dir, record)
        del self._waiting[record.facts.cell]
        progress.stored(record.facts)

    def _candidates(self) -> list[Job]:
        """The next job, and those that may take turns with it. A baseline comes with its cells."""
        needed = {job.baseline for job in self._waiting.values() if job.cell.interleave}
        first, *others = (job for job in self._waiting.values() if job.name not in needed)

        def joins(job: Job) -> bool:
            return (job.cell.interleave or job.cell.is_baseline) and job.name not in self._alone

        others = [job for job in others if joins(first) and joins(job) and group_key(job) == group_key(first)]
        companions = self._saved.companions  # What a killed run saved holds only for the same company.
        return [first, *(j for j in others if companions(j.fingerprint) == companions(first.fingerprint))]

    def _is_paired(self, job: Job) -> bool:
        """Without a baseline from this very process, neither its tokens nor its times can be relied on."""
        return not job.cell.is_baseline and (job.cell.interleave or job.baseline not in self._baselines)

    def _finish(self, member: Member) -> Measurement | Exception:
        runner, completions = member.runner, member.completions
        del member.runner  # Its memory goes before the next one's checks.
        try:
            facts = {"peak_memory_bytes": member.meter.peak, "remembers": runner.remembers} | runner.facts()
            fault = runner.witness(completions[0]) if member.job.cell.is_baseline else None
            return Measurement(completions, facts, runner.notes, fault)
        except Exception as error:
            return error

    def _record(
        self,
        member: Member,
        result: Measurement | Exception,
        baseline: Measurement | Exception | None,
        paired: bool,
    ) -> store.CellRecord:
        job = member.job
        try:
            if isinstance(baseline, Exception):
                return self._unmeasured(
                    job, baseline, "" if job.cell.is_baseline else "Its baseline failed. "
                )
            if isinstance(result, Exception):
                raise result
            if baseline and (reason := _slower_route(result, baseline)):
                return records.unmeasured(job, "failed", reason)
            if not member.decodes:
                return records.measured(member.parts, result, None, [])
            verdict = runner_class(job.cell).judge(member.parts, result, baseline)
            if baseline and baseline.fault:
                verdict = replace(verdict, lossless="fault", reason=baseline.fault)
            pairs = baseline.completions if baseline and paired and result is not baseline else []
            return records.measured(member.parts, result, verdict, pairs)
        except Exception as error:
            return self._unmeasured(job, error)

    def _unmeasured(self, job: Job, error: Exception, lead: str = "") -> store.CellRecord:
        """One cell's crash, perhaps in a user's drafter, must not cost the rest."""
        if isinstance(error, IncompatibleError) and not self._settings.strict:
            return records.unmeasured(job, "skipped", str(error))
        if isinstance(error, UserError):
            raise error
        if isinstance(error, CellError):
            others = (each for each in self._jobs.values() if each is not job)
            spared = isinstance(error, NoBaselineError) and any(each.baseline == job.name for each in others)
            return records.unmeasured(job, "skipped" if spared else "failed", f"{lead}{error}")
        if is_out_of_memory(error):
            return records.unmeasured(job, "failed", lead + OUT_OF_MEMORY)
        log.error("%s failed", job.name, exc_info=error)
        return records.unmeasured(job, "failed", f"{lead}{type(error).__name__}: {error}")


def _slower_route(result: Measurement, baseline: Measurement) -> str | None:
    """Why the two can't be compared. A baseline whose capture failed lends the cell its notes."""
    own, theirs = (each.facts.get("graphs", "off") for each in (result, baseline))
    if CAPTURED.get(theirs, 0) < CAPTURED.get(own, 0):
        return (
            f"Its baseline took a slower route (graphs={theirs}, against graphs={own}), which would "
            f"inflate the speed-up. Set cuda_graphs=false to compare both eagerly. {' '.join(baseline.notes)}"
        )
    if theirs == "failed":
        result.notes += [f"Its baseline: {note}" for note in baseline.notes if note not in result.notes]
    return None


def run_remotely(settings: WorkerSettings, job: Job, baseline: Job, config_dir: Path | None) -> None:
    """One job on a launcher's machine, which may not be like the others."""
    if config_dir:
        import_from(config_dir)
    hardware = provenance.hardware()
    store.update_manifest(
        settings.output_dir, {"hardware": hardware, "hardware_by_cell": {job.name: hardware}}
    )
    Worker(settings, [baseline, job], Loader(), job.name).run([job])
