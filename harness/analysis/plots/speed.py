"""Plots of speed: by cell, against a swept setting, and by phase of the round."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.patches import Patch
from matplotlib.ticker import LogLocator, MaxNLocator, NullLocator, StrMethodFormatter

from harness.analysis import labels
from harness.analysis.frames import Frames
from harness.analysis.metrics import BOUNDED, PHASES
from harness.analysis.plots import style
from harness.analysis.tables import number
from harness.errors import UserError

# Told apart by lightness, and unlike any strategy's colour.
_PHASE_COLOURS = ("#22303f", "#b9c4d0", "#8a5a2b", "#eee0b0", "#707070")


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
    (mark,) = ax.plot(value, rows + 0.17, "D", color=style.INK, markerfacecolor="white", markersize=3)
    ax.axvline(1, color=style.INK, linewidth=0.7, linestyle="--")
    ax.set_xlim(
        style.value_range(np.fmax(cells["speedup"], value), np.fmax(cells["speedup_high"], high), least=1)
    )
    ax.set_xlabel(f"{style.TITLES['speedup']} (95% interval)")
    style.label_rows(ax, style.names(cells))
    _annotate_rows(ax, [f"{number(decoding)}x" for decoding in cells["speedup"]])
    _legend_above(ax, [Patch(color=style.COLOURS["baseline"]), mark], ["decoding", "end to end"])
    return ax


def against(results: Frames, ax: Axes | None = None, *, x: str = "draft_length", y: str = "speedup") -> Axes:
    """One summary column against another, with a line for each strategy and tree.

    Where a line has several cells at one `x`, all are marked and the line takes the highest.
    """
    cells = series(results, x, y)
    ax = style.prepared(ax, "y")
    if worded := cells[x].isna().any() or cells[x].dtype.kind not in "iuf":
        places, words = cells[x].factorize(sort=True, use_na_sentinel=False)
        cells = cells.assign(**{x: places})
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
    if worded:
        _tick_words(ax, words)
    else:
        _tick(ax, cells[x])
    ax.set(xlabel=style.TITLES.get(x, style.plain(x)), ylabel=style.TITLES.get(y, y))
    style.legend(ax)
    return ax


def series(results: Frames, x: str, y: str) -> pd.DataFrame:
    """The speculative cells that have both columns, each with the name of its line."""
    if missing := [column for column in (x, y) if column not in results.summary]:
        raise UserError(f"The summary has no column {missing[0]!r}. It has: {', '.join(results.summary)}.")
    cells = results.summary[results.summary[y].notna() & (results.summary["strategy"] != "baseline")]
    if "series" not in cells:
        hidden = labels.moving_with(x)
        names = [labels.label(row, hidden) for row in cells.to_dict("records")]
        cells = cells.assign(
            series=labels.qualified(names, [labels.without(setting, *hidden) for setting in cells["setting"]])
        )
    # An option that is left unset is a value like any other, on a line that has that option.
    return cells[cells[x].notna().groupby(cells["series"]).transform("any") if "." in x else cells[x].notna()]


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
    style.label_rows(ax, style.names(cells))
    _annotate_rows(ax, [f"{number(free)}x" for free in cells["free_drafter_speedup"]], "if drafts\nwere free")
    _legend_above(ax, *ax.get_legend_handles_labels())
    return ax


def _legend_above(ax: Axes, handles: Sequence[Artist], names: Sequence[str]) -> None:
    spacing: dict[str, Any] = {
        "handlelength": 0.9,
        "handletextpad": 0.4,
        "columnspacing": 1,
        "borderaxespad": 0,
    }
    ax.legend(
        handles, names, loc="lower left", bbox_to_anchor=(0, 1), ncols=len(names), frameon=False, **spacing
    )


def _annotate_rows(ax: Axes, texts: list[str], heading: str = "") -> None:
    for row, text in enumerate(texts):
        place = ("axes fraction", "data")
        ax.annotate(text, (1, row), (3, 0), xycoords=place, textcoords="offset points", va="center")
    if heading:
        ax.annotate(
            heading, (1, 1), (3, 1), xycoords="axes fraction", textcoords="offset points", va="bottom"
        )


def _tick_words(ax: Axes, values: pd.Index) -> None:
    words = ["none" if pd.isna(v) else f"{v:g}" if isinstance(v, float) else str(v) for v in values]
    short = labels.endings(words)  # Many are paths.
    slant: dict[str, Any] = {"rotation": 30, "ha": "right"} if sum(map(len, short.values())) > 20 else {}
    ax.set_xticks(range(len(words)), [style.plain(short[word], 24) for word in words], **slant)
    ax.set_xlim(-0.4, len(words) - 0.6)


def _tick(ax: Axes, values: pd.Series) -> None:
    if values.min() > 0 and values.max() > 12 * values.min():
        ax.set_xscale("log")
        ax.xaxis.set_major_locator(LogLocator(base=2))
        ax.xaxis.set_major_formatter(StrMethodFormatter("{x:g}"))
        ax.xaxis.set_minor_locator(NullLocator())
    else:
        ax.xaxis.set_major_locator(MaxNLocator(5, integer=bool((values % 1 == 0).all()), min_n_ticks=1))
