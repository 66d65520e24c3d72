"""Plots of acceptance: by depth, category and context length, and on the tree itself."""

from collections.abc import Iterator
from typing import Any, Literal

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import to_rgba
from matplotlib.ticker import MaxNLocator

from harness.analysis.acceptance import place_nodes
from harness.analysis.frames import Frames
from harness.analysis.plots import style
from harness.analysis.ranking import ordered
from harness.errors import UserError

MOST_CATEGORIES = 16
BAR_CONVERSATIONS = 3  # an interval from two spans the whole axis


def acceptance_by_depth(
    results: Frames, ax: Axes | None = None, *, kind: Literal["conditional", "joint"] = "conditional"
) -> Axes:
    """How often a token is accepted at each depth: given that the depth was reached, or out of all rounds."""
    ax = style.prepared(ax, "y")
    for rows, look in _by_cell(results, results.depths, kind):
        ax.plot(rows["depth"], rows[kind], clip_on=False, **look)
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    title = {"conditional": "Accepted, if reached", "joint": "Accepted, of all rounds"}[kind]
    ax.set(xlabel="Depth", ylabel=title, ylim=(0, 1))
    style.legend(ax)
    return ax


def acceptance_by_category(
    results: Frames, ax: Axes | None = None, *, metric: str = "acceptance_rate"
) -> Axes:
    """A metric with its 95% interval in each category; of very many, in those with most conversations."""
    sizes = results.categories.groupby("category")["conversations"].max()
    names = sorted(sizes.nlargest(MOST_CATEGORIES).index)
    table = results.categories[results.categories["category"].isin(names)]
    barred = table["conversations"] >= BAR_CONVERSATIONS
    table = table.assign(low=table[f"{metric}_low"].where(barred), high=table[f"{metric}_high"].where(barred))
    lines = list(_by_cell(results, table, metric))
    ax = style.prepared(ax, "x", category_rows(len(names), len(lines)))
    for index, (rows, look) in enumerate(lines):
        height = rows["category"].map(names.index) + 0.8 * ((index + 0.5) / len(lines) - 0.5)
        ax.hlines(height, rows["low"], rows["high"], color=look["color"], linewidth=0.9)
        ax.plot(rows[metric], height, clip_on=False, **look)[0].set_linestyle("none")
    for row in range(1, len(names)):
        ax.axhline(row - 0.5, color=style.GRID, linewidth=0.6)
    style.label_rows(ax, [f"{name} (n={sizes[name]})" for name in names], most=38)
    limits = (0, 1) if metric == "acceptance_rate" else style.value_range(table[metric], table["high"])
    ax.set(xlim=limits, xlabel=style.TITLES[metric] + (" (95% interval)" if barred.any() else ""))
    if len(names) < len(sizes):
        ax.set_ylabel(f"{len(names)} largest of {len(sizes)}")
    style.legend(ax)
    return ax


def category_rows(categories: int, cells: int) -> float:
    """The height that `acceptance_by_category` needs, in lines of text."""
    return min(categories, MOST_CATEGORIES) * max(1.2, 0.45 * cells)


def acceptance_by_context(
    results: Frames, ax: Axes | None = None, *, metric: str = "acceptance_rate"
) -> Axes:
    """A metric against the number of tokens before the round, in bins that double in width."""
    ax = style.prepared(ax, "y")
    starts = sorted(results.contexts["context_from"].unique())
    for rows, look in _by_cell(results, results.contexts, metric):
        ax.plot(rows["context_from"].map(starts.index), rows[metric], clip_on=False, **look)
    names = [f"{start}-{2 * start - 1}" for start in starts]
    ax.set_xticks(range(len(starts)), names, rotation=35, ha="right", rotation_mode="anchor")
    ax.set(xlabel="Context length (tokens)", ylabel=style.TITLES[metric])
    ax.set_ylim(0, 1 if metric == "acceptance_rate" else None)
    style.legend(ax)
    return ax


def acceptance_by_requests_seen(
    results: Frames, ax: Axes | None = None, *, metric: str = "accepted_length"
) -> Axes:
    """A metric along the run. A drafter without memory shows how much of the change the prompts make."""
    ax = style.prepared(ax, "y")
    ends = results.seen.groupby("seen_from")["seen_to"].max()
    for rows, look in _by_cell(results, results.seen, metric):
        ax.plot(rows["seen_from"].map(ends.index.get_loc), rows[metric], clip_on=False, **look)
    names = [f"{start}-{end}" if end > start else str(start) for start, end in ends.items()]
    ax.set_xticks(range(len(ends)), names, rotation=45, ha="right", rotation_mode="anchor")
    ax.set(xlabel="Requests seen before", ylabel=style.TITLES[metric])
    ax.set_ylim(0, 1 if metric == "acceptance_rate" else None)
    style.legend(ax)
    return ax


def tree(results: Frames, ax: Axes | None = None, *, cell: str | None = None) -> Axes:
    """A cell's tree, with the share of rounds that accepted each node. By default the fastest cell's."""
    cells = results.summary[results.summary["cell"].isin(results.nodes["cell"])]
    chosen = ordered(cells) if cell is None else cells[cells["cell"] == cell]
    if chosen.empty:
        raise UserError(
            f"There is no such tree to draw. Cells that have one: {', '.join(cells['cell']) or 'none'}."
        )
    row = chosen.iloc[0]
    nodes = place_nodes(results.nodes[results.nodes["cell"] == row["cell"]], row["tree_paths"] is None)
    height, depth = (
        max((node.row for node in nodes), default=0),
        max((node.depth for node in nodes), default=1),
    )
    ax = style.prepared(ax, None, 1.2 * height)
    colour = style.colour(results, row["strategy"])
    centred: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": "small"}
    ax.text(0, 0, "root", bbox={"boxstyle": "round", "facecolor": "white", "edgecolor": style.INK}, **centred)
    for node in nodes:
        across = [node.depth - 1, node.depth - 0.5, node.depth - 0.5, node.depth]
        ax.plot(across, [node.parent_row] * 2 + [node.row] * 2, color="#aaaaaa", linewidth=0.8)
        tint = [1 - 0.6 * node.joint * (1 - channel) for channel in to_rgba(colour)]
        box = {"boxstyle": "round", "facecolor": tint, "edgecolor": colour}
        ax.text(node.depth, node.row, f"{node.joint:.0%}", bbox=box, **centred)
    ax.spines["left"].set_visible(False)
    ax.set(xlim=(-0.5, depth + 0.5), ylim=(height + 0.7, -0.7), xticks=range(1, depth + 1), yticks=[])
    ax.set(xlabel="Depth", title=style.plain(row["label"]))
    return ax


def _by_cell(
    results: Frames, table: pd.DataFrame, column: str
) -> Iterator[tuple[pd.DataFrame, dict[str, Any]]]:
    """Each speculative cell's rows of a table, with its label and line style."""
    table = table[table[column].notna() & (table["strategy"] != "baseline")]
    cells = results.summary[results.summary["cell"].isin(table["cell"])]
    for cell, label, look in zip(
        cells["cell"], style.names(cells), style.line_styles(results, cells), strict=True
    ):
        yield table[table["cell"] == cell], look | {"label": style.plain(label)}
