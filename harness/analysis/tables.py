"""Tables as CSV, Markdown and LaTeX. Whatever a user wrote stays text in each."""

import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import pandas as pd
import rich.box
import rich.table
from rich.text import Text

MISSING = "-"
ESTIMATED = {
    "acceptance_rate": "Acceptance rate",
    "accepted_length": "Accepted length",
    "speedup": "Speed-up",
    "end_to_end_speedup": "End to end",
}
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]+")
_LATEX = {char: "\\" + char for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    # At the start of a row, these two would be read as an argument of the line break before it.
    "[": "{[}",
    "*": "{*}",
}


@dataclass(frozen=True)
class Table:
    """Formatted values. The first `text_columns` columns are aligned left, the others right."""

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    text_columns: int = 1

    def markdown(self, bold: Collection[tuple[int, int]] = ()) -> str:
        """`bold` holds the row and column of each value to stress."""
        rule = ["---" if index < self.text_columns else "---:" for index in range(len(self.header))]
        header, *rows = ([markdown_text(value) for value in row] for row in [self.header, *self.rows])
        for row, column in bold:
            rows[row][column] = f"**{rows[row][column]}**"
        return "".join(f"| {' | '.join(row)} |\n" for row in [header, rule, *rows])

    def terminal(self, styles: Sequence[str | None] = ()) -> rich.table.Table:
        """`styles` are those of the rows. Text is folded to fit, and numbers stay whole."""
        table = rich.table.Table(box=rich.box.SIMPLE_HEAD, show_edge=False, padding=0)
        for index, name in enumerate(self.header):
            text = index < self.text_columns
            table.add_column(name, justify="left" if text else "right", overflow="fold", no_wrap=not text)
        for row, style in zip_longest(self.rows, styles):
            table.add_row(*(Text(one_line(value)) for value in row), style=style)
        return table

    def latex(self) -> str:
        """A `tabular` that needs the booktabs package."""
        columns = "l" * self.text_columns + "r" * (len(self.header) - self.text_columns)
        header, *rows = (" & ".join(map(latex_text, row)) + r" \\" for row in [self.header, *self.rows])
        lines = [rf"\begin{{tabular}}{{{columns}}}", r"\toprule", header, r"\midrule", *rows, r"\bottomrule"]
        return "\n".join([*lines, r"\end{tabular}", ""])


def one_line(text: str) -> str:
    """Without line breaks, or the control characters that would drive a terminal."""
    return _CONTROL.sub(" ", text)


def markdown_text(text: str) -> str:
    # An underscore inside a word is not markup, and names are full of them.
    return re.sub(r"[\\`*<>\[\]|$~&#]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", one_line(text))


def latex_text(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in one_line(text))


def csv_text(frame: pd.DataFrame) -> str:
    """A spreadsheet would run text that starts like a formula, so such text gets a leading apostrophe."""

    def inert(value: Any) -> Any:
        return f"'{value}" if isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value) else value

    safe = frame.copy()
    for column in frame.select_dtypes(exclude=["number", "bool"]):
        safe[column] = frame[column].map(inert)
    return safe.to_csv(index=False, float_format="%.15g", lineterminator="\r\n")


def number(value: float, spec: str = ".2f") -> str:
    return MISSING if pd.isna(value) else format(value, spec)


def bounds(row: Any, metric: str) -> str:
    """A metric's interval, from a row that has its `_low` and `_high`. Empty if it has none or no width."""
    low, high = getattr(row, f"{metric}_low"), getattr(row, f"{metric}_high")
    return f"({low:.2f}, {high:.2f})" if high - low > 1e-9 else ""


def verdict(row: Any) -> str:
    """A summary row's lossless verdict, or why it has none."""
    if row.status != "ok":
        return row.status
    return MISSING if pd.isna(row.lossless) else row.lossless


def summary_table(summary: pd.DataFrame, labels: Mapping[str, str]) -> Table:
    header = ["Cell", *ESTIMATED.values(), "Tokens/s", "Lossless"]
    rows = [
        [labels[row.cell], *_estimates(row), number(row.tokens_per_s, ".1f"), verdict(row)]
        for row in summary.itertuples()
    ]
    return Table(header, rows)


def category_table(categories: pd.DataFrame, labels: Mapping[str, str]) -> Table:
    header = ["Cell", "Category", "Conversations", *ESTIMATED.values()]
    rows = [
        [labels[row.cell], row.category, str(row.conversations), *_estimates(row)]
        for row in categories.itertuples()
    ]
    return Table(header, rows, text_columns=2)


def runner_table(runners: pd.DataFrame, labels: Mapping[str, str]) -> Table:
    header = ["Cell", "Against", "Accepted length", "Decoding speed", "End to end", "Same output"]
    rows = [
        [
            labels[row.cell],
            row.reference_runner,
            *_estimates(
                row, ("accepted_length_ratio", "tokens_per_s_ratio", "end_to_end_tokens_per_s_ratio")
            ),
            number(row.same_output, ".0%"),
        ]
        for row in runners.itertuples()
    ]
    return Table(header, rows, text_columns=2)


def _estimates(row: Any, metrics: Iterable[str] = ESTIMATED) -> list[str]:
    return [f"{number(getattr(row, metric))} {bounds(row, metric)}".strip() for metric in metrics]
