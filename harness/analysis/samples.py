"""Sample outputs, cut into the tokens that were accepted, rejected and added as a bonus."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import pandas as pd

from harness.analysis.frames import Frames
from harness.analysis.labels import full_labels

MOST_PROMPTS = 3


class Span(NamedTuple):
    kind: str  # prefill, accepted, rejected or bonus
    text: str


@dataclass(frozen=True)
class SampleOutputs:
    prompt_id: str
    category: str
    prompt: str
    outputs: list[tuple[str, list[Span]]]  # by cell's label


def samples(results: Frames) -> list[SampleOutputs]:
    """The first turn of a few prompts of each dataset, as each speculative cell answered it."""
    cells = results.summary.assign(name=full_labels(results.summary)).set_index("cell")
    kept = results.requests.query("turn == 0 and repeat == 0 and strategy != 'baseline'")
    rounds = results.rounds.query("turn == 0 and repeat == 0").sort_values("round")
    kept = kept[kept["output_pieces"].notna() & kept["cell"].isin(rounds["cell"].unique())]
    found = []
    # An id names a prompt only within its dataset.
    for _, dataset in kept.groupby([str(cells["dataset_hash"][cell]) for cell in kept["cell"]], sort=False):
        for prompt_id, requests in list(dataset.groupby("prompt_id", sort=False))[:MOST_PROMPTS]:
            own = rounds[rounds["prompt_id"] == prompt_id]
            outputs = [
                (cells["name"][row.cell], spans(row.output_pieces, own[own["cell"] == row.cell]))
                for row in requests.itertuples()
            ]
            first = requests.iloc[0]
            found.append(SampleOutputs(prompt_id, first["category"], _text(first["prompt_text"]), outputs))
    return found


def spans(pieces: list[str], rounds: pd.DataFrame) -> list[Span]:
    """One output in reading order. A rejected token stands before the bonus token that took its place."""
    start = len(pieces) - rounds["emitted"].sum()
    found = [Span("prefill", "".join(pieces[:start]))]
    for row in rounds.itertuples():
        middle, end = start + row.accepted, start + row.emitted
        found.append(Span("accepted", "".join(pieces[start:middle])))
        if middle < end:
            found += [Span("rejected", _text(row.rejected_text)), Span("bonus", "".join(pieces[middle:end]))]
        start = end
    return [span for span in found if span.text]


def _text(value: Any) -> str:
    return value if isinstance(value, str) else ""
