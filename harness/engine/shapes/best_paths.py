"""DDTree: the likeliest paths, for a drafter whose scores at a depth are the same under every node."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.engine.tree import ABSENT, Draft, Frontier, Level, Rank, Ranking, Shape, Tree


class BestPaths(Shape):
    """Exactly the best `nodes` paths by the sum of their log-probabilities, in fixed shapes.

    The drafter ranks once for each depth. Each depth's best paths extend the best of the depth above.
    """

    width = 1

    def __init__(self, depth: int, nodes: int) -> None:
        self.depth, self.nodes = min(depth, nodes), nodes
        self._deepest = depth  # Scores must not change with the number of nodes.
        self._pairs: dict[torch.device, Tensor] = {}

    def grow(self, tree: Tree, rank: Rank) -> Draft:
        roots = tree.roots[:, None]
        above, choice = self._pairs_on(roots.device)
        tokens, parents, scores = [roots], [torch.full_like(roots, -1)], [torch.zeros_like(roots).float()]
        for depth, (likelihoods, candidates) in enumerate(self._candidates(tree, rank)):
            if depth == 0:
                best, places = likelihoods, torch.zeros_like(candidates)
            else:
                best, pair = (scores[-1][:, above] + likelihoods[:, choice]).topk(self.nodes)
                candidates, places = (
                    candidates.gather(1, choice[pair]),
                    above[pair] + 1 + (depth - 1) * self.nodes,
                )
            tokens.append(candidates.masked_fill(best == -math.inf, ABSENT))
            parents.append(places)
            scores.append(best)
        # A stable sort breaks ties towards parents, which were created first.
        kept = torch.cat(scores, 1).argsort(descending=True, stable=True)[:, : self.nodes + 1]
        return Draft(torch.cat(tokens, 1), torch.cat(parents, 1)).select(kept.sort().values)

    def _candidates(self, tree: Tree, rank: Rank) -> list[tuple[Tensor, Tensor]]:
        """By depth: the scores and ids [B, nodes] of the best tokens, asked for along a chain."""
        found = []

        def keep(frontier: Frontier) -> Ranking:
            scores, ids = ranking = rank(replace(frontier, children=self.nodes, deepest=self._deepest))
            best, places = scores.topk(min(self.nodes, scores.shape[-1]))
            ids = places if ids is None else ids.expand_as(scores).gather(-1, places)
            # No child may outscore its parent, or it could be kept alone. `expand` reports a NaN.
            best, spare = (
                best[:, 0].float().nan_to_num(-math.inf, 0, -math.inf).clamp(max=0),
                self.nodes - ids.shape[-1],
            )
            found.append((F.pad(best, (0, spare), value=-math.inf), F.pad(ids[:, 0], (0, spare))))
            return ranking

        tokens, level = tree.roots[:, None], Level.root(tree.roots.device)
        parent = torch.zeros_like(tokens[:1])
        for _ in range(self.depth):
            tokens, level = tree.expand(keep, tokens, parent, level, 1).tokens[:, 0], level.below(parent)
        return found

    def _pairs_on(self, device: torch.device) -> Tensor:
        """[2, P]: the ranks of a path and of its next token. (i + 1)(j + 1) pairs are as good as (i, j)."""
        if device not in self._pairs:
            pairs = [(i, j) for i in range(self.nodes) for j in range(self.nodes // (i + 1))]
            self._pairs[device] = torch.tensor(pairs, device=device).T.contiguous()
        return self._pairs[device]
