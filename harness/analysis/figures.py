"""The figures that a run publishes, as PNG and PDF."""

import io
import re
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product

import matplotlib.style
import pandas as pd
from matplotlib.figure import Figure

from harness.analysis import plots
from harness.analysis.frames import Frames
from harness.analysis.labels import moving_with, without
from harness.analysis.panels import Panels
from harness.analysis.plots.acceptance import category_rows
from harness.analysis.plots.speed import series
from harness.analysis.ranking import ordered, sound

DPI = 200
FEW_CELLS = 8  # of a larger sweep, a figure with a line for each cell shows one of each strategy
STYLE = {
    "font.size": 7,
    "axes.titlesize": 7.5,
    "axes.linewidth": 0.6,
    "legend.columnspacing": 1,
    "legend.handletextpad": 0.4,
    "legend.borderaxespad": 0,
    "pdf.fonttype": 42,  # TrueType, since publishers refuse Type 3
}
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
ABLATION_METRICS = ("speedup", "accepted_length")
ABLATED = ("verify", "seed", "max_new_tokens", "ignore_eos", "backend", "cuda_graphs", "interleave")
# These have a figure above, or a panel for each value.
NOT_ABLATED = ("sampling.temperature", "tree.nodes", "model.path", "dataset.path", "dataset.name")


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
    return _one_of_each(results, [])


def deepest(results: Frames) -> Frames:
    """Likewise, with the best of its deepest cells."""
    return _one_of_each(results, ["draft_length"])


def _one_of_each(results: Frames, greatest: list[str]) -> Frames:
    measured = results.summary[results.summary["status"] == "ok"]
    if (measured["strategy"] != "baseline").sum() <= FEW_CELLS:
        return results
    # A strategy with no cell that may win is still shown, under a label that says why.
    ranked = (sound(measured), ordered(measured))
    cells = pd.concat(each.sort_values(greatest, ascending=False, kind="stable") for each in ranked)
    return results.select(cell=cells.drop_duplicates(["setting", "strategy"])["cell"])


def draw(results: Frames) -> Iterator[tuple[str, Figure]]:
    few = featured(results)
    if results.plan:
        whole = Panels({"": results}, "")
        yield "plan_frontier", whole.lines(plots.frontier)
        yield "plan_break_even", whole.lines(plots.break_even)
        if results.plan.throughput["user_tokens_per_s"].count():
            yield "plan_throughput", whole.lines(plots.throughput)
    bars = [("speedup_by_strategy", plots.speedup, few, ["speedup"])]
    if results.summary["speedup"].count() > few.summary["speedup"].count():
        bars.append(("speedup_by_cell", plots.speedup, results, ["speedup"]))
    for name, plot, shown, needed in (
        *bars,
        ("time_split", plots.time_split, few, ["target_share", "round_s"]),
    ):
        if len(cells := shown.summary.dropna(subset=needed)):
            yield name, Panels.of(shown, cells, rows=True).rows(plot, lambda part: len(part.summary))
    for name, x, y, cells in _sweeps(results):
        yield name, Panels.of(results, cells, moving_with(x)).lines(partial(plots.against, x=x, y=y))
    if len(cells := _accepting(deepest(results), results.depths)):
        panels = Panels.of(results, cells)
        yield "acceptance_by_depth", panels.lines(plots.acceptance_by_depth)
        yield "acceptance_by_depth_joint", panels.lines(partial(plots.acceptance_by_depth, kind="joint"))
    if len(cells := _accepting(few, results.contexts)):
        yield "acceptance_by_context", Panels.of(results, cells).lines(plots.acceptance_by_context)
    if len(cells := _accepting(few, results.conversations)):
        if cells["remembers"].any():
            yield (
                "acceptance_by_requests_seen",
                Panels.of(results, cells).lines(plots.acceptance_by_requests_seen),
            )
        panels = Panels.of(results, cells)
        yield "acceptance_by_category", panels.rows(plots.acceptance_by_category, _category_rows)


def ablations(results: Frames) -> dict[str, str]:
    """The config keys that have no figure of their own, by the name that their figures end in."""
    keys = [key for key in results.summary if "." in key or key in ABLATED]
    return {re.sub(r"[^\w.]", "_", key): key for key in keys if key not in NOT_ABLATED}


def _sweeps(results: Frames) -> Iterator[tuple[str, str, str, pd.DataFrame]]:
    """Each figure of one column against another that is worth drawing, with its cells."""
    for name, (x, y, least) in SWEPT.items():
        cells = series(results, x, y)
        # Where some panels would have lines, leave out those that would have single points.
        panel = [without(setting, "runner", *moving_with(x)) for setting in cells["setting"]]
        lined = _varies(cells, x).groupby(pd.Series(panel, cells.index, str)).transform("any")
        cells = cells[lined] if lined.any() else cells
        chains_only = x == "nodes" and (cells["nodes"] == cells["draft_length"]).all()
        if cells[x].nunique() >= least and not chains_only:
            yield name, x, y, cells.drop(columns="series")
    for (name, x), y in product(ablations(results).items(), ABLATION_METRICS):
        cells = series(results, x, y)
        if len(cells := cells[_varies(cells, x)]):
            yield f"{y}_by_{name}", x, y, cells.drop(columns="series")


def _varies(cells: pd.DataFrame, x: str) -> pd.Series:
    return cells[x].groupby(cells["series"]).transform("nunique", dropna=False) > 1


def _accepting(results: Frames, table: pd.DataFrame) -> pd.DataFrame:
    cells = results.summary
    return cells[cells["acceptance_rate"].notna() & cells["cell"].isin(table["cell"])]


def _category_rows(part: Frames) -> float:
    return category_rows(part.conversations["category"].nunique(), len(part.summary))
