"""What is written beside a drafter: its measured acceptance, its card and its loss plot."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jinja2 import StrictUndefined, Template
from matplotlib.figure import Figure

from harness.engine import Drafter, Engine, Request, shapes
from harness.train.batches import Item
from harness.train.loop import History

PROMPTS, TOKENS, DEPTH, NODES, BATCH_SIZE = 32, 96, 4, 15, 8


def measure(drafter: Drafter, items: Sequence[Item]) -> list[dict[str, Any]]:
    """Decode first prompts of the items, greedily, with a chain and with a dynamic tree."""
    chosen = items[:: max(1, len(items) // PROMPTS)][:PROMPTS]
    prompts = [item.example.ids[: item.example.answer.index(True)] for item in chosen]
    requests = [Request(str(number), prompt, TOKENS) for number, prompt in enumerate(prompts)]
    depth = min(DEPTH, drafter.max_depth or DEPTH)
    slots, length = min(BATCH_SIZE, len(prompts)), max(map(len, prompts)) + TOKENS
    rows = []
    for name, shape in {"chain": shapes.chain(depth), "dynamic": shapes.dynamic(depth, NODES)}.items():
        engine = Engine(drafter.target, drafter, shape, batch_size=slots, max_length=length)
        rounds = [record for completion in engine.generate(requests) for record in completion.rounds]
        count = max(1, len(rounds))
        rows.append(
            {
                "tree": name,
                "depth": shape.depth,
                "nodes": shape.nodes,
                "prompts": len(prompts),
                "max_new_tokens": TOKENS,
                "accepted_length": sum(record.emitted for record in rounds) / count,
                "first_position": sum(record.accepted > 0 for record in rounds) / count,
            }
        )
    return rows


def write_card(file: Path, report: dict[str, Any]) -> None:
    source = Path(__file__).with_name("card.md.jinja").read_text("utf-8")
    template = Template(source, undefined=StrictUndefined, trim_blocks=True, keep_trailing_newline=True)
    file.write_text(template.render(report), "utf-8")


def plot_history(file: Path, history: History) -> None:
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    losses, accuracies = figure.subplots(1, 2)
    scored = [record for record in history if "held_out" in record]
    tokens = [record["tokens"] / 1000 for record in scored]
    losses.plot(
        [r["tokens"] / 1000 for r in history], [r["loss"] for r in history], linewidth=1, label="training"
    )
    losses.plot(tokens, [record["held_out"]["loss"] for record in scored], "o-", label="held out")
    for depth, curve in enumerate(
        zip(*(record["held_out"]["accuracy"] for record in scored), strict=True), 1
    ):
        accuracies.plot(tokens, curve, "o-", label=f"position {depth}")
    accuracies.set_ylim(bottom=0)
    for axes, label in ((losses, "Loss per token"), (accuracies, "Held-out accuracy")):
        axes.set(xlabel="Answer tokens trained on (thousands)", ylabel=label)
        axes.grid(alpha=0.3)
        axes.legend(frameon=False, fontsize="small", loc="lower left", bbox_to_anchor=(0, 1), ncols=4)
    figure.savefig(file, dpi=110)
