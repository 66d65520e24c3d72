"""Takes over an output folder: keeps the cells that are still valid, and sets any others aside."""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Any

from filelock import Timeout

from harness.analysis import store
from harness.errors import UserError
from harness.experiment.inputs import digest

SUPERSEDED, DAMAGED, PROGRESS, FINISHED = "superseded", "damaged", ".progress", ".finished"
# What `publish` writes.
DERIVED = (
    "summary.csv",
    "report.html",
    "plots",
    "tables",
    "specbench",
    *(f"{n}.parquet" for n in ("summary", *store.SCHEMAS)),
)


@contextmanager
def claim(output_dir: Path) -> Iterator[None]:
    """Hold the folder against other sweeps. Refuses one in which we would overwrite someone's files."""
    try:
        created = not output_dir.exists()
        output_dir.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise UserError(
            f"Cannot use output_dir={output_dir}: {error.strerror}. Give another folder."
        ) from error
    if (output_dir / "manifest.json").exists():
        store.read_manifest(output_dir)
    elif taken := [name for name in ("cells", *DERIVED) if (output_dir / name).exists()]:
        raise UserError(
            f"{output_dir} is not a run, and its {taken[0]} would be overwritten. Give another output_dir."
        )
    try:
        held = store.lock(output_dir, "sweep").acquire(timeout=0)
    except Timeout as error:
        raise UserError(
            f"Another sweep is writing to {output_dir}. Wait, or give another output_dir."
        ) from error
    try:
        with held:
            yield
    except UserError:
        if created and not holds_results(output_dir):
            shutil.rmtree(output_dir, ignore_errors=True)  # a refused command leaves no empty run
        raise


def holds_results(output_dir: Path) -> bool:
    return any(output_dir.glob("[!.]*/*")) or any(output_dir.glob(f"{PROGRESS}/*/*"))


def mark_finished(output_dir: Path, asked: Sequence[str]) -> None:
    """Record that the stored cells are all that a command with these fingerprints can give."""
    with store.replacing(output_dir / FINISHED) as staging:
        staging.write_text(digest(asked, _states(output_dir)))


def finished_cells(output_dir: Path, asked: Sequence[str]) -> int:
    """How many cells the folder holds, if nothing is left for this command to do. Otherwise 0."""
    with suppress(OSError, UserError):
        states = _states(output_dir)
        marked = (output_dir / FINISHED).read_bytes() == digest(asked, states).encode()
        if marked and not any(
            status == "failed" or store.damage(output_dir, name) for name, _, status in states
        ):
            return len(states)
    return 0


def resume(
    output_dir: Path, wanted: Mapping[str, str], manifest: dict[str, Any]
) -> tuple[set[str], list[str]]:
    """Of the `wanted` names and fingerprints, the names that are done; and what was moved, for the user.

    Every step leaves a folder that loads, and from which this can start again.
    """
    remarks = []
    for name in store.cell_names(output_dir):
        if damage := store.damage(output_dir, name):
            place = _new_folder(output_dir / DAMAGED)
            (output_dir / "cells" / name).rename(place / name)
            remarks.append(f"{damage} The folder was moved to {place}.")
    states = _states(output_dir)
    others = [name for name, fingerprint, _ in states if wanted.get(name) != fingerprint]
    done = {name for name, _, status in states if name not in others and status == "ok"}
    # What the workers of kept cells recorded is still true; all else is this sweep's to say.
    before = store.read_manifest(output_dir) if done else {}
    if others:
        remarks.append(
            f"Cells with other settings, weights or code were moved to {_set_aside(output_dir, others)}"
        )
    with store.lock(output_dir), store.replacing(output_dir / "manifest.json") as staging:
        entries = {**before, "format_version": store.FORMAT_VERSION, **manifest}
        staging.write_text(json.dumps(entries, indent=1) + "\n", encoding="utf-8")

    # A mistyped command may have set a long sweep aside. Giving the right one again brings it back.
    for run in sorted(output_dir.glob(f"{SUPERSEDED}/*"), reverse=True):
        for name in set(store.cell_names(run)) & wanted.keys() - done:
            with suppress(UserError):  # It is damaged, so it runs again.
                record = store.read_cell(run, name)
                if (record.facts.fingerprint, record.facts.status) == (wanted[name], "ok"):
                    kept = {
                        k: v
                        for k, v in store.read_manifest(run).items()
                        if k not in (*manifest, "format_version")
                    }
                    store.update_manifest(output_dir, kept)
                    store.write_cell(output_dir, record)
                    done.add(name)
    return done, remarks


def _states(run: Path) -> list[tuple[str, str | None, str]]:
    stored = (store.read_facts(run, name) for name in store.cell_names(run))
    return [(facts.cell, facts.fingerprint, facts.status) for facts in stored]


def _new_folder(parent: Path) -> Path:
    folder = parent / f"{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder.mkdir(parents=True)
    return folder


def _set_aside(output_dir: Path, cells: Sequence[str]) -> Path:
    """Move cells, and the reports that show them, to a folder that loads as a run of its own."""
    aside = _new_folder(output_dir / SUPERSEDED)
    (aside / "cells").mkdir()
    shutil.copy(output_dir / "manifest.json", aside)
    for name in DERIVED:
        if (output_dir / name).exists():
            (output_dir / name).rename(aside / name)
    for name in cells:
        (output_dir / "cells" / name).rename(aside / "cells" / name)
    return aside
