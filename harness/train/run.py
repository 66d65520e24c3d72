"""One training run, from its config to an exported drafter."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from safetensors.torch import save_file

from harness.analysis.store import replacing
from harness.engine import load_model
from harness.engine.checkpoint import FORMAT_VERSION, read_json
from harness.engine.trainee import Trainee
from harness.errors import UserError
from harness.experiment.inputs import digest
from harness.experiment.plugins import resolve, unset_keys
from harness.experiment.provenance import plugin_code
from harness.train.batches import Item, hold_out
from harness.train.card import measure, plot_history, write_card
from harness.train.config import TrainConfig
from harness.train.corpus import CorpusBuilder
from harness.train.evaluation import Evaluator
from harness.train.loop import Loop, best_record
from harness.train.overlap import EvaluationSets, load_turns
from harness.train.store import write_json

EXPORTS = {"drafter": False, "compact": True}
SETTINGS = "settings.json"


def train(config: TrainConfig, console: Console) -> dict[str, Any]:
    """Returns the report, which is also saved as report.json."""
    folder, model = config.folder, config.model
    if not (folder / SETTINGS).exists() and any(folder.glob("[!.]*")):
        raise UserError(f"{folder} holds other files than a training run's. Choose an empty output_dir.")
    if config.dataset and config.data.corpus:
        raise UserError("data.corpus is used as it is, so the dataset would be ignored. Unset one of them.")
    evaluation = EvaluationSets(config.data.evaluation)
    workload = load_turns(config.dataset, config.seed) if config.dataset else None
    if config.dataset and workload:
        evaluation.refuse(config.dataset, workload)
        for note in workload.notes:
            console.print(note)
    unset_keys(config.recipe, "recipe")
    target = load_model(**model.loading, device=config.device)
    for note in target.notes:
        console.print(note)
    torch.manual_seed(config.seed)
    trainee: Trainee = resolve(config.recipe, "recipe")(target, **config.recipe.options).to(target.device)

    with Progress(*Progress.get_default_columns(), MofNCompleteColumn(), console=console) as progress:
        source, corpus = CorpusBuilder(config, target, workload, trainee.taps).build(progress)
        items = [item for item in corpus if not evaluation.match(item.example.prompts)]
        if not items:
            raise UserError(
                "No conversation has an answer of two tokens or more within data.max_length. Raise it."
            )
        training, held_out = hold_out(items, config.data.held_out)
        settings = {
            "strategy": config.strategy.name,
            "source": source,
            "tokens": digest(*([item.example.ids for item in part] for part in (training, held_out))),
            "recipe": dict(config.recipe.options),
            "optimiser": asdict(config.optimiser),
            "seed": config.seed,
            "device": target.device.type,
            "dtype": str(target.dtype).removeprefix("torch."),
            "recipe_code": plugin_code(str(config.recipe.target), config.recipe.options),
        }
        _claim(folder, settings)
        torch.manual_seed(config.seed)
        loop = Loop(trainee, target, training, config.optimiser, config.seed)

        def keep_best() -> None:
            for name, compact in EXPORTS.items():
                _export(trainee, folder / name, compact)
            plot_history(folder / "loss.png", loop.history)

        loop.run(Evaluator(target, held_out or training), folder / "state.pt", keep_best, progress)

    plot_history(folder / "loss.png", loop.history)
    console.print("Decoding with the best checkpoint.")
    drafter = resolve(config.strategy, "strategy")(target, path=str(folder / "drafter"))
    report = settings | {
        "training": _size(training),
        "held_out": _size(held_out),
        "evaluation": ["builtin", *(Path(file).name for file in config.data.evaluation)],
        "overlapping": len(corpus) - len(items),
        "history": loop.history,
        "best": best_record(loop.history),
        "acceptance": measure(drafter, held_out or training),
    }
    write_json(folder / "report.json", report)
    for name, compact in EXPORTS.items():
        write_card(folder / name / "README.md", report | {"compact": compact})
    return report


def _claim(folder: Path, settings: dict[str, Any]) -> None:
    """Only the very same run may resume in a folder. An earlier release recorded fewer of its settings."""
    file = folder / SETTINGS
    earlier = read_json(file) if file.exists() else {}
    if differing := [key for key, value in settings.items() if earlier.get(key, value) != value]:
        raise UserError(
            f"{folder} holds a run that differs in: {', '.join(differing)}. "
            f"Choose another output_dir, or restore the values in its {SETTINGS} to resume it."
        )
    write_json(file, settings)


def _export(trainee: Trainee, folder: Path, compact: bool) -> None:
    config, tensors = trainee.export(compact)
    write_json(
        folder / "config.json", config | {"torch_dtype": "bfloat16", "specsweep_format": FORMAT_VERSION}
    )
    with replacing(folder / "model.safetensors") as partial:
        save_file(
            {name: tensor.cpu().contiguous() for name, tensor in tensors.items()}, partial, {"format": "pt"}
        )


def _size(items: Sequence[Item]) -> dict[str, int]:
    return {"conversations": len(items), "tokens": sum(sum(item.example.answer) for item in items)}
