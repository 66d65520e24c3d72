"""The table that a paper leads with: methods by datasets."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from harness.analysis import display, labels, ranking
from harness.analysis.tables import Table, latex_text, markdown_text, number
from harness.errors import UserError

MEAN = "Mean"
MOST_METHODS = 12  # of a setting. Above that, the printed table keeps one for each strategy.
MOST_DATASETS = 5  # side by side on a page
COLUMN_CHARACTERS, PAGE_CHARACTERS = 50, 102  # that fit across a two-column paper
EMS_A_CHARACTER = 0.45
TITLES = {"speedup": "Speed-up", "end_to_end_speedup": "End-to-end speed-up"}


def methods(summary: pd.DataFrame) -> tuple[pd.DataFrame, str]:
    """The measured cells with their `method`, `column` and `block`, and what all the methods share."""
    cells = summary[summary["status"] == "ok"]
    parts = [labels.setting_parts(setting) for setting in cells["setting"]]
    rest = [", ".join(part for part in own if not labels.is_of_dataset(part)) for own in parts]
    cells = cells.assign(block=display.short_settings(rest))
    names, shared = display.short_labels(cells.assign(variant=_variants(cells)))
    cells = cells.assign(method=names, column=_columns(cells, parts))
    clashes = cells.duplicated(["block", "method", "column"], keep=False)
    return cells.assign(
        method=cells["method"].mask(clashes, cells["method"] + " cell=" + cells["cell"])
    ), shared


def _variants(cells: pd.DataFrame) -> list[str]:
    """A label tells cells apart on one dataset. A row must hold one and the same method on all of them."""
    rows = cells.to_dict("records")
    kinds = [(row["block"], row["strategy"], labels.shape_name(row)) for row in rows]
    paths = pd.Series([str(row["tree_paths"]) for row in rows]).groupby(cells["tree"].fillna("").to_numpy())
    numbers = paths.transform(lambda own: own.factorize()[0] + 1)
    keys = []
    for row, kind, ordinal in zip(rows, kinds, numbers, strict=True):
        twins = [
            {"drafter": _known(other["drafter"])} for other, k in zip(rows, kinds, strict=True) if k == kind
        ]
        drafter = labels.drafter_name(row | {"drafter": _known(row["drafter"])}, twins)
        own = {"tree_width": _known(row["tree_width"]), "drafter": drafter, "paths": ordinal}
        keys.append(json.loads(row["options"]) | own)
    variants = []
    for row, kind, own in zip(rows, kinds, keys, strict=True):
        twins = [other for other, k in zip(keys, kinds, strict=True) if k == kind]
        told = [
            labels.pair(key, value)
            for key, value in own.items()
            if value is not None and any(other.get(key) != value for other in twins)
        ]
        others = labels.label_parts(row, {"tree", "K", "N", "threshold", "cell", *own})
        variants.append(" ".join([*told, *others]))
    return variants


def _known(value: Any) -> Any:
    return None if pd.isna(value) else value


def _columns(cells: pd.DataFrame, parts: list[list[str]]) -> pd.Series:
    given = cells["dataset_label"]
    names = given.map(display.dataset_name)
    names = names.where(given.groupby(names).transform("nunique") == 1, given).replace(
        MEAN, f"{MEAN} (dataset)"
    )
    # Two samples of one dataset are two columns, but only where they meet in one block.
    samples = cells.groupby(["block", "dataset_label"])["setting"].transform("nunique")
    keys = pd.Series(
        [", ".join(p for p in own if labels.is_of_dataset(p, named=False)) for own in parts], cells.index
    )
    return names.mask((samples > 1) & (keys != ""), names + " (" + keys + ")")


def by_dataset(summary: pd.DataFrame, metric: str) -> pd.DataFrame:
    if not (summary["status"] == "ok").any():
        raise UserError(
            "No cell was measured, so there is no table. See the summary's `status` and `reason`."
        )
    table = _pivot(methods(summary)[0], metric)
    names = [f"{method} [{block}]" if block else method for block, method in table.index]
    return table.set_axis(pd.Index(names, name="method"))


def _pivot(cells: pd.DataFrame, metric: str) -> pd.DataFrame:
    """By block and method. A mean over some of the datasets could not be compared, so it is null."""
    rows = cells.sort_values("block", key=lambda blocks: pd.Series(blocks.factorize()[0]), kind="stable")
    index = pd.MultiIndex.from_frame(rows[["block", "method"]].drop_duplicates())
    table = cells.pivot(index=["block", "method"], columns="column", values=metric).astype(float)
    table = table.reindex(index=index, columns=cells["column"].unique()).rename_axis(columns=None)
    return table.assign(**{MEAN: table.mean(axis=1, skipna=False)})


@dataclass(frozen=True)
class MainTable:
    """Speed-up and accepted length side by side, ready to print."""

    values: dict[str, pd.DataFrame]  # by heading
    best: dict[str, pd.DataFrame]
    caption: str
    label: str

    @classmethod
    def of(cls, summary: pd.DataFrame, speed: str) -> "MainTable":
        cells, shared = methods(summary)
        timed = cells[speed].notna().any()
        chosen = _thinned(cells, speed if timed else "accepted_length")
        metrics = {"Speed-up": speed} if timed else {}
        metrics["τ"] = "accepted_length"
        values = {heading: _pivot(chosen, metric) for heading, metric in metrics.items()}
        unsound = chosen.drop(ranking.sound(chosen).index)
        excluded = pd.MultiIndex.from_frame(unsound[["block", "method"]])
        best = {}
        for heading, table in values.items():
            if len(table.columns) == 2:
                values[heading] = table = table.drop(columns=MEAN)
            # As printed, so that two values that read alike are both bold.
            rivals = table.map(lambda value: float(f"{value:.2f}"))
            rivals.loc[rivals.index.isin(excluded)] = float("nan")
            blocks = rivals.groupby("block")
            best[heading] = (rivals == blocks.transform("max")) & (blocks.transform("count") > 1)
        caption = " ".join(_caption(chosen, speed if timed else None, shared, len(chosen) < len(cells)))
        return cls(values, best, caption, f"tab:{speed.replace('_', '-')}")

    def markdown(self) -> str:
        datasets = self._any.columns
        header = ["Method", *(f"{name}: {heading}" for name in datasets for heading in self.values)]
        rows: list[list[str]] = []
        bold = set()
        for name, entries in self._rows(datasets):
            marked = [column for column, (_, best) in enumerate(entries, 1) if best] if entries else [0]
            bold |= {(len(rows), column) for column in marked}
            rows.append([name, *([text for text, _ in entries] or [""] * (len(header) - 1))])
        return f"{Table(header, rows).markdown(bold)}\n{markdown_text(self.caption)}\n"

    def latex(self) -> str:
        """A whole float, which needs the booktabs package. It spans both columns where one is too narrow."""
        datasets = self._any.columns
        sheets = math.ceil(len(datasets) / MOST_DATASETS)
        size = math.ceil(len(datasets) / sheets)
        parts = [datasets[start : start + size] for start in range(0, len(datasets), size)]
        least = sum(max(len(heading), 4) + 2 for heading in self.values)
        names = max(map(len, self._any.index.get_level_values("method")))
        values = max(sum(max(len(name) + 2, least) for name in part) for part in parts)
        kind = "table" if names + values <= COLUMN_CHARACTERS else "table*"
        room = max(PAGE_CHARACTERS - values, 16)
        first = "l" if names <= room else f"p{{{EMS_A_CHARACTER * room:.0f}em}}"  # which wraps
        lines = [
            rf"\begin{{{kind}}}[t]",
            r"\centering\small\setlength{\tabcolsep}{4pt}",
            rf"\caption{{{_latex(self.caption)}}}",
            rf"\label{{{self.label}}}\smallskip",
            "\n\\par\\medskip\n".join("\n".join(self._tabular(part, first)) for part in parts),
            rf"\end{{{kind}}}",
        ]
        return "\n".join(lines) + "\n"

    @property
    def _any(self) -> pd.DataFrame:
        return self.values["τ"]

    def _rows(self, datasets: pd.Index) -> Iterator[tuple[str, list[tuple[str, bool]]]]:
        """A name, with each value and whether it is the best. A block's title has no values."""
        for block, rows in self._any.groupby("block", sort=False):
            if block:
                yield block, []
            for key in rows.index:
                places = [(heading, name) for name in datasets for heading in self.values]
                yield (
                    key[1],
                    [(number(self.values[h].at[key, n]), self.best[h].at[key, n]) for h, n in places],
                )

    def _tabular(self, datasets: pd.Index, first: str) -> Iterator[str]:
        span = len(self.values)
        yield rf"\begin{{tabular}}{{{first}{'c' * span * len(datasets)}}}"
        yield r"\toprule"
        yield "".join(rf" & \multicolumn{{{span}}}{{c}}{{{latex_text(name)}}}" for name in datasets) + r" \\"
        yield "".join(rf"\cmidrule(lr){{{2 + span * i}-{1 + span * (i + 1)}}}" for i in range(len(datasets)))
        yield " & ".join(["Method", *[*map(_latex, self.values)] * len(datasets)]) + r" \\"
        for index, (name, entries) in enumerate(self._rows(datasets)):
            if not (index and entries):
                yield r"\midrule"
            if entries:
                texts = [rf"\textbf{{{text}}}" if best else text for text, best in entries]
                yield " & ".join([latex_text(name), *texts]) + r" \\"
            else:
                yield rf"\multicolumn{{{1 + span * len(datasets)}}}{{l}}{{\emph{{{latex_text(name)}}}}} \\"
        yield r"\bottomrule"
        yield r"\end{tabular}"


def _thinned(cells: pd.DataFrame, metric: str) -> pd.DataFrame:
    """Of too many methods, each strategy's best over all datasets: one choice, not one for each dataset."""
    kept = []
    for _, block in cells.groupby("block", sort=False):
        if block["method"].nunique() > MOST_METHODS:
            scores = block.assign(sound=block.index.isin(ranking.sound(block).index)).groupby(
                ["strategy", "method"], as_index=False
            )
            scores = scores.agg(sound=("sound", "all"), ran=(metric, "count"), mean=(metric, "mean"))
            best = scores.sort_values(["sound", "ran", "mean"], ascending=False).drop_duplicates("strategy")
            block = block[block["method"].isin(best["method"])]
        kept.append(block)
    return pd.concat(kept).sort_index()


def _caption(cells: pd.DataFrame, speed: str | None, shared: str, thinned: bool) -> Iterator[str]:
    subject = f"{TITLES[speed]} over plain decoding and accepted length" if speed else "Accepted length"
    setting = ", ".join(filter(None, [display.common_setting(cells), shared]))
    yield f"{subject} (τ){setting and ': '}{setting}."
    if speed:
        timed = cells[(cells["strategy"] != "baseline") & cells[speed].notna()]
        turns = ", timed in turn with it" if len(timed) and timed["interleaved"].all() else ""
        prefill = "leaves out" if speed == "speedup" else "includes"
        yield f"Each speed-up is paired with plain decoding of the same prompts{turns}."
        yield f"It {prefill} prefill."
        if len(timed) and timed[f"{speed}_high"].notna().all():
            reach = (timed[f"{speed}_high"] / timed[speed]).max() - 1
            yield f"Every 95% interval lies within {math.ceil(100 * reach)}% of its speed-up."
        elif len(timed):
            yield "Some speed-ups have too few samples for an interval."
    yield "τ is the mean number of tokens per round, counting the bonus token."
    if cells["runner_options"].map(labels.on_recorded_answers).any():
        yield "Rows marked so were measured on recorded answers, not on the target's."
    yield "K is the draft length, and N the nodes in the tree."
    if thinned:
        yield "Of its setups that ran on the most datasets, each strategy shows the best on these prompts."
    yield "Bold marks the best that is neither lossy nor faulty."


def _latex(text: str) -> str:
    return latex_text(text).replace("τ", r"$\tau$")
