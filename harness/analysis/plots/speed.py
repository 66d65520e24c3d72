"""Plots of speed: by cell, against a swept setting, and by phase of the round."""

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from harness.analysis import labels
from harness.analysis.frames import Frames
from harness.analysis.metrics import BOUNDED, PHASES
from harness.analysis.plots import style
from harness.analysis.tables import number

# Told apart by lightness, and unlike any strategy's colour.
_PHASE_COLOURS = ("#332288", "#b9c4d0", "#882255", "#ddcc77", "#5a5a5a")


def speedup(results: Frames, ax: Axes | None = None) -> Axes:
    """A bar for each cell's decoding and a mark for end to end, with intervals. Hatched if not lossless."""
    cells = results.summary[results.summary["speedup"].notna()]
    ax = style.prepared(ax, "x", len(cells))
    rows = np.arange(len(cells))
    bars = ax.barh(rows, cells["speedup"], 0.68, color=[style.colour(results, s) for s in cells["strategy"]])
    for bar, doubtful in zip(bars, labels.is_lossy(cells) | (cells["lossless"] == "fault"), strict=True):
        if doubtful:
            bar.set(hatch="////", edgecolor="white", linewidth=0)
    value, low, high = (cells[f"end_to_end_speedup{end}"] for end in BOUNDED)
    ax.hlines(rows - 0.17, cells["speedup_low"], cells["speedup_high"], color=style.INK, linewidth=0.9)
    ax.hlines(rows + 0.17, low, high, color=style.INK, linewidth=0.9)
    ax.plot(value, rows + 0.17, "D", color=style.INK, markerfacecolor="white", markersize=3.5)
    ax.axvline(1, color=style.INK, linewidth=0.7, linestyle="--")
    ax.set_xlim(
        style.value_range(np.fmax(cells["speedup"], value), np.fmax(cells["speedup_high"], high), least=1)
    )
    ax.set_xlabel(f"{style.TITLES['speedup']}, with 95% interval")
    style.label_rows(ax, labels.full_labels(cells))
    texts = [
        f"{number(decoding)}x, {number(whole)}x"
        for decoding, whole in zip(cells["speedup"], value, strict=True)
    ]
    _annotate_rows(ax, texts, "decoding (bar),\nend to end (◇)")
    return ax


def against(results: Frames, ax: Axes | None = None, *, x: str = "draft_length", y: str = "speedup") -> Axes:
    """One summary column against another, with a line for each strategy and tree.

    Where a line has several cells at one `x`, all are marked and the line takes the highest.
    """
    cells = series(results, x, y)
    ax = style.prepared(ax, "y")
    lines = cells.drop_duplicates("series")
    for name, look in zip(lines["series"], style.line_styles(results, lines), strict=True):
        own = cells[cells["series"] == name]
        top = own.groupby(x)[y].max()
        ax.plot(top.index, top, label=style.plain(name), **look)
        if len(top) < len(own):
            ax.plot(own[x], own[y], **look)[0].set_linestyle("none")
        if f"{y}_low" in own:
            ax.vlines(
                own[x], own[f"{y}_low"], own[f"{y}_high"], color=look["color"], linewidth=0.8, alpha=0.6
            )
    if y.endswith("speedup"):
        ax.axhline(1, color=style.INK, linewidth=0.7, linestyle="--")
    ax.set_ylim(style.value_range(cells[y], cells.get(f"{y}_high", cells[y]), least=y.endswith("speedup")))
    _tick(ax, cells[x])
    ax.set(xlabel=style.TITLES.get(x, x), ylabel=style.TITLES.get(y, y))
    style.legend(ax)
    return ax


def series(results: Frames, x: str, y: str) -> pd.DataFrame:
    """The speculative cells that have both columns, each with the name of its line."""
    cells = results.summary.dropna(subset=[x, y])
    cells = cells[cells["strategy"] != "baseline"]
    rows = cells.to_dict("records")
    # Along a swept setting a line follows one tree; along the tree's size it follows one kind of tree.
    unsized = {} if x in labels.SETTING else {"draft_length": None, "nodes": None}
    names = [row["label"] if not unsized else labels.label(row | unsized) for row in rows]
    return cells.assign(series=labels.qualified(names, [labels.without(row["setting"], x) for row in rows]))


def time_split(results: Frames, ax: Axes | None = None) -> Axes:
    """The mean round of each cell by phase, and beside it the speed-up that a free drafter would give."""
    cells = results.summary.dropna(subset=["target_share", "round_s"])
    ax = style.prepared(ax, "x", len(cells))
    start = np.zeros(len(cells))
    for phase, colour in zip(PHASES, _PHASE_COLOURS, strict=True):
        width = (1000 * cells["round_s"] * cells[f"{phase}_share"]).fillna(0).to_numpy()
        ax.barh(np.arange(len(cells)), width, 0.68, left=start, color=colour, label=phase)
        start = start + width
    ax.set(xlim=(0, 1.03 * start.max(initial=0) or 1), xlabel="Milliseconds per round")
    style.label_rows(ax, labels.full_labels(cells))
    both = zip(cells["speedup"], cells["free_drafter_speedup"], strict=True)
    _annotate_rows(
        ax, [f"{number(now)}x → {number(free)}x" for now, free in both], "speed-up →\nfree drafter"
    )
    spacing = {"handlelength": 0.9, "handletextpad": 0.4, "columnspacing": 1, "borderaxespad": 0}
    ax.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=len(PHASES), frameon=False, **spacing)
    return ax


def _annotate_rows(ax: Axes, texts: list[str], heading: str = "") -> None:
    for row, text in enumerate(texts):
        place = ("axes fraction", "data")
        ax.annotate(text, (1, row), (6, 0), xycoords=place, textcoords="offset points", va="center")
    if heading:
        ax.annotate(
            heading, (1, 1), (6, 2), xycoords="axes fraction", textcoords="offset points", va="bottom"
        )


def _tick(ax: Axes, values: pd.Series) -> None:
    if values.min() > 0 and values.max() > 12 * values.min():
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(base=2))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(7, integer=bool((values % 1 == 0).all()), min_n_ticks=1))
