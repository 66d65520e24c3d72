"""Which cell is fastest in each setting, and which cannot be told from it."""

import pandas as pd

from harness.analysis.intervals import Interval, ratio_interval
from harness.analysis.labels import is_lossy
from harness.analysis.metrics import ACCEPTANCE, SPEEDUPS, speedup

RANKED_BY = "end_to_end_speedup"
SPEEDS = {"tokens_per_s": "speedup", "end_to_end_tokens_per_s": "end_to_end_speedup"}
COMPARABLE = (*SPEEDUPS, *ACCEPTANCE, *SPEEDS)


def ordered(summary: pd.DataFrame) -> pd.DataFrame:
    """The fastest end to end first. Cells without times follow, by accepted length."""
    return summary.sort_values([RANKED_BY, "accepted_length"], ascending=False)


def sound(summary: pd.DataFrame) -> pd.DataFrame:
    """The cells that ran and are neither faulty nor lossy, in that order."""
    return ordered(
        summary[(summary["status"] == "ok") & (summary["lossless"] != "fault") & ~is_lossy(summary)]
    )


def contenders(summary: pd.DataFrame) -> pd.DataFrame:
    """Those of them that may win, since they were timed."""
    return sound(summary).dropna(subset=list(SPEEDUPS))


def ratio(metric: str, first: pd.DataFrame, second: pd.DataFrame) -> Interval:
    """One cell's metric over another's, from their conversation totals, on the conversations they share."""
    shared = sorted(set(first["prompt_id"]) & set(second["prompt_id"]))
    first, second = (totals.set_index("prompt_id").loc[shared] for totals in (first, second))
    if metric in SPEEDUPS:
        return speedup(metric, first, second)
    if metric in ACCEPTANCE:
        above, below = ACCEPTANCE[metric]
        return ratio_interval([first[above], second[below]], [first[below], second[above]])
    # The second cell's own times stand where the first's baseline would.
    own = second.filter(regex="^paired_").rename(columns=lambda name: name.replace("paired", "baseline"))
    return speedup(SPEEDS[metric], first.assign(**own))


def with_standing(summary: pd.DataFrame, conversations: pd.DataFrame) -> pd.DataFrame:
    totals = dict(iter(conversations.groupby("cell")))
    standing = {}
    for _, group in contenders(summary).groupby("setting"):
        best, *others = group["cell"]
        standing[best] = "fastest"
        for other in others:
            standing[other] = "slower" if ratio(RANKED_BY, totals[best], totals[other]).low > 1 else "tied"
    return summary.assign(standing=[standing.get(cell, "") for cell in summary["cell"]])
