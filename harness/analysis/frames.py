"""The DataFrames that every view is made from. docs/metrics.md defines their columns."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pandas as pd

from harness.analysis import acceptance, learning, main_table, metrics, ranking, store
from harness.analysis.across_runners import across_runners
from harness.analysis.intervals import Interval
from harness.analysis.plan import Plan
from harness.analysis.tokens import by_token
from harness.errors import UserError


@dataclass(frozen=True, repr=False, eq=False)
class Frames:
    summary: pd.DataFrame
    requests: pd.DataFrame
    rounds: pd.DataFrame
    pairs: pd.DataFrame
    divergences: pd.DataFrame
    conversations: pd.DataFrame
    manifests: Mapping[str, Mapping[str, Any]]  # by run
    strategies: tuple[str, ...]  # of all that was loaded, so that a selection keeps its colours
    plan: Plan | None = None  # of a single run of `python -m harness.plan`

    @cached_property
    def categories(self) -> pd.DataFrame:
        return self._named(metrics.estimate_groups(self.summary, self.conversations, ["cell", "category"]))

    @cached_property
    def depths(self) -> pd.DataFrame:
        return self._named(acceptance.by_depth(self.rounds))

    @cached_property
    def contexts(self) -> pd.DataFrame:
        return self._named(acceptance.by_context(self.rounds))

    @cached_property
    def seen(self) -> pd.DataFrame:
        return self._named(learning.by_requests_seen(self.summary, self.requests, self.conversations))

    @cached_property
    def nodes(self) -> pd.DataFrame:
        return self._named(acceptance.by_node(self.summary, self.rounds))

    @cached_property
    def runners(self) -> pd.DataFrame:
        return self._named(across_runners(self.summary, self.conversations, self.requests))

    def select(self, **wanted: Any) -> Self:
        """The cells whose summary has these values, ranked anew: `select(tree=["chain", "kary"], seed=0)`."""
        summary = self.summary
        for column, value in wanted.items():
            if column not in summary:
                raise UserError(f"The summary has no column {column!r}. It has: {', '.join(summary)}.")
            summary = summary[summary[column].isin(value if pd.api.types.is_list_like(value) else [value])]
        tables = {name: getattr(self, name) for name in (*store.SCHEMAS, "conversations")}
        tables = {
            name: t[t["cell"].isin(summary["cell"])].reset_index(drop=True) for name, t in tables.items()
        }
        summary = ranking.with_standing(summary.reset_index(drop=True), tables["conversations"])
        return replace(self, summary=summary, plan=None, **tables)

    def best(self) -> Self:
        """Each strategy's fastest sound cell in each setting; where none is timed, its most accepted."""
        ranked = ranking.sound(self.summary)
        return self.select(cell=ranked.drop_duplicates(["setting", "strategy"])["cell"])

    def compare(self, first: str, second: str, metric: str = "speedup") -> Interval:
        """The first cell's metric over the second's. They cannot be told apart if the interval holds 1."""
        if metric not in ranking.COMPARABLE:
            raise UserError(f"Cannot compare by {metric!r}. Choose from: {', '.join(ranking.COMPARABLE)}.")
        totals = dict(iter(self.conversations.groupby("cell")))
        for cell in (first, second):
            if cell not in totals:
                raise UserError(f"No measured cell is named {cell!r}. Choose from: {', '.join(totals)}.")
        if self.summary.set_index("cell").loc[[first, second], "dataset_hash"].nunique() > 1:
            raise UserError(f"{first} and {second} ran on different prompts. Compare cells of one dataset.")
        return ranking.ratio(metric, totals[first], totals[second])

    def table(self, metric: str = "speedup") -> pd.DataFrame:
        """A column of the summary by method and dataset, with the mean of the datasets."""
        numbers = self.summary.select_dtypes("number")
        if metric not in numbers:
            raise UserError(f"The summary has no metric {metric!r}. Choose from: {', '.join(numbers)}.")
        return main_table.by_dataset(self.summary, metric)

    def tokens(self, cell: str, prompt_id: str | int, repeat: int = 0) -> pd.DataFrame:
        """A row for each token of a conversation's output: its round, and what was rejected in its place."""
        if cell not in (known := self.requests["cell"].unique()):
            raise UserError(f"No measured cell is named {cell!r}. Choose from: {', '.join(known)}.")
        requests, rounds = (
            rows[(rows["cell"] == cell) & (rows["prompt_id"] == str(prompt_id)) & (rows["repeat"] == repeat)]
            for rows in (self.requests, self.rounds)
        )
        if requests.empty:
            raise UserError(f"{cell} has no prompt {prompt_id!r} in repeat {repeat}. Choose from .requests.")
        if rounds.empty and requests["tokens"].any():
            raise UserError(
                f"{cell} kept no rounds for prompt {prompt_id!r}. Use runner=engine, "
                "or runner=replay with a larger runner.keep_tokens."
            )
        return by_token(requests, rounds)

    def _named(self, table: pd.DataFrame) -> pd.DataFrame:
        names = self.summary[["cell", "strategy", "label"]]
        return names.merge(table.astype({"cell": names["cell"].dtype}), on="cell")
