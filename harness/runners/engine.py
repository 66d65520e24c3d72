"""`runner=engine`: our own loop, a round at a time."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from harness.config import Cell
from harness.engine import Completion, Drafter, Engine, Model, Request, Scheduler, load_model
from harness.engine.scheduler import FollowUp
from harness.errors import IncompatibleError
from harness.experiment.loader import Parts
from harness.experiment.lossless import witness
from harness.experiment.memory import fits
from harness.runners import Runner, StepResult

PROFILED_BATCHES = 4
WARM_UP_PROMPT, WARM_UP_OUTPUT = 32, 8


class EngineRunner(Runner):
    build: Callable[..., Engine] = Engine

    def __init__(self, parts: Parts) -> None:
        super().__init__(parts)
        self._kernels: set[str] = set()
        parts.target.backend.ran.clear()
        drafter = parts.new_drafter()
        self.remembers = drafter is not None and self._remembers(drafter)
        self.engine = self._warm_engine(drafter)
        self.notes = [*parts.target.backend.notes, *self.engine.notes]
        self._collect_kernels()  # A replayed graph launches them unseen, so those of the warm-up count.

    @classmethod
    def load(cls, cell: Cell) -> Model:
        model = cell.model
        return load_model(
            model.path, model.dtype, cell.device, cell.backend, model.revision, model.trust_remote_code
        )

    def steps(self, requests: Iterable[Request], follow_up: FollowUp) -> Iterator[StepResult]:
        if self.remembers and (drafter := self.parts.new_drafter()):
            self.engine.replace_drafter(drafter)
        scheduler = Scheduler(self.engine, requests, follow_up)
        while not scheduler.done:
            self.parts.target.backend.ran.clear()  # of the other cells on this target
            finished = scheduler.step()
            self._collect_kernels()
            yield StepResult(scheduler.emitted, finished)

    def facts(self) -> dict[str, Any]:
        backend, phases = self.parts.target.backend, self.engine.phase_seconds()
        self.notes = [*backend.notes, *self.engine.notes]
        return {
            "verify": self.engine.rule,
            "backend": backend.name,
            "graphs": self.engine.graphs,
            "kernels": ",".join(sorted(self._kernels)),
            **{f"{name}_s": s for name, s in (phases if any(phases.values()) else self.profile()).items()},
        }

    def witness(self, completions: Sequence[Completion]) -> str | None:
        return witness(self.parts.target, self.parts.sampling, completions)

    def profile(self) -> dict[str, float]:
        """Phase times from a short pass of their own: a CUDA graph has no phases that could be timed."""
        drafter = self.engine.drafter if self.parts.job.shape else None
        del self.engine  # to make room for the next one's cache
        self.engine, requests = self._warm_engine(drafter, profile=True), self.parts.prompts.first_turns
        stride = max(1, len(requests) // (PROFILED_BATCHES * self.engine.batch_size))
        list(self.engine.generate(requests[::stride]))
        return self.engine.phase_seconds()

    def _collect_kernels(self) -> None:
        self._kernels |= self.parts.target.backend.ran

    def _engine(self, drafter: Drafter | None, slots: int, length: int, **options: Any) -> Engine:
        target, job = self.parts.target, self.parts.job
        if not fits(target.cache_bytes(slots, length), target.device):
            raise MemoryError
        return self.build(
            target, drafter, job.shape, self.parts.sampling, job.cell.verify, slots, length, **options
        )

    def _warm_engine(self, drafter: Drafter | None, profile: bool = False) -> Engine:
        cell, prompts = self.parts.job.cell, self.parts.prompts
        engine = self._engine(
            drafter, cell.batch_size, prompts.max_length, profile=profile, graphs=cell.cuda_graphs
        )
        lengths = [len(request.prompt_ids) for request in prompts.first_turns]
        # GPU kernels are compiled for ranges of lengths. On a CPU, a long prompt would only cost time.
        on_gpu = self.parts.target.device.type == "cuda"
        for length in (max(lengths), min(lengths), 2) if on_gpu else (WARM_UP_PROMPT,):
            engine.warm_up(self._made_up(min(length, max(lengths))))
        return engine

    def _remembers(self, drafter: Drafter) -> bool:
        """Try it on made-up requests, before a wrong token id can reach a CUDA graph.

        `replayable` is believed only where its own class says so, and a second try goes as the first did.
        """
        cell, length = self.parts.job.cell, min(WARM_UP_PROMPT, self.parts.prompts.max_length)
        requests = [self._made_up(max(1, length // 4)) for _ in range(min(2, cell.batch_size))]

        def tries(drafter: Drafter | None) -> Iterator[list[tuple[Any, ...]]]:
            engine = self._engine(drafter, len(requests), length + WARM_UP_OUTPUT, graphs=False)
            while True:
                with engine.checking():
                    done = list(engine.generate(requests))
                yield [(r.drafted, r.accepted, r.rejected) for each in done for r in each.rounds]

        own = tries(drafter)
        first = next(own)
        if vars(type(drafter)).get("replayable") and next(own) == first:
            return False
        # A drafter that draws at random differs every time. One that has learnt the answer stays with it.
        second = next(tries(self.parts.new_drafter()))
        if second != first and all(second == next(tries(self.parts.new_drafter())) for _ in range(2)):
            raise IncompatibleError(
                f"A new {type(drafter).__name__} knows what an earlier one saw, so its acceptance would "
                "depend on the other cells. Keep its memory on the instance, not in its class or a module."
            )
        return True

    def _made_up(self, length: int) -> Request:
        """Random tokens, so that no drafter sees a measured prompt early. They repeat, for lookups."""
        phrase = random.Random().choices(range(self.parts.target.vocab_size // 2), k=length * 2 // 3 + 1)
        tokens = min(WARM_UP_OUTPUT, self.parts.job.cell.max_new_tokens)
        return Request("warm-up", (2 * phrase)[:length], tokens, ignore_eos=True)
