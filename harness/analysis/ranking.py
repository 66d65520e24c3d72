"""Which cell is fastest in each setting, and which cannot be told from it."""

import pandas as pd

from harness.analysis.intervals import Interval
from harness.analysis.labels import is_lossy
from harness.analysis.metrics import SPEEDUPS, speedup

RANKED_BY = "end_to_end_speedup"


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


def speedup_ratio(first: pd.DataFrame, second: pd.DataFrame, metric: str = RANKED_BY) -> Interval:
    """One cell's speed-up over another's, from their conversation totals, on the conversations they share."""
    shared = sorted(set(first["prompt_id"]) & set(second["prompt_id"]))
    return speedup(metric, *(totals.set_index("prompt_id").loc[shared] for totals in (first, second)))


def with_standing(summary: pd.DataFrame, conversations: pd.DataFrame) -> pd.DataFrame:
    totals = dict(iter(conversations.groupby("cell")))
    standing = {}
    for _, group in contenders(summary).groupby("setting"):
        best, *others = group["cell"]
        standing[best] = "fastest"
        for other in others:
            standing[other] = "slower" if speedup_ratio(totals[best], totals[other]).low > 1 else "tied"
    return summary.assign(standing=[standing.get(cell, "") for cell in summary["cell"]])
