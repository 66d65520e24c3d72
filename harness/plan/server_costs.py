"""What a round costs on a server, from a stored run of it."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any

import pandas as pd

from harness.analysis import load, store
from harness.analysis.ranking import contenders
from harness.analysis.stored_plan import CostSource
from harness.analysis.throughput import PLAIN, SPEEDUP
from harness.config import Cell
from harness.errors import UserError
from harness.experiment.records import drafter_options
from harness.plan.costs import VERIFY, Cost, Costs
from harness.plan.recorder import Recording
from harness.plan.replay import Replay

LOCAL = ("engine", "transformers")
FULL = 0.75  # the share of a batch's slots that must be in use, on average
AGREES = 0.03  # how near a server's accepted length is to the replay's, where both draft alike


class ServerRun:
    """A run's timed chains, on one runner. A server tells only the time of a whole round.

    `cell` is any of the plan's, and `runner` chooses where the run has several.
    """

    def __init__(self, path: str, cell: Cell, runner: str | None) -> None:
        self.path, folder = path, Path(path).expanduser()
        results = load(folder)
        rows = contenders(results.summary)
        rows = rows.assign(facts=[store.read_facts(folder, name) for name in rows["cell"]])
        rows = _of_one_server(path, rows, cell, runner)
        plain = rows[rows["strategy"] == "baseline"].set_index("cell")
        requests = results.requests
        lengths = (requests["prompt_tokens"] + requests["output_tokens"] / 2).groupby(requests["cell"]).mean()
        counts = pd.concat([table[["cell", "drafted"]] for table in (results.rounds, requests)])
        prefill_s = requests["prefill_share_s"].fillna(requests["prefill_s"])
        sums = requests.assign(total_s=prefill_s + requests["share_s"]).groupby("cell")
        sums = sums[["share_s", "total_s", "tokens", "output_tokens"]].sum()
        decoding = rows["baseline"].map(sums["share_s"] / sums["total_s"])
        rows = rows.assign(
            prefill=1 / rows[SPEEDUP] - decoding / rows["speedup"],
            decoded=rows["baseline"].map(sums["tokens"] / sums["output_tokens"]),
            plain_ms=1000 * rows["baseline"].map(plain["round_s"]),
            context=rows["baseline"].map(lengths),
            mean_drafted=rows["cell"].map(counts.groupby("cell")["drafted"].sum()) / rows["rounds"],
        ).dropna(subset=["plain_ms"])
        self._baselines = rows[rows["strategy"] == "baseline"]
        self._chains = rows[(rows["tree"] == "chain") & (rows["mean_drafted"] > 0)]
        if self._baselines.empty or self._chains.empty:
            raise UserError(
                f"plan.costs={path} has no timed chain with its baseline. Sweep tree=chain on the server."
            )
        self.runner: str = self._baselines["runner"].iloc[0]
        self.batch_sizes = tuple(sorted(map(int, self._baselines["batch_size"].unique())))
        self.plain = Costs([_cost(VERIFY, row, 0, row.plain_ms) for row in self._baselines.itertuples()])
        self.notes = list(self._caveats(cell))

    def has(self, cell: Cell) -> bool:
        return not self._of(cell).empty

    def source(self, recordings: Sequence[Recording]) -> CostSource:
        cells = {PLAIN: self._baselines} | {each.name: self._of(each.job.cell) for each in recordings}
        prefill = {
            name: rows.groupby("batch_size")["prefill"].mean().to_dict() for name, rows in cells.items()
        }
        facts, decoded = self._baselines["facts"].iloc[0], float(self._baselines["decoded"].mean())
        return CostSource(self.path, self.runner, dict(facts.runner_options), facts.dtype, decoded, prefill)

    def costs(self, recording: Recording) -> Costs:
        """One drafter's. Its round counts as verifying, and its own rows only mark the depths that ran."""
        rows, step = list(self.plain.rows), recording.name.lower()
        for row in self._of(recording.job.cell).itertuples():
            # By the speed-up, which was paired with its baseline, so the machine's drift is out of it.
            ms, depth = row.plain_ms * row.accepted_length / row.speedup, int(row.draft_length)
            if recording.trimmed:  # A lookup often drafts less, and this is the price of a whole chain.
                ms = row.plain_ms + max(0, ms - row.plain_ms) * depth / row.mean_drafted
            rows += [_cost(VERIFY, row, depth, ms), _cost(step, row, depth, 0)]
        return Costs(rows, padded=False)

    def doubts(self, recording: Recording) -> Iterator[str]:
        """Where the replay may not be what the server accepts."""
        job, name, runner = recording.job, recording.name, self.runner
        if recording.trimmed and runner != "engine":
            yield f"{runner} has its own lookup, so it may accept less than the replay of {name} does."
        for row in self._of(job.cell).itertuples():
            depth, facts = int(row.draft_length), row.facts
            same = (facts.dataset_hash, facts.max_new_tokens) == (
                job.workload.digest,
                job.cell.max_new_tokens,
            )
            if same and not facts.temperature and depth <= recording.depth:
                chain = [(0,) * size for size in range(1, depth + 1)]
                (ours,) = Replay(recording.at(depth)).accepted_lengths([chain])
                if abs(row.accepted_length / ours - 1) > AGREES:
                    yield (
                        f"On these prompts, {runner} gave {name} K={depth} an accepted length of "
                        f"{row.accepted_length:.2f}, and the replay gives {ours:.2f}. So go by that run's "
                        f"own speed-up, {getattr(row, SPEEDUP):.2f}x, and not by the prediction."
                    )
                    return

    def _of(self, cell: Cell) -> pd.DataFrame:
        """The chains of a cell's drafter. On another machine, only its folder's own name may be the same."""
        rows = self._chains
        own = cell.strategy.name, json.loads(json.dumps(drafter_options(cell)))
        rows = rows.loc[[(facts.strategy, facts.options) == own for facts in rows["facts"]]]
        return _named(rows, "drafter", cell.drafter_path or "")

    def _caveats(self, cell: Cell) -> Iterator[str]:
        yield f"The costs are those of runner={self.runner} in {self.path}, which has only chains."
        rows = self._baselines
        if (temperature := rows["temperature"].iloc[0]) != cell.sampling.temperature:
            yield f"They were timed at temperature {temperature:g}, and the plan is for another."
        for size in sorted(set(rows["batch_size"][rows["mean_live"] < FULL * rows["batch_size"]])):
            yield f"That run's batches of {size} were far from full, so their costs are a smaller batch's."


def _of_one_server(path: str, rows: pd.DataFrame, cell: Cell, runner: str | None) -> pd.DataFrame:
    runners = list(rows["runner"].unique())
    chosen = [runner] if runner else [name for name in runners if name not in LOCAL] or runners
    if len(chosen) != 1 or chosen[0] not in runners:
        raise UserError(
            f"plan.costs={path} has times of {', '.join(runners) or 'no runner'}. Give a run of one server, "
            "or name one of its runners as plan.server."
        )
    rows = _named(rows[rows["runner"] == chosen[0]], "model", cell.model.path)
    rows = rows.loc[[dict(facts.model_options) == cell.model.options for facts in rows["facts"]]]
    if rows.empty:
        changes = "".join(f" with model.{key}={value}" for key, value in cell.model.options.items())
        raise UserError(
            f"plan.costs={path} timed another target than {cell.model.path}{changes}. Give the plan that "
            "run's model.path, model.adapter and model.quantize."
        )
    if (alike := rows["temperature"] == cell.sampling.temperature).any():
        rows = rows[alike]
    for key in ("model", "runner_options", "dtype", "temperature"):
        if len({repr(getattr(facts, key)) for facts in rows["facts"]}) > 1:
            raise UserError(f"plan.costs={path} sweeps {key}, which changes costs. Give a run of one value.")
    return rows


def _named(rows: pd.DataFrame, column: str, path: str) -> pd.DataFrame:
    """The rows with that path, or failing any, those with the one other path that ends as it does."""
    paths = rows[column].fillna("")
    alike = {each for each in paths if PurePath(each).name == PurePath(path).name}
    return rows[paths == (alike.pop() if len(alike) == 1 else path)]


def _cost(step: str, row: Any, depth: int, ms: float) -> Cost:
    return Cost(step, int(row.batch_size), int(row.context), depth * (step != VERIFY), depth, float(ms))
