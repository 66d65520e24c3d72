"""The vocabulary of a proposal: a shape decides which nodes to expand, and a drafter ranks their children."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.engine.sampling import Sampling
from spec_kernels import Backend, Layout, choose_children
from spec_kernels.choose_children import Children, Draw
from spec_kernels.verdict import ABSENT

Path = tuple[int, ...]
"""A node in Medusa's notation: the rank of each choice from the root down."""


@dataclass(frozen=True)
class Draft:
    """A proposed tree for each request. Node 0 is the root, and a parent precedes its children."""

    tokens: Tensor  # [B, N]
    parents: Tensor  # [B, N], -1 for the root
    q: Tensor | None = None  # [B, N, V]: what each node's children were drawn from, if they were drawn
    entries: Tensor | None = None  # [B, N]: each expanded node's place in the order of expansion
    sight: tuple[Tensor, Tensor] | None = None  # the `ancestry` of `parents`, where it is known in advance
    confidence: Tensor | None = None  # [B, N]: as `Ranking.confidence`, from a drafter that doesn't rank
    finite: Tensor | None = None  # [B]: set by the round, to whether the drafter's numbers were

    @classmethod
    def chain(cls, roots: Tensor, block: Tensor) -> "Draft":
        """Roots [B], each followed by its row of `block` [B, K]."""
        tokens = torch.cat([roots[:, None], block], 1)
        return cls(tokens, torch.arange(-1, block.shape[1], device=roots.device).expand_as(tokens))

    def padded(self, size: int) -> "Draft":
        """With absent nodes up to `size` in all."""
        spare = size - self.tokens.shape[1]
        return Draft(
            F.pad(self.tokens, (0, spare), value=ABSENT),
            F.pad(self.parents, (0, spare)),
            None if self.q is None else F.pad(self.q, (0, 0, 0, spare)),
            None if self.entries is None else F.pad(self.entries, (0, spare)),
        )

    def first(self, size: int) -> "Draft":
        """Only the first `size` nodes."""
        if size == self.parents.shape[1]:
            return self

        def cut(values: Tensor) -> Tensor:
            return values[:, :size].contiguous()

        q, entries, confidence = (
            None if values is None else cut(values) for values in (self.q, self.entries, self.confidence)
        )
        sight = self.sight and (cut(self.sight[0][..., :size]), cut(self.sight[1]))
        return Draft(cut(self.tokens), cut(self.parents), q, entries, sight, confidence)

    def trimmed(self) -> "Draft":
        """Without the absent nodes, as far as the batch allows. Reads the device."""
        absent = self.tokens == ABSENT
        size = int((~absent).sum(1).max())
        if size == absent.shape[1] or self.q is not None:
            return self
        return self.select(absent.to(torch.uint8).argsort(stable=True)[:, :size])

    def select(self, nodes: Tensor) -> "Draft":
        """The subtree of `nodes` [B, M], which start with the root and include their own parents."""
        places = torch.arange(nodes.shape[1], device=nodes.device).expand_as(nodes)
        renumbered = torch.zeros_like(self.tokens).scatter_(1, nodes, places)
        parents = renumbered.gather(1, self.parents.gather(1, nodes)[:, 1:])
        entries = None if self.entries is None else self.entries.gather(1, nodes)
        return Draft(self.tokens.gather(1, nodes), F.pad(parents, (1, 0), value=-1), entries=entries)


@dataclass(frozen=True)
class Frontier:
    """The W nodes of one depth that the shape wants children for. At depth 0 it is the root."""

    depth: int
    tokens: Tensor  # [B, W]
    parents: Tensor  # [B, W]: indices into the previous frontier
    layout: Layout  # for a drafter with a cache: the root is entry 0, and each frontier follows the last
    children: int | None = None  # the most that the shape takes for a node, so that a drafter may stop there
    rated: bool = False  # whether the shape reads `Ranking.confidence`
    deepest: int | None = None  # the depth that was asked of the whole tree, where there is one


class _Candidates(NamedTuple):
    scores: Tensor  # [B, W, C] log-probabilities, -inf for no candidate
    tokens: Tensor | None = None  # the candidates' ids, [C] or [B, W, C]; None for the target's vocabulary


class Ranking(_Candidates):
    """A drafter's next tokens for a frontier, as a pair. A width of 1 stands for every node alike."""

    confidence: Tensor | None = None
    """[B, W]: the drafter's own estimate that a node's child is accepted, whichever token that will be."""

    def __new__(
        cls, scores: Tensor, tokens: Tensor | None = None, confidence: Tensor | None = None
    ) -> "Ranking":
        ranking = super().__new__(cls, scores, tokens)
        ranking.confidence = confidence
        return ranking


Rank = Callable[[Frontier], Ranking]


class Shape(ABC):
    """Which nodes a round proposes. Counts exclude the root."""

    depth: int
    nodes: int
    width: int  # the most nodes in one frontier
    paths: tuple[Path, ...] | None = None  # None where the nodes depend on the drafter's scores

    @property
    def drawable(self) -> bool:
        """Whether a node is kept whatever its own token is, which the rejection rule needs."""
        return self.paths is not None

    @abstractmethod
    def grow(self, tree: "Tree", rank: Rank) -> Draft: ...

    def fill(self, tree: "Tree", propose: Callable[["Tree"], Draft]) -> Draft:
        """Have the drafter propose this shape."""
        return propose(tree)

    def for_independent(self) -> "Shape":
        """What this shape becomes where a depth's scores are the same under every node."""
        return self

    def label(self, siblings: Path) -> Path:
        """The ranks of the node that is reached by taking these siblings."""
        return siblings


@dataclass(frozen=True)
class Tree:
    """What a round asks of the drafter: a tree of this shape under each live request's root."""

    shape: Shape
    slots: Tensor  # [B]
    lengths: Tensor  # [B]: the position of the root, which is the last token emitted
    roots: Tensor  # [B]
    keys: Tensor  # [B], for `spec_kernels.noise`
    bound: int  # at least every length
    vocab_size: int
    draw: Sampling | None  # set under the rejection rule, whose children are drawn and not ranked
    backend: Backend | None = None  # None for the twins
    eager: bool = False  # whether the host may read the device to stop early, which a CUDA graph forbids
    threshold: float = 0.0  # a node whose confidence is below it gets no children
    notes: set[str] = field(default_factory=set)  # caveats, for the cell to record
    scores: list[Tensor] = field(default_factory=list)  # what `expand` has seen, each [B, ...]

    @property
    def depth(self) -> int:
        return self.shape.depth

    def grow(self, rank: Rank) -> Draft:
        return self.shape.grow(self, rank)

    def expand(self, rank: Rank, tokens: Tensor, parents: Tensor, seen: "Level", count: int) -> Children:
        """`count` children for each node of a frontier."""
        size = len(self.slots)
        layout = Layout(
            self.slots, self.lengths, seen.mask.expand(size, -1, -1), seen.depths.expand(size, -1), self.bound
        )
        nodes = (seen.depth, tokens.clamp(min=0), parents.expand(size, -1), layout, count)
        ranking = rank(Frontier(*nodes, rated=self.threshold > 0, deepest=self.depth))
        (scores, ids), draw = ranking, None
        if self.draw is not None:
            draw = Draw(self.draw.temperature, self.keys, self.lengths, seen.depth, self.vocab_size)
            scores = self.draw.filter(scores.float(), self.backend)
        choose = self.backend.choose_children if self.backend else choose_children.twin
        children = choose(scores, ids, tokens, count, draw)
        self.scores.append(children.scores)
        if not self.threshold:
            return children
        unsure = (self._confidence(ranking, tokens) < self.threshold)[..., None]
        return children._replace(tokens=children.tokens.masked_fill(unsure, ABSENT))

    def finite(self, draft: Draft) -> Tensor | None:
        """[B]: whether no number behind `draft` was NaN or +inf. None if there was no number."""
        seen = self.scores or ([] if draft.q is None else [draft.q])
        rows = [each.flatten(1) for each in (*seen, draft.confidence) if each is not None]
        rows = [row for row in rows if len(row) == len(self.slots)]  # A drafter may grow trees of its own.
        return torch.cat(rows, 1).amax(1) < math.inf if rows else None

    def _confidence(self, ranking: Ranking, tokens: Tensor) -> Tensor:
        """[B, W or 1]: the drafter's own, or else its greatest probability, before any temperature."""
        if (own := getattr(ranking, "confidence", None)) is not None:  # A plain pair will do for a ranking.
            self.scores.append(torch.where(tokens == ABSENT, 0.0, own))
            return own
        scores = ranking[0].float()
        # Scores may leave some probability unclaimed. Those that claim too much are logits.
        return scores.amax(-1).exp().fmin(scores.softmax(-1).amax(-1))


class Level(NamedTuple):
    """What a frontier's nodes see of the T nodes expanded so far, themselves included."""

    depth: int
    mask: Tensor  # [B or 1, W, T]
    depths: Tensor  # [B or 1, T]

    @classmethod
    def root(cls, device: torch.device) -> "Level":
        seen = torch.ones(1, 1, 1, dtype=torch.bool, device=device)
        return cls(0, seen, torch.zeros(1, 1, dtype=torch.long, device=device))

    def below(self, parents: Tensor) -> "Level":
        """The next frontier, whose nodes hang from `parents` [B or 1, W] of this one."""
        size, width = parents.shape
        inherited = self.mask.expand(size, -1, -1).take_along_dim(parents[..., None], 1)
        own = torch.eye(width, dtype=torch.bool, device=parents.device).expand(size, -1, -1)
        depths = F.pad(self.depths, (0, width), value=self.depth + 1)
        return Level(self.depth + 1, torch.cat([inherited, own], 2), depths)


def ancestry(parents: Tensor, depth: int | None = None) -> tuple[Tensor, Tensor]:
    """For parents [B, N]: whether column j is row i or its ancestor [B, N, N], and each node's depth."""
    size, nodes = parents.shape
    chain = [torch.arange(nodes, device=parents.device).expand(size, -1)]
    up = parents.clamp(min=0)
    for _ in range(nodes - 1 if depth is None else min(depth, nodes - 1)):
        chain.append(up.gather(1, chain[-1]))
    mask = torch.zeros(size, nodes, nodes, dtype=torch.bool, device=parents.device)
    mask.scatter_(2, torch.stack(chain, 2), True)
    return mask, mask.sum(2) - 1
