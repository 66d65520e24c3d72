"""From replayed acceptance and costs to a predicted speed-up."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from harness.plan.costs import Costs
from harness.plan.ranks import UNRANKED, RankedTurn, contexts
from harness.plan.replay import Replay
from harness.plan.search import PathTree


@dataclass(frozen=True)
class Prediction:
    accepted_length: float
    speedup: float | None  # None where the costs do not reach


class Predictor:
    """For one drafter, on some of the prompts. A batch is taken to be full."""

    def __init__(self, turns: Sequence[RankedTurn], costs: Costs, step: str) -> None:
        self._replay, self._padded = Replay(turns), costs.padded
        context = float(contexts(turns).mean())
        self._verify = cache(lambda size, nodes: costs.verify(size, context, nodes))
        self._draft = cache(lambda size, depth, nodes: costs.draft(step, size, context, depth, nodes))

    def __call__(self, tree: PathTree, batch_sizes: Sequence[int], trimmed: bool) -> list[Prediction]:
        """With `trimmed`, the target is spared the nodes that the drafter has nothing for."""
        roots = self._replay.roots(tree)
        length = self._replay.tokens / len(roots)
        drafted = self._drafted(tree, roots) if trimmed else np.array([len(tree)])
        sizes, counts = np.unique(drafted, return_counts=True)
        predictions = []
        for batch_size in batch_sizes:
            largest_of = batch_size if self._padded else 1
            shares = np.diff((counts.cumsum() / counts.sum()) ** largest_of, prepend=0)
            verify = sum(share * self._verify(batch_size, n) for share, n in zip(shares, sizes, strict=True))
            round_ms = verify + self._draft(batch_size, len(tree[-1]), len(tree))
            speedup = float(length * self._verify(batch_size, 0) / round_ms)
            known = math.isfinite(speedup + self._verify(batch_size, len(tree)))
            predictions.append(Prediction(length, speedup if known else None))
        return predictions

    def _drafted(self, tree: PathTree, roots: np.ndarray) -> np.ndarray:
        """The nodes of each round. Depth 1 is known; a deeper node is there as often as on record."""
        ranks, offered = self._replay.ranks, self._replay.offered
        deeper = offered[:, 1:][ranks[:, :-1] != UNRANKED]
        present = cache(lambda rank: float((deeper > rank).mean()) if deeper.size else 1.0)
        under = np.zeros(2 + max(path[0] for path in tree))
        for first, *rest in tree:
            under[first + 1] += math.prod(map(present, rest))
        return under.cumsum()[np.minimum(offered[roots, 0], len(under) - 1)].round(1)
