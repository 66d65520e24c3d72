"""`runner=engine`: our own loop, a round at a time."""

import random
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from harness.config import Cell
from harness.engine import Completion, Drafter, Engine, Model, Request, Scheduler, load_model
from harness.engine.scheduler import FollowUp
from harness.errors import IncompatibleError
from harness.experiment.loader import Parts
from harness.experiment.lossless import witness
from harness.experiment.memory import fits, release_memory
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
        return load_model(**cell.model.loading, device=cell.device, backend=cell.backend)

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
            "nodes": self.parts.job.shape and self.engine.shape.nodes,  # A drafter may lift a width's limit.
            "verify": self.engine.rule,
            "backend": backend.name,
            "graphs": self.engine.graphs,
            "kernels": ",".join(sorted(self._kernels)),
            **{f"{name}_s": s for name, s in (phases if any(phases.values()) else self.profile()).items()},
        }

    def witness(self, completions: Sequence[Completion]) -> str | None:
        del self.engine  # Its cache makes room for the witness's.
        release_memory()
        try:
            return witness(self.parts.target, self.parts.sampling, completions)
        except Exception as error:  # Eager attention may not fit, and a model's own cache code may be stale.
            self.notes.append(
                "The verdict has no outside witness, and only compares the engine with itself: the model's "
                f"own attention failed on the longest request ({type(error).__name__}: {error})."
            )
            return None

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
        if not fits(target.cache_bytes(slots, length, job.shape.nodes if job.shape else 0), target.device):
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

        `replayable` is believed only where its own class names it, and a second try goes as the first did.
        """
        size = min(2, self.parts.job.cell.batch_size)
        length = min(WARM_UP_PROMPT, self.parts.target.context_limit // 2)
        engine = partial(self._engine, slots=size, length=length + WARM_UP_OUTPUT, graphs=False)
        own, new = engine(drafter), self.parts.new_drafter

        def made_up() -> list[Request]:
            return [self._made_up(length) for _ in range(size)]

        def shares_state(requests: list[Request]) -> bool:
            """A random drafter differs each time. One that was told something stays so, or stays ahead."""
            first = _drafts(engine(new()), requests)
            later = (_drafts(engine(new()), requests, beside=own) for _ in range(3))
            second = next(later)
            return second != first and all(each == second or 2 * len(each) <= len(first) for each in later)

        requests = made_up()
        own_class = vars(type(drafter))
        declared = "replayable" in own_class and (own_class["replayable"] or drafter.replayable)
        if declared and _drafts(own, requests) == _drafts(own, requests):
            return False
        if shares_state(made_up()) and shares_state(made_up()):
            raise IncompatibleError(
                f"One {type(drafter).__name__} knows what another saw, so its acceptance would depend on "
                "the other cells. Keep its memory on the instance, not in its class or a module."
            )
        return True

    def _made_up(self, length: int) -> Request:
        """Random tokens, so that no drafter sees a measured prompt early. They repeat, for lookups."""
        phrase = random.Random().choices(range(self.parts.target.vocab_size // 2), k=length * 2 // 3 + 1)
        tokens = min(WARM_UP_OUTPUT, self.parts.job.cell.max_new_tokens)
        return Request("warm-up", (2 * phrase)[:length], tokens, ignore_eos=True)


def _drafts(engine: Engine, requests: list[Request], beside: Engine | None = None) -> list[tuple[Any, ...]]:
    """What each round drafted. The engine `beside` it takes turns with it, as another cell's would."""
    # Some drafters learn from a request only when the next one takes its slot.
    others = [replace(request, prompt_ids=request.prompt_ids[:2], max_new_tokens=1) for request in requests]
    scheduler, done = Scheduler(engine, requests), []
    with engine.checking():
        while not scheduler.done:
            done += scheduler.step()
            if beside:
                list(beside.generate(others))
        list(engine.generate(others))
    return [(r.drafted, r.accepted, r.rejected) for each in done for r in each.rounds]
