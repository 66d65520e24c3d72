"""What goes into the engine, and what comes out."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from harness.engine.round import Outcome
from harness.engine.tree import ABSENT, Path, Shape
from harness.errors import UserError


@dataclass(frozen=True)
class Request:
    prompt_id: str
    prompt_ids: Sequence[int]
    max_new_tokens: int
    turn: int = 0
    ignore_eos: bool = False
    # How many of the prompt's tokens a next turn is expected to reuse: 0 if none follows, None for all.
    # Recurrent layers can resume only where they were told to.
    resume_at: int | None = field(default=None, compare=False)


@dataclass(frozen=True)
class RoundRecord:
    """One request's part in one round."""

    drafted: int  # nodes, without the root
    depth: int  # of the proposed tree
    accepted: int  # draft tokens that reached the output
    emitted: int
    context: int  # tokens before the round, the root included
    path: Path  # the ranks of the accepted nodes
    rejected: int | None  # the first proposed token that the bonus token replaced
    seconds: float  # the whole round's, however many requests shared it
    live: int  # how many did
    began: float = field(default=0.0, compare=False)  # by the wall clock

    @classmethod
    def of(
        cls,
        outcome: Outcome,
        shape: Shape,
        emitted: int,
        context: int,
        seconds: float,
        live: int,
        began: float = 0.0,
    ) -> "RoundRecord":
        depths, children = {0: 0}, {0: list[int]()}
        for node, (token, parent) in enumerate(zip(outcome.tokens, outcome.parents, strict=True)):
            if node and (not 0 <= parent < node or (token != ABSENT and depths.get(parent) == shape.depth)):
                raise UserError(
                    f"The drafter proposed a malformed tree, with parents {outcome.parents}. Each parent "
                    f"must precede its children, and no node may be deeper than tree.depth ({shape.depth})."
                )
            if token != ABSENT and parent in depths:
                depths[node], children[node] = depths[parent] + 1, []
                children[parent].append(node)
        accepted = outcome.path[1:][:emitted]
        path = shape.label(tuple(children[outcome.parents[node]].index(node) for node in accepted))
        refused = children[outcome.path[-1]] if emitted > len(accepted) else []
        rejected = outcome.tokens[refused[0]] if refused else None
        return cls(
            len(depths) - 1,
            max(depths.values()),
            len(accepted),
            emitted,
            context,
            path,
            rejected,
            seconds,
            live,
            began,
        )


@dataclass(frozen=True, slots=True)
class Counts:
    """What the metrics need of a request's output and rounds. docs/results-format.md defines each."""

    dropped_tokens: int
    rounds: int
    drafted: int
    accepted: int
    counted_accepted: int | None
    counted_depth: int | None
    drafting_rounds: int | None


@dataclass(frozen=True)
class Times:
    """A request's times from a runner that has no clock on each round. docs/metrics.md defines each."""

    prefill_share_s: float
    decode_s: float
    share_s: float
    slice_began: list[float]
    slice_s: list[float]
    slice_rounds: list[int]


@dataclass
class Completion:
    request: Request
    slot: int
    reused_tokens: int  # of the prompt, already in the caches
    prefill_s: float  # the time to the first token, the drafter's prefill included
    output_ids: list[int] = field(default_factory=list)
    finish_reason: str = ""  # "stop" or "length"
    rounds: list[RoundRecord] = field(default_factory=list)
    prompt_tokens: int = 0  # which outlasts the prompt's ids, where those are dropped
    counts: Counts | None = None  # in the place of `rounds`, and of any tokens that it says were dropped
    times: Times | None = None  # in the place of the rounds' own

    def __post_init__(self) -> None:
        self.prompt_tokens = self.prompt_tokens or len(self.request.prompt_ids)

    def condense(self) -> None:
        """Keep only the counts."""
        rounds = self.rounds
        self.counts = self.counts or Counts(
            len(self.output_ids),
            len(rounds),
            sum(record.drafted for record in rounds),
            sum(record.accepted for record in rounds),
            sum(record.accepted for record in rounds[:-1]),
            sum(record.depth for record in rounds[:-1]),
            sum(record.drafted > 0 for record in rounds),
        )
        self.output_ids, self.rounds = [], []

    @property
    def output_tokens(self) -> int:
        return len(self.output_ids) + (self.counts.dropped_tokens if self.counts else 0)

    @property
    def length(self) -> int:
        return self.prompt_tokens + len(self.output_ids)

    @property
    def decode_s(self) -> float:
        return sum(record.seconds for record in self.rounds)

    @property
    def share_s(self) -> float:
        """Decoding time, with each round's divided among the requests that shared it."""
        return sum(record.seconds / record.live for record in self.rounds)
