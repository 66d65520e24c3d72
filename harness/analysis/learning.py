"""Acceptance against the number of requests seen, which is what a drafter with memory learns from."""

import numpy as np
import pandas as pd

from harness.analysis.metrics import estimate_groups


def by_requests_seen(summary: pd.DataFrame, requests: pd.DataFrame, totals: pd.DataFrame) -> pd.DataFrame:
    """Bins that double in width. A conversation goes by the requests of all those that began before it."""
    once = requests[requests["repeat"] == 0]  # stored in the order in which their conversations began
    seen = once.assign(seen=once.groupby("cell").cumcount()).groupby(["cell", "prompt_id"])["seen"].min()
    totals = totals.merge(seen.reset_index())
    width = 2 ** np.frexp(totals["seen"].to_numpy(float))[1]
    binned = totals.assign(seen_from=width // 2, seen_to=width - 1)
    table = estimate_groups(summary, binned, ["cell", "seen_from", "seen_to"])
    last = table["cell"].map(totals.groupby("cell")["seen"].max())
    return table.assign(seen_to=np.minimum(table["seen_to"], last)).astype({"seen_from": int, "seen_to": int})
