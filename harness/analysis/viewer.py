"""What the report's viewer shows: each answer with its rounds, packed to keep the page small."""

import json
from collections.abc import Hashable
from typing import Any

import pandas as pd

from harness.analysis.frames import Frames
from harness.analysis.labels import full_labels

MOST_BYTES = 2_500_000  # of which each dataset fills its share, prompt by prompt
UNKNOWN = "▪"  # a token whose text was not kept
NO_BONUS = -1


def viewer_data(results: Frames) -> dict[str, Any] | None:
    """viewer.js reads this. An answer is a list of indices into `texts`, and most cells share theirs.

    A cell has for each prompt its answer's index, and two numbers a round: the tokens accepted, and the
    text that was rejected.
    """
    rounds = results.rounds.query("repeat == 0").sort_values("round")
    places = rounds.groupby(["cell", "prompt_id", "turn"]).indices
    columns = rounds[["accepted", "emitted", "rejected", "rejected_text"]].to_numpy(object)
    cells = results.summary.assign(name=full_labels(results.summary))
    cells = cells[cells["cell"].isin(rounds["cell"].unique()) & (cells["strategy"] != "baseline")]
    if cells.empty:
        return None
    texts: dict[Hashable, int] = {"": 0}
    answers: dict[Hashable, int] = {}
    # An id names a prompt only within its dataset.
    groups = [group for _, group in cells.groupby(cells["dataset_hash"].fillna(""), sort=False)]
    datasets = []
    for group in groups:
        requests = results.requests[results.requests["cell"].isin(group["cell"])].query("repeat == 0")
        packed: dict[str, dict[int, Any]] = {cell: {} for cell in group["cell"]}
        prompts: list[dict[str, Any]] = []
        room = MOST_BYTES / len(groups)
        turns = _spread(requests).groupby(["prompt_id", "turn"], sort=False)
        for (prompt_id, turn), rows in turns:
            if room < 0:
                break
            for row in rows.itertuples():
                if (indices := places.get((row.cell, prompt_id, turn))) is None:
                    continue
                answer = tuple(
                    _index(texts, text) for text in row.output_pieces or UNKNOWN * row.output_tokens
                )
                steps = [n for each in columns[indices] for n in _round(texts, *each)]
                room -= _size(steps) + (0 if answer in answers else _size(answer))
                packed[row.cell][len(prompts)] = [_index(answers, answer), steps]
            if any(len(prompts) in own for own in packed.values()):
                text = next(iter(rows["prompt_text"].dropna()), None)
                name = f"{prompt_id}{f', turn {turn + 1}' if turn else ''} ({rows['category'].iloc[0]})"
                prompts.append({"name": name, "text": text})
                room -= _size(prompts[-1])
        shown = [{"name": cell.name, "answers": packed[cell.cell]} for cell in group.itertuples()]
        datasets.append({"prompts": prompts, "total": turns.ngroups, "cells": shown})
    return {"texts": list(texts), "answers": list(answers), "datasets": datasets}


def _spread(requests: pd.DataFrame) -> pd.DataFrame:
    """Those whose prompt was kept, and then the categories in turn, so that any first part is varied."""
    firsts = requests.drop_duplicates("prompt_id").set_index("prompt_id")
    rank = firsts.groupby("category").cumcount().where(firsts["prompt_text"].isna(), -1)
    order = pd.Series(range(len(rank)), rank.sort_values(kind="stable").index)
    return requests.assign(order=requests["prompt_id"].map(order)).sort_values(
        ["order", "turn"], kind="stable"
    )


def _round(texts: dict[Hashable, int], accepted: int, emitted: int, token: Any, text: Any) -> tuple[int, int]:
    if emitted <= accepted:
        return emitted, NO_BONUS
    return accepted, _index(texts, text if pd.notna(text) else UNKNOWN if pd.notna(token) else "")


def _index(table: dict[Hashable, int], value: Hashable) -> int:
    return table.setdefault(value, len(table))


def _size(value: Any) -> int:
    return len(json.dumps(value, separators=(",", ":"))) + 16  # with its key and brackets
