"""Plots of a plan. Lines are predicted; a point with a bar was measured."""

from typing import Any

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from harness.analysis.frames import Frames
from harness.analysis.plan import Plan
from harness.analysis.plots import style
from harness.errors import UserError


def frontier(results: Frames, ax: Axes | None = None) -> Axes:
    """The best speed-up that each drafter reaches with each number of nodes."""
    ax = _lines(results, _plan(results).frontier, "nodes", ax)
    ax.xaxis.set_major_locator(MaxNLocator(8, integer=True, min_n_ticks=1))
    return ax


def break_even(results: Frames, ax: Axes | None = None) -> Axes:
    """Each drafter's best speed-up at each batch size. Below 1, speculation has stopped paying."""
    leaders = _plan(results).leaders
    ax = _lines(results, leaders, "batch_size", ax)
    sizes = sorted(leaders["batch_size"].unique())
    ax.set_xscale("log", base=2)
    ax.set_xticks(sizes, [str(size) for size in sizes])
    ax.minorticks_off()
    return ax


def _plan(results: Frames) -> Plan:
    if results.plan is None:
        raise UserError("These results hold no plan. Load one output_dir of python -m harness.plan.")
    return results.plan


def _lines(results: Frames, table: pd.DataFrame, x: str, ax: Axes | None) -> Axes:
    ax = style.prepared(ax, "y")
    drafters = table.drop_duplicates("drafter").assign(tree=None)
    for name, look in zip(drafters["drafter"], style.line_styles(results, drafters), strict=True):
        rows = table[table["drafter"] == name].sort_values(x)
        predicted: dict[str, Any] = look | {"marker": ".", "fillstyle": "full"}
        ax.plot(rows[x], rows["predicted"], label=style.plain(f"{name}, predicted"), **predicted)
        if len(ran := rows.dropna(subset="measured")):
            ax.vlines(ran[x], ran["measured_low"], ran["measured_high"], color=look["color"], linewidth=0.9)
            measured: dict[str, Any] = look | {"marker": "o", "linestyle": "none", "fillstyle": "none"}
            ax.plot(ran[x], ran["measured"], label=style.plain(f"{name}, measured"), **measured)
    ax.axhline(1, color=style.INK, linewidth=0.6)
    limits = style.value_range(pd.concat([table["predicted"], table["measured"]]), table["measured_high"], 1)
    ax.set(xlabel=style.TITLES[x], ylabel=style.TITLES["speedup"], ylim=limits)
    style.legend(ax)
    return ax
