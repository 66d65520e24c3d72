"""Config keys as columns of the summary."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pandas as pd
import yaml

# A group's choice is a column already, and its `_target_` follows from it.
_CHOICES = {f"{group}.{key}" for group in ("runner", "strategy", "tree") for key in ("name", "_target_")}


def read_keys(config: str) -> dict[str, Any]:
    """A stored config by dotted key. A list is kept as JSON, so that cells can be grouped by it."""
    values = yaml.load(config, getattr(yaml, "CSafeLoader", yaml.SafeLoader)) or {}
    return {key: _scalar(value) for key, value in flattened(values) if key not in _CHOICES}


def flattened(values: Mapping[str, Any], prefix: str = "", joint: str = ".") -> Iterator[tuple[str, Any]]:
    for key, value in values.items():
        if isinstance(value, Mapping):
            yield from flattened(value, f"{prefix}{key}{joint}", joint)
        else:
            yield f"{prefix}{key}", value


def columns(cells: Sequence[Mapping[str, Any]]) -> pd.DataFrame:
    """For each cell, its strategy's options, and every other key in which the cells differ."""
    configs = [
        {key: _scalar(value) for key, value in flattened(json.loads(cell["options"]), "strategy.")}
        | {key: value for key, value in cell["config"].items() if key not in cell}
        for cell in cells
    ]
    # A baseline is alone, so it never takes turns, whatever was asked.
    drafting = [config for config, cell in zip(configs, cells, strict=True) if cell["strategy"] != "baseline"]
    keys = sorted(
        key
        for key in {key for config in configs for key in config}
        if key.startswith("strategy.") or len({each[key] for each in drafting or configs if key in each}) > 1
    )
    table = pd.DataFrame([[config.get(key) for key in keys] for config in configs], columns=keys)
    # A key may mean a number to one strategy and a word to another. A Parquet column holds one type.
    loose = [key for key in keys if table[key].dtype == object]
    mixed = [
        key for key in loose if pd.api.types.infer_dtype(table[key]) not in ("boolean", "string", "empty")
    ]
    return table.assign(**{key: table[key].map(str, na_action="ignore") for key in mixed})


def _scalar(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value
