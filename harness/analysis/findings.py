"""What a run shows, in sentences: what won, how surely, and what to beware of."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from harness.analysis.frames import Frames
from harness.analysis.intervals import FEWEST_CONVERSATIONS
from harness.analysis.labels import full_labels, is_lossy
from harness.analysis.ranking import contenders, sound

HIGH_REPETITION = 0.3
LOW_OCCUPANCY = 0.8
NOISY = 0.1
FEW_CONVERSATIONS = 8
TOO_FEW = "Raise dataset.limit, to several times batch_size, or else max_new_tokens or repeats."


@dataclass(frozen=True)
class Finding:
    setting: str
    headline: str
    detail: str


def findings(results: Frames) -> list[Finding]:
    """One finding for each setting that has a measured cell."""
    groups = results.summary[results.summary["status"] == "ok"].groupby("setting", sort=False)
    return [Finding(setting, *_verdict(results, group)) for setting, group in groups]


def _verdict(results: Frames, group: pd.DataFrame) -> tuple[str, str]:
    ranked = contenders(group)
    speculative = ranked[ranked["strategy"] != "baseline"]
    lossy = _listed(list(group["label"][is_lossy(group)]))
    aside = f" Lossy cells are not ranked: {lossy}." if lossy else ""
    if group["tokens_per_s"].isna().all() and len(untimed := sound(group).query("acceptance_rate.notna()")):
        best = next(untimed.itertuples())
        figure = f"{best.accepted_length:.2f} tokens a round ({_bounds(best, 'accepted_length')})"
        return f"{best.label} accepts most: {figure}.", f"Nothing was timed, so it may not be fastest.{aside}"
    if speculative.empty:
        return "No lossless speculative cell was timed.", aside.strip()
    best = next(speculative.itertuples())
    figure = f"{best.speedup:.2f}x the baseline ({_bounds(best, 'speedup')})"
    if pd.isna(best.speedup_low):
        return f"{best.label} ran at {figure}.", f"There are too few samples to rank cells.{aside}"
    if (speculative["speedup_high"] < 1).all():
        return "Plain decoding is fastest.", f"The nearest is {best.label}, at {figure}.{aside}"
    if best.speedup_low <= 1:
        surely = _listed(list(speculative["label"][speculative["speedup_low"] > 1]))
        if not surely:
            return (
                "No cell is clearly faster than plain decoding.",
                f"The best is {best.label}, at {figure}.{aside}",
            )
        return f"{best.label} leads, but not surely: {figure}.", f"Clearly above 1: {surely}.{aside}"
    tied = _listed(list(ranked["label"][ranked["standing"] == "tied"]))
    if tied:
        return f"{best.label} leads: {figure}.", f"It cannot be told apart from {tied}.{aside}"
    if len(ranked) < 2 or ranked["strategy"].iloc[1] == "baseline":
        return f"{best.label} is fastest: {figure}.", aside.strip()
    second = ranked.iloc[1]
    lead = results.compare(best.cell, second["cell"])
    margin = f"{lead.value:.2f}x that of the next, {second['label']} ({_between(lead.low, lead.high)})"
    return f"{best.label} is fastest: {figure}.", f"Its speed-up is {margin}.{aside}"


def warnings(results: Frames) -> list[str]:
    """Reasons to doubt the numbers, the gravest first."""
    cells = results.summary.assign(name=full_labels(results.summary))
    return [
        *_faults(results, cells),
        *_grouped(cells, "failed", "Failed"),
        *_doubts(cells[cells["status"] == "ok"]),
    ]


def notes(results: Frames) -> list[str]:
    """Cells that were skipped, and the fallbacks that cells recorded."""
    cells = results.summary.assign(name=full_labels(results.summary))
    noted = (
        cells.assign(note=cells["notes"].map(str.splitlines))
        .explode("note")
        .drop_duplicates(["cell", "note"])
    )
    recorded = [f"{note} ({_names(group, cells)})" for note, group in noted.groupby("note", sort=False)]
    # A later group of cells, or a resumed sweep, times the baseline anew.
    ratio = cells["baseline_tokens_per_s"] / cells["baseline"].map(cells.set_index("cell")["tokens_per_s"])
    if len(rows := cells[(ratio - 1).abs() > 1e-9]):
        recorded.append(f"Speed-up is over a baseline timed alongside, not its row ({_names(rows, cells)}).")
    return [*_grouped(cells, "skipped", "Skipped"), *recorded]


def _grouped(cells: pd.DataFrame, status: str, word: str) -> Iterator[str]:
    for reason, group in cells[cells["status"] == status].groupby("reason", sort=False):
        yield f"{word} {_listed(list(group['name']))}: {reason}"


def _faults(results: Frames, cells: pd.DataFrame) -> Iterator[str]:
    for cell in cells[cells["lossless"] == "fault"].itertuples():
        own = results.divergences[(results.divergences["cell"] == cell.cell) & ~results.divergences["tie"]]
        evidence = _divergence(next(own.itertuples())) if len(own) else cell.reason
        yield f"{cell.name} is not lossless, so it is not ranked. {evidence}".strip()


def _divergence(row: Any) -> str:
    gap = f", at a logit gap of {row.logit_gap:.3g}" if pd.notna(row.logit_gap) else ""
    return f"Prompt {row.prompt_id}, turn {row.turn}, leaves the baseline at position {row.position}{gap}."


def _doubts(cells: pd.DataFrame) -> Iterator[str]:
    names = partial(_names, cells=cells)
    speculative = cells[cells["strategy"] != "baseline"]
    timed = speculative[speculative["speedup"].notna()]
    if len(rows := cells[is_lossy(cells)]):
        yield f"Typical acceptance is lossy: the output of {names(rows)} is not the target's distribution."
    if len(rows := cells[cells["timing_noise"] > NOISY]):
        yield (
            f"The machine was noisy: the same baseline requests, timed again, differed in {names(rows)}, "
            f"by a root mean square of {rows['timing_noise'].max():.0%} in the worst cell. Interleaving "
            "cancels slow drift from speed-ups, but not from tokens/s. Rerun on an idle machine."
        )
    if len(rows := cells[cells["repetition"] > HIGH_REPETITION]):
        yield (
            f"High repetition: up to {rows['repetition'].max():.0%} of the output's 4-grams are repeats "
            f"({names(rows)}). A model that loops inflates acceptance, so read the outputs."
        )
    occupancy = (cells["mean_live"] / cells["batch_size"]).where(cells["round_s"].notna())
    if len(rows := cells[occupancy < LOW_OCCUPANCY]):
        yield (
            f"The mean live batch was as low as {occupancy.min():.0%} of batch_size ({names(rows)}), "
            "so these timings describe a smaller batch. Use more prompts."
        )
    if len(rows := timed[timed["speedup_low"].isna()]):
        remedy = "Raise dataset.limit." if rows["conversations"].min() < FEWEST_CONVERSATIONS else TOO_FEW
        yield f"No interval for the speed-up of {names(rows)}: too few independent samples. {remedy}"
    elif len(rows := speculative[speculative["conversations"] < FEW_CONVERSATIONS]):
        yield f"Few conversations ({rows['conversations'].min():.0f}): intervals are rough. Use more prompts."
    if len(rows := timed[~timed["interleaved"]]):
        yield f"The baseline was not timed alongside {names(rows)}, so any drift is in the speed-up."
    if len(rows := speculative[speculative["speedup"].isna() & speculative["ttft_median_s"].notna()]):
        yield f"No speed-up for {names(rows)}: there are no rounds, or no baseline timings, to compare."
    if len(rows := cells[cells["skipped_prompts"] > 0]):
        yield f"Up to {rows['skipped_prompts'].max()} prompts were too long, and left out of {names(rows)}."


def _names(rows: pd.DataFrame, cells: pd.DataFrame) -> str:
    return "every cell" if len(rows) == len(cells) > 1 else _listed(list(rows["name"]))


def _bounds(row: Any, metric: str) -> str:
    return _between(getattr(row, f"{metric}_low"), getattr(row, f"{metric}_high"))


def _between(low: float, high: float) -> str:
    return "no interval" if pd.isna(low) else f"95% interval {low:.2f} to {high:.2f}"


def _listed(names: list[str], most: int = 4) -> str:
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
