"""What one section found."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import pandas as pd

from harness.timing import sample


@dataclass
class Findings:
    """`samples` has a table for each unit: a column for each case, and rows that were taken side by side."""

    samples: dict[str, pd.DataFrame]
    ratios: dict[str, pd.Series] = field(default_factory=dict)
    notes: Iterable[str] = ()

    def record(self) -> dict[str, Any]:
        """Medians and ranges, in a form that JSON can hold."""
        return {
            "measurements": [
                {"case": case, "unit": unit, **_spread(values), "samples": int(values.count())}
                for unit, table in self.samples.items()
                for case, values in table.dropna(axis=1, how="all").items()
            ],
            "ratios": [
                {"measure": name, **_spread(values)} for name, values in self.ratios.items() if values.count()
            ],
            "notes": list(dict.fromkeys(self.notes)),
        }


def milliseconds(watches: Mapping[str, Callable[[], float]], repeats: int) -> pd.DataFrame:
    """The watches take turns. Each returns seconds."""
    cases = {name: lambda _, watch=watch: watch() for name, watch in watches.items()}
    return 1e3 * pd.DataFrame(sample(cases, repeats))


def _spread(values: pd.Series) -> dict[str, float]:
    return {"median": float(values.median()), "low": float(values.min()), "high": float(values.max())}
