"""The ways to run a cell. A sweep reaches one through its config's `_target_`; see docs/runners.md."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from harness.config import Cell
from harness.engine import Completion, Request, Shape
from harness.engine.scheduler import FollowUp
from harness.experiment.loader import Parts
from harness.experiment.lossless import LosslessVerdict, judge_greedy, judge_lossy, judge_sampled
from harness.experiment.records import Measurement

__all__ = ["Runner", "StepResult"]


class StepResult(NamedTuple):
    emitted: int  # output tokens so far, over all requests
    finished: Sequence[Completion]


class Runner(ABC):
    """Runs one cell. It is built as `Class(parts, **keys)` from its YAML file, and warms up then."""

    remembers: bool = False
    """Whether a request's result depends on the requests before it."""
    decodes: bool = True
    """False where the output is given to it. Then its cells have neither times nor a verdict."""
    keep_tokens: int | None = None
    """The output tokens beyond which a repeat keeps only counts of some requests. Not where it `decodes`."""

    def __init__(self, parts: Parts) -> None:
        self.parts = parts
        self.notes: list[str] = []
        """Fallbacks and caveats, for the cell to record."""

    @classmethod  # noqa: B027
    def check(cls, cell: Cell, shape: Shape | None) -> None:
        """Raise IncompatibleError for a cell that it cannot run. Called before anything is loaded."""

    @classmethod  # noqa: B027
    def check_together(cls, cells: Sequence[Cell]) -> None:
        """Raise UserError if a sweep's cells on this runner contradict each other."""

    @classmethod
    @abstractmethod
    def load(cls, cell: Cell) -> Any:
        """The target that its cells share: a `Model`, or what prompts and verdicts can use as one."""

    @classmethod  # noqa: B027
    def release(cls, target: Any) -> None:
        """End whatever the target has running. Called however a group ends; a later one may use it again."""

    def has_room(self, cells: int) -> bool:
        """Whether memory outside this process lets so many more cells take turns with this one."""
        return True

    @abstractmethod
    def steps(self, requests: Iterable[Request], follow_up: FollowUp) -> Iterator[StepResult]:
        """One repeat. Other cells run between its steps, so its clocks must run only inside them."""

    @abstractmethod
    def facts(self) -> dict[str, Any]:
        """The fields of `CellFacts` that it has observed, `verify` among them. The rest stay null."""

    def witness(self, completions: Sequence[Completion]) -> str | None:
        """Why a baseline's output is not the model's own, if something outside the runner shows that.

        It is the last call that a runner gets.
        """
        return None

    @classmethod
    def judge(cls, parts: Parts, result: Measurement, baseline: Measurement | None) -> LosslessVerdict:
        """The verdict. There is no `baseline` where building its runner raised NoBaselineError."""
        target, sampling, first = parts.target, parts.sampling, result.completions[0]
        if result.facts["verify"] == "typical":
            return judge_lossy(target, first)
        if not sampling.greedy:
            return judge_sampled(target, sampling, first, parts.job.alpha)
        return judge_greedy(target, result.completions, expected_of(result, baseline))


def expected_of(result: Measurement, baseline: Measurement | None) -> list[list[Completion]]:
    """What each greedy repeat must equal: the baseline's, and for a baseline its own first."""
    if baseline is None or baseline is result:
        return [result.completions[0]] * len(result.completions)
    return baseline.completions
