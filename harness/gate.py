"""`python -m harness.gate RUN REFERENCE`: fail when acceptance has dropped. See docs/gate.md."""

import argparse
import math
import sys
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path

from rich.console import Console
from rich.text import Text

from harness.analysis import load, regression
from harness.analysis.intervals import Interval
from harness.analysis.reference import gated_cells, read_reference, write_reference
from harness.analysis.tables import MISSING, Table, markdown_text, number, one_line
from harness.errors import UserError

PASSED, FAILED, INCOMPARABLE = 0, 1, 2


def main(argv: Sequence[str] | None = None) -> int:
    args = _arguments(argv)
    try:
        code, table, lines = _update(args) if args.update else _check(args)
        _print(table, lines)
        if args.markdown:
            parts = [*map(markdown_text, lines), table.markdown() if table else ""]
            args.markdown.parent.mkdir(parents=True, exist_ok=True)
            args.markdown.write_text("\n\n".join(parts), encoding="utf-8")
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return INCOMPARABLE
    except OSError as error:
        print(f"Error: cannot write {error.filename}: {error.strerror}. Give another path.", file=sys.stderr)
        return INCOMPARABLE
    return code


def _arguments(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m harness.gate",
        description="Compare each cell's acceptance with a reference. Time plays no part.",
        epilog="Exits 0 on a pass; 1 on a regression, an inconclusive, missing or failed cell, "
        "or lost losslessness; 2 if the two cannot be compared.",
    )
    parser.add_argument("run", type=Path, metavar="RUN", help="a run's output_dir")
    parser.add_argument(
        "reference", type=Path, metavar="REFERENCE", help="a folder from --update, or another run"
    )
    test = parser.add_mutually_exclusive_group()
    test.add_argument(
        "--tolerance", type=float, default=0.02, help="the relative drop allowed (default: 0.02)"
    )
    test.add_argument(
        "--margin",
        type=float,
        help="instead, pass only if a paired 95%% interval rules out a drop this large",
    )
    parser.add_argument("--markdown", type=Path, metavar="FILE", help="also write the result as Markdown")
    parser.add_argument("--update", action="store_true", help="save RUN as REFERENCE/reference.json")
    args = parser.parse_args(argv)
    for name in ("tolerance", "margin"):
        if not 0 <= (value := getattr(args, name) or 0) < 1:
            parser.error(f"--{name} {value:g} is not a fraction below 1. For 2%, give 0.02.")
    return args


def _check(args: argparse.Namespace) -> tuple[int, Table | None, list[str]]:
    run = gated_cells(load(args.run))
    source, reference = read_reference(args.reference)
    if not any(cell.status == "ok" and cell.measures for cell in reference):
        raise UserError(
            f"{source} has no measured cell with counts, so any run would pass. Give another reference."
        )
    if differences := regression.differences(run, reference):
        remedy = "Run with the reference's settings, or replace the reference with --update."
        return INCOMPARABLE, None, [f"Not comparable with {source}.", *differences, remedy]
    paired = args.margin is not None
    outcomes = regression.compare(run, reference, args.margin if paired else args.tolerance, paired)
    failures = sum(not outcome.passed for outcome in outcomes)
    verdict = f"FAILED in {failures} of {len(outcomes)} cells" if failures else "Passed"
    noise = " plus sampling noise" if any(cell.setting["temperature"] > 0 for cell in reference) else ""
    rule = f"allowing a drop of {100 * args.tolerance:g}%{noise}"
    if paired:
        rule = f"in a paired test against a margin of {100 * args.margin:g}%"
    lines = [f"{verdict} against {source}, {rule}.", *_explanations(outcomes)]
    return FAILED if failures else PASSED, _table(outcomes, paired), lines


def _explanations(outcomes: Sequence[regression.Comparison]) -> Iterator[str]:
    for outcome in outcomes:
        for kind, losses in groupby(outcome.losses, attrgetter("kind")):
            named = "; ".join(f"{loss.name}, {loss.reference:.2f} to {loss.run:.2f}" for loss in losses)
            yield f"{outcome.name} lost most accepted length, by {kind}: {named}."
    if any(outcome.result == "inconclusive" for outcome in outcomes):
        yield "An inconclusive cell may be on either side of the margin. Add prompts, or widen the margin."


def _update(args: argparse.Namespace) -> tuple[int, Table | None, list[str]]:
    run = gated_cells(load(args.run))
    if unsound := [cell.name for cell in run if cell.status == "failed" or cell.lossless == "fault"]:
        return FAILED, None, [f"Not updated: mend the failed or faulty cells first ({', '.join(unsound)})."]
    measured = [cell for cell in run if cell.status == "ok"]
    if not measured:
        raise UserError(f"{args.run} has no measured cell. Give a run that finished.")
    path = write_reference(args.reference, measured)
    skipped = [f"Left out, as it was skipped: {cell.name}" for cell in run if cell.status == "skipped"]
    return PASSED, None, [f"Wrote {len(measured)} cells to {path}.", *skipped]


def _table(outcomes: Sequence[regression.Comparison], paired: bool) -> Table:
    header = ["Cell", "Result", "Metric", "Reference", "Run", "95% interval" if paired else "Floor", "Change"]
    rows = []
    for outcome in outcomes:
        if not outcome.changes:
            rows.append([outcome.name, outcome.result, *[MISSING] * 5])
        for index, (metric, change) in enumerate(outcome.changes.items()):
            relative = change.run / change.reference - 1 if change.reference else math.nan
            values = [number(value, ".3f") for value in (change.reference, change.run, max(change.floor, 0))]
            if paired:
                _, low, high = change.paired or Interval()
                values[-1] = MISSING if math.isnan(low) else f"{low - 1:+.1%} to {high - 1:+.1%}"
            cell = ["", ""] if index else [outcome.name, outcome.result]
            rows.append([*cell, metric.partition("_")[2], *values, number(relative, "+.1%")])
    return Table(header, rows, text_columns=3)


def _print(table: Table | None, lines: Sequence[str]) -> None:
    console = Console()
    if table:
        console.print(table.terminal())
    for line in lines:
        console.print(Text(one_line(line)), soft_wrap=True)


if __name__ == "__main__":
    sys.exit(main())
