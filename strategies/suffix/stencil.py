"""A tree's shape, in the form that the compiled search follows."""

from collections import defaultdict
from itertools import product

import numpy as np

from harness.engine.tree import Path, Shape
from strategies.suffix.trie import BELOW, BESIDE, SKIP


def stencil(shape: Shape) -> np.ndarray:
    """[rows, 3]. Where a shape has no fixed nodes, each may have `width` children."""
    if shape.paths is None:
        rows = [(1, 0, 0)]
        for depth, rank in product(range(1, shape.depth + 1), range(shape.width)):
            below = depth * shape.width + 1 if depth < shape.depth else 0
            rows.append((below, len(rows) + 1 if rank + 1 < shape.width else 0, min(rank, 1)))
        return np.array(rows, np.int64)
    table = np.zeros((shape.nodes + 1, 3), np.int64)
    row = {path: index for index, path in enumerate(((), *shape.paths))}
    children: defaultdict[Path, list[Path]] = defaultdict(list)
    for path in sorted(shape.paths):
        elder = children[path[:-1]][-1:]
        table[(row[elder[0]], BESIDE) if elder else (row[path[:-1]], BELOW)] = row[path]
        table[row[path], SKIP] = path[-1] - (elder[0][-1] if elder else 0)
        children[path[:-1]].append(path)
    return table
