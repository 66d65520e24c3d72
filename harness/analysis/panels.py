"""A figure's layout: a panel for each setting and one legend, as wide as a paper's column or its page."""

import math
import textwrap
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

from harness.analysis import display, labels
from harness.analysis.frames import Frames
from harness.analysis.plots import style

COLUMN, PAGE, LABEL_INCHES = 3.3, 6.9, 1.2  # wide
PLOT_INCHES, ROW_INCHES, AXIS_INCHES = 1.35, 0.15, 0.55  # high: a line plot, a labelled row, and an axis
CHARACTERS_AN_INCH = 17
MOST_LINES, MOST_ROWS = 6, 24  # in a panel
Plot = Callable[[Frames, Axes], Axes]


@dataclass(frozen=True)
class Panels:
    parts: dict[str, Frames]  # by title
    shared: str  # what all of their cells have in common

    @classmethod
    def of(
        cls, results: Frames, cells: pd.DataFrame, hidden: Collection[str] = (), rows: bool = False
    ) -> Self:
        """Crowded panels are split: lines by the kind of tree, and `rows` by strategy."""
        settings = [labels.without(setting, "runner", *hidden) for setting in cells["setting"]]
        titles = pd.Series(display.short_settings(settings), cells.index)
        names, shared = display.short_labels(cells, hidden)
        if pd.Series(names, cells.index).groupby(titles).nunique().max() > (
            MOST_ROWS if rows else MOST_LINES
        ):
            if rows:
                cells = cells[cells["strategy"] != "baseline"]
                split = cells["strategy"].replace(labels.STRATEGY_NAMES)
            else:
                split, hidden = cells["tree"], {*hidden, "tree"}
            titles = (titles[cells.index] + ", " + split).str.removeprefix(", ")
            names, shared = display.short_labels(cells, hidden)
            if rows:
                names = [name.removeprefix(f"{own} ") for name, own in zip(names, split, strict=True)]
        cells = cells.assign(series=names)
        # A strategy's commonest line is the solid one.
        by_strategy = cells.groupby("strategy")["series"]
        dashes = by_strategy.transform(lambda own: own.value_counts().index.get_indexer(own))
        cells = cells.assign(dash=dashes.astype(int))
        parts = {
            title: replace(results.select(cell=own["cell"]), summary=own)
            for title, own in cells.groupby(titles, sort=False)
        }
        one = cells["dataset_label"].nunique() == 1
        dataset = display.dataset_name(cells["dataset_label"].iloc[0]) if one else ""
        return cls(parts, ", ".join(filter(None, [display.common_setting(cells), dataset, shared])))

    def lines(self, plot: Plot) -> Figure:
        """Side by side, on one scale."""
        count = len(self.parts)
        across = count if count <= 4 else min((4, 3), key=lambda n: (-count % n, -n)) if count % 5 else 5
        heights = [PLOT_INCHES * (1.3 if count == 1 else 1)] * math.ceil(count / across)
        figure, axes = self._drawn(plot, COLUMN if across <= 2 else PAGE, across, heights)
        top = max(ax.get_ylim()[1] for ax in axes)
        for index, ax in enumerate(axes):
            ax.set_ylim(top=top)
            if index % across:
                ax.set_ylabel("")
                ax.tick_params(labelleft=False)
        return figure

    def rows(self, plot: Plot, size: Callable[[Frames], float]) -> Figure:
        """One above another, on one scale. `size` is a panel's height in lines of text."""
        parts = self.parts.values()
        scratch = [plot(part, Figure().subplots()) for part in parts]
        texts = [[_wrapped(tick.get_text(), LABEL_INCHES) for tick in ax.get_yticklabels()] for ax in scratch]
        sizes = [
            max(size(part), len(own) * 0.8 * max(len(text.splitlines()) for text in own))
            for part, own in zip(parts, texts, strict=True)
        ]
        across = 1 if len(sizes) == 1 or sum(sizes) + 3 * len(sizes) <= MOST_ROWS else 2
        heights = [ROW_INCHES * (max(sizes[i : i + across]) + 0.5) for i in range(0, len(sizes), across)]
        figure, axes = self._drawn(plot, COLUMN if across == 1 else PAGE, across, heights)
        right = max(ax.get_xlim()[1] for ax in axes)
        for ax, own in zip(axes, texts, strict=True):
            ax.set_xlim(right=right)
            ax.set_yticks(ax.get_yticks(), own)
        return figure

    def _drawn(
        self, plot: Plot, width: float, across: int, heights: Sequence[float]
    ) -> tuple[Figure, list[Axes]]:
        figure = Figure((width, 1), layout="constrained")
        FigureCanvasAgg(figure)
        grid = figure.add_gridspec(len(heights), across, height_ratios=heights)
        entries: dict[str, Any] = {}
        for index, (title, part) in enumerate(self.parts.items()):
            ax = plot(part, figure.add_subplot(grid[index]))
            if legend := ax.get_legend():
                entries = (
                    dict(zip((t.get_text() for t in legend.texts), legend.legend_handles, strict=True))
                    | entries
                )
                legend.remove()
            ax.set_title(_wrapped(style.plain(title, 160), 0.75 * width / across))
            if index + across < len(self.parts):
                ax.set_xlabel("")
        names = sorted(entries, key=self._order)
        needed = 0.3 + max(map(len, names), default=0) / CHARACTERS_AN_INCH
        legend = figure.legend(
            [entries[name] for name in names],
            names,
            loc="outside upper center",
            ncols=max(1, int(width / needed)),
            title=_wrapped(style.plain(self.shared, 240), 1.1 * width),
            frameon=False,
        )
        above = legend.get_window_extent().height / figure.dpi
        titles = max(len(ax.get_title().splitlines()) for ax in figure.axes) * ROW_INCHES
        figure.set_figheight(above + sum(heights) + AXIS_INCHES + len(heights) * (titles + 0.2))
        return figure, figure.axes

    def _order(self, name: str) -> int:
        """Of a legend's entry: by strategy, and otherwise as it came."""
        order = list(labels.STRATEGY_NAMES.values())
        return max((index for index, known in enumerate(order) if name.startswith(known)), default=len(order))


def _wrapped(text: str, inches: float) -> str:
    """`text` is as `style.plain` gives it, so a line must not end between a backslash and its dollar sign."""
    lines = textwrap.wrap(
        text.replace(r"\$", "$"), int(inches * CHARACTERS_AN_INCH), max_lines=4, placeholder="…"
    )
    return "\n".join(lines).replace("$", r"\$")
