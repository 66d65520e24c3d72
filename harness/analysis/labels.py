"""Short names for cells, and for the settings within which cells can be compared."""

import json
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

# In the order in which they are shown.
STRATEGY_NAMES = {
    "baseline": "Plain decoding",
    "draft": "Draft model",
    "ngram": "N-gram",
    "suffix": "Suffix",
    "medusa": "Medusa",
    "eagle": "EAGLE",
    "eagle3": "EAGLE-3",
    "mtp": "MTP",
    "dflash": "DFlash",
    "dspark": "DSpark",
}
BUILT_IN = tuple(STRATEGY_NAMES)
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
_FOLLOWERS = {
    "tree.nodes": ("N",),
    "tree.width": ("tree_width", "N"),
    "strategy.path": ("drafter",),
    "dataset.context_tokens": ("dataset",),
    "model.dtype": ("dtype",),
}
_LOCATION = {"dataset.name", "dataset.path", "dataset.origin"}  # which a dataset's label tells


def is_lossy(cells: pd.DataFrame) -> pd.Series:
    return (cells["verify"] == "typical") | (cells["lossless"] == "lossy")


def on_recorded_answers(runner_options: str) -> bool:
    return json.loads(runner_options).get("answers") == "recorded"


def dataset_labels(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    """Each cell's dataset as the user named it. One that has no name goes by its file's."""
    paths = [
        cell["config"].get("dataset.path") if cell["dataset"].partition("+")[0] == "file" else None
        for cell in cells
    ]
    # The same prompts have one name, wherever they were read.
    first: dict[Any, str] = {}
    paths = [
        p and first.setdefault(cell["dataset_hash"] or p, p) for cell, p in zip(cells, paths, strict=True)
    ]
    stems = {path: re.sub(r"(\.[a-z]+)(\.gz)?$", "", path, flags=re.IGNORECASE) for path in first.values()}
    names = endings(stems.values())
    if len(set(stems.values())) < len(stems):
        stems, names = {path: path for path in stems}, endings(stems)
    return [
        names[stems[path]] + cell["dataset"].removeprefix("file") if path else cell["dataset"]
        for cell, path in zip(cells, paths, strict=True)
    ]


def endings(paths: Iterable[str]) -> dict[str, str]:
    """Each path by its shortest ending that tells it from the others."""
    parts = {path: PurePath(path).parts for path in paths}
    names = {}
    for path, own in parts.items():
        others = set(parts.values()) - {own}
        sizes = (n for n in range(1, len(own)) if all(other[-n:] != own[-n:] for other in others))
        names[path] = PurePath(*own[-next(sizes, len(own)) :]).as_posix()
    return names


def settings(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each cell, the parts of its setting that tell it from the others; empty if there is one setting."""
    by_name = {cell["cell"]: cell for cell in cells}
    # A cell that never ran may not know its dtype or its prompts, but its baseline does.
    known = [cell if cell["status"] == "ok" else by_name.get(cell["baseline"], cell) for cell in cells]
    runners = {(cell["runner"], cell["runner_options"]) for cell in known}
    known = [
        {**cell["config"], **cell, "dataset": cell["dataset_label"]}
        | {"named": _runner_keys(cell, runners) | _model_keys(cell)}
        for cell in known
    ]
    measured = [cell for cell in known if cell["status"] == "ok"]
    # What a runner has none of, such as a backend, tells nothing apart.
    varied = [key for key in SETTING if len({cell[key] for cell in measured} - {None}) > 1]
    keys = [key for key in varied if key != "dataset_hash"]
    # Other prompts of one dataset go by the keys that made them so, and only failing that by their hash.
    if "dataset_hash" in _telling(measured, varied):
        causes = sorted({key for cell in measured for key in cell if key.startswith("dataset.")} - _LOCATION)
        causes = [key for key in causes if not _splits_prompts(measured, keys, key)]
        keys += [key for key in _telling(measured, [*keys, *causes, "dataset_hash"]) if key not in keys]
    pairs = [[*((key, cell.get(key)) for key in keys), *sorted(cell["named"].items())] for cell in known]
    return [", ".join(pair(key, value) for key, value in own if value is not None) for own in pairs]


def setting_parts(setting: str) -> list[str]:
    return re.split(r", (?=[\w.]+=)", setting) if setting else []


def without(setting: str, *keys: str) -> str:
    return ", ".join(part for part in setting_parts(setting) if part.partition("=")[0] not in keys)


def is_of_dataset(part: str, named: bool = True) -> bool:
    """Whether a part of a setting says which prompts were run. `named` includes the dataset's own name."""
    return part.startswith(("dataset.", "prompts=")) or (named and part.startswith("dataset="))


def variants(cells: Sequence[Mapping[str, Any]]) -> list[str]:
    """For each cell, whatever besides its tree tells it from others of its strategy and setting."""
    described = [{**cell["config"], **json.loads(cell["options"]), **cell} for cell in cells]
    names = []
    for cell in described:
        own = [other for other in described if other["strategy"] == cell["strategy"]]
        twins = [
            other
            for other in own
            if (other["setting"], shape_name(other)) == (cell["setting"], shape_name(cell))
        ]
        options = sorted({key for other in own for key in json.loads(other["options"])})
        known = ["run", *options, "verify", "tree_width", "drafter", "repeats", "cuda_graphs", "interleave"]
        # A difference in the drafter or its tree is always named, or its effect would be put down to another.
        differing = [key for key in (*options, "tree_width", "drafter") if _telling(twins, [key])]
        needed = _telling(twins, known)
        keys = [key for key in known if key in needed or key in differing]
        if sum(all(other.get(key) == cell.get(key) for key in keys) for other in twins) > 1:
            keys.append("cell")
        shown = cell | {"drafter": drafter_name(cell, twins)}
        names.append(" ".join(pair(key, shown[key]) for key in keys if shown.get(key) is not None))
    return names


def label(cell: Mapping[str, Any], hidden: Collection[str] = ()) -> str:
    """As in `eagle3 dynamic K=4 N=15`. It names another runner, and output that is not the target's."""
    return " ".join([cell["strategy"], *label_parts(cell, hidden)]) + remarks(cell)


def label_parts(cell: Mapping[str, Any], hidden: Collection[str]) -> list[str]:
    """A part such as `K=4` is left out if its key is `hidden`. The kind of tree has the key "tree"."""
    parts = filter(None, [*shape_name(cell).split(), *re.split(r" (?=[\w.]+=)", cell["variant"])])
    return [part for part in parts if (part.partition("=")[0] if "=" in part else "tree") not in hidden]


def moving_with(column: str) -> set[str]:
    """The keys, in a label or a setting, that change along a summary column."""
    known = column in SETTING or "." in column or column in ("verify", "cuda_graphs", "interleave", "repeats")
    bare = re.sub(r"^(strategy|tree|sampling)\.", "", column)  # as these groups' keys are written
    return {column, bare, *_FOLLOWERS.get(column, () if known else ("K", "N"))}


def remarks(cell: Mapping[str, Any]) -> str:
    said = [] if cell["runner"] == "engine" else [cell["runner"]]
    if on_recorded_answers(cell["runner_options"]):
        said.append("recorded answers")
    if cell["lossless"] == "fault":
        said.append("fault")
    elif cell["verify"] == "typical" or cell["lossless"] == "lossy":
        said.append("lossy")
    return f" ({', '.join(said)})" if said else ""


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
        *(cell[key] for key in ("model", "dataset_label", "batch_size", "temperature", "setting")),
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


def shape_name(cell: Mapping[str, Any]) -> str:
    if cell["strategy"] == "baseline":
        return ""
    nodes = None if cell["tree"] in ("chain", "adaptive") else cell["nodes"]
    sizes = {"K": cell["draft_length"], "N": nodes, "threshold": cell.get("tree_threshold")}
    tree = [cell["tree"]] if pd.notna(cell["tree"]) else []
    return " ".join([*tree, *(pair(key, size) for key, size in sizes.items() if pd.notna(size))])


def drafter_name(cell: Mapping[str, Any], twins: Sequence[Mapping[str, Any]]) -> str | None:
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


def _splits_prompts(cells: Sequence[Mapping[str, Any]], keys: Sequence[str], key: str) -> bool:
    """Whether `key` differs between cells of one setting, which ran the very same prompts."""
    return key in _telling(cells, [*keys, "dataset_hash", key])


def pair(key: str, value: Any) -> str:
    if key == "dataset_hash":
        return f"prompts={str(value)[:8]}"
    return f"{key}={value:.15g}" if isinstance(value, float) else f"{key}={value}"
