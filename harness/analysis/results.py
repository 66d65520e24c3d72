"""`load`, and the object that it returns."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from harness.analysis import labels, metrics, pooling, ranking, store, swept
from harness.analysis.frames import Frames
from harness.analysis.plan import read_plan
from harness.analysis.terminal import summary_text
from harness.errors import UserError
from harness.garbage import without_collection

Folder = str | os.PathLike[str]
LEADING = (
    *("cell", "strategy", "tree", "draft_length", "dataset", "batch_size", "verify", "kernels", "status"),
    *("reason", "acceptance_rate", "accepted_length", "tokens_per_s"),
    *("speedup", "speedup_low", "speedup_high", "lossless", "runner"),
    *("end_to_end_speedup", "end_to_end_speedup_low", "end_to_end_speedup_high"),
)
_FACTS = fields(store.CellFacts)
_NULLABLE_NUMBERS = [fact.name for fact in _FACTS if fact.type in (int | None, float | None)]


class Results(Frames):
    """The tables of one run or several, which show as a summary in a terminal or a notebook."""

    def __repr__(self) -> str:
        return summary_text(self)

    def _repr_html_(self) -> str:
        from harness.analysis.page import notebook_view  # which imports Matplotlib, slowly

        return notebook_view(self)


@without_collection()
def load(*folders: Folder | Iterable[Folder], pool: bool = False) -> Results:
    """Open one run or several, finished or not. With several, a cell is named `run/cell`.

    With `pool`, cells that differ only in seed or prompts become one, under the first one's name.
    """
    given = [one for item in folders for one in ([item] if isinstance(item, str | os.PathLike) else item)]
    if not given:
        raise UserError("No run to load. Give the output_dir of one or more.")
    runs = _name_runs([Path(folder).expanduser() for folder in given])
    manifests = {run: store.read_manifest(folder) for run, folder in runs.items()}
    cells = _read_cells(runs, manifests)
    cells = _labelled(pooling.pool_cells(cells, manifests) if pool else cells)
    raw = {name: _read_rows(cells, name, ("family", "source") if pool else ()) for name in store.SCHEMAS}
    if pool:
        raw = pooling.number_requests(raw)
    rounds = metrics.annotate_rounds(raw["rounds"])
    requests = metrics.annotate_requests(raw["requests"], rounds)

    named = ("run", "setting", "variant", "label", "dataset_label")
    facts = pd.DataFrame(cells, columns=[*(f.name for f in _FACTS), *named])
    if pool:
        facts["repeats"] = facts["cell"].map(pooling.mean_repeats(requests)).fillna(facts["repeats"])
    facts = facts.astype(dict.fromkeys(_NULLABLE_NUMBERS, float))
    facts = facts.astype(dict.fromkeys(["cell", "baseline"], requests["cell"].dtype))
    totals = metrics.conversation_totals(facts, requests, rounds, raw["pairs"])
    summary = ranking.with_standing(metrics.summarise(facts, requests, rounds, raw["pairs"], totals), totals)
    summary = summary[[*LEADING, *(column for column in summary if column not in LEADING)]]
    summary = summary.join(swept.columns(cells))
    alone = len(runs) == 1 and not pool
    plan = read_plan(next(iter(runs.values())), summary, totals, requests) if alone else None
    planned = plan.candidates["strategy"] if plan else ()
    strategies = tuple(dict.fromkeys([*summary["strategy"], *planned]))
    tables = (summary, requests, rounds, raw["pairs"], raw["divergences"], totals)
    return Results(*tables, manifests, strategies, plan)


def _name_runs(folders: list[Path]) -> dict[str, Path]:
    """Name each run by the shortest ending of its path that tells it from the others."""
    paths = {folder.resolve(): folder for folder in folders}
    length = 1
    while len({path.parts[-length:] for path in paths}) < len(paths):
        length += 1
    return {Path(*path.parts[-length:]).as_posix(): folder for path, folder in paths.items()}


def _read_cells(runs: Mapping[str, Path], manifests: Mapping[str, Any]) -> list[dict[str, Any]]:
    cells = []
    machines: dict[str, str] = {}  # each kind of hardware, named after the first run on it
    for run, folder in runs.items():
        prefix = f"{run}/" if len(runs) > 1 else ""
        machine = machines.setdefault(json.dumps(manifests[run].get("hardware"), sort_keys=True), run)
        stored = {name: store.read_facts(folder, name) for name in store.cell_names(folder)}
        for name, facts in stored.items():
            baseline = facts.baseline or (name if facts.strategy == "baseline" else "")
            if stored.get(baseline, facts).runner != facts.runner:  # A speed-up never crosses runners.
                baseline = ""
            origin: dict[str, Any] = {"run": run, "machine": machine, "folder": folder, "stored_as": name}
            origin["config"] = swept.read_keys(store.read_config(folder, name))
            flattened = {
                "cell": prefix + name,
                "baseline": baseline and prefix + baseline,
                "notes": "\n".join(facts.notes),
                "overrides": shlex.join(facts.overrides),
                "options": json.dumps(facts.options, sort_keys=True),
                "model_options": json.dumps(facts.model_options, sort_keys=True),
                "runner_options": json.dumps(facts.runner_options, sort_keys=True),
            }
            cells.append(asdict(facts) | flattened | origin)
    for cell, name in zip(cells, labels.dataset_labels(cells), strict=True):
        cell["dataset_label"] = name
    return cells


def _labelled(cells: list[dict[str, Any]]) -> list[dict[str, Any]]:
    for cell, setting in zip(cells, labels.settings(cells), strict=True):
        cell["setting"] = setting
    for cell, variant in zip(cells, labels.variants(cells), strict=True):
        cell["variant"] = variant
        cell["label"] = labels.label(cell)
    return sorted(cells, key=labels.order)


def _read_rows(cells: list[dict[str, Any]], name: str, tags: Sequence[str]) -> pd.DataFrame:
    """One stored table of every cell, end to end, with a column for each of the cell's `tags`."""
    cells = [member | {"cell": cell["cell"]} for cell in cells for member in cell.get("members", [cell])]
    parts = [store.read_table(cell["folder"], cell["stored_as"], name) for cell in cells]
    table = pa.concat_tables([store.SCHEMAS[name].empty_table(), *parts], promote_options="default")
    owners = np.repeat(np.arange(len(cells)), list(map(len, parts)))
    for column in (*tags, "strategy", "cell"):
        table = table.add_column(
            0, column, pa.array([cell.get(column) for cell in cells], pa.string()).take(owners)
        )
    # As lists, which compare with ==, and not as arrays.
    lists = [field.name for field in table.schema if pa.types.is_list(field.type)]
    frame = table.drop_columns(lists).to_pandas(use_threads=False)
    frame = frame.assign(**{name: pd.Series(table[name].to_pylist(), dtype=object) for name in lists})
    frame = frame[table.column_names]
    return frame.astype(
        {token: "Int64" for token in ("rejected", "token", "baseline_token") if token in frame}
    )
