"""What each of a plan's setups delivers at each batch size, prefill included. See docs/planning.md."""

import json
import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from harness.analysis.ranking import contenders
from harness.analysis.stored_plan import StoredPlan

PLAIN = "plain decoding"
SPEEDUP = "end_to_end_speedup"
COLUMNS = (
    *("batch_size", "setup", "drafter", "strategy", "depth", "nodes", "cell", "measured"),
    *(SPEEDUP, f"{SPEEDUP}_low", f"{SPEEDUP}_high", "end_to_end_tokens_per_s", "mean_live"),
)


def throughput(
    stored: StoredPlan, candidates: pd.DataFrame, summary: pd.DataFrame, requests: pd.DataFrame
) -> pd.DataFrame:
    """A row for each setup and batch size, with the best first. `candidates` are the ranked ones."""
    sums = requests.assign(decoded=requests["output_tokens"] - 1).groupby("cell")
    sums = sums[["prefill_s", "share_s", "decoded", "output_tokens"]].sum()
    # From here on, all of these are for one output token.
    costs = sums[["prefill_s", "share_s", "decoded"]].div(sums["output_tokens"], axis=0).add_prefix("token_")
    cells = summary.assign(drafter=[_drafter(stored, cell) for cell in summary.itertuples()])
    sound = contenders(cells).join(costs, on="cell")
    if stored.chains_only:
        sound = sound[~(sound["nodes"] > sound["draft_length"])]
    # A drafter whose cell failed or was faulty is not to be recommended on a prediction.
    broken = cells[(cells["status"] != "ok") | (cells["lossless"] == "fault")]
    unfit = set(zip(broken["drafter"], broken["batch_size"], strict=True))
    rows: list[Mapping] = []
    for size, planned in candidates.groupby("batch_size"):
        fit = planned[[(name, size) not in unfit for name in planned["drafter"]]]
        rows += _supplied(stored, size, planned) if stored.own_costs else _rows(stored, size, fit, sound)
    table = pd.DataFrame(rows, columns=COLUMNS).astype({"measured": bool})
    table["user_tokens_per_s"] = table["end_to_end_tokens_per_s"] / table["mean_live"]
    keys, ascending = ["batch_size", SPEEDUP, "measured", "nodes"], [True, False, False, True]
    return table.sort_values(keys, ascending=ascending, kind="stable", ignore_index=True)


def _rows(stored: StoredPlan, size: int, planned: pd.DataFrame, sound: pd.DataFrame) -> Iterator[Mapping]:
    ran, baselines = sound[sound["batch_size"] == size], sound[sound["drafter"] == PLAIN]
    for cell in ran.to_dict("records"):
        depth, nodes = (0, 0) if cell["drafter"] == PLAIN else (int(cell["draft_length"]), int(cell["nodes"]))
        name = _name(cell["drafter"], depth, nodes, cell["tree"])
        yield cell | {"setup": name, "depth": depth, "nodes": nodes, "measured": True}
    if size in set(baselines["batch_size"]):
        plain = baselines[baselines["batch_size"] == size].iloc[0]
        prefill, decode, live = plain["token_prefill_s"], plain["token_share_s"], plain["mean_live"]
    elif size in stored.plain_ms and len(baselines):  # Prompts run one at a time, whatever the batch size.
        prefill, live = baselines["token_prefill_s"].mean(), size
        decode = baselines["token_decoded"].mean() * stored.plain_ms[size] / 1000 / size
        yield _plain(size, 1 / (prefill + decode))
    else:
        return
    beside = sound["baseline"].map(baselines.set_index("cell")["token_prefill_s"])
    slowing = (sound["token_prefill_s"] / beside).groupby(sound["drafter"]).mean().dropna()
    # Once the favourite has run, a setup that was ranked below it must not win on an untested prediction.
    ceiling = ran[SPEEDUP].max() if planned["cell"].head(1).isin(ran["cell"]).any() else math.inf
    for row in planned[~planned["cell"].isin(ran["cell"])].itertuples():
        seconds = prefill * slowing.get(row.drafter, 1) + decode / row.predicted
        yield _predicted(row, min(ceiling, (prefill + decode) / seconds), 1 / (prefill + decode), live)


def _supplied(stored: StoredPlan, size: int, planned: pd.DataFrame) -> Iterator[Mapping]:
    """Another server's costs count for more than this device's cells. Only its run tells of prefill."""

    def prefill(drafter: str) -> float:
        known = stored.server.prefill[drafter] if stored.server else {size: 0.0}
        return float(np.interp(size, sorted(known), [known[each] for each in sorted(known)]))

    decoding, decoded = 1 - prefill(PLAIN), stored.server.decoded if stored.server else 1
    rate = 1000 * size / stored.plain_ms.get(size, math.nan) * decoding / decoded
    yield _plain(size, rate)
    for row in planned.itertuples():
        yield _predicted(row, 1 / (prefill(row.drafter) + decoding / row.predicted), rate, size)


def _plain(size: int, rate: float) -> dict[str, Any]:
    row = {"setup": PLAIN, "drafter": PLAIN, "strategy": "baseline", "depth": 0, "nodes": 0, SPEEDUP: 1.0}
    return row | {"batch_size": size, "measured": False, "end_to_end_tokens_per_s": rate, "mean_live": size}


def _predicted(row: Any, speedup: float, plain_rate: float, live: float) -> dict[str, Any]:
    setup = {key: getattr(row, key) for key in ("drafter", "strategy", "depth", "nodes")}
    figures = {"setup": _name(row.drafter, row.depth, row.nodes), SPEEDUP: speedup, "mean_live": live}
    return _plain(row.batch_size, plain_rate * speedup) | setup | figures


def _name(drafter: str, depth: int, nodes: int, kind: str | None = None) -> str:
    tree = (
        f" {kind}" * (kind in ("dynamic", "adaptive"))
        + f" K={depth}"
        + (f" N={nodes}" if nodes > depth else "")
    )
    return drafter + tree * bool(depth)


def _drafter(stored: StoredPlan, cell: Any) -> str:
    """The plan's name for a cell's drafter."""
    own = cell.strategy, cell.drafter if pd.notna(cell.drafter) else None, json.loads(cell.options)
    names = (
        name for name, each in stored.drafters.items() if (each.strategy, each.path, each.options) == own
    )
    return PLAIN if cell.strategy == "baseline" else next(names, f"{cell.strategy} {cell.variant}".strip())
