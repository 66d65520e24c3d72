"""A plan in words and tables, for the terminal and the report. A prediction is always called one."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from harness.analysis.plan import Plan
from harness.analysis.tables import Table, bounds, number
from harness.analysis.throughput import PLAIN, SPEEDUP

CLOSE = 0.1


def advice(plan: Plan, summary: pd.DataFrame) -> list[str]:
    """The first sentence is the headline. Whether a tree pays is judged on all the prompts."""
    best, stored = plan.best, plan.stored
    tree = f"{best.drafter} with {_count(best.nodes, 'node')} to depth {best.depth}"
    figures = f"{best.predicted:.2f}x"
    if pd.notna(best.predicted_held_out):
        figures += (
            f" ({best.predicted_chosen:.2f}x where it was chosen, {best.predicted_held_out:.2f}x held out)"
        )
    if best.predicted > 1:
        lines = [f"The best tree is {tree}: predicted {figures} in decoding."]
    else:
        lines = [f"Plain decoding is predicted to beat the best tree, {tree}: {figures}."]
    if pd.notna(best.measured_held_out):
        measured = f"{best.measured_held_out:.2f}x {bounds(best, 'measured_held_out')}".strip()
        lines.append(f"Measured on the held-out prompts: {measured}.")
    cells = summary[summary["batch_size"] == stored.batch_size]
    if not stored.own_costs and (cells["standing"][cells["cell"] == best.cell] == "slower").any():
        fastest = cells["label"][cells["standing"] == "fastest"].iloc[0]
        lines.append(f"In the real runs, {fastest} was clearly faster than it.")
    lines.append(f"best_tree.json holds it, for strategy={best.strategy} tree=paths tree.file=...")
    return lines


def caveats(plan: Plan) -> list[str]:
    stored = plan.stored
    chosen = _count(len(stored.chosen), "conversation")
    lines = [f"Trees were chosen on {chosen}, with {len(stored.held_out)} held out."]
    if stored.own_costs:
        ran = ", and measurements this device" * bool(plan.candidates["measured"].notna().any())
        lines.append(f"Predictions use the costs that you supplied{ran}.")
    elif len(errors := (plan.candidates["predicted"] / plan.candidates["measured"] - 1).dropna()):
        lines.append(
            f"{(errors.abs() <= CLOSE).sum()} of {_count(len(errors), 'prediction')} came within {CLOSE:.0%} "
            f"of the measured speed-up. The furthest was off by {max(errors, key=abs):+.0%}."
        )
    if estimated := list(plan.candidates["drafter"][~plan.candidates["exact"]].unique()):
        lines.append(
            f"Acceptance is estimated for {', '.join(estimated)}: a replay is exact only in float32 "
            "without model.quantize, and only for greedy decoding or verify=match."
        )
    return [*lines, *stored.notes]


def setups(plan: Plan) -> Table:
    """Each drafter's best tree, and every other that ran."""
    rows, leaders = plan.candidates, plan.leaders
    leading = rows.index.isin(leaders.index) & (rows["batch_size"] == plan.stored.batch_size)
    rows = rows[leading | rows["cell"].notna()]
    rows = rows.sort_values(["batch_size", "predicted_chosen"], ascending=[True, False])
    header = ("Setup", "Accepted length", "Predicted, chosen", "Predicted, held out", "Predicted, all")
    return Table(
        (*header, "Measured, all", "Measured, held out"),
        [
            (
                f"{row.drafter} K={row.depth} N={row.nodes}"
                + (f" batch {row.batch_size}" if rows["batch_size"].nunique() > 1 else "")
                + ("" if row.searched else " (yours)"),
                number(row.accepted_length) + ("" if row.exact else " est."),
                *map(number, (row.predicted_chosen, row.predicted_held_out, row.predicted, row.measured)),
                f"{number(row.measured_held_out)} {bounds(row, 'measured_held_out')}".strip(),
            )
            for row in rows.itertuples()
        ],
    )


def loads(plan: Plan) -> Table:
    """The best setup at each batch size."""
    return Table(
        ("Batch size", "Best setup", "Basis", "Speed-up", "Tokens/s per user", "Tokens/s in all"),
        [
            (
                str(row.batch_size),
                row.setup,
                "measured" if _is_measured(plan, row) else "predicted",
                f"{number(row.end_to_end_speedup)} {bounds(row, SPEEDUP)}".strip(),
                number(row.user_tokens_per_s, ",.1f"),
                number(row.end_to_end_tokens_per_s, ",.1f"),
            )
            for row in plan.by_batch_size.itertuples()
        ],
        text_columns=3,
    )


def load_advice(plan: Plan) -> list[str]:
    """Where speculation pays, which is the headline, and what limits the table of `loads`."""
    best = plan.by_batch_size
    if best.empty:
        return ["No batch size has figures, since no baseline has been timed."]
    paying, sizes = best[best["drafter"] != PLAIN], best["batch_size"]
    if paying.empty:
        lines = [f"Speculation pays at no batch size tried ({_listed(sizes)})."]
    elif len(later := best[sizes > paying["batch_size"].max()]):
        how = "was measured" if _is_measured(plan, later.iloc[0]) else "is predicted"
        lines = [f"{_pays(paying)}, and {how} to stop paying by {later['batch_size'].min()}."]
    else:
        lines = [f"{_pays(paying)}. Plan larger ones to see where it stops."]
    if len(unclear := paying[paying["measured"] & ~(paying[f"{SPEEDUP}_low"] > 1)]):
        lines.append(f"Its lead may be noise at batch size {_listed(unclear['batch_size'])}.")
    setup = ["drafter", "depth", "nodes"]
    if (paying[paying["batch_size"] == plan.stored.batch_size][setup] != plan.best[setup]).any(axis=None):
        lines.append(
            "This table goes by all the prompts, and so differs from best_tree.json, which goes by the "
            "predicted decoding of half of them."
        )
    if server := plan.stored.server:
        return [*lines, f"These figures are for runner={server.runner}, with the prefill that its run had."]
    if plan.stored.own_costs:
        return [*lines, "These figures come from your costs, so they leave out prefill."]
    rows = plan.throughput
    losers = rows[
        rows["measured"] & (rows["drafter"] != PLAIN) & ~rows["batch_size"].isin(paying["batch_size"])
    ]
    if len(close := losers["batch_size"][~(losers[f"{SPEEDUP}_high"] < 1)].unique()):
        lines.append(f"Plain decoding's lead may be noise at batch size {_listed(close)}.")
    unrun = sorted(set(paying["drafter"]) - set(rows["drafter"][rows["measured"]]))
    lines += [f"{name} never ran, so its own prefill is not counted." for name in unrun]
    return [*lines, "These figures include prefill."]


def _is_measured(plan: Plan, row: Any) -> bool:
    """Plain decoding has won by measurement only where something ran against it."""
    rows = plan.throughput
    return bool(row.measured) and rows["measured"][rows["batch_size"] == row.batch_size].sum() > 1


def _pays(paying: pd.DataFrame) -> str:
    sizes = (f"{row.batch_size}{'' if row.measured else ' (predicted)'}" for row in paying.itertuples())
    return f"Speculation pays at batch size {_listed(sizes)}"


def _listed(values: Iterable[object]) -> str:
    return " and ".join(", ".join(map(str, values)).rsplit(", ", 1))


def _count(amount: int, noun: str) -> str:
    return f"1 {noun}" if amount == 1 else f"{amount} {noun}s"
