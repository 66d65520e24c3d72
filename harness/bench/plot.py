"""One figure: decoding rates, the cost of a pass, and the kernels. Whiskers span the samples."""

from collections.abc import Callable

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from harness.bench.kernels import KERNEL

OURS, THEIRS = "#0072B2", "#999999"


def _bars(axes: Axes, rows: pd.DataFrame, ours: pd.Series) -> None:
    whiskers = [rows["median"] - rows["low"], rows["high"] - rows["median"]]
    axes.barh(rows["case"], rows["median"], xerr=whiskers, color=[OURS if flag else THEIRS for flag in ours])
    axes.invert_yaxis()
    axes.tick_params(axis="y", labelsize=8)


def _rates(axes: Axes, rows: pd.DataFrame) -> None:
    # Synthetic drafters have a cost and no rate.
    rated = set(rows[rows["unit"] == "tokens/s"]["case"]) >= set(rows[rows["unit"] == "ms/round"]["case"])
    unit = "tokens/s" if rated else "ms/round"
    rows = rows[rows["unit"] == unit]
    _bars(axes, rows, ~rows["case"].str.startswith("transformers"))
    axes.set_xlabel(unit)


def _passes(axes: Axes, rows: pd.DataFrame) -> None:
    sizes = rows["case"].str.extract(r"context (?P<context>\d+), nodes (?P<nodes>\d+)").dropna().astype(int)
    for context, line in sizes.join(rows).groupby("context"):
        axes.plot(line["nodes"], line["median"], marker="o", label=f"context {context}")
        axes.fill_between(line["nodes"], line["low"], line["high"], alpha=0.2)
    axes.set(xlabel="nodes, with the root", ylabel="ms per pass", ylim=(0, None))
    axes.legend()


def _kernels(axes: Axes, rows: pd.DataFrame) -> None:
    rows = rows.sort_values("case")
    _bars(axes, rows, rows["case"].str.endswith(KERNEL))
    axes.set(xlabel="ms", xscale="log")


PANELS: dict[str, Callable[[Axes, pd.DataFrame], None]] = {
    "decode": _rates,
    "trees": _rates,
    "drafters": _rates,
    "passes": _passes,
    "kernels": _kernels,
}


def plot(measurements: pd.DataFrame, hardware: str) -> Figure:
    drawn = measurements[measurements["section"].isin(list(PANELS))]
    groups = list(drawn.groupby(["section", "model"], sort=False))
    height = max(1, -(-len(groups) // 2))
    figure = Figure(figsize=(13, 4.2 * height), layout="constrained")
    figure.suptitle(hardware, parse_math=False)
    for index, ((section, model), rows) in enumerate(groups):
        axes = figure.add_subplot(height, 2, index + 1)
        axes.set_title(f"{section}: {model}", parse_math=False)
        PANELS[str(section)](axes, rows)
    return figure
