"""What a run stores, and how it is written and read. See docs/results-format.md.

Only settings and raw observations are stored: every metric is derived on loading. A cell's folder appears
by one rename, so a running or killed sweep always opens, and processes can share an output folder.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import Any, Literal

import pyarrow as pa
import pyarrow.parquet as pq
from filelock import FileLock
from pydantic import TypeAdapter

from harness.errors import UserError
from harness.garbage import without_collection

FORMAT_VERSION = 2
CHECKSUMS = "SHA256SUMS"  # of a cell's other files, as `sha256sum` writes them. The first release wrote none.
CELL_NAME = re.compile(r"\w[\w.,=+@-]*")


@dataclass(frozen=True, kw_only=True)
class CellFacts:
    """A cell's settings and what happened to it: `cell.json`."""

    cell: str  # also its folder's name
    strategy: str
    runner: str = "engine"
    runner_options: Mapping[str, Any] = field(default_factory=dict)  # {"answers": "recorded"}
    tree: str | None = None
    draft_length: int | None = None
    nodes: int | None = None
    tree_width: int | None = None
    tree_threshold: float | None = None
    tree_paths: Sequence[Sequence[int]] | None = None  # None for a dynamic or adaptive tree
    model: str = ""
    model_options: Mapping[str, Any] = field(default_factory=dict)  # {"adapter": "my/lora"}
    drafter: str | None = None
    dataset: str = ""
    dataset_hash: str | None = None
    dtype: str | None = None
    device: str | None = None
    backend: str | None = None
    batch_size: int = 1
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0
    max_new_tokens: int = 128
    ignore_eos: bool = False
    repeats: int = 1
    verify: str | None = None
    kernels: str | None = None
    graphs: str | None = None
    remembers: bool = False  # whether its drafter may learn from one request for the next
    server_version: str | None = None
    server_command: str | None = None
    status: Literal["ok", "skipped", "failed"] = "ok"
    reason: str = ""
    notes: Sequence[str] = ()
    baseline: str | None = None  # the cell that holds this one's baseline
    lossless: Literal["exact", "tie", "lossy", "fault"] | None = None
    lossless_tokens: int | None = None
    lossless_p: float | None = None
    peak_memory_bytes: int | None = None
    skipped_prompts: int = 0
    # Seconds in each phase. Only their proportions are used, so they may come from a profiling pass.
    draft_s: float | None = None
    target_s: float | None = None
    verify_s: float | None = None
    cache_s: float | None = None
    host_s: float | None = None
    fingerprint: str | None = None
    overrides: Sequence[str] = ()
    # The drafter's own settings, without its path or weights: {"quantize": "int8"}.
    options: Mapping[str, Any] = field(default_factory=dict)
    model_written: bool = False  # whether a model wrote the prompts


@dataclass(frozen=True, kw_only=True)
class RequestKey:
    prompt_id: str
    turn: int = 0
    repeat: int = 0


@dataclass(frozen=True, kw_only=True)
class Timing(RequestKey):
    """A request's times, or nulls from a runner that takes none."""

    prefill_s: float | None = None
    decode_s: float | None = None  # the wall time of its rounds
    share_s: float | None = None  # the same, with each round's time divided among its live requests
    prefill_share_s: float | None = None  # where prefills overlap: its part of the time that they took
    shared_variance: float = 0.0  # Format 1 has this in place of slices.
    # Its decoding in a few slices of successive rounds. A runner that sees no rounds gives one slice.
    slice_began: Sequence[float] | None = None  # by the wall clock
    slice_s: Sequence[float] | None = None  # their sum is share_s
    slice_rounds: Sequence[int] | None = None  # or tokens, where rounds cannot be counted


@dataclass(frozen=True, kw_only=True)
class _Output(RequestKey):
    category: str
    prompt_tokens: int
    output_ids: Sequence[int]
    finish_reason: str


@dataclass(frozen=True, kw_only=True)
class RequestRow(Timing, _Output):
    # Only for a request whose rounds are counted, and not stored. `rounds` leaves out the prefill.
    rounds: int | None = None
    drafted: int | None = None
    accepted: int | None = None
    counted_accepted: int | None = None  # without the last round
    counted_depth: int | None = None
    drafting_rounds: int | None = None
    dropped_tokens: int = 0  # of its output, whose ids were not kept
    reused_tokens: int = 0
    prompt_text: str | None = None
    output_text: str | None = None
    output_pieces: Sequence[str] | None = None  # the text of each token, in the first repeat


@dataclass(frozen=True, kw_only=True)
class RoundRow(RequestKey):
    round: int
    drafted: int
    depth: int
    accepted: int
    emitted: int
    context: int
    path: Sequence[int] = ()  # the rank of each accepted node among its siblings
    rejected: int | None = None
    rejected_text: str | None = None
    seconds: float | None = None  # of the whole round, however many requests shared it
    live: int = 1


@dataclass(frozen=True, kw_only=True)
class PairRow(Timing):
    """The baseline's timing of a request, taken between this cell's own."""

    category: str
    tokens: int  # emitted in rounds, so without the first


@dataclass(frozen=True, kw_only=True)
class DivergenceRow(RequestKey):
    position: int
    baseline_token: int | None  # None where that output had ended
    token: int | None
    logit_gap: float | None
    tie: bool


@dataclass(frozen=True)
class CellRecord:
    facts: CellFacts
    config: str = ""  # the resolved config, as YAML
    requests: Sequence[RequestRow] = ()
    rounds: Sequence[RoundRow] = ()
    pairs: Sequence[PairRow] = ()
    divergences: Sequence[DivergenceRow] = ()


_SCALARS: dict[Any, Any] = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_()}
_ARROW = _SCALARS | {Sequence[kind]: pa.list_(arrow) for kind, arrow in _SCALARS.items()}  # type: ignore[valid-type]
_ARROW |= {kind | None: arrow for kind, arrow in _ARROW.items()}
_ROWS = {"requests": RequestRow, "rounds": RoundRow, "pairs": PairRow, "divergences": DivergenceRow}
SCHEMAS = {name: pa.schema([(f.name, _ARROW[f.type]) for f in fields(row)]) for name, row in _ROWS.items()}
_FACTS = TypeAdapter(CellFacts)


@without_collection()
def write_cell(output_dir: str | Path, record: CellRecord) -> Path:
    """Store a cell, whole or not at all, in place of any of the same name."""
    if not CELL_NAME.fullmatch(record.facts.cell):
        raise ValueError(f"{record.facts.cell!r} cannot name a cell's folder")
    facts = _FACTS.validate_python(asdict(record.facts))
    update_manifest(output_dir, {})
    folder = Path(output_dir, "cells", facts.cell)
    staging, retired = _hidden_sibling(folder), _hidden_sibling(folder)
    staging.mkdir(parents=True)
    try:
        (staging / "cell.json").write_bytes(_FACTS.dump_json(facts, indent=1) + b"\n")
        (staging / "config.yaml").write_text(record.config, encoding="utf-8")
        for name, schema in SCHEMAS.items():
            table = pa.Table.from_pylist([vars(row) for row in getattr(record, name)], schema)
            pq.write_table(table, staging / f"{name}.parquet", compression="zstd", write_page_checksum=True)
        lines = [_checksum(path.name, path.read_bytes()) for path in sorted(staging.iterdir())]
        (staging / CHECKSUMS).write_bytes(b"".join(lines))
        with lock(output_dir):
            if folder.exists():
                folder.rename(retired)
            staging.rename(folder)
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        shutil.rmtree(retired, ignore_errors=True)
    return folder


def update_manifest(output_dir: str | Path, entries: Mapping[str, Any]) -> None:
    """Add entries to the manifest. A mapping is merged into the one already there; other values replace."""
    path = Path(output_dir, "manifest.json")
    path.parent.mkdir(parents=True, exist_ok=True)
    with lock(output_dir):
        manifest = read_manifest(output_dir) if path.exists() else {}
        manifest["format_version"] = FORMAT_VERSION  # An older run that gains a cell is no longer old.
        for key, value in entries.items():
            both = isinstance(value, Mapping) and isinstance(manifest.get(key), dict)
            manifest[key] = {**manifest[key], **value} if both else value
        with replacing(path) as staging:
            staging.write_text(json.dumps(manifest, indent=1) + "\n", encoding="utf-8")


def read_manifest(output_dir: str | Path) -> dict[str, Any]:
    path = Path(output_dir, "manifest.json")
    if not path.is_file():
        raise UserError(f"{output_dir} is not a run: it has no manifest.json. Give a run's output_dir.")
    with reading(path):
        manifest = json.loads(path.read_bytes())
    check_version(manifest, path)
    return manifest


def check_version(content: Any, path: Path) -> None:
    version = content.get("format_version") if isinstance(content, dict) else None
    if not isinstance(version, int):
        raise UserError(f"{path} was not written by specsweep. Give another folder.")
    if version > FORMAT_VERSION:
        raise UserError(
            f"{path} is in results format {version}, and this specsweep reads up to {FORMAT_VERSION}. "
            "Upgrade specsweep to open it."
        )


def cell_names(output_dir: str | Path) -> list[str]:
    """The cells stored so far."""
    found = Path(output_dir).glob("cells/*/")
    return sorted(path.name for path in found if CELL_NAME.fullmatch(path.name))


def damage(output_dir: str | Path, cell: str) -> str | None:
    """What is wrong with a stored cell, or None if it is intact."""
    try:
        read_facts(output_dir, cell)
        read_config(output_dir, cell)
        for name in SCHEMAS:
            read_table(output_dir, cell, name)
    except UserError as error:
        return str(error).splitlines()[0]
    return None


def read_facts(output_dir: str | Path, cell: str) -> CellFacts:
    with _checked(output_dir, cell, "cell.json") as content:
        facts = _FACTS.validate_json(content)
    if facts.cell != cell:
        raise UserError(
            f"{Path(output_dir, 'cells', cell)} holds the cell {facts.cell}, so it was copied or renamed.\n"
            "Give it that name again, or move it out of cells/."
        )
    return facts


def read_config(output_dir: str | Path, cell: str) -> str:
    with _checked(output_dir, cell, "config.yaml") as content:
        return content.decode()


def read_table(output_dir: str | Path, cell: str, name: str) -> pa.Table:
    """One of a cell's tables, named as in SCHEMAS."""
    with _checked(output_dir, cell, f"{name}.parquet") as content:
        return pq.ParquetFile(pa.BufferReader(content), page_checksum_verification=True).read(
            use_threads=False
        )


def read_cell(output_dir: str | Path, cell: str) -> CellRecord:
    tables = {
        name: [row(**values) for values in known_rows(read_table(output_dir, cell, name), SCHEMAS[name])]
        for name, row in _ROWS.items()
    }
    return CellRecord(read_facts(output_dir, cell), read_config(output_dir, cell), **tables)


def known_rows(table: pa.Table, schema: pa.Schema) -> list[dict[str, Any]]:
    """Without the columns that a later release added, which it may do within one format version."""
    return table.select([name for name in table.column_names if name in schema.names]).to_pylist()


def lock(output_dir: str | Path, name: str = "store") -> FileLock:
    return FileLock(Path(output_dir, f".{name}.lock"))


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """A path to write to, which takes the place of `path` once the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    staging = _hidden_sibling(path)
    try:
        yield staging
        staging.replace(path)
    finally:
        staging.unlink(missing_ok=True)


@contextmanager
def reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, pa.ArrowException) as error:
        raise UserError(f"Cannot read {path}: {error}\nRestore the file, or make it again.") from error


@contextmanager
def _checked(output_dir: str | Path, cell: str, name: str) -> Iterator[bytes]:
    """The content of a cell's file. Parquet's own checksums cover its pages, but not its footer."""
    path = Path(output_dir, "cells", cell, name)
    with reading(path):
        content, checksums = path.read_bytes(), path.with_name(CHECKSUMS)
        if checksums.exists() and _checksum(name, content) not in checksums.read_bytes():
            raise ValueError(f"it does not match {CHECKSUMS}, so it has changed since it was stored.")
        yield content


def _checksum(name: str, content: bytes) -> bytes:
    return f"{hashlib.sha256(content).hexdigest()}  {name}\n".encode()


def _hidden_sibling(path: Path) -> Path:
    return path.with_name(f".{os.getpid()}-{uuid.uuid4().hex}{path.suffix}")
