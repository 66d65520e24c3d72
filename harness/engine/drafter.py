"""The interface that every strategy implements."""

from dataclasses import dataclass

from torch import Tensor

from harness.engine.model import FINAL, Model
from harness.engine.tree import Draft, Frontier, Ranking, Tree

__all__ = ["FINAL", "Commit", "Drafter"]


@dataclass(frozen=True)
class Commit:
    """Positions that have just become final: a chunk of a prompt, or a round's root and accepted nodes.

    They replace whatever the slot held from `starts` on, so a start of 0 begins a new request.
    Rows are padded to P; only the first `counts` of each are real.
    """

    slots: Tensor  # [B]
    starts: Tensor  # [B]: the position of the first token
    counts: Tensor  # [B], at least 1
    tokens: Tensor  # [B, P]
    next_tokens: Tensor  # [B, P]: the token after each. The last real one is the next root
    features: Tensor  # [B, P, taps * hidden size]: the target's states at `tokens`
    entries: Tensor | None  # [B, P]: `Draft.entries` along the accepted path; None for a prompt
    bound: int  # at least every start
    resume_at: int = 0  # for a prompt: the position from which a next turn is expected to start

    def last(self, values: Tensor) -> Tensor:
        """The last real position of values [B, P, ...], as [B, 1, ...]."""
        return values.take_along_dim((self.counts - 1).view(-1, *[1] * (values.ndim - 1)), 1)


class Drafter:
    """Proposes trees for a target. Write `rank`, or override `propose`; keep any state in `observe`.

    It is built as `Class(target, **keys)`, from the keys of its YAML file. It serves one engine at a time.
    """

    taps: tuple[int, ...] = ()
    """The target's states that `Commit.features` holds: block inputs by index, or `FINAL`."""
    max_depth: int | None = None
    """The deepest tree that it can fill."""
    context_limit: int | None = None
    """The length beyond which it drafts poorly. Output is unaffected, and the cell records it."""
    samples: bool = False
    """Whether its scores are a distribution to draw from, which the rejection rule needs."""
    capturable: bool = False
    """Whether it has fixed shapes, updates its tensors in place and never reads the device."""
    independent: bool = False
    """Whether a depth's scores are the same under every node. A dynamic tree is then DDTree's."""
    sees_depth: bool = False
    """Whether its scores change with the depth of the whole tree. The planner then records each depth."""
    replayable: bool = False
    """Whether its proposals depend only on the tokens so far."""

    def __init__(self, target: Model) -> None:
        self.target = target
        self.notes: list[str] = []
        """Fallbacks and caveats, for the cell to record."""

    @staticmethod
    def check_checkpoint(path: str) -> None:
        """Raise UserError if its `path` is damaged. A sweep asks before its first cell, without a target."""

    def allocate(self, slots: int, capacity: int) -> None:
        """Make room for `slots` requests, each of `capacity` tokens and tree entries."""

    def observe(self, commit: Commit) -> None:
        """Take in what the target has committed."""

    def end_request(self, slot: int, length: int) -> None:
        """The slot's request has ended with `length` tokens. Any committed beyond them were never output."""

    def clear_memory(self) -> None:
        """Forget the requests so far, which were made up for a warm-up. Tensors in a graph must stay."""

    def rank(self, frontier: Frontier) -> Ranking:
        """Score the next token after each node. A round calls it at depth 0, 1, 2 and so on."""
        raise NotImplementedError(f"{type(self).__name__} must define rank or propose")

    def propose(self, tree: Tree) -> Draft:
        """At most `tree.shape.nodes` nodes under each root, no deeper than `tree.depth`."""
        return tree.grow(self.rank)
