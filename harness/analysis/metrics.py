"""Every metric, derived from the stored observations. docs/metrics.md defines the columns."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

from harness.analysis.intervals import Interval, Slices, Z, ratio_interval, share_interval, timing_reach

REQUEST = ["cell", "prompt_id", "turn", "repeat"]
PHASES = ("draft", "target", "verify", "cache", "host")
# The tokens and the seconds that each is a ratio of.
SPEEDUPS = {"speedup": ("tokens", "s"), "end_to_end_speedup": ("output_tokens", "total_s")}
ACCEPTANCE = {
    "acceptance_rate": ("counted_accepted", "counted_depth"),
    "accepted_length": ("tokens", "rounds"),
}
BOUNDED = ("", "_low", "_high")
ESTIMATES = [metric + end for metric in (*ACCEPTANCE, *SPEEDUPS) for end in BOUNDED]
# The fewest independent samples that give a speed-up an interval. A batch's prefills are one sample.
FEWEST_CONVERSATIONS, FEWEST_ROUNDS, FEWEST_PREFILLS = 3, 5, 2


def repetition(ids: Sequence[int]) -> float:
    """The share of 4-grams that occurred earlier in the same output."""
    grams = list(zip(ids, ids[1:], ids[2:], ids[3:], strict=False))
    return 1 - len(set(grams)) / len(grams) if grams else math.nan


def annotate_requests(requests: pd.DataFrame, rounds: pd.DataFrame) -> pd.DataFrame:
    lengths = (requests["output_ids"].map(len) + requests["dropped_tokens"].fillna(0)).astype(int)
    # A prefill emits one token, unless the rounds show otherwise.
    turns = requests[REQUEST].merge(rounds.groupby(REQUEST, as_index=False)["emitted"].sum(), "left")
    tokens = turns["emitted"].fillna(0).mask(_roundless(requests, rounds), lengths - 1).astype(int)
    return requests.assign(
        output_tokens=lengths,
        tokens=tokens,
        tpot_s=_divide(requests["decode_s"], tokens),
        repetition=requests["output_ids"].map(repetition).astype(float),
    )


def _roundless(requests: pd.DataFrame, rounds: pd.DataFrame) -> pd.Series:
    """The requests whose rounds were at most counted."""
    return requests["rounds"].notna() | ~requests["cell"].isin(rounds["cell"].unique())


def annotate_rounds(rounds: pd.DataFrame) -> pd.DataFrame:
    return rounds.assign(final=rounds["round"] == rounds.groupby(REQUEST)["round"].transform("max"))


def round_counts(rounds: pd.DataFrame) -> pd.DataFrame:
    """What each round adds to the sums that acceptance is made of."""
    whole = ~rounds["final"]
    return rounds[REQUEST].assign(
        rounds=1,
        tokens=rounds["emitted"],
        counted_accepted=rounds["accepted"] * whole,
        counted_depth=rounds["depth"] * whole,
    )


def counts(cells: pd.DataFrame, requests: pd.DataFrame, rounds: pd.DataFrame) -> pd.DataFrame:
    """The same, and a row for each request without stored rounds. Only a chain's nodes are its depth."""
    bare = requests[_roundless(requests, rounds)]
    chain = bare["cell"].isin(cells["cell"][cells["tree"] == "chain"])
    counted = bare[[*REQUEST, "rounds", "tokens"]].assign(
        counted_accepted=bare["counted_accepted"].fillna(bare["accepted"] * chain),
        counted_depth=bare["counted_depth"].fillna(bare["drafted"] * chain),
    )
    return pd.concat([round_counts(rounds), counted.fillna(0)], ignore_index=True)


def conversation_totals(
    cells: pd.DataFrame, requests: pd.DataFrame, rounds: pd.DataFrame, pairs: pd.DataFrame
) -> pd.DataFrame:
    """One row per cell and conversation: the sums that pooled metrics and their intervals are made of."""
    counted = counts(cells, requests, rounds).drop(columns="tokens").groupby(REQUEST, as_index=False).sum()
    turns = _timings(requests).assign(category=requests["category"]).merge(counted, "left", REQUEST)
    # A request's baseline is the timing that took turns with it, or else its baseline cell's.
    unpaired = cells[~cells["cell"].isin(pairs["cell"])]
    baselines = pd.concat([pairs.assign(output_tokens=pairs["tokens"] + 1), _baselines(unpaired, requests)])
    names = {"share_s": "s", "shared_variance": "variance"}
    baselines = _timings(baselines).set_index(REQUEST).rename(columns=names).add_prefix("baseline_")
    turns = turns.merge(baselines.reset_index(), "left", REQUEST)
    paired = turns["baseline_s"].notna() & turns["share_s"].notna()
    for name in ("tokens", "output_tokens", "share_s", "total_s", "shared_variance", "slices"):
        turns[f"paired_{names.get(name, name)}"] = turns[name].where(paired)
    # A prefill is placed at its request's first round. Its work is the time that both sides took for it.
    began = turns.pop("slices").map(lambda slices: slices[0, 0], na_action="ignore").astype(float)
    prefills = {"paired": turns.pop("prefill_s"), "baseline": turns.pop("baseline_prefill_s")}
    for side, seconds in prefills.items():
        turns[f"{side}_prefills"] = list(np.column_stack([began, seconds, sum(prefills.values())])[:, None])
    groups = turns.drop(columns=["turn", "repeat"]).groupby(["cell", "prompt_id", "category"])
    totals = groups.sum(numeric_only=True, min_count=1)
    whole = [name for name in totals if not name.endswith(("_s", "_variance"))]
    totals[whole] = totals[whole].fillna(0).astype(int)
    members = [groups.indices[key] for key in totals.index]
    for name in ("paired_slices", "paired_prefills", "baseline_slices", "baseline_prefills"):
        column = turns[name].to_numpy()
        totals[name] = pd.Series([_joined(column[rows]) for rows in members], totals.index, object)
    return totals.reset_index()


def _timings(requests: pd.DataFrame) -> pd.DataFrame:
    stored = requests[["slice_began", "slice_s", "slice_rounds"]].to_numpy()
    slices = [np.transpose([*row]) if row[0] else None for row in stored]
    prefill = requests["prefill_share_s"].fillna(requests["prefill_s"])
    return requests[[*REQUEST, "tokens", "output_tokens", "share_s", "shared_variance"]].assign(
        prefill_s=prefill,
        wall_s=requests["prefill_s"] + requests["decode_s"],
        total_s=prefill + requests["share_s"],
        slices=pd.Series(slices, requests.index, object),
    )


def _joined(parts: Iterable[Slices | None]) -> Slices:
    rows = np.concatenate([np.empty((0, 3)), *(part for part in parts if isinstance(part, np.ndarray))])
    return rows[~np.isnan(rows).any(axis=1)]


def _baselines(cells: pd.DataFrame, requests: pd.DataFrame) -> pd.DataFrame:
    """The timed requests of each cell's baseline cell, under that cell's name."""
    timed = requests[requests["share_s"].notna()]
    return cells[["cell", "baseline"]].merge(timed.rename(columns={"cell": "baseline"}), on="baseline")


def speedup(metric: str, first: pd.DataFrame, second: pd.DataFrame | None = None) -> Interval:
    """One of SPEEDUPS from a cell's conversation totals, or that over another's on the same conversations."""
    tokens, seconds = SPEEDUPS[metric]
    above, below, legacy, rounds, prefills = [], [], [], [], []
    sides = [(first, "paired", -1), (first, "baseline", 1), (second, "baseline", -1), (second, "paired", 1)]
    for totals, side, sign in sides:
        if totals is None:
            continue
        work, time = totals[f"{side}_{tokens}"], totals[f"{side}_{seconds}"]
        if not time.sum():
            return Interval()
        above.append(time if sign > 0 else work)
        below.append(work if sign > 0 else time)
        weight = sign / time.sum()  # what a second more adds to the ratio's logarithm
        rounds.append((weight, _joined(totals[f"{side}_slices"])))
        prefills.append((weight, _joined(totals[f"{side}_prefills"])))
        # Format 1 has no slices. It kept the variance of the rounds that a batch shared instead.
        legacy.append(Z * weight * math.sqrt(totals[f"{side}_variance"].sum()))
    few = len(first) < FEWEST_CONVERSATIONS and any(map(len, first["paired_slices"]))
    decoding = math.nan if few else timing_reach(rounds, FEWEST_ROUNDS)
    prefill = 0 if metric == "speedup" else timing_reach(prefills, FEWEST_PREFILLS)
    return ratio_interval(above, below, math.hypot(decoding, prefill, *legacy))


def estimates(totals: pd.DataFrame, draft_length: float, repeats: int) -> list[float]:
    """The values of ESTIMATES over some conversations of one cell."""
    # A repeat emits the same tokens again, which is no new evidence about acceptance.
    rate = share_interval(totals["counted_accepted"] / repeats, totals["counted_depth"] / repeats)
    length = ratio_interval(totals["tokens"], totals["rounds"])
    longest = math.inf if math.isnan(draft_length) else max(draft_length + 1, length.value)
    length = Interval(length.value, *np.clip(length[1:], 1, longest))
    return [*rate, *length, *(value for metric in SPEEDUPS for value in speedup(metric, totals))]


def estimate_groups(cells: pd.DataFrame, totals: pd.DataFrame, keys: list[str]) -> pd.DataFrame:
    """ESTIMATES for each group of conversations. The first key is the cell."""
    sizes = {cell.cell: (cell.draft_length, cell.repeats) for cell in cells.itertuples()}
    rows = [[*key, len(group), *estimates(group, *sizes[key[0]])] for key, group in totals.groupby(keys)]
    table = pd.DataFrame(rows, columns=[*keys, "conversations", *ESTIMATES])
    return table.astype(dict.fromkeys(ESTIMATES, float) | {"conversations": int})


def summarise(
    cells: pd.DataFrame,
    requests: pd.DataFrame,
    rounds: pd.DataFrame,
    pairs: pd.DataFrame,
    totals: pd.DataFrame,
) -> pd.DataFrame:
    """`cells` with every per-cell metric added. A cell that did not run keeps its row, with nulls."""
    table = cells.set_index("cell").join(estimate_groups(cells, totals, ["cell"]).set_index("cell"))
    sums = totals.groupby("cell").sum(numeric_only=True, min_count=1)
    turns = requests.groupby("cell")
    # Counted rounds had as many requests live as their request had on average.
    counted = (requests["rounds"] * _divide(requests["share_s"], requests["decode_s"])).dropna()
    parts = pd.concat(
        [
            rounds[["cell"]].assign(rounds=1, passes=1 / rounds["live"]),
            requests.loc[counted.index, ["cell", "rounds"]].assign(passes=counted),
        ]
    )
    taken, passes = (parts.groupby("cell")[name].sum() for name in ("rounds", "passes"))
    grams = (requests["output_tokens"] - 3).where(requests["repetition"].notna(), 0)
    repeated = (requests["repetition"] * grams).groupby(requests["cell"]).sum()
    phase_s = table[[f"{phase}_s" for phase in PHASES]].sum(axis=1)
    shares = {f"{phase}_share": _divide(table[f"{phase}_s"], phase_s) for phase in PHASES}
    drafting = shares["draft_share"].where(table["strategy"] != "baseline", 0)
    # vLLM counts a step only if it had a draft to verify, and keeps a request's last step.
    steps = rounds.loc[rounds["drafted"] > 0, ["cell", "accepted", "drafted"]].assign(drafting_rounds=1)
    vllm = pd.concat([steps, requests[steps.columns]]).groupby("cell").sum()
    per_question = _divide(totals["output_tokens"], totals["wall_s"])
    baseline_per_question = _divide(totals["baseline_output_tokens"], totals["baseline_wall_s"])
    cell = totals["cell"]
    columns = {
        "tokens": sums["tokens"],
        "rounds": sums["rounds"].where((sums["rounds"] > 0) | (sums["tokens"] == 0)),
        "tokens_per_s": _divide(sums["tokens"], sums["share_s"]),
        "baseline_tokens_per_s": _divide(sums["baseline_tokens"], sums["baseline_s"]),
        "end_to_end_tokens_per_s": _divide(sums["output_tokens"], sums["total_s"]),
        "ttft_median_s": turns["prefill_s"].median(),
        "ttft_p95_s": turns["prefill_s"].quantile(0.95),
        "tpot_median_s": turns["tpot_s"].median(),
        "tpot_p95_s": turns["tpot_s"].quantile(0.95),
        "round_s": _divide(sums["share_s"], passes),
        "mean_live": _divide(taken, passes),
        "repetition": _divide(repeated, grams.groupby(requests["cell"]).sum()),
        "interleaved": pd.Series(table.index.isin(pairs["cell"]), table.index),
        "timing_noise": _timing_noise(cells, requests, pairs),
        **shares,
        "free_drafter_speedup": _divide(table["speedup"], 1 - drafting),
        "specbench_accepted_length": table["accepted_length"],
        "specbench_tokens_per_s": per_question.groupby(cell).mean(),
        "specbench_speedup": per_question.where(baseline_per_question.notna()).groupby(cell).mean()
        / baseline_per_question.groupby(cell).mean(),
        "vllm_accepted_length": 1 + _divide(vllm["accepted"], vllm["drafting_rounds"]),
        "vllm_acceptance_rate": _divide(vllm["accepted"], vllm["drafted"]),
    }
    table = table.assign(**{name: column.reindex(table.index) for name, column in columns.items()})
    by_definition = (table["baseline"] == table.index) & ~table["interleaved"] & table["speedup"].notna()
    table.loc[by_definition, [metric + end for metric in SPEEDUPS for end in BOUNDED]] = 1.0
    return table.rename_axis("cell").reset_index()


def _timing_noise(cells: pd.DataFrame, requests: pd.DataFrame, pairs: pd.DataFrame) -> pd.Series:
    """How far the same baseline request's time per token moved between two timings of it."""
    both = pairs.merge(_baselines(cells, requests), on=REQUEST, suffixes=("", "_before"))
    both = both[both["share_s"] != both["share_s_before"]]  # A shared baseline was timed only once.
    both = both[(both[["tokens", "tokens_before", "share_s", "share_s_before"]] > 0).all(axis=1)]
    change = np.log((both["share_s"] / both["tokens"]) / (both["share_s_before"] / both["tokens_before"]))
    squares = (change**2 * both["tokens"]).groupby(both["cell"]).sum()
    return np.expm1(np.sqrt(squares / both.groupby("cell")["tokens"].sum()))


def _divide(above: pd.Series, below: pd.Series) -> pd.Series:
    return above / below.where(below > 0)
