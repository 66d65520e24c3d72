"""What all plots share: one colour per strategy, one marker per tree, and labels that stay text."""

from collections.abc import Sequence
from typing import Any

import pandas as pd
from matplotlib.axes import Axes

from harness.analysis.frames import Frames
from harness.analysis.labels import full_labels
from harness.analysis.tables import one_line

# Okabe and Ito's palette, which readers with any common colour blindness can tell apart.
COLOURS = {
    "baseline": "#8c8c8c",
    "draft": "#0072b2",
    "ngram": "#e69f00",
    "medusa": "#cc79a7",
    "eagle3": "#009e73",
    "suffix": "#d55e00",
    "mtp": "#56b4e9",
    # From Paul Tol's muted palette, made for the same readers.
    "eagle": "#999933",
    "dflash": "#332288",
    "dspark": "#882255",
}
SPARE_COLOURS = ("#000000", "#44aa99", "#aa4499", "#ddcc77")
MARKERS = {"chain": "o", "kary": "s", "sparse": "^", "paths": "v", "dynamic": "D", "adaptive": "X"}
DASHES = ("-", "--", ":", "-.")
FILLS = ("full", "none", "left", "top", "right")
INK, GRID = "#333333", "#e3e3e3"
TITLES = {
    "speedup": "Speed-up",
    "end_to_end_speedup": "End-to-end speed-up",
    "free_drafter_speedup": "Speed-up with a free drafter",
    "accepted_length": "Accepted length",
    "acceptance_rate": "Acceptance rate",
    "tokens_per_s": "Tokens per second",
    "draft_length": "Draft length",
    "nodes": "Nodes in the tree",
    "batch_size": "Batch size",
    "temperature": "Temperature",
}


def colour(results: Frames, strategy: str) -> str:
    plug_ins = [name for name in results.strategies if name not in COLOURS]
    return COLOURS.get(strategy) or SPARE_COLOURS[plug_ins.index(strategy) % len(SPARE_COLOURS)]


def names(cells: pd.DataFrame) -> list[str]:
    """What to call each cell. A figure of several panels settles that for all of them, as `series`."""
    return list(cells["series"]) if "series" in cells else full_labels(cells)


def line_styles(results: Frames, cells: pd.DataFrame) -> list[dict[str, Any]]:
    """A style for each row. Rows of one strategy share a colour, so they differ in dashes and marker fill."""
    styles = []
    dashes = cells["dash"] if "dash" in cells else cells.groupby("strategy").cumcount()
    for cell, index in zip(cells.itertuples(), dashes, strict=True):
        styles.append(
            {
                "color": colour(results, cell.strategy),
                "marker": MARKERS.get(cell.tree, "P"),
                "linestyle": DASHES[index % len(DASHES)],
                "fillstyle": FILLS[index % len(FILLS)],
                "markersize": 4,
                "linewidth": 1.3,
            }
        )
    return styles


def plain(text: str, most: int = 80) -> str:
    """Text that Matplotlib will not read as mathematics, shortened in the middle if it is long."""
    text = one_line(text)
    if len(text) > most:
        text = f"{text[: most // 2]}…{text[1 - most // 2 :]}"
    return text.replace("$", r"\$")


def prepared(ax: Axes | None, grid: str | None, rows: float = 0) -> Axes:
    """The given Axes, or new ones tall enough for `rows` of labels, in the common look."""
    if ax is None:
        from matplotlib import pyplot  # only here: importing it makes Matplotlib choose a backend

        ax = pyplot.subplots(figsize=(5.5, max(3.2, 1 + 0.24 * rows)))[1]
    ax.spines[["top", "right"]].set_visible(False)
    ax.set_axisbelow(True)
    if grid:
        (ax.xaxis if grid == "x" else ax.yaxis).grid(True, color=GRID, linewidth=0.6)
    return ax


def label_rows(ax: Axes, labels: Sequence[str], most: int = 80) -> None:
    ax.set_yticks(range(len(labels)), [plain(label, most) for label in labels])
    ax.set_ylim(max(len(labels), 1) - 0.4, -0.6)
    ax.tick_params(axis="y", length=0)


def legend(ax: Axes) -> None:
    """Beside the plot, where it can hide nothing."""
    if ax.get_legend_handles_labels()[0]:
        ax.legend(
            loc="upper left", bbox_to_anchor=(1.02, 1), borderaxespad=0, frameon=False, handlelength=2.6
        )


def value_range(values: pd.Series, highs: pd.Series, least: float = 0) -> tuple[float, float]:
    """From 0 to the top interval, unless an interval from very few conversations would flatten the rest."""
    top = pd.Series([least, values.max(), highs.clip(upper=1.6 * values.max()).max()]).max()
    return 0, 1.05 * top or 1
