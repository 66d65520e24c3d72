"""A tree whose nodes are known in advance."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from harness.engine.tree import ABSENT, Draft, Level, Path, Rank, Shape, Tree, ancestry


class _Stage(NamedTuple):
    """The expansion of one depth."""

    level: Level
    picks: Tensor | None  # [W]: the frontier, among the nodes of its depth; None for all of them
    nodes: Tensor  # [W]: the frontier, among all nodes
    parents: Tensor  # [1, W]: in the previous frontier
    fan_out: int
    children: Tensor | None  # the next depth's nodes, among the W * fan_out candidates; None for all


class _Plan(NamedTuple):
    stages: list[_Stage]
    parents: Tensor  # [N]
    entries: Tensor  # [N]
    mask: Tensor  # [1, N, N]
    depths: Tensor  # [1, N]


class FixedShape(Shape):
    paths: tuple[Path, ...]

    def __init__(self, paths: Iterable[Path]) -> None:
        self.paths = tuple(sorted(paths, key=lambda path: (len(path), path)))
        self.nodes = len(self.paths)
        self.depth = len(self.paths[-1]) if self.paths else 0
        self._children: dict[Path, list[Path]] = defaultdict(list)
        for path in self.paths:
            self._children[path[:-1]].append(path)
        self._frontiers = [[p for p in self._children if len(p) == depth] for depth in range(self.depth)]
        self.width = max(map(len, self._frontiers), default=1)
        self._plans: dict[tuple[torch.device, bool], _Plan] = {}

    def label(self, siblings: Path) -> Path:
        path: Path = ()
        for sibling in siblings:
            children = self._children.get(path, [])
            if sibling >= len(children):  # A drafter that proposes its own tree need not follow ours.
                return siblings
            path = children[sibling]
        return path

    def grow(self, tree: Tree, rank: Rank) -> Draft:
        key = (tree.roots.device, tree.draw is not None)
        if key not in self._plans:
            self._plans[key] = self._plan(*key)
        stages, parents, entries, mask, depths = self._plans[key]
        size = len(tree.roots)
        levels = [tree.roots[:, None]]
        q = None
        for stage in stages:
            frontier = _pick(levels[-1], stage.picks)
            children = tree.expand(rank, frontier, stage.parents, stage.level, stage.fan_out)
            levels.append(_pick(children.tokens.flatten(1), stage.children))
            if children.q is not None:
                q = children.q.new_zeros(size, self.nodes + 1, tree.vocab_size) if q is None else q
                q.index_copy_(1, stage.nodes, children.q)
            if tree.threshold and tree.eager and (levels[-1] == ABSENT).all():
                levels.pop()
                break
        sight = mask.expand(size, -1, -1), depths.expand(size, -1)
        draft = Draft(torch.cat(levels, 1), parents.expand(size, -1), q, entries.expand(size, -1), sight)
        return draft.first(draft.tokens.shape[1])

    def _plan(self, device: torch.device, drawn: bool) -> _Plan:
        def tensor(values: Iterable[int]) -> Tensor:
            return torch.tensor(list(values), dtype=torch.long, device=device)

        def subset(places: list[int], size: int) -> Tensor | None:
            return None if places == [*range(size)] else tensor(places)

        node = {path: index for index, path in enumerate(((), *self.paths))}
        stages: list[_Stage] = []
        level, first, size = Level.root(device), 0, 1
        for depth, frontier in enumerate(self._frontiers):
            above = tensor(self._frontiers[depth - 1].index(p[:-1]) if depth else 0 for p in frontier)[None]
            level = level.below(above) if depth else level
            # The rejection rule needs consecutive draws, so a gap in the ranks closes up.
            choices = [
                (row, sibling if drawn else child[-1])
                for row, parent in enumerate(frontier)
                for sibling, child in enumerate(self._children[parent])
            ]
            fan_out = 1 + max(choice for _, choice in choices)
            nodes = tensor(node[path] for path in frontier)
            picks = subset([node[path] - first for path in frontier], size)
            children = subset([row * fan_out + choice for row, choice in choices], len(frontier) * fan_out)
            stages.append(_Stage(level, picks, nodes, above, fan_out, children))
            first, size = first + size, len(choices)
        entry = {path: index for index, path in enumerate(self._children)}
        parents = tensor(node[path[:-1]] if path else -1 for path in node)
        entries = tensor(entry.get(path, 0) for path in node)
        return _Plan(stages, parents, entries, *ancestry(parents[None], self.depth))


def _pick(tokens: Tensor, places: Tensor | None) -> Tensor:
    return tokens if places is None else tokens.index_select(1, places)
