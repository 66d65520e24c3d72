"""EAGLE-2's tree, which follows the drafter's confidence."""

import torch

from harness.engine.shapes.best_paths import BestPaths
from harness.engine.tree import Draft, Level, Rank, Shape, Tree


class RerankedShape(Shape):
    """A node's score is the sum of the log-probabilities along its path."""

    def __init__(self, depth: int, nodes: int, width: int) -> None:
        self.depth, self.width = min(depth, nodes), width
        self.nodes = min(nodes, width + (self.depth - 1) * width**2)
        self._asked = depth, nodes

    def for_independent(self) -> Shape:
        """Expanding a node then costs nothing, so no width need limit the search."""
        return BestPaths(*self._asked)

    def grow(self, tree: Tree, rank: Rank) -> Draft:
        device = tree.roots.device
        frontier = tree.roots[:, None]
        # The frontier's parents, and its places among all candidates.
        above = places = torch.zeros_like(frontier)
        path_scores = torch.zeros_like(frontier, dtype=torch.float32)
        tokens, parents, scores, expanded = [frontier], [places - 1], [path_scores], []
        level, created = Level.root(device), 1
        for depth in range(self.depth):
            children = tree.expand(rank, frontier, above, level, self.width)
            expanded.append(places)
            tokens.append(children.tokens.flatten(1))
            parents.append(places[..., None].expand_as(children.tokens).flatten(1))
            # No child may outscore its parent, or reranking could keep it alone.
            scores.append((path_scores[..., None] + children.scores.clamp(max=0)).flatten(1))
            if depth + 1 < self.depth:
                path_scores, best = scores[-1].topk(self.width)
                frontier, above, places = tokens[-1].gather(1, best), best // self.width, created + best
                level, created = level.below(above), created + tokens[-1].shape[1]

        candidates, order = torch.cat(tokens, 1), torch.cat(expanded, 1)
        count = torch.arange(order.shape[1], device=device).expand_as(order)
        entries = torch.zeros_like(candidates).scatter_(1, order, count)
        # A stable sort breaks ties towards parents, which were created first.
        kept = torch.cat(scores, 1).argsort(descending=True, stable=True)[:, : self.nodes + 1]
        return Draft(candidates, torch.cat(parents, 1), entries=entries).select(kept.sort().values)
