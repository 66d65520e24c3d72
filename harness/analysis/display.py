"""Names for a paper's tables and figures, where what all cells share is said once."""

import json
from collections.abc import Callable, Collection, Sequence
from pathlib import PurePath
from typing import Any

import pandas as pd

from harness.analysis.labels import STRATEGY_NAMES, endings, label_parts, pair, remarks, setting_parts

DATASET_NAMES = {
    "builtin": "Built-in",
    "cnn_dailymail": "CNN/DailyMail",
    "gsm8k": "GSM8K",
    "humaneval": "HumanEval",
    "mt_bench": "MT-Bench",
    "spec_bench": "Spec-Bench",
}


def dataset_name(label: str) -> str:
    return DATASET_NAMES.get(label, label)


def short_settings(settings: Sequence[str]) -> list[str]:
    """Settings for a reader: without what all of them share, and with models and datasets by name alone."""
    parts = [[part.partition("=") for part in setting_parts(setting)] for setting in settings]
    models = endings(value for own in parts for key, _, value in own if key == "model")

    def shown(key: str, sign: str, value: str) -> str:
        if key == "model":
            return models[value]
        return dataset_name(value) if key == "dataset" else key + sign + value

    return [", ".join(shown(*part) for part in own if any(part not in o for o in parts)) for own in parts]


def common_setting(cells: pd.DataFrame) -> str:
    """In words, what a reader must know of the setting, as far as these cells share it."""
    words: dict[str, Callable[[Any], str]] = {
        "model": lambda path: PurePath(path).name,
        "dtype": str,
        "temperature": lambda value: f"temperature {value:g}" if value else "greedy",
        "batch_size": lambda size: f"batch size {size}",
        "model_written": lambda written: "model-written prompts" if written else "",
    }
    shared = (key for key in words if cells[key].nunique() == 1 and cells[key].notna().all())
    first, *others = map(json.loads, cells["model_options"])
    options = [pair(*item) for item in first.items() if all(item in other.items() for other in others)]
    return ", ".join(filter(None, [*(words[key](cells[key].iloc[0]) for key in shared), *options]))


def short_labels(cells: pd.DataFrame, hidden: Collection[str] = ()) -> tuple[list[str], str]:
    """Labels for a reader, and apart from them what all the drafting cells share."""
    rows = cells.to_dict("records")
    parts = [label_parts(row, hidden) for row in rows]
    drafting = [own for own, row in zip(parts, rows, strict=True) if row["strategy"] != "baseline"]
    # A baseline's own parts say which run it is of, and stay.
    shared = [part for part in (drafting or [[]])[0] if all(part in own for own in drafting)]
    names = []
    for row, own in zip(rows, parts, strict=True):
        rest = own if row["strategy"] == "baseline" else [part for part in own if part not in shared]
        names.append(" ".join([STRATEGY_NAMES.get(row["strategy"], row["strategy"]), *rest]) + remarks(row))
    return names, " ".join(shared)
