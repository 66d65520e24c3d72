"""A good tree for each depth and number of nodes."""

import heapq
from collections.abc import Mapping

from harness.plan.replay import Path, Replay

TRIED = 8  # the likeliest nodes that are replayed as a tree's next

PathTree = tuple[Path, ...]


def search(replay: Replay, depth: int, max_nodes: int, chains_only: bool = False) -> list[PathTree]:
    """For each depth up to `depth`: its chain, then the best tree found of each larger size.

    Taking the most frequent nodes is optimal if rounds start anywhere. They start after a miss, so that
    tree competes, by exact replay, with the last size's winner plus each of a few likely nodes.
    """
    frequencies = replay.frequencies()
    trees: list[PathTree] = []
    for limit in range(1, min(depth, max_nodes) + 1):
        best = frequent = tuple((0,) * size for size in range(1, limit + 1))
        trees.append(best)
        most = limit if chains_only else max_nodes
        while len(best) < most and (following := _likeliest(best, frequencies, limit)):
            frequent = (*frequent, *_likeliest(frequent, frequencies, limit)[:1])
            rivals = [frequent] * (len(frequent) > len(best)) + [(*best, node) for node in following]
            best = rivals[int(replay.accepted_lengths(rivals).argmax())]
            trees.append(best)
    return [tuple(sorted(tree, key=lambda path: (len(path), path))) for tree in trees]


def _likeliest(tree: PathTree, frequencies: Mapping[Path, int], depth: int) -> list[Path]:
    """Nodes that could join: first children and next siblings.

    A gap in the ranks would mostly fit noise, and the rejection rule would close it.
    """
    children = {(*path, 0) for path in tree if len(path) < depth}
    siblings = {(*path[:-1], path[-1] + 1) for path in tree}
    fringe = (children | siblings).difference(tree)
    return heapq.nsmallest(TRIED, fringe, key=lambda path: (-frequencies.get(path, 0), sum(path), path))
