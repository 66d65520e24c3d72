"""Cells that are timed together: they take turns a step at a time, and share their baselines."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from harness.engine import Completion, Request
from harness.errors import UserError
from harness.experiment import memory
from harness.experiment.jobs import Job, runner_class, target_key
from harness.experiment.loader import Loader, Parts
from harness.experiment.retention import Retention
from harness.experiment.saved import Conversations, SavedProgress
from harness.runners import Runner
from harness.timing import take_turns


def group_key(job: Job) -> Hashable:
    """Equal for cells on one model and the same prompts, which are the ones that people compare."""
    cell = job.cell
    return cell.model.path, cell.device, job.workload.digest, cell.max_new_tokens, cell.repeats


def in_order(jobs: Sequence[Job]) -> list[Job]:
    """Cells that share a model, then prompts, then a target and then a baseline are neighbours."""
    seen: dict[object, int] = {}

    def place(job: Job) -> list[int]:
        keys = (job.cell.model.path,), group_key(job), target_key(job.cell), job.baseline
        return [seen.setdefault(key, len(seen)) for key in keys]

    return sorted(jobs, key=place)


class Member:
    """One cell of a group, warmed up, and what it has given so far."""

    def __init__(self, parts: Parts, others: int = 0) -> None:
        self.job, self.parts, self.meter = parts.job, parts, memory.Meter(parts.target.device, others)
        with self.meter.building():
            self.runner: Runner = runner_class(self.job.cell)(parts, **self.job.cell.runner.options)
        self.decodes = self.runner.decodes
        self.ended: Conversations = {}
        self.error: Exception | None = None

    @property
    def completions(self) -> list[list[Completion]]:
        """By repeat, in the dataset's order."""
        ids, repeats = self.parts.prompts.conversations, range(self.job.cell.repeats)
        return [[turn for id_ in ids for turn in self.ended[repeat, id_]] for repeat in repeats]

    def steps(self, baseline: "Member") -> Iterator[float]:
        """Every repeat, with the share done before each step. It ends early if it or its baseline crashes."""
        repeats = self.job.cell.repeats
        try:
            for repeat in range(repeats):
                for share in self._repeat(repeat):
                    yield (repeat + share) / repeats
                    if baseline.error:
                        raise baseline.error
        except UserError:
            raise
        except Exception as error:
            self.error = error

    def _repeat(self, repeat: int) -> Iterator[float]:
        """Tokens left unused by an early stop count as done, to keep sampled cells on one prompt."""
        prompts, limit = self.parts.prompts, self.job.cell.max_new_tokens
        retention = None if self.runner.keep_tokens is None else Retention(self.runner.keep_tokens)
        for (each, _), restored in self.ended.items():
            if retention and each == repeat:
                retention.add(restored)
        ids = [id_ for id_ in prompts.conversations if (repeat, id_) not in self.ended]
        if not ids:
            return
        if self.runner.remembers:  # It catches up first, and the saved conversations keep their own times.
            ids = list(prompts.conversations)
        skipped = prompts.conversations.keys() - ids
        unused = limit * sum(len(self.ended[repeat, id_]) for id_ in skipped)
        next_turn, turns = prompts.follow_up(), defaultdict(list)

        def follow_up(completion: Completion) -> Request | None:
            id_ = completion.request.prompt_id
            turns[id_].append(completion)
            if (request := next_turn(completion)) is None:
                ended = turns.pop(id_)
                if self.ended.setdefault((repeat, id_), ended) is ended and retention:
                    retention.add(ended)
            return request

        steps, emitted = self.runner.steps(map(prompts.request, ids), follow_up), 0
        while True:
            yield (emitted + unused) / (prompts.count * limit)
            with self.meter.working():
                step = next(steps, None)
            if step is None:
                return
            emitted = step.emitted
            unused += sum(limit - completion.output_tokens for completion in step.finished)


class Group:
    """`memory_share` bounds what its cells take, of the memory that the first target leaves."""

    def __init__(self, loader: Loader, memory_share: float = 1.0) -> None:
        self._loader, self._share = loader, memory_share
        self.members: dict[str, Member] = {}
        self._targets: dict[Hashable, tuple[type[Runner], Any]] = {}

    def close(self) -> None:
        for runner, target in self._targets.values():
            runner.release(target)

    def has_room(self, jobs: list[Job]) -> bool:
        """Judged by the largest so far. Another runner may hold the same target in twice the bytes."""
        held = [member.meter.held for member in self.members.values()]
        _, *later = sizes = list(self._loader.sizes.values())
        targets = {target_key(job.cell) for job in jobs} - self._loader.sizes.keys()
        taken, needed = sum(held) + sum(later), len(jobs) * max(held) + len(targets) * 2 * max(sizes)
        free = memory.available(next(iter(self.members.values())).parts.target.device)
        outside = all(member.runner.has_room(len(jobs)) for member in self.members.values())
        return outside and taken + needed <= self._share * (taken + free)

    def add(self, job: Job) -> Member:
        parts = replace(self._loader.prepare(job), memory_share=self._share)
        self._targets[target_key(job.cell)] = runner_class(job.cell), parts.target
        targets = sum(size for key, size in self._loader.sizes.items() if key != target_key(job.cell))
        self.members[job.name] = Member(parts, targets + sum(m.meter.held for m in self.members.values()))
        return self.members[job.name]

    def run(
        self, saved: SavedProgress | None = None, report: Callable[[float], None] = lambda share: None
    ) -> None:
        """Time every member. With `saved`, go on from where a killed run stopped."""
        members = self.members.values()
        shares: dict[Member, float] = {}

        def healthy() -> dict[str, Conversations]:
            return {member.job.fingerprint: member.ended for member in members if not member.error}

        if saved:
            saved.restore({m.job.fingerprint: m.parts.prompts for m in members if m.decodes}, healthy())
        try:
            for member, share in take_turns(
                {m: m.steps(self.members.get(m.job.baseline, m)) for m in members}
            ):
                shares[member] = share
                if len(shares) == len(members):
                    report(min((share for m, share in shares.items() if not m.error), default=1.0))
                if saved and saved.is_due:
                    saved.save(healthy())
        finally:
            if saved:
                saved.save(healthy())
