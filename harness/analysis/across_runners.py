"""The same cell on two runners: does it accept as much, and how fast is it? See docs/report.md."""

import math
from collections.abc import Iterator
from itertools import chain
from typing import Any

import pandas as pd

from harness.analysis import metrics
from harness.analysis.intervals import Interval
from harness.analysis.labels import SETTING, on_recorded_answers
from harness.analysis.ranking import ratio

REFERENCES = ("engine", "replay", "transformers")  # in order of preference; after them, by name
# What a runner may choose for itself. Among several matches, the one that shares most of these is taken.
CHOSEN = ("run", "dtype", "verify", "device", "backend")
SAME = (
    *("strategy", "options", "drafter", "tree", "draft_length", "nodes", "tree_width", "tree_paths"),
    *("tree_threshold", "model_options"),
    *(key for key in SETTING if key not in (*CHOSEN, "runner", "machine")),
)
SPEEDS = ("tokens_per_s", "end_to_end_tokens_per_s")
RATIOS = [f"{name}_ratio{end}" for name in ("accepted_length", *SPEEDS) for end in metrics.BOUNDED]
COLUMNS = ["cell", "runner", "reference", "reference_runner", *RATIOS, "same_output", "accepts_less"]
ROUNDING = 0.02  # of the accepted length, which near ties in a drafter's ranking can cost


def across_runners(summary: pd.DataFrame, totals: pd.DataFrame, requests: pd.DataFrame) -> pd.DataFrame:
    """A row for each cell that a reference runner also ran."""
    rows = [_row(cell, reference, totals, requests) for cell, reference in _matches(summary)]
    return pd.DataFrame(rows, columns=COLUMNS).astype({"accepts_less": bool})


def _matches(summary: pd.DataFrame) -> Iterator[tuple[Any, Any]]:
    ran = summary[
        (summary["status"] == "ok") & ~summary["runner_options"].map(on_recorded_answers).astype(bool)
    ]
    for _, cells in ran.groupby([ran[key].map(str) for key in SAME], sort=False):
        first = min(cells["runner"], key=lambda name: ((*REFERENCES, name).index(name), name))
        references = list(cells[cells["runner"] == first].itertuples())
        for cell in cells[cells["runner"] != first].itertuples():
            likeness = [[getattr(cell, key) == getattr(each, key) for key in CHOSEN] for each in references]
            yield cell, references[likeness.index(max(likeness))]


def _row(cell: Any, reference: Any, totals: pd.DataFrame, requests: pd.DataFrame) -> list[Any]:
    own, theirs = (totals[totals["cell"] == each.cell] for each in (cell, reference))
    length = ratio("accepted_length", own, theirs) if cell.strategy != "baseline" else Interval()
    # Only the cells of one run meet the same machine.
    speeds = [ratio(name, own, theirs) if cell.run == reference.run else Interval() for name in SPEEDS]
    outputs = (
        requests[(requests["cell"] == each.cell) & (requests["repeat"] == 0)] for each in (cell, reference)
    )
    both = pd.merge(*outputs, on=["prompt_id", "turn"], suffixes=("", "_"))
    both = both[both[["dropped_tokens", "dropped_tokens_"]].fillna(0).eq(0).all(axis=1)]
    same = both["output_ids"].map(tuple) == both["output_ids_"].map(tuple)
    # Rounds that cover the very same tokens leave nothing to chance, however few the prompts are.
    is_exact = len(both) > 0 and (same & (both["tokens"] == both["tokens_"])).all() and not cell.temperature
    less = length.value < 1 - ROUNDING and (is_exact or length.high < 1)
    names = cell.cell, cell.runner, reference.cell, reference.runner
    return [*names, *length, *chain(*speeds), same.mean() if len(both) else math.nan, less]
