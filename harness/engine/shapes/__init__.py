"""The six tree shapes. `depth` is the config's `draft_length`, and may be unset."""

import heapq
import itertools
import json
from collections.abc import Sequence
from typing import Any

from harness.engine.shapes.adaptive import AdaptiveShape
from harness.engine.shapes.fixed import FixedShape
from harness.engine.shapes.reranked import RerankedShape
from harness.engine.tree import Path, Shape
from harness.errors import IncompatibleError, UserError
from harness.sources import local_path

DEFAULT_DEPTH = 4
DEFAULT_WIDTH = 4
MAX_NODES = 1024
MAX_WIDTH = 64
MAX_EXPANDED = 4096  # the nodes that a dynamic tree runs through its drafter, to keep the best
MAX_FILE_MIB = 16  # several times what the longest paths take


def chain(depth: int | None = None) -> Shape:
    return kary(depth, 1)


def adaptive(depth: int | None = None, threshold: float = 0.5) -> Shape:
    """A chain that stops before the first depth whose confidence is below `threshold`."""
    if type(threshold) not in (int, float) or not 0 <= threshold <= 1:
        raise UserError(f"tree.threshold={threshold} is out of range. Use a probability, from 0 to 1.")
    return AdaptiveShape(_depth(depth), threshold)


def kary(depth: int | None = None, width: int = 2) -> Shape:
    """The complete tree."""
    depth, width = _depth(depth), _count("tree.width", width, MAX_NODES)
    if any(total > MAX_NODES for total in itertools.accumulate(width**d for d in range(1, depth + 1))):
        raise IncompatibleError(
            f"A complete tree of width {width} and depth {depth} has more than {MAX_NODES} nodes, the limit. "
            "Lower tree.width or draft_length, or use tree=sparse."
        )
    return FixedShape(p for d in range(1, depth + 1) for p in itertools.product(range(width), repeat=d))


def sparse(depth: int | None = None, nodes: int = 15) -> Shape:
    """The best chain, then the likeliest other nodes if rank r is right with probability 0.6 / (r + 1)^2.

    The prior is a generic one, fitted to no drafter. The chain makes the tree reach `depth`.
    """
    depth, nodes = _depth(depth), _count("tree.nodes", nodes, MAX_NODES)
    kept = {(0,) * d for d in range(1, min(depth, nodes) + 1)}
    candidates: list[tuple[float, Path]] = [(-0.6, (0,))]
    while len(kept) < nodes:
        cost, path = heapq.heappop(candidates)
        kept.add(path)
        rank = path[-1]
        heapq.heappush(candidates, (cost * ((rank + 1) / (rank + 2)) ** 2, (*path[:-1], rank + 1)))
        if len(path) < depth:
            heapq.heappush(candidates, (cost * 0.6, (*path, 0)))
    return FixedShape(kept)


def paths(
    depth: int | None = None, paths: Sequence[Sequence[int]] | None = None, file: str | None = None
) -> Shape:
    """A tree in Medusa's notation, given directly or as a JSON file: a list, or an object with `paths`."""
    if (paths is None) == (file is None):
        raise UserError("tree=paths needs exactly one of tree.paths=[[0],[0,0],[1]] and tree.file=FILE.")
    nodes = _checked(paths if file is None else _read_paths(file))
    return FixedShape(path for path in nodes if depth is None or len(path) <= _depth(depth))


def dynamic(depth: int | None = None, nodes: int = 15, width: int = DEFAULT_WIDTH) -> Shape:
    """EAGLE-2's tree: expand the `width` likeliest nodes of each depth, then keep the likeliest `nodes`."""
    nodes = _count("tree.nodes", nodes, MAX_NODES)
    depth = min(DEFAULT_DEPTH, nodes) if depth is None else _depth(depth)
    shape = RerankedShape(depth, nodes, _count("tree.width", width, MAX_WIDTH))
    if shape.depth * width > MAX_EXPANDED:
        raise IncompatibleError(
            f"A dynamic tree of width {width} and depth {shape.depth} expands {shape.depth * width} nodes, "
            f"and the limit is {MAX_EXPANDED}. Lower tree.width or draft_length."
        )
    return shape


def _depth(depth: int | None) -> int:
    return DEFAULT_DEPTH if depth is None else _count("draft_length", depth, MAX_NODES)


def _count(key: str, value: int, limit: int) -> int:
    if type(value) is not int or not 1 <= value <= limit:
        raise UserError(f"{key}={value} is out of range. Use a whole number from 1 to the limit of {limit}.")
    return value


def _read_paths(file: str) -> Any:
    try:
        with local_path(file).open("rb") as stream:
            text = stream.read(MAX_FILE_MIB * 2**20)
            if stream.read(1):
                raise ValueError(f"it is larger than the limit of {MAX_FILE_MIB} MiB")
        content = json.loads(text)
    except (OSError, ValueError, RecursionError) as error:
        raise UserError(
            f"Can't read tree.file={file}: {error}. Give a JSON file like [[0], [0, 0], [1]]."
        ) from error
    return content.get("paths") if isinstance(content, dict) else content


def _checked(paths: Any) -> set[Path]:
    def is_path(path: Any) -> bool:
        ranks = path if isinstance(path, Sequence) else ()
        return len(ranks) > 0 and all(type(rank) is int and 0 <= rank < MAX_NODES for rank in ranks)

    if not isinstance(paths, Sequence) or not paths or not all(map(is_path, paths)):
        raise UserError(f"A tree's paths are lists of ranks from 0 to {MAX_NODES - 1}, like [[0],[0,0],[1]].")
    nodes = {tuple(path) for path in paths}
    if len(nodes) > MAX_NODES:
        raise UserError(f"The tree has {len(nodes)} nodes, and the limit is {MAX_NODES}. Remove some paths.")
    if (depth := max(map(len, nodes))) > MAX_NODES:
        raise UserError(f"A path has depth {depth}, and the limit is {MAX_NODES}. Shorten it.")
    for path in sorted(nodes):
        if len(path) > 1 and path[:-1] not in nodes:
            raise UserError(f"The path {list(path)} lacks its parent. Add {list(path[:-1])} to the tree.")
    return nodes
