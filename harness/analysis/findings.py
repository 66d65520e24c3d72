"""What a run shows, in sentences: what won, how surely, and what to beware of."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import pandas as pd

from harness.analysis.frames import Frames
from harness.analysis.labels import full_labels, is_lossy
from harness.analysis.metrics import BOUNDED, FEWEST_CONVERSATIONS
from harness.analysis.ranking import RANKED_BY, contenders, sound

HIGH_REPETITION = 0.3
LOW_OCCUPANCY = 0.8
NOISY = 0.1
FEW_CONVERSATIONS = 8
LOOKUPS = ("ngram", "suffix")  # of which each server has its own
TOO_FEW = "Raise dataset.limit, to several times batch_size, or else max_new_tokens or repeats."


@dataclass(frozen=True)
class Finding:
    setting: str
    headline: str
    detail: str


def findings(results: Frames) -> list[Finding]:
    """One finding for each setting that has a measured cell."""
    found = []
    for setting, group in results.summary[results.summary["status"] == "ok"].groupby("setting", sort=False):
        headline, detail = _verdict(results, group)
        lossy = _listed(list(group["label"][is_lossy(group)]))
        details = (detail, _disagreement(group), lossy and f"Lossy cells are not ranked: {lossy}.")
        found.append(Finding(setting, headline, " ".join(filter(None, details))))
    return found


def _verdict(results: Frames, group: pd.DataFrame) -> tuple[str, str]:
    """By the end-to-end speed-up, which is what a user waits for."""
    ranked = contenders(group)
    speculative = ranked[ranked["strategy"] != "baseline"]
    if group["tokens_per_s"].isna().all() and len(untimed := sound(group).dropna(subset="acceptance_rate")):
        best = next(untimed.itertuples())
        bounds = _bounds(best.accepted_length_low, best.accepted_length_high)
        figure = f"{best.accepted_length:.2f} tokens a round ({bounds})"
        return f"{best.label} accepts most: {figure}.", "Nothing was timed, so it may not be fastest."
    if speculative.empty:
        return "No lossless speculative cell was timed.", ""
    best, (value, low, high) = speculative.iloc[0], (speculative[RANKED_BY + end] for end in BOUNDED)
    bounds = _bounds(low.iloc[0], high.iloc[0])
    figure = f"{value.iloc[0]:.2f}x the baseline end to end ({bounds}), and {best.speedup:.2f}x decoding"
    if pd.isna(low.iloc[0]):
        return f"{best.label} ran at {figure}.", "There are too few samples to rank cells."
    if (high < 1).all():
        return "Plain decoding is fastest.", f"The nearest is {best.label}, at {figure}."
    if not (low > 1).any():
        return "No cell is clearly faster than plain decoding.", f"The best is {best.label}, at {figure}."
    if low.iloc[0] <= 1:
        surely = _listed(list(speculative["label"][low > 1]))
        return f"{best.label} leads, but not surely: {figure}.", f"Clearly above 1: {surely}."
    if tied := _listed(list(ranked["label"][ranked["standing"] == "tied"])):
        return f"{best.label} leads: {figure}.", f"It cannot be told apart from {tied}."
    if len(ranked) < 2 or ranked["strategy"].iloc[1] == "baseline":
        return f"{best.label} is fastest: {figure}.", ""
    second = ranked.iloc[1]
    lead = results.compare(best.cell, second["cell"], RANKED_BY)
    margin = f"{lead.value:.2f}x that of the next, {second['label']} ({_bounds(lead.low, lead.high)})"
    return f"{best.label} is fastest: {figure}.", f"Its speed-up is {margin}."


def _disagreement(group: pd.DataFrame) -> str:
    """Names a cell that only decodes fastest, and those that prefill takes to the other side of 1."""
    cells = contenders(group).sort_values("speedup", ascending=False)
    overtaken = (cells["speedup"] == cells["speedup"].max()) & (cells[RANKED_BY] < cells[RANKED_BY].max())
    crossed = (cells["speedup"] - 1) * (cells[RANKED_BY] - 1) < 0
    named = [
        f"{cell.label} ({cell.speedup:.2f}x decoding, {cell.end_to_end_speedup:.2f}x end to end)"
        for cell in cells[(overtaken | crossed) & (cells["strategy"] != "baseline")].itertuples()
    ]
    return f"The two figures disagree, because of prefill, for {_listed(named, 3)}." if named else ""


def warnings(results: Frames) -> list[str]:
    """Reasons to doubt the numbers, the gravest first."""
    cells = results.summary.assign(name=full_labels(results.summary))
    return [
        *_faults(results, cells),
        *_grouped(cells, "failed", "Failed"),
        *_shortfalls(results, cells),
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
    own_row = cells.set_index("cell")["tokens_per_s"].reindex(cells["baseline"]).to_numpy(float)
    ratio = cells["baseline_tokens_per_s"] / own_row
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


def _shortfalls(results: Frames, cells: pd.DataFrame) -> Iterator[str]:
    by_name = cells.set_index("cell")
    for row in results.runners.query("accepts_less").itertuples():
        own, reference = by_name.loc[row.cell], by_name.loc[row.reference]
        if own["strategy"] in LOOKUPS:
            cause = f"{row.runner} has its own way to make such drafts."
        elif own["temperature"]:
            cause = f"{row.runner} may draw or verify drafts by another rule."
        elif own["tree"] == "adaptive":
            cause = f"{row.runner} may stop a chain by another rule."
        elif any(json.loads(own[keys]).get("quantize") for keys in ("options", "model_options")):
            cause = f"{row.runner} quantises weights in its own way."
        elif own["ignore_eos"] and row.same_output < 1:
            cause = f"{row.runner} may go on past the end of an answer with other text."
        elif own["dtype"] != reference["dtype"]:
            cause = f"If it does so in the same dtype too, {row.runner} is misconfigured or has a bug."
        else:
            cause = f"With the same drafter, {row.runner} is misconfigured or has a bug."
        yield (
            f"{own['name']} accepts less than on {row.reference_runner}: {own['accepted_length']:.2f} "
            f"against {reference['accepted_length']:.2f} tokens a round. {cause}"
        )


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
    elif len(rows := timed[timed[f"{RANKED_BY}_low"].isna()]):
        yield (
            f"No end-to-end interval for {names(rows)}: one batch of prefills is a single sample. "
            "Raise dataset.limit above batch_size, or else repeats."
        )
    elif len(rows := speculative[speculative["conversations"] < FEW_CONVERSATIONS]):
        yield f"Few conversations ({rows['conversations'].min():.0f}): intervals are rough. Use more prompts."
    if len(rows := timed[~timed["interleaved"]]):
        yield f"The baseline was not timed alongside {names(rows)}, so any drift is in the speed-up."
    if len(rows := speculative[speculative["speedup"].isna() & speculative["ttft_median_s"].notna()]):
        yield f"No speed-up for {names(rows)}: there are no rounds, or no baseline timings, to compare."
    if len(rows := cells[cells["skipped_prompts"] > 0]):
        yield f"Up to {rows['skipped_prompts'].max()} prompts were too long, and left out of {names(rows)}."


def _names(rows: pd.DataFrame, cells: pd.DataFrame) -> str:
    if 1 < len(rows) < len(cells) and set(rows["cell"]) == set(cells["cell"][cells["status"] == "ok"]):
        return "every cell that ran"
    return "every cell" if len(rows) == len(cells) > 1 else _listed(list(rows["name"]))


def _bounds(low: float, high: float) -> str:
    return "no interval" if pd.isna(low) else f"95% interval {low:.2f} to {high:.2f}"


def _listed(names: list[str], most: int = 4) -> str:
    if len(names) > most:
        return f"{', '.join(names[: most - 1])} and {len(names) - most + 1} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))
