"""The figures that a run publishes, as PNG and PDF."""

import io
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import matplotlib.style
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from harness.analysis import plots
from harness.analysis.frames import Frames
from harness.analysis.labels import full_labels
from harness.analysis.plots.acceptance import category_rows
from harness.analysis.plots.speed import series
from harness.analysis.plots.style import plain
from harness.analysis.ranking import ordered, sound

DPI = 200
FEW_CELLS = 8  # of a larger sweep, a figure with a line for each cell shows the best of each strategy
MOST_LINES = 6  # more are split into panels
ROW_INCHES, PAD_INCHES = 0.19, 0.08
# TrueType fonts, since publishers refuse Type 3.
STYLE = {"font.size": 8, "axes.titlesize": 9, "axes.linewidth": 0.6, "pdf.fonttype": 42}
# name: x, y, and the distinct values of x that make the figure worth drawing
SWEPT = {
    "speedup_by_draft_length": ("draft_length", "speedup", 1),
    "end_to_end_by_draft_length": ("draft_length", "end_to_end_speedup", 2),
    "accepted_length_by_draft_length": ("draft_length", "accepted_length", 1),
    "speedup_by_tree_size": ("nodes", "speedup", 2),
    "speedup_by_batch_size": ("batch_size", "speedup", 2),
    "end_to_end_by_batch_size": ("batch_size", "end_to_end_speedup", 2),
    "speedup_by_temperature": ("temperature", "speedup", 2),
}
Plot = Callable[[Frames, Axes], Axes]
BY_ROUND: dict[str, Plot] = {
    "acceptance_by_depth": plots.acceptance_by_depth,
    "acceptance_by_depth_joint": partial(plots.acceptance_by_depth, kind="joint"),
    "acceptance_by_context": plots.acceptance_by_context,
}


@dataclass(frozen=True)
class Image:
    png: bytes
    pdf: bytes
    inches: float  # its width


def render(results: Frames) -> dict[str, Image]:
    """Every figure that has something to show, by name. The caller's Matplotlib settings play no part."""
    images = {}
    with matplotlib.style.context(["default", STYLE]), warnings.catch_warnings():
        # The bundled font lacks some scripts. The report's tables show such names in full.
        warnings.filterwarnings("ignore", "Glyph .* missing")
        for name, figure in draw(results):
            png, pdf = io.BytesIO(), io.BytesIO()
            figure.savefig(png, format="png", dpi=DPI)
            figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
            images[name] = Image(png.getvalue(), pdf.getvalue(), figure.get_figwidth())
    return images


def featured(results: Frames) -> Frames:
    """All of a small sweep; of a large one, the best cell of each strategy."""
    measured = results.summary[results.summary["status"] == "ok"]
    if (measured["strategy"] != "baseline").sum() <= FEW_CELLS:
        return results
    # A strategy with no cell that may win is still shown, under a label that says why.
    cells = pd.concat([sound(measured), ordered(measured)])
    return results.select(cell=cells.drop_duplicates(["setting", "strategy"])["cell"])


def draw(results: Frames) -> Iterator[tuple[str, Figure]]:
    few = featured(results)
    if results.plan:
        rows = max(11, 2 * results.plan.candidates["drafter"].nunique())
        yield "plan_frontier", _figure(plots.frontier, {"": results}, rows)
        yield "plan_break_even", _figure(plots.break_even, {"": results}, rows)
        if results.plan.throughput["user_tokens_per_s"].count():
            yield "plan_throughput", _figure(plots.throughput, {"": results}, rows + 3)
    if rows := few.summary["speedup"].count():
        yield "speedup_by_strategy", _figure(plots.speedup, {"": few}, 1.2 * rows)
    if (all_rows := results.summary["speedup"].count()) > rows:
        yield "speedup_by_cell", _figure(plots.speedup, {"": results}, 1.2 * all_rows)
    if rows := len(few.summary.dropna(subset=["target_share", "round_s"])):
        yield "time_split", _figure(plots.time_split, {"": few}, rows)
    for name, (x, y, least) in SWEPT.items():
        cells = series(results, x, y)
        chains_only = x == "nodes" and (cells["nodes"] == cells["draft_length"]).all()
        if cells[x].nunique() >= least and not chains_only:
            keys = ["strategy"] if x in ("batch_size", "temperature") else ["setting", "strategy"]
            panels, lines = _panels(results, cells, keys)
            yield name, _figure(partial(plots.against, x=x, y=y), panels, max(11, lines), same_y=True)
    cells = few.summary[few.summary["acceptance_rate"].notna()]
    if len(cells):
        panels, lines = _panels(few, cells.assign(series=full_labels(cells)), ["setting"])
        for name, plot in BY_ROUND.items() if len(few.depths) else ():
            yield name, _figure(plot, panels, max(11, lines))
        if cells["remembers"].any():
            yield (
                "acceptance_by_requests_seen",
                _figure(plots.acceptance_by_requests_seen, panels, max(11, lines)),
            )
        rows = max(lines, category_rows(few.conversations["category"].nunique(), lines))
        yield "acceptance_by_category", _figure(plots.acceptance_by_category, panels, rows)


def _panels(results: Frames, cells: pd.DataFrame, keys: list[str]) -> tuple[dict[str, Frames], int]:
    """One panel, or one for each value of the key that thins the lines best; and the most lines in any."""
    lines = cells["series"].nunique()
    most, key = min((cells.groupby(key)["series"].nunique().max(), key) for key in keys)
    if lines <= MOST_LINES or most == lines:
        return {"": results}, lines
    return {
        value: results.select(cell=group["cell"]) for value, group in cells.groupby(key, sort=False)
    }, most


def _figure(plot: Plot, panels: Mapping[str, Frames], rows: float, same_y: bool = False) -> Figure:
    """Panels of a fixed size, in a figure that grows around their labels so that none is ever cut off."""
    width, height = 3.2 if len(panels) == 1 else 2.6, ROW_INCHES * (rows + 0.5)
    figure = Figure((width, height))
    FigureCanvasAgg(figure)
    axes = [plot(part, figure.add_axes((0, 0, 1, 1))) for part in panels.values()]
    top = max(ax.get_ylim()[1] for ax in axes)
    for ax, title in zip(axes, panels, strict=True):
        ax.set_title(plain(title), loc="left")
        if same_y:
            ax.set_ylim(top=top)
    # Measured at the PNG's resolution: text is not quite as wide at another.
    figure.set_dpi(DPI)
    extent = Bbox.union([box for ax in axes if (box := ax.get_tightbbox())])
    extent = extent.transformed(figure.dpi_scale_trans.inverted()).padded(PAD_INCHES)
    across = min(2, len(axes))
    down = math.ceil(len(axes) / across)
    figure.set_size_inches(across * extent.width, down * extent.height)
    for index, ax in enumerate(axes):
        left = index % across * extent.width - extent.x0
        bottom = (down - 1 - index // across) * extent.height - extent.y0
        inches = Bbox.from_bounds(left, bottom, width, height)
        ax.set_position(inches.transformed(figure.dpi_scale_trans - figure.transFigure))
    return figure
