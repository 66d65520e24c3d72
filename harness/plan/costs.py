"""What a round costs: a table of times, and interpolation between its rows."""

import io
import math
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Annotated

import pandas as pd
from pydantic import ConfigDict, Field, ValidationError
from pydantic.dataclasses import dataclass

from harness.analysis.stored_plan import sealing
from harness.analysis.tables import csv_text
from harness.errors import UserError

VERIFY = "verify"
COLUMNS = ("step", "batch_size", "context", "depth", "nodes", "ms")
MOST_BYTES = 2**20
Size = Annotated[int, Field(ge=0, lt=2**31)]


@dataclass(frozen=True, config=ConfigDict(allow_inf_nan=False))
class Cost:
    """The time of one step of a round, for the whole batch."""

    step: Annotated[str, Field(min_length=1)]  # VERIFY, which is all but the drafting, or a drafter's name
    batch_size: Annotated[int, Field(ge=1, lt=2**31)]
    context: Size
    depth: Size  # unused for VERIFY
    nodes: Size  # without the root, so VERIFY of 0 nodes is a step of plain decoding
    ms: Annotated[float, Field(ge=0)]


class Costs:
    """Linear between rows. Outside them it gives NaN, except along the axes that matter little."""

    def __init__(self, rows: Sequence[Cost], padded: bool = True) -> None:
        self.rows = rows
        self.padded = padded  # whether a batch pays for its largest draft in every slot
        self.steps = {row.step for row in rows}

    def verify(self, batch_size: int, context: float, nodes: float) -> float:
        rows = [row for row in self.rows if row.step == VERIFY]
        return _between(rows, {"batch_size": batch_size, "context": context, "nodes": nodes}, {"context"})

    def largest(self, step: str, batch_size: int) -> int:
        return max((r.nodes for r in self.rows if (r.step, r.batch_size) == (step, batch_size)), default=0)

    def draft(self, step: str, batch_size: int, context: float, depth: int, nodes: float) -> float:
        point = {"batch_size": batch_size, "context": context, "depth": depth, "nodes": nodes}
        return _between([row for row in self.rows if row.step == step], point, {"context", "nodes"})


def _between(rows: Sequence[Cost], point: dict[str, float], nearest: set[str]) -> float:
    """Interpolate along each axis in turn, so that rows need not form a grid."""
    if not rows or not point:
        return fmean(row.ms for row in rows) if rows else math.nan
    (axis, wanted), *rest = point.items()
    known = {getattr(row, axis) for row in rows}
    if axis in nearest:
        wanted = min(max(wanted, min(known)), max(known))
    elif not min(known) <= wanted <= max(known):
        return math.nan
    low, high = max(x for x in known if x <= wanted), min(x for x in known if x >= wanted)
    values = [
        _between([row for row in rows if getattr(row, axis) == x], dict(rest), nearest)
        for x in sorted({low, high})
    ]
    return values[0] + (values[-1] - values[0]) * (wanted - low) / ((high - low) or 1)


def write_costs(path: Path, costs: Costs) -> None:
    with sealing(path) as staging:
        table = pd.DataFrame(map(vars, costs.rows), columns=COLUMNS)
        staging.write_text(csv_text(table), encoding="utf-8")


def read_costs(path: str | Path) -> Costs:
    layout = f"Give a UTF-8 CSV file with the columns {', '.join(COLUMNS)}; see docs/planning.md."
    try:
        with Path(path).expanduser().open("rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UserError(f"{path} is over {MOST_BYTES:,} bytes. Keep one row for each point, its mean.")
        table = pd.read_csv(io.BytesIO(content), dtype=str, keep_default_na=False, index_col=False)
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read plan.costs={path}: {error}\n{layout}") from error
    table.columns = table.columns.str.strip().str.lower()
    if missing := [name for name in COLUMNS if list(table.columns).count(name) != 1]:
        cause = (
            "separates columns by semicolons" if ";" in table.columns[0] else f"needs one {missing[0]} column"
        )
        raise UserError(f"{path} {cause}. {layout}")
    rows = []
    for number, values in enumerate(table[list(COLUMNS)].map(str.strip).to_dict("records"), 1):
        if any(values.values()):
            rows.append(_row(values, f"Row {number} of {path}"))
    if not any(row.step == VERIFY and row.nodes == 0 for row in rows):
        raise UserError(f"{path} has no time for plain decoding. Add a {VERIFY} row with 0 nodes.")
    return Costs(rows)


def _row(values: dict[str, str], place: str) -> Cost:
    values = values | {"step": values["step"].lower()}
    if values["step"] == VERIFY:
        values["depth"] = "0"
    try:
        row = Cost(**values)  # type: ignore[arg-type]
    except ValidationError as error:
        problem = error.errors()[0]
        advice = problem["msg"].replace("Input", "It", 1)
        raise UserError(f"{place} has {problem['loc'][0]}={problem['input']!r}. {advice}.") from error
    if row.step == VERIFY and not row.ms:
        raise UserError(f"{place} gives the target's pass no time. Give milliseconds above 0.")
    return row
