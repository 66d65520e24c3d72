"""A plan in words and tables, for the terminal and the report. A prediction is always called one."""

import pandas as pd

from harness.analysis.plan import Plan
from harness.analysis.tables import Table, bounds, number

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
        lines = [f"The best tree is {tree}: predicted {figures}."]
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
    lines += [_break_even(name, rows) for name, rows in plan.leaders.groupby("drafter", sort=False)]
    return lines


def caveats(plan: Plan) -> list[str]:
    stored = plan.stored
    chosen = _count(len(stored.chosen), "conversation")
    lines = [f"Trees were chosen on {chosen}, with {len(stored.held_out)} held out."]
    if stored.own_costs:
        lines.append("Predictions use the costs that you supplied, and measurements this device.")
    elif len(errors := (plan.candidates["predicted"] / plan.candidates["measured"] - 1).dropna()):
        lines.append(
            f"{(errors.abs() <= CLOSE).sum()} of {_count(len(errors), 'prediction')} came within {CLOSE:.0%} "
            f"of the measured speed-up. The furthest was off by {max(errors, key=abs):+.0%}."
        )
    if estimated := list(plan.candidates["drafter"][~plan.candidates["exact"]].unique()):
        lines.append(
            f"Acceptance is estimated for {', '.join(estimated)}: a replay is exact only in float32, "
            "and only for greedy decoding or verify=match."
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


def _break_even(name: str, leaders: pd.DataFrame) -> str:
    sizes = leaders["batch_size"].sort_values()
    paying = sizes[leaders["predicted"] > 1]
    if paying.empty:
        return f"{name} is predicted to pay at no batch size tried ({', '.join(map(str, sizes))})."
    if paying.max() == sizes.max():
        return f"{name} is predicted to pay at batch size {sizes.max()}, the largest tried."
    stop = sizes[sizes > paying.max()].min()
    return f"{name} is predicted to pay at batch size {paying.max()}, and to stop paying by {stop}."


def _count(amount: int, noun: str) -> str:
    return f"1 {noun}" if amount == 1 else f"{amount} {noun}s"
