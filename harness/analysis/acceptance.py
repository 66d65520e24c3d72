"""Where acceptance happens: by depth, by context length and by node of the tree."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pandas as pd

from harness.analysis.metrics import REQUEST, round_counts

DRAWN_NODES = 32  # a drawing of a larger tree keeps its most accepted nodes
RARE = 0.01  # a drawing of a dynamic tree leaves out nodes accepted less often


def by_depth(rounds: pd.DataFrame) -> pd.DataFrame:
    rows = []
    for cell, group in rounds.groupby("cell", sort=False):
        proposed, accepted = group["depth"].to_numpy(), group["accepted"].to_numpy()
        whole = ~group["final"].to_numpy()
        for depth in range(1, proposed[whole].max(initial=0) + 1):
            reached = int((whole & (proposed >= depth) & (accepted >= depth - 1)).sum())
            hits = (whole & (accepted >= depth)).sum()
            vllm = (accepted >= depth).sum() / (group["drafted"] > 0).sum()
            rows.append(
                (cell, depth, reached, hits / reached if reached else np.nan, hits / whole.sum(), vllm)
            )
    return pd.DataFrame(
        rows, columns=["cell", "depth", "reached", "conditional", "joint", "vllm_position_rate"]
    )


def by_context(rounds: pd.DataFrame) -> pd.DataFrame:
    """Acceptance in bins of context length that double in width."""
    start = 2 ** np.log2(rounds["context"].clip(lower=1)).astype(int)
    table = (
        round_counts(rounds).drop(columns=REQUEST[1:]).assign(context_from=start, context_to=2 * start - 1)
    )
    table = table.groupby(["cell", "context_from", "context_to"], as_index=False).sum()
    return table.assign(
        acceptance_rate=table["counted_accepted"] / table["counted_depth"],
        accepted_length=table["tokens"] / table["rounds"],
    )


def by_node(summary: pd.DataFrame, rounds: pd.DataFrame) -> pd.DataFrame:
    """How often each node lay on the accepted path. A dynamic tree lists the nodes that ever did."""
    shapes = dict(zip(summary["cell"], summary["tree_paths"], strict=True))
    rows = []
    for cell, group in rounds[~rounds["final"]].groupby("cell", sort=False):
        hits = Counter({tuple(path): 0 for path in shapes[cell] or ()})
        for path, count in Counter(map(tuple, group["path"])).items():
            hits.update({path[:depth]: count for depth in range(1, len(path) + 1)})
        rows += [(cell, list(path), len(path), hits[path] / len(group)) for path in sorted(hits) if path]
    return pd.DataFrame(rows, columns=["cell", "path", "depth", "joint"])


@dataclass(frozen=True)
class PlacedNode:
    """A node on a grid: depth runs to the right, and a first child shares its parent's row."""

    depth: int
    row: int
    parent_row: int
    joint: float


def place_nodes(nodes: pd.DataFrame, dynamic: bool) -> list[PlacedNode]:
    """Lay out one cell's rows of `by_node`, parents first. The root is at depth 0, row 0, and is left out."""
    joint = {tuple(path): share for path, share in zip(nodes["path"], nodes["joint"], strict=True)}
    # A parent is accepted at least as often as its child, so any prefix of this order is a tree.
    ranked = sorted(joint, key=lambda path: (-joint[path], len(path), path))
    kept = [path for path in ranked if not dynamic or joint[path] >= RARE][:DRAWN_NODES]
    rows: dict[tuple[int, ...], int] = {(): 0}
    previous: tuple[int, ...] = ()
    for path in sorted(kept):
        rows[path] = rows[previous] + (path[:-1] != previous)
        previous = path
    return [PlacedNode(len(path), rows[path], rows[path[:-1]], joint[path]) for path in sorted(kept)]
