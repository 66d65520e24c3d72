"""The sections that have run, as tables, a page of Markdown and a plot."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from harness.analysis.tables import MISSING, Table, csv_text, markdown_text
from harness.bench import steps
from harness.bench.plot import plot

SPREAD = ["median", "low", "high"]


def write(records: Mapping[str, steps.Record], hardware: str, folder: Path) -> Table:
    """Returns the table of ratios."""
    sections = [record["result"] for record in records.values() if "section" in record.get("result", {})]
    found = pd.DataFrame(
        [each | row for each in sections for row in each["measurements"]],
        columns=["hardware", "section", "model", "case", "unit", *SPREAD, "samples"],
    )
    rows = [{"where": each["model"], **row} for each in sections for row in each["ratios"]]
    ratios = pd.DataFrame(rows, columns=["hardware", "where", "measure", *SPREAD])
    for name, frame in (("measurements", found), ("targets", ratios)):
        (folder / f"{name}.csv").write_text(
            csv_text(frame.assign(hardware=hardware)), encoding="utf-8", newline=""
        )
    table = Table(
        ["Where", "Measure", "Median (range)"], [[r["where"], r["measure"], _text(r)] for r in rows], 2
    )
    blocks = [f"# Benchmark on {markdown_text(hardware)}\n"]
    blocks += _bullets(
        [steps.status(name, record) for name, record in records.items() if not record["passed"]]
    )
    blocks += ["## Ratios\n", table.markdown(), *(block for each in sections for block in _section(each))]
    (folder / "bench.md").write_text("\n".join(blocks), encoding="utf-8")
    plot(found, hardware).savefig(folder / "bench.png", dpi=130)
    return table


def _section(found: Mapping[str, Any]) -> list[str]:
    values = {(row["case"], row["unit"]): _text(row) for row in found["measurements"]}
    cases, units = (dict.fromkeys(key[part] for key in values) for part in (0, 1))
    rows = [[case, *(values.get((case, unit), MISSING) for unit in units)] for case in cases]
    return [
        f"## {found['section']}: {markdown_text(found['model'])}\n",
        *_bullets([", ".join(f"{name} {value}" for name, value in found["facts"].items()), *found["notes"]]),
        Table(["Case", *units], rows).markdown() if rows else "",
    ]


def _bullets(lines: Sequence[str]) -> list[str]:
    return [f"- {markdown_text(line)}\n" for line in lines]


def _text(row: Mapping[str, float]) -> str:
    median, low, high = (format(row[name], ".0f" if row[name] >= 100 else "#.3g") for name in SPREAD)
    return f"{median} ({low} to {high})" if low != high else median
