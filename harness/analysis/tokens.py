"""An answer token by token: the round that emitted each, and what was rejected in its place."""

from typing import Any

import pandas as pd

COLUMNS = ["turn", "position", "token", "text", "round", "drafted", "rejected", "rejected_text"]


def by_token(requests: pd.DataFrame, rounds: pd.DataFrame) -> pd.DataFrame:
    """The output of one conversation's turns, from their rows of `requests` and `rounds`."""
    rows = []
    for request in requests.sort_values("turn").itertuples():
        own = rounds[rounds["turn"] == request.turn].sort_values("round")
        marks: list[tuple[Any, ...]] = []
        for row in own.itertuples():
            marks += [(row.round, True, None, None)] * min(row.accepted, row.emitted)
            marks += [(row.round, False, row.rejected, row.rejected_text)] * (row.emitted - row.accepted)
        # What no round emitted came from the prefill.
        marks = [(None, False, None, None)] * (len(request.output_ids) - len(marks)) + marks
        texts = request.output_pieces or [None] * len(marks)
        tokens = zip(request.output_ids, texts, marks, strict=True)
        rows += [
            (request.turn, index, token, text, *mark) for index, (token, text, mark) in enumerate(tokens)
        ]
    return pd.DataFrame(rows, columns=COLUMNS).astype(
        {"round": "Int64", "rejected": "Int64", "drafted": bool}
    )
