"""`runner=replay`: the engine's rounds over answers that are already known. See docs/replay.md."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, Literal

from harness.config import Cell
from harness.config.sweep import baseline_of
from harness.engine import Completion, Drafter, Engine, Model, Request, Shape
from harness.engine.scheduler import FollowUp
from harness.engine.verifier import choose_rule
from harness.errors import IncompatibleError, UserError
from harness.experiment.inputs import reads_answers
from harness.experiment.loader import Parts
from harness.garbage import without_collection
from harness.runners import StepResult
from harness.runners.engine import EngineRunner
from harness.runners.replay.answers import TargetAnswers
from harness.runners.replay.engine import Answered, ReplayEngine
from harness.runners.replay.lanes import count_lanes
from harness.runners.replay.target import SharedTarget, WeightlessTarget

KEEP_TOKENS = 250_000

RECORDED = (
    "Measured on recorded answers: acceptance is against the dataset's text, which this target may not have "
    "written."
)
MATCH = (
    "Replay verifies by the match rule. The engine's default here is rejection, which accepts differently."
)
UNSAMPLED = "The sampling settings are not applied, as the answers are recorded."


class ReplayRunner(EngineRunner):
    decodes = False
    engine: ReplayEngine

    def __init__(
        self, parts: Parts, answers: Literal["target", "recorded"] = "target", keep_tokens: int = KEEP_TOKENS
    ) -> None:
        self.keep_tokens, self._recorded = keep_tokens, answers == "recorded"
        self._caveats = [RECORDED] if self._recorded else []
        if not self._recorded:
            identity = baseline_of(parts.job.cell).identity
            self._answers = parts.target.answers.setdefault(identity, TargetAnswers(parts))
        super().__init__(parts)
        self.notes += self._caveats

    @classmethod
    def check(cls, cell: Cell, shape: Shape | None) -> None:
        if (cell.runner.options.get("keep_tokens") or 0) < 0:
            raise UserError("runner.keep_tokens is negative. Use 0 or more.")
        if cell.verify in ("rejection", "typical"):
            raise IncompatibleError(
                f"runner=replay cannot run verify={cell.verify}, whose output depends on the drafts. "
                "Use verify=match, or runner=engine."
            )
        if cell.ignore_eos and reads_answers(cell):
            raise IncompatibleError(
                "A recorded answer cannot go on past its end. Set ignore_eos=false, or runner.answers=target."
            )

    @classmethod
    def load(cls, cell: Cell) -> Any:
        def load(dtype: str) -> Model:
            return EngineRunner.load(replace(cell, model=replace(cell.model, dtype=dtype)))  # type: ignore[arg-type]

        if reads_answers(cell):
            return WeightlessTarget(cell, load)
        model = EngineRunner.load(cell)
        return SharedTarget(lambda: model)

    def steps(self, requests: Iterable[Request], follow_up: FollowUp) -> Iterator[StepResult]:
        def next_turn(completion: Completion) -> Request | None:
            self.engine.complete(completion)
            following = follow_up(completion)
            return following and self._answered(following)

        steps = super().steps(map(self._answered, requests), next_turn)
        while True:
            with without_collection():
                step = next(steps, None)
            if step is None:
                return
            yield step

    def facts(self) -> dict[str, Any]:
        self.notes = [*self.parts.target.backend.notes, *self.engine.notes, *self._caveats]
        return {
            "nodes": self.parts.job.shape and self.engine.shape.nodes,
            "verify": "match" if self._recorded else self.engine.rule,
            "peak_memory_bytes": None,
        }

    def witness(self, completions: Sequence[Completion]) -> None:
        return None

    def _answered(self, request: Request) -> Answered:
        if self._recorded:
            answer = self.parts.prompts.answer(request) or sorted(self.parts.target.eos_ids)[:1]
            most = request.max_new_tokens
            if len(answer) > most and (note := _cut(most, self.parts.job.cell)) not in self._caveats:
                self._caveats.append(note)
            cut = replace(request, max_new_tokens=min(len(answer), most))
            return Answered(**vars(cut), answer=answer[:most])
        answer = self._answers.answer(request)
        if self.remembers:
            answer = answer + self._answers.sequel(request, self.engine.shape.depth + 1)
        return Answered(**vars(request), answer=answer)

    def _engine(self, drafter: Drafter | None, slots: int, length: int, **options: Any) -> Engine:
        return ReplayEngine(
            self.parts.target, drafter, self.parts.job.shape, self.parts.sampling, slots, length
        )

    def _warm_engine(self, drafter: Drafter | None, profile: bool = False) -> Engine:
        """Nothing is timed, so nothing is warmed up."""
        parts, cell, shape = self.parts, self.parts.job.cell, self.parts.job.shape
        if self._recorded:
            if drafter and drafter.taps:
                self._check_states()
            if not parts.sampling.greedy:
                self._caveats.append(UNSAMPLED)
        elif shape and choose_rule(cell.verify, parts.sampling, drafter, shape) == "rejection":
            self._caveats.append(MATCH)
        slots = cell.batch_size
        if drafter and not self.remembers:
            slots = count_lanes(parts, on_device=drafter.capturable or drafter.samples or bool(drafter.taps))
        return self._engine(drafter, slots, parts.prompts.max_length)

    def _check_states(self) -> None:
        """The prompts were chosen by the config's context limit, and ours for this model may be lower."""
        model = self.parts.target.model
        self._caveats += model.notes
        if self.parts.prompts.max_length > model.context_limit:
            raise IncompatibleError(
                f"The states of {model.path} can be had for {model.context_limit} positions, and a request "
                f"may need {self.parts.prompts.max_length}. Use shorter requests, or strategy=ngram."
            )

    def _made_up(self, length: int) -> Request:
        """Its answer starts as a lookup would guess, and then has something new to learn."""
        request = super()._made_up(length)
        novel = random.Random().choices(range(self.parts.target.vocab_size // 2), k=request.max_new_tokens)
        return Answered(**vars(request), answer=[*request.prompt_ids[:2], *novel])


def _cut(limit: int, cell: Cell) -> str:
    if limit < cell.max_new_tokens:
        return "Some recorded answers were cut at their request's own token limit."
    return f"Some recorded answers were cut at max_new_tokens={limit}. Raise it to replay more of them."
