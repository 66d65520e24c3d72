"""Cells that differ only in seed or prompts, joined into one.

Their raw rows are joined, so every metric and interval is derived as for one run. A prompt that several
of them answered is one conversation with several repeats: seeing it again says little about other prompts.
"""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from harness.analysis.metrics import PHASES
from harness.errors import UserError

StoredCell = dict[str, Any]  # its facts, where it is stored, and its `config` by dotted key
SAME_FACTS = (
    *("machine", "runner", "runner_options", "server_version", "model", "model_options", "dtype", "device"),
    *("backend", "strategy", "drafter", "options", "tree", "draft_length", "nodes", "tree_paths", "verify"),
    *("batch_size", "temperature", "top_k", "top_p", "max_new_tokens", "ignore_eos", "graphs"),
)
# These say where the prompts are and which to take. The other keys of a dataset change what is sent.
_CHOICE = ("name", "path", "origin", "subset", "split", "field", "skip_invalid", "categories", "limit")
FREE_KEYS = {"seed", "repeats", "keep_text", *(f"dataset.{key}" for key in _CHOICE)}
VERDICTS = ("fault", "lossy", "tie", "exact")  # the gravest first


def pool_cells(cells: Sequence[StoredCell], manifests: Mapping[str, Any]) -> list[StoredCell]:
    """Each measured cell with those like it as its `members`. Datasets that one run compares stay apart."""
    measured = [cell for cell in cells if cell["status"] == "ok"]
    datasets = {(cell["run"], cell["dataset_label"]) for cell in measured}
    apart = len(datasets) > len({run for run, _ in datasets})
    identities = [_identity(cell, manifests[cell["run"]], apart) for cell in measured]
    groups = defaultdict(list)
    twins: Counter[tuple[str, str]] = Counter()
    for cell, identity in zip(measured, identities, strict=True):
        family = json.dumps([cell["model"], identity["dataset"]])
        source = json.dumps([cell[key] for key in ("run", "baseline", "seed", "dataset_hash", "repeats")])
        # Two cells that shared a baseline's requests cannot be told apart within one pool.
        key = json.dumps(identity, sort_keys=True)
        twins[key, source] += 1
        groups[key, twins[key, source]].append(cell | {"family": family, "source": source})
    if len(groups) == len(measured):
        raise UserError(
            f"No two cells differ only in seed or prompts{_nearest(measured, identities)}. "
            "Load them without pooling, to compare them."
        )
    names = {member["cell"]: members[0]["cell"] for members in groups.values() for member in members}
    pooled = [*map(_joined, groups.values()), *(cell for cell in cells if cell["status"] != "ok")]
    return [cell | {"baseline": names.get(cell["baseline"], cell["baseline"])} for cell in pooled]


def number_requests(tables: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Give the members' rows, which have a `family` and a `source`, ids and repeats that don't collide.

    Prompts are one if their id, category and length agree. Taking two for one only widens an interval.
    """
    place = ["family", "source", "prompt_id", "repeat"]
    firsts = tables["requests"].sort_values("turn", kind="stable").drop_duplicates(place)
    likeness = firsts["category"] + "/" + firsts["prompt_tokens"].astype(str)
    ordinal = likeness.groupby([firsts["family"], firsts["prompt_id"]]).transform(lambda s: s.factorize()[0])
    ids = firsts["prompt_id"].where(ordinal == 0, firsts["prompt_id"] + "#" + (ordinal + 1).astype(str))
    places = firsts[place].assign(new_id=ids, new_repeat=ids.groupby([firsts["family"], ids]).cumcount())
    numbered = {}
    for name, table in tables.items():
        new = table[place].merge(places, "left", place)
        table = table.assign(prompt_id=new["new_id"], repeat=new["new_repeat"])
        numbered[name] = table.drop(columns=["family", "source"])
    return numbered


def mean_repeats(requests: pd.DataFrame) -> pd.Series:
    return requests.groupby(["cell", "prompt_id"])["repeat"].nunique().groupby("cell").mean()


def _identity(cell: StoredCell, manifest: Mapping[str, Any], apart: bool) -> dict[str, Any]:
    revisions = manifest.get("models", {})
    weights = (cell["model"], cell["drafter"], cell["config"].get("model.adapter"))
    return {
        **{key: value for key, value in cell["config"].items() if key not in FREE_KEYS and value is not None},
        **{key: cell[key] for key in SAME_FACTS},
        **{key: manifest.get(key) for key in ("commit", "packages")},
        "weights": [revisions.get(path) for path in weights],
        "dataset": cell["dataset_label"] if apart else None,
    }


def _nearest(cells: Sequence[StoredCell], identities: Sequence[Mapping[str, Any]]) -> str:
    differences = [
        [key for key in {**first, **second} if first.get(key) != second.get(key)]
        for one, first in zip(cells, identities, strict=True)
        for other, second in zip(cells, identities, strict=True)
        if one["run"] < other["run"]
    ]
    fewest = min(differences, key=len, default=None)
    return f": the most alike differ in {', '.join(fewest)}" if fewest else ""


def _joined(members: list[StoredCell]) -> StoredCell:
    def known(key: str) -> list[Any]:
        return [member[key] for member in members if member[key] is not None]

    def distinct(key: str) -> list[Any]:
        return list(dict.fromkeys(known(key)))

    first = members[0]
    if len(members) == 1:
        return first
    hashes, chances = sorted(distinct("dataset_hash")), known("lossless_p")
    notes = [line for text in known("notes") for line in text.splitlines()]
    notes.append(f"Pooled from {len(members)} cells that differ only in seed or prompts.")
    sums = ("lossless_tokens", "skipped_prompts", *(f"{phase}_s" for phase in PHASES))
    shared = {
        key: value
        for key, value in first["config"].items()
        if all(member["config"].get(key) == value for member in members)
    }
    return first | {
        **{key: sum(known(key)) if known(key) else None for key in sums},
        **{key: "+".join(distinct(key)) for key in ("dataset", "dataset_label")},
        "members": members,
        "config": shared,
        "seed": first["seed"] if len(distinct("seed")) == 1 else None,
        "dataset_hash": hashlib.sha256(str(hashes).encode()).hexdigest()
        if hashes[1:]
        else first["dataset_hash"],
        "lossless": min(known("lossless"), key=VERDICTS.index, default=None),
        "lossless_p": min(1, len(chances) * min(chances)) if chances else None,  # Bonferroni's bound
        "peak_memory_bytes": max(known("peak_memory_bytes"), default=None),
        "model_written": all(known("model_written")),
        "reason": " ".join(distinct("reason")).strip(),
        "notes": "\n".join(dict.fromkeys(notes)),
    }
