"""Names for cells, such as `eagle3-dynamic-k4-n15-w4-b16`: readable, and the same on every run."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import PurePath
from typing import Any

from harness.config import Cell

SHORT = {"batch_size": "b", "temperature": "t", "nodes": "n", "width": "w"}
BARE = {"path", "name", "dtype", "verify", "quantize", "device", "backend"}  # the value says it all
LONGEST = 96


def name_cells(cells: Sequence[Cell]) -> list[str]:
    """Strategy, tree and its size, then each other setting that differs between cells of one strategy."""
    settings = [_settings(cell) for cell in cells]
    keys = {key for own in settings for key in own}
    values: dict[Hashable, set[str]] = defaultdict(set)
    for cell, own in zip(cells, settings, strict=True):
        for key in keys:
            values[_scope(key, cell)].add(repr(own.get(key)))
    names = []
    for cell, own in zip(cells, settings, strict=True):
        parts = [cell.strategy.name]
        if cell.tree:
            parts += [cell.tree.name, f"k{cell.draft_length}"]
            parts += [_part(key, cell.tree.options[key]) for key in SHORT if key in cell.tree.options]
        parts += [_part(k, v) for k, v in own.items() if v is not None and len(values[_scope(k, cell)]) > 1]
        names.append(re.sub(r"[^A-Za-z0-9_.=-]+", "_", "-".join(parts)))
    # Shortened paths can coincide, and some file systems ignore case.
    folded = Counter(name.casefold() for name in names)
    return [
        name if folded[name.casefold()] == 1 and len(name) <= LONGEST else _distinguish(name, cell)
        for name, cell in zip(names, cells, strict=True)
    ]


def name_drafters(cells: Sequence[Cell]) -> list[str]:
    """For cells that differ only in their drafters: `draft-int8`."""
    return name_cells([replace(cell, tree=None) for cell in cells])


def _settings(cell: Cell) -> dict[str, Any]:
    flat = {key: value for key, value in asdict(cell).items() if not isinstance(value, dict)}
    groups: dict[str, Mapping[str, Any]] = {
        "runner": {"name": cell.runner.name, **cell.runner.options},
        "strategy": cell.strategy.options,
        "tree": {k: v for k, v in cell.tree.options.items() if k not in SHORT} if cell.tree else {},
        "model": asdict(cell.model),
        "dataset": asdict(cell.dataset),
        "sampling": asdict(cell.sampling),
    }
    nested = {f"{group}.{key}": value for group, values in groups.items() for key, value in values.items()}
    return nested | {key: flat[key] for key in flat if key not in ("draft_length", "overrides", "tree")}


def _scope(key: str, cell: Cell) -> Hashable:
    """The cells among which a difference in `key` does not follow from one that the name shows."""
    group, shared = key.partition(".")[0], None
    if group == "tree":
        shared = cell.tree and cell.tree.name
    elif group in ("dataset", "runner") and key != f"{group}.name":
        shared = getattr(cell, group).name
    elif group in ("model", "strategy") and key != "model.path":
        shared = cell.model.path
    elif key in ("sampling.top_k", "sampling.top_p", "verify"):
        shared = str(cell.sampling.temperature)
    return cell.strategy.name, key, shared


def _part(key: str, value: Any) -> str:
    key = key.rpartition(".")[2]
    if key in ("path", "file", "adapter"):
        value = PurePath(value).name
    text = f"{value:g}" if isinstance(value, float) else str(value)
    if len(text) > 32 or isinstance(value, list | tuple | dict):
        text = _digest(value)
    return text if key in BARE else f"{SHORT.get(key, f'{key}=')}{text}"


def _distinguish(name: str, cell: Cell) -> str:
    return f"{name[:LONGEST]}-{_digest((cell.tree, _settings(cell)))}"


def _digest(value: Any) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:6]
