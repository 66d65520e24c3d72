"""`load`, and the object that it returns."""

import json
import os
import shlex
from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from harness.analysis import acceptance, labels, metrics, ranking, store
from harness.analysis.intervals import Interval
from harness.analysis.plan import Plan, read_plan
from harness.errors import UserError

Folder = str | os.PathLike[str]
LEADING = (
    *("cell", "strategy", "tree", "draft_length", "dataset", "batch_size", "verify", "kernels", "status"),
    *("reason", "acceptance_rate", "accepted_length", "tokens_per_s"),
    *("speedup", "speedup_low", "speedup_high", "lossless", "runner"),
)
_FACTS = fields(store.CellFacts)
_NULLABLE_NUMBERS = [fact.name for fact in _FACTS if fact.type in (int | None, float | None)]


@dataclass(frozen=True, repr=False, eq=False)
class Results:
    """The tables of one run or several. docs/metrics.md defines their columns."""

    summary: pd.DataFrame
    requests: pd.DataFrame
    rounds: pd.DataFrame
    pairs: pd.DataFrame
    divergences: pd.DataFrame
    conversations: pd.DataFrame
    manifests: Mapping[str, Mapping[str, Any]]  # by run
    strategies: tuple[str, ...]  # of all that was loaded, so that a selection keeps its colours
    plan: Plan | None = None  # of a single run of `python -m harness.plan`

    @cached_property
    def categories(self) -> pd.DataFrame:
        return self._named(metrics.estimate_groups(self.summary, self.conversations, ["cell", "category"]))

    @cached_property
    def depths(self) -> pd.DataFrame:
        return self._named(acceptance.by_depth(self.rounds))

    @cached_property
    def contexts(self) -> pd.DataFrame:
        return self._named(acceptance.by_context(self.rounds))

    @cached_property
    def nodes(self) -> pd.DataFrame:
        return self._named(acceptance.by_node(self.summary, self.rounds))

    def select(self, **wanted: Any) -> "Results":
        """The cells whose summary has these values, ranked anew: `select(tree=["chain", "kary"], seed=0)`."""
        summary = self.summary
        for column, value in wanted.items():
            if column not in summary:
                raise UserError(f"The summary has no column {column!r}. It has: {', '.join(summary)}.")
            summary = summary[summary[column].isin(value if pd.api.types.is_list_like(value) else [value])]
        tables = {name: getattr(self, name) for name in (*store.SCHEMAS, "conversations")}
        tables = {
            name: t[t["cell"].isin(summary["cell"])].reset_index(drop=True) for name, t in tables.items()
        }
        summary = ranking.with_standing(summary.reset_index(drop=True), tables["conversations"])
        return replace(self, summary=summary, plan=None, **tables)

    def best(self) -> "Results":
        """The fastest cell of each strategy in each setting, leaving out lossy and faulty ones."""
        ranked = ranking.contenders(self.summary)
        return self.select(cell=ranked.drop_duplicates(["setting", "strategy"])["cell"])

    def compare(self, first: str, second: str) -> Interval:
        """The first cell's speed-up over the second's. They cannot be told apart if the interval holds 1."""
        totals = dict(iter(self.conversations.groupby("cell")))
        for cell in (first, second):
            if cell not in totals:
                raise UserError(f"No measured cell is named {cell!r}. Choose from: {', '.join(totals)}.")
        if self.summary.set_index("cell").loc[[first, second], "dataset_hash"].nunique() > 1:
            raise UserError(f"{first} and {second} ran on different prompts. Compare cells of one dataset.")
        return ranking.speedup_ratio(totals[first], totals[second])

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        names = self.summary[["cell", "strategy", "label"]]
        return names.merge(table.astype({"cell": names["cell"].dtype}), on="cell")

    def __repr__(self) -> str:
        from harness.analysis.terminal import summary_text

        return summary_text(self)

    def _repr_html_(self) -> str:
        from harness.analysis.page import notebook_view

        return notebook_view(self)


def load(*folders: Folder | Iterable[Folder]) -> Results:
    """Open one run or several, finished or not. With several, a cell is named `run/cell`."""
    given = [one for item in folders for one in ([item] if isinstance(item, str | os.PathLike) else item)]
    if not given:
        raise UserError("No run to load. Give the output_dir of one or more.")
    runs = _name_runs([Path(folder).expanduser() for folder in given])
    manifests = {run: store.read_manifest(folder) for run, folder in runs.items()}
    cells = _describe_cells(runs, manifests)
    raw = {name: _read_rows(cells, name) for name in store.SCHEMAS}
    requests, rounds = metrics.annotate_requests(raw["requests"]), metrics.annotate_rounds(raw["rounds"])

    facts = pd.DataFrame(cells, columns=[*(f.name for f in _FACTS), "run", "setting", "variant", "label"])
    facts = facts.astype(dict.fromkeys(_NULLABLE_NUMBERS, float))
    facts = facts.astype(dict.fromkeys(["cell", "baseline"], requests["cell"].dtype))
    totals = metrics.conversation_totals(facts, requests, rounds, raw["pairs"])
    summary = ranking.with_standing(metrics.summarise(facts, requests, rounds, raw["pairs"], totals), totals)
    summary = summary[[*LEADING, *(column for column in summary if column not in LEADING)]]
    plan = read_plan(next(iter(runs.values())), summary, totals) if len(runs) == 1 else None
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


def _describe_cells(runs: Mapping[str, Path], manifests: Mapping[str, Any]) -> list[dict[str, Any]]:
    cells = []
    machines: dict[str, str] = {}  # each kind of hardware, named after the first run on it
    for run, folder in runs.items():
        prefix = f"{run}/" if len(runs) > 1 else ""
        machine = machines.setdefault(json.dumps(manifests[run].get("hardware"), sort_keys=True), run)
        for name in store.cell_names(folder):
            facts = store.read_facts(folder, name)
            baseline = facts.baseline or (name if facts.strategy == "baseline" else "")
            origin = {"run": run, "machine": machine, "folder": folder, "stored_as": name}
            flattened = {
                "cell": prefix + name,
                "baseline": baseline and prefix + baseline,
                "notes": "\n".join(facts.notes),
                "overrides": shlex.join(facts.overrides),
                "options": json.dumps(facts.options, sort_keys=True),
                "runner_options": json.dumps(facts.runner_options, sort_keys=True),
            }
            cells.append(asdict(facts) | flattened | origin)
    for cell, setting in zip(cells, labels.settings(cells), strict=True):
        cell["setting"] = setting
    for cell, variant in zip(cells, labels.variants(cells), strict=True):
        cell["variant"] = variant
        cell["label"] = labels.label(cell)
    return sorted(cells, key=labels.order)


def _read_rows(cells: list[dict[str, Any]], name: str) -> pd.DataFrame:
    """One stored table of every cell, end to end."""
    parts = [store.read_table(cell["folder"], cell["stored_as"], name) for cell in cells]
    table = pa.concat_tables([store.SCHEMAS[name].empty_table(), *parts], promote_options="default")
    for column in ("strategy", "cell"):
        values = [cell[column] for cell, part in zip(cells, parts, strict=True) for _ in range(len(part))]
        table = table.add_column(0, column, pa.array(values, pa.string()))
    frame = table.to_pandas(use_threads=False)
    for field in table.schema:
        if pa.types.is_list(field.type):  # as lists, which compare with ==, and not as arrays
            frame[field.name] = pd.Series(table[field.name].to_pylist(), dtype=object)
    return frame.astype(
        {token: "Int64" for token in ("rejected", "token", "baseline_token") if token in frame}
    )
