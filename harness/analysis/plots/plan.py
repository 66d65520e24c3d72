"""Plots of a plan. A ring marks what was measured, and a dot what is only predicted."""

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
    """Each drafter's best speed-up in decoding at each batch size. Below 1, it cannot pay."""
    leaders = _plan(results).leaders
    ax = _lines(results, leaders, "batch_size", ax)
    sizes = sorted(leaders["batch_size"].unique())
    ax.set_xscale("log", base=2)
    ax.set_xticks(sizes, [str(size) for size in sizes])
    ax.minorticks_off()
    return ax


def throughput(results: Frames, ax: Axes | None = None) -> Axes:
    """Tokens per second in all against those of one user, for each drafter's best, measured if it ran."""
    plan, ax = _plan(results), style.prepared(ax, "y")
    x, y = "user_tokens_per_s", "end_to_end_tokens_per_s"
    table = plan.throughput.sort_values(["batch_size", "measured"], ascending=[True, False], kind="stable")
    table = table.drop_duplicates(["drafter", "batch_size"]).dropna(subset=x)
    drafters = table.drop_duplicates("drafter").assign(tree=None)
    marks: dict[bool, dict[str, Any]] = {
        True: {"marker": "o", "markerfacecolor": "white", "markersize": 5, "linestyle": "none"},
        False: {"marker": ".", "markersize": 5, "linestyle": "none"},
    }
    for name, look in zip(drafters["drafter"], style.line_styles(results, drafters), strict=True):
        rows = table[table["drafter"] == name]
        line: dict[str, Any] = look | {"marker": ""}
        ax.plot(rows[x], rows[y], label=style.plain(name), **line)
        for measured, points in rows.groupby("measured"):
            ax.plot(points[x], points[y], color=look["color"], **marks[bool(measured)])
    for measured in sorted(set(table["measured"]), reverse=True):
        ax.plot([], [], color=style.INK, label="measured" if measured else "predicted", **marks[measured])
    for row in plan.by_batch_size.dropna(subset=x).itertuples():
        text = f"batch {row.batch_size}" + (f", K={row.depth}" if row.depth else "")
        place = getattr(row, x), getattr(row, y)
        ax.annotate(text, place, xytext=(4, 4), textcoords="offset points", color=style.INK)
    ax.set(xlabel="Tokens per second for one user", ylabel="Tokens per second in all")
    if len(table):
        ax.set(xlim=(0, 1.3 * table[x].max()), ylim=(0, 1.12 * table[y].max()))
    style.legend(ax)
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
