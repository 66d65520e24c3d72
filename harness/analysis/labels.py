"""Short names for cells, and for the settings within which cells can be compared."""

import json
from collections.abc import Mapping, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

BUILT_IN = ("baseline", "draft", "ngram", "medusa", "eagle3")
# Cells that agree in all of these decode the same prompts in the same way.
SETTING = (
    "runner",
    "model",
    "dataset",
    "dtype",
    "device",
    "backend",
    "batch_size",
    "temperature",
    "top_k",
    "top_p",
    "max_new_tokens",
    "ignore_eos",
    "seed",
    "machine",
    "dataset_hash",
)


def is_lossy(cells: pd.DataFrame) -> pd.Series:
    return (cells["verify"] == "typical") | (cells["lossless"] == "lossy")


def on_recorded_answers(runner_options: str) -> bool:
    return json.loads(runner_options).get("answers") == "recorded"


def settings(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each cell, the parts of its setting that tell it from the others; empty if there is one setting."""
    by_name = {cell["cell"]: cell for cell in cells}
    # A cell that never ran may not know its dtype or its prompts, but its baseline does.
    known = [cell if cell["status"] == "ok" else by_name.get(cell["baseline"], cell) for cell in cells]
    runners = {(cell["runner"], cell["runner_options"]) for cell in known}
    known = [{**cell, **_runner_keys(cell, runners), **_model_keys(cell)} for cell in known]
    measured = [cell for cell in known if cell["status"] == "ok"]
    # What a runner has none of, such as a backend, tells nothing apart.
    varied = [key for key in SETTING if len({cell[key] for cell in measured} - {None}) > 1]
    # The prompts' hash follows from the dataset and the seed, so it is named only where nothing else differs.
    keys = [key for key in varied if key != "dataset_hash" or key in _telling(measured, varied)]
    keys += sorted({key for cell in known for key in cell if key.startswith(("model.", "runner."))})
    return [", ".join(_pair(key, cell[key]) for key in keys if cell.get(key) is not None) for cell in known]


def without(setting: str, key: str) -> str:
    return ", ".join(part for part in setting.split(", ") if not part.startswith(f"{key}="))


def variants(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each cell, whatever besides its tree tells it from others of its strategy and setting."""
    described = [{**json.loads(cell["options"]), **cell} for cell in cells]
    names = []
    for cell in described:
        own = [other for other in described if other["strategy"] == cell["strategy"]]
        twins = [
            other for other in own if (other["setting"], _shape(other)) == (cell["setting"], _shape(cell))
        ]
        options = sorted({key for other in own for key in json.loads(other["options"])})
        known = ["run", *options, "verify", "tree_width", "drafter", "repeats"]
        # A difference in the drafter or its tree is always named, or its effect would be put down to another.
        differing = [key for key in (*options, "tree_width", "drafter") if _telling(twins, [key])]
        needed = _telling(twins, known)
        keys = [key for key in known if key in needed or key in differing]
        if sum(all(other.get(key) == cell.get(key) for key in keys) for other in twins) > 1:
            keys.append("cell")
        shown = cell | {"drafter": _drafter_name(cell, twins)}
        names.append(" ".join(_pair(key, shown[key]) for key in keys if shown.get(key) is not None))
    return names


def label(cell: Mapping[str, Any]) -> str:
    """As in `eagle3 dynamic K=4 N=15`. It names another runner, and output that is not the target's."""
    text = " ".join(part for part in (cell["strategy"], _shape(cell), cell["variant"]) if part)
    remarks = [] if cell["runner"] == "engine" else [cell["runner"]]
    if on_recorded_answers(cell["runner_options"]):
        remarks.append("recorded answers")
    if cell["lossless"] == "fault":
        remarks.append("fault")
    elif cell["verify"] == "typical" or cell["lossless"] == "lossy":
        remarks.append("lossy")
    return f"{text} ({', '.join(remarks)})" if remarks else text


def full_labels(summary: pd.DataFrame) -> list[str]:
    """Labels that stay distinct where several settings are shown together."""
    return qualified(list(summary["label"]), list(summary["setting"]))


def qualified(names: list[str], settings: list[str]) -> list[str]:
    rest = [without(setting, "runner") for setting in settings]  # A label holds its runner.
    if len(set(rest)) < 2:
        return names
    return [f"{name} [{setting}]" if setting else name for name, setting in zip(names, rest, strict=True)]


def order(cell: Mapping[str, Any]) -> tuple[Any, ...]:
    """A sort key: by setting, then the baseline, the built-in strategies and the others, each by size."""
    strategy = cell["strategy"]
    return (
        *(cell[key] for key in ("model", "dataset", "batch_size", "temperature", "setting")),
        BUILT_IN.index(strategy) if strategy in BUILT_IN else len(BUILT_IN),
        strategy,
        cell["tree"] or "",
        cell["draft_length"] or 0,
        cell["nodes"] or 0,
        cell["cell"],
    )


def _runner_keys(cell: Mapping[str, Any], runners: set[tuple[str, str]]) -> dict[str, Any]:
    """Those of its runner's keys that differ among that runner's cells."""
    others = [json.loads(options) for runner, options in runners if runner == cell["runner"]]
    own = json.loads(cell["runner_options"])
    return {f"runner.{key}": value for key, value in own.items() if _telling(others, [key])}


def _model_keys(cell: Mapping[str, Any]) -> dict[str, Any]:
    """Always named: the target is not what its path says."""
    return {f"model.{key}": value for key, value in json.loads(cell["model_options"]).items()}


def _shape(cell: Mapping[str, Any]) -> str:
    if cell["strategy"] == "baseline":
        return ""
    depth = f"K={cell['draft_length']}" if cell["draft_length"] else None
    nodes = f"N={cell['nodes']}" if cell["nodes"] and cell["tree"] not in ("chain", "adaptive") else None
    threshold = None if pd.isna(cell.get("tree_threshold")) else f"threshold={cell['tree_threshold']:g}"
    return " ".join(part for part in (cell["tree"], depth, nodes, threshold) if part)


def _drafter_name(cell: Mapping[str, Any], twins: Sequence[Mapping[str, Any]]) -> str | None:
    """`self` for the target, and otherwise the path's last part, unless another drafter's ends alike."""
    if not (path := cell["drafter"]):
        return None
    if path == cell["model"]:
        return "self"
    name, others = PurePath(path).name, {other["drafter"] for other in twins} - {path, None}
    return name if name and all(PurePath(other).name != name for other in others) else path


def _telling(cells: Sequence[Mapping[str, Any]], keys: Sequence[str]) -> list[str]:
    """Those of `keys`, in order, that each split the cells further than the ones before."""
    chosen: list[str] = []
    groups = 1
    for key in keys:
        count = len({tuple(str(cell.get(name)) for name in [*chosen, key]) for cell in cells})
        if count > groups:
            chosen, groups = [*chosen, key], count
    return chosen


def _pair(key: str, value: Any) -> str:
    if key == "dataset_hash":
        return f"prompts={str(value)[:8]}"
    return f"{key}={value:g}" if isinstance(value, float) else f"{key}={value}"
