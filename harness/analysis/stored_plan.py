"""What `python -m harness.plan` stores beside a run's cells, and the checksums of its files."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from harness.analysis import store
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


@dataclass(frozen=True)
class CostSource:
    """The stored run that a plan took its costs from, and how its server was started."""

    path: str
    runner: str
    runner_options: dict[str, Any]
    dtype: str | None
    decoded: float  # the share of output tokens that rounds emitted, and not prefills
    prefill: dict[
        str, dict[int, float]
    ]  # by drafter and batch size, as a share of plain decoding's whole time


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
    chains_only: bool = False
    plain_ms: dict[int, float] = field(default_factory=dict)  # a plain step's cost at each batch size
    server: CostSource | None = None


_STORED = TypeAdapter(StoredPlan)


def write_plan(output_dir: Path, plan: StoredPlan) -> None:
    with sealing(output_dir / PLAN_FILE) as staging:
        staging.write_bytes(_STORED.dump_json(plan) + b"\n")


def read_stored(path: Path) -> StoredPlan:
    with store.reading(path):
        check_seal(path)
        content = json.loads(path.read_bytes())
        store.check_version(content, path)
        return _STORED.validate_python(content)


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
