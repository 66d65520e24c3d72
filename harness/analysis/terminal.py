"""A run's summary in the terminal. It fits 80 columns."""

import io

import pandas as pd
from rich.console import Console, RenderableType
from rich.text import Text

from harness.analysis import plan_text
from harness.analysis.findings import findings, notes, warnings
from harness.analysis.frames import Frames
from harness.analysis.labels import full_labels, without
from harness.analysis.plan import Plan
from harness.analysis.tables import MISSING, Table, bounds, number, one_line, runner_table, verdict

WIDE = 94  # columns, from which both speed-ups have their intervals
_MARKS = {"fastest": "*", "tied": "~"}
_STYLES = {"fault": "red", "failed": "red", "lossy": "yellow", "skipped": "dim"}


def print_summary(results: Frames, console: Console | None = None) -> None:
    """Print a table for each setting, what won in it, and every warning."""
    console = console or Console()
    if results.summary.empty:
        console.print("No cells.")
    found = findings(results)
    # Runners share a table, since their tokens/s can be compared. Each has its own baseline and winner.
    shared = [without(setting, "runner") for setting in results.summary["setting"]]
    for setting, group in results.summary.groupby(pd.Series(shared, results.summary.index), sort=False):
        console.print()
        if setting:
            console.print(Text(one_line(setting), "bold underline"))
        console.print(_table(group, console.width), "")
        for finding in (each for each in found if each.setting in set(group["setting"])):
            lead = f"{finding.setting.partition(',')[0]}: " if finding.setting != setting else ""
            console.print(
                Text.assemble(
                    one_line(lead), (one_line(finding.headline), "bold"), " ", one_line(finding.detail)
                )
            )
    if len(results.runners):
        labels = dict(zip(results.summary["cell"], full_labels(results.summary), strict=True))
        table = runner_table(results.runners, labels)
        header = ["ratio of", "over", *(name.lower().replace(" ", "\n", 1) for name in table.header[2:])]
        rows = [[*row[:2], *(text.split()[0] for text in row[2:])] for row in table.rows]  # without intervals
        console.print("", Table(header, rows, table.text_columns).terminal(), "")
    if results.summary["standing"].any():
        console.print(Text("* fastest end to end, ~ cannot be told from it; K draft length, N nodes.", "dim"))
    for word, style, lines in (("Warning", "yellow", warnings(results)), ("Note", "dim", notes(results))):
        for line in lines:
            console.print(Text.assemble((f"{word}: ", style), one_line(line)))
    if results.plan:
        _print_plan(results.plan, results.summary, console)


def summary_text(results: Frames) -> str:
    text = io.StringIO()
    print_summary(results, Console(file=text, width=80, force_terminal=False, force_jupyter=False))
    return text.getvalue().strip("\n")


def _print_plan(plan: Plan, summary: pd.DataFrame, console: Console) -> None:
    setups = plan_text.setups(plan)
    header = ["plan", *(name.lower().replace(",", "").replace(" ", "\n", 1) for name in setups.header[1:])]
    console.print("", Table(header, setups.rows).terminal(), "")
    for index, line in enumerate(plan_text.advice(plan, summary)):
        console.print(Text(one_line(line), "" if index else "bold"))
    for line in plan_text.caveats(plan):
        console.print(Text(one_line(line), "dim"))
    loads = plan_text.loads(plan)
    header = [name.lower().replace("/s ", "/s\n").replace("h s", "h\ns") for name in loads.header]
    console.print("", Table(header, loads.rows, loads.text_columns).terminal(), "")
    for index, line in enumerate(plan_text.load_advice(plan)):
        console.print(Text(one_line(line), "dim" if index else "bold"))


def _table(cells: pd.DataFrame, width: int) -> RenderableType:
    rows = list(cells.itertuples())
    columns = {
        "  cell": [f"{_MARKS.get(row.standing, ' ')} {row.label}" for row in rows],
        "accept\nrate": [number(row.acceptance_rate) for row in rows],
        "accept\nlength": [number(row.accepted_length) for row in rows],
        "tokens\nper s": [number(row.tokens_per_s, ".1f") for row in rows],
        "speed\n-up": [number(row.speedup) for row in rows],
        "95%\ninterval": [bounds(row, "speedup") for row in rows],
        "end\nto\nend": [number(row.end_to_end_speedup) for row in rows],
        "its\ninterval": [bounds(row, "end_to_end_speedup") for row in rows if width >= WIDE],
        "loss-\nless": [verdict(row) for row in rows],
    }
    columns = {name: texts for name, texts in columns.items() if set(texts) - {"", MISSING}}
    styles = [
        "bold" if row.standing == "fastest" else _STYLES.get(verdict(row)) for row in cells.itertuples()
    ]
    return Table(list(columns), list(zip(*columns.values(), strict=True))).terminal(styles)
