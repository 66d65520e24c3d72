"""What the gate knows of a run. Saved, it is a reference: one small file without the dataset's text."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
import pandas as pd
from pydantic import Field, TypeAdapter

from harness.analysis import metrics, store
from harness.analysis.labels import full_labels, on_recorded_answers
from harness.analysis.results import Results, load
from harness.errors import UserError

FILE = "reference.json"


@dataclass(frozen=True)
class Measure:
    """A pooled ratio and, for a sampled run, what its noise is estimated from."""

    value: float
    variance: float = 0.0  # if rounds were independent
    residuals: tuple[float, ...] = ()  # each conversation's pull on the ratio, in order of prompt id
    # Each conversation's two sums in that order, as in "3/5 4/7". Format 1 has none.
    counts: Annotated[str, Field(pattern=r"^(\d+/\d+( |$))*$")] = ""

    @property
    def sums(self) -> np.ndarray:
        """[2, conversations]"""
        return np.array(self.counts.replace("/", " ").split(), float).reshape(-1, 2).T


@dataclass(frozen=True)
class GatedCell:
    name: str
    status: str
    lossless: str | None
    target: str
    dataset: str
    setting: dict[str, Any]  # runs that differ here cannot be compared
    design: dict[str, Any]  # cells that agree here, in one setting, are the same cell
    hints: dict[str, Any]  # these only choose among several such cells
    measures: dict[str, Measure]
    # Each conversation's id and category, in the measures' order. A saved reference leaves them out.
    prompts: Annotated[tuple[tuple[str, str], ...], Field(exclude=True)] = ()


@dataclass(frozen=True)
class _Reference:
    kind: Literal["specsweep reference"]
    format_version: int
    cells: list[GatedCell]


_REFERENCE = TypeAdapter(_Reference)


def gated_cells(results: Results) -> list[GatedCell]:
    summary = results.summary.astype(object).where(results.summary.notna(), None)
    # A repeat emits the same tokens again, and would only make the noise look smaller.
    counts = metrics.counts(results.summary, results.requests, results.rounds).query("repeat == 0")
    cells = []
    for cell, name in zip(summary.to_dict("records"), full_labels(summary), strict=True):
        sampled = cell["temperature"] > 0
        # The weights' revision, so that a target is the same wherever its folder is.
        revisions = results.manifests[cell["run"]].get("models", {})
        setting = {
            "target": revisions.get(cell["model"]) or cell["model"],
            **{key: revisions.get(value, value) for key, value in json.loads(cell["model_options"]).items()},
            "dataset": cell["dataset_hash"] or cell["dataset"],
            **{key: cell[key] for key in ("dtype", "temperature", "max_new_tokens", "ignore_eos")},
            "top_k": cell["top_k"] if sampled else 0,
            "top_p": cell["top_p"] if sampled else 1.0,
        }
        # Only what departs from the engine's rounds is named, as format 1 knew no others.
        if cell["runner"] not in ("engine", "replay"):
            setting["runner"] = cell["runner"]
        if on_recorded_answers(cell["runner_options"]):
            setting["answers"] = "recorded"
        design = {key: cell[key] for key in ("strategy", "tree", "draft_length", "nodes", "tree_width")}
        # Only a user's own paths are part of the design: a change to a built-in shape is ours to answer for.
        design["paths"] = _digest(cell["tree_paths"]) if cell["tree"] == "paths" else None
        if cell["tree_threshold"] is not None:  # Earlier references lack the key.
            design["tree_threshold"] = cell["tree_threshold"]
        hints = {key: cell[key] for key in ("options", "verify", "seed", "batch_size", "backend", "device")}
        hints |= {"drafter": _digest(cell["drafter"]), "replayed": cell["runner"] == "replay"}
        own = results.conversations[results.conversations["cell"] == cell["cell"]]
        prompts = tuple(sorted(zip(own["prompt_id"], own["category"], strict=True)))
        measures = _measures(counts[counts["cell"] == cell["cell"]], [name for name, _ in prompts], sampled)
        described = (name, cell["status"], cell["lossless"], cell["model"], cell["dataset"])
        cells.append(GatedCell(*described, setting, design, hints, measures, prompts))
    return cells


def _measures(counts: pd.DataFrame, prompts: list[str], sampled: bool) -> dict[str, Measure]:
    measures = {}
    for name, columns in metrics.ACCEPTANCE.items():
        above, below = (counts[column] for column in columns)
        if below.sum():
            value = float(above.sum() / below.sum())
            pulls = (above - value * below) / below.sum()
            residuals = pulls.groupby(counts["prompt_id"]).sum().reindex(prompts, fill_value=0)
            noise = (float(np.sum(pulls**2)), tuple(residuals.round(6))) if sampled else (0.0, ())
            sums = counts.groupby("prompt_id")[list(columns)].sum().reindex(prompts, fill_value=0)
            measures[name] = Measure(value, *noise, " ".join(f"{a:.0f}/{b:.0f}" for a, b in sums.to_numpy()))
    return measures


def read_reference(folder: Path) -> tuple[Path, list[GatedCell]]:
    """The cells of a saved reference or else of a whole run, and where they were read."""
    if (folder / FILE).exists():
        return folder / FILE, _parse(folder / FILE)
    if (folder / "manifest.json").exists():
        return folder, gated_cells(load(folder))
    raise UserError(f"{folder} is not a folder with a reference or a run in it. Add --update to make one.")


def write_reference(folder: Path, cells: list[GatedCell]) -> Path:
    """Write one file in `folder`. Nothing else is touched, and only a reference is ever replaced."""
    path = folder / FILE
    if path.exists():
        _parse(path)
    reference = _Reference("specsweep reference", store.FORMAT_VERSION, cells)
    with store.replacing(path) as staging:
        staging.write_bytes(_REFERENCE.dump_json(reference, indent=1) + b"\n")
    return path


def _parse(path: Path) -> list[GatedCell]:
    with store.reading(path):
        content = json.loads(path.read_bytes())
        if not isinstance(content, dict) or content.get("kind") != "specsweep reference":
            raise UserError(f"{path} is not a specsweep reference. Give another folder.")
        store.check_version(content, path)
        return _REFERENCE.validate_python(content).cells


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]
