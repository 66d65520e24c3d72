"""A stored plan, and how it stands against the run's cells."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
from pathlib import Path

import pandas as pd

from harness.analysis import metrics
from harness.analysis.ranking import contenders
from harness.analysis.stored_plan import PLAN_FILE, Candidate, StoredPlan, read_stored
from harness.analysis.throughput import throughput


@dataclass(frozen=True, eq=False)
class Plan:
    """`candidates` has a row for each `Candidate`, with the measured figures of those that ran soundly."""

    stored: StoredPlan
    candidates: pd.DataFrame
    throughput: pd.DataFrame  # of every setup that may be chosen, plain decoding too

    @property
    def by_batch_size(self) -> pd.DataFrame:
        """The row of `throughput` that is best at each batch size."""
        return self.throughput.drop_duplicates("batch_size", ignore_index=True)

    @property
    def best(self) -> pd.Series:
        """The row that `best_tree.json` holds."""
        leaders = best_of(self.candidates, ["batch_size"])
        return leaders[leaders["batch_size"] == self.stored.batch_size].iloc[0]

    @property
    def leaders(self) -> pd.DataFrame:
        """Each drafter's best tree at each batch size."""
        return best_of(self.candidates, ["drafter", "batch_size"]).sort_index()

    @property
    def frontier(self) -> pd.DataFrame:
        """Each drafter's best tree of each size, at the plan's batch size."""
        rows = self.candidates[self.candidates["batch_size"] == self.stored.batch_size]
        return best_of(rows, ["drafter", "nodes"]).sort_index()


def frame(candidates: Sequence[Candidate]) -> pd.DataFrame:
    table = pd.DataFrame(map(vars, candidates), columns=[field.name for field in fields(Candidate)])
    table["paths"] = pd.Series([list(map(list, each.paths)) for each in candidates], dtype=object)
    return table.astype({name: float for name in table if name.startswith(("accepted", "predicted"))})


def ranked(candidates: pd.DataFrame) -> pd.DataFrame:
    """The searched trees that have a prediction, best first. The held-out prompts have no say."""
    rows = candidates[candidates["searched"] & candidates["predicted_chosen"].notna()]
    return rows.sort_values(["predicted_chosen", "nodes"], ascending=[False, True], kind="stable")


def best_of(candidates: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    return ranked(candidates).drop_duplicates(keys)


def read_plan(
    output_dir: Path, summary: pd.DataFrame, conversations: pd.DataFrame, requests: pd.DataFrame
) -> Plan | None:
    """None if the run has no plan, or if another sweep has since replaced the plan's cells."""
    path = output_dir / PLAN_FILE
    if not path.exists():
        return None
    stored = read_stored(path)
    if any(stored.cells.get(cell.cell) != cell.fingerprint for cell in summary.itertuples()):
        return None
    sound = contenders(summary)
    unseen = conversations[conversations["prompt_id"].isin(stored.held_out)]
    unseen = unseen[unseen["cell"].isin(sound["cell"])]
    halves = {"": sound, "_held_out": metrics.estimate_groups(sound, unseen, ["cell"])}
    table = frame(stored.candidates)
    for half, estimates in halves.items():
        for end in ("", "_low", "_high"):
            values = dict(zip(estimates["cell"], estimates[f"speedup{end}"], strict=True))
            table[f"measured{half}{end}"] = [values.get(cell, math.nan) for cell in table["cell"]]
    return Plan(stored, table, throughput(stored, ranked(table), summary, requests))
