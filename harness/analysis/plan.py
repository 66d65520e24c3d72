"""What `python -m harness.plan` stores beside a run's cells, and how it stands against them."""

import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

import pandas as pd
from pydantic import TypeAdapter

from harness.analysis import metrics, store
from harness.analysis.ranking import contenders
from harness.errors import UserError

PLAN_FILE = "plan/plan.json"


@dataclass(frozen=True, kw_only=True)
class Candidate:
    """A fixed tree for one drafter at one batch size. docs/planning.md defines the fields."""

    drafter: str
    strategy: str
    batch_size: int
    depth: int
    nodes: int
    paths: tuple[tuple[int, ...], ...]
    searched: bool  # False for a tree that the user named
    exact: bool  # False where the replay only estimates acceptance
    accepted_length: float
    accepted_length_chosen: float
    accepted_length_held_out: float | None
    predicted: float | None  # None where there are no costs for it
    predicted_chosen: float | None
    predicted_held_out: float | None
    cell: str | None = None  # the cell that runs it


@dataclass(frozen=True)
class PlannedDrafter:
    strategy: str
    path: str | None
    options: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class StoredPlan:
    format_version: int = store.FORMAT_VERSION
    cells: dict[str, str]  # the fingerprint of each cell that the plan asked for
    drafters: dict[str, PlannedDrafter]
    batch_size: int  # that `best_tree.json` is for
    best_joint: Sequence[float]  # the share of replayed rounds that accept each of its nodes
    own_costs: bool  # whether the user supplied them
    chosen: Sequence[str]  # the conversations that trees were chosen on
    held_out: Sequence[str]
    files: Sequence[str]  # the ranks and costs that it rests on
    notes: Sequence[str]
    candidates: Sequence[Candidate]


_STORED = TypeAdapter(StoredPlan)


@dataclass(frozen=True, eq=False)
class Plan:
    """`candidates` has a row for each `Candidate`, with the measured figures of those that ran soundly."""

    stored: StoredPlan
    candidates: pd.DataFrame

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


@contextmanager
def sealing(path: Path) -> Iterator[Path]:
    """As `store.replacing`, and then the file's checksum is stored beside it."""
    with store.replacing(path) as staging:
        yield staging
        seal_of(path).unlink(missing_ok=True)
    with store.replacing(seal_of(path)) as staging:
        staging.write_bytes(_checksum(path))


def seal_of(path: Path) -> Path:
    """Hidden, so that no pattern for the files themselves matches it. The first release wrote none."""
    return path.with_name(f".{path.name}.sha256")


def is_damaged(path: Path) -> bool:
    return seal_of(path).exists() and path.exists() and seal_of(path).read_bytes() != _checksum(path)


def check_seal(path: Path) -> None:
    if is_damaged(path):
        raise UserError(f"{path} has changed since it was stored. Restore it, or run the plan again.")


def _checksum(path: Path) -> bytes:
    return f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n".encode()


def write_plan(output_dir: Path, plan: StoredPlan) -> None:
    with sealing(output_dir / PLAN_FILE) as staging:
        staging.write_bytes(_STORED.dump_json(plan) + b"\n")


def read_plan(output_dir: Path, summary: pd.DataFrame, conversations: pd.DataFrame) -> Plan | None:
    """None if the run has no plan, or if another sweep has since replaced the plan's cells."""
    path = output_dir / PLAN_FILE
    if not path.exists():
        return None
    with store.reading(path):
        check_seal(path)
        content = json.loads(path.read_bytes())
        store.check_version(content, path)
        stored = _STORED.validate_python(content)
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
    return Plan(stored, table)
