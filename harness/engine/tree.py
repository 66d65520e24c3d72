"""The vocabulary of a proposal: a shape decides which nodes to expand, and a drafter ranks their children."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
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


class Ranking(NamedTuple):
    """A drafter's next tokens for a frontier. A width of 1 stands for every node alike."""

    scores: Tensor  # [B, W, C] log-probabilities, -inf for no candidate
    tokens: Tensor | None = None  # the candidates' ids, [C] or [B, W, C]; None for the target's vocabulary


Rank = Callable[[Frontier], Ranking]


class Shape(ABC):
    """Which nodes a round proposes. Counts exclude the root."""

    depth: int
    nodes: int
    width: int  # the most nodes in one frontier
    paths: tuple[Path, ...] | None = None  # None where the nodes depend on the drafter's scores

    @abstractmethod
    def grow(self, tree: "Tree", rank: Rank) -> Draft: ...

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
        scores, ids = rank(Frontier(seen.depth, tokens.clamp(min=0), parents.expand(size, -1), layout, count))
        choose = self.backend.choose_children if self.backend else choose_children.twin
        if self.draw is None:
            return choose(scores, ids, tokens, count)
        draw = Draw(self.draw.temperature, self.keys, self.lengths, seen.depth, self.vocab_size)
        return choose(self.draw.filter(scores.float(), self.backend), ids, tokens, count, draw)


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
