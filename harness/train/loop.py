"""The optimisation: the same steps in the same order, however often it is stopped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from rich.progress import Progress

from harness.analysis.store import replacing
from harness.engine import Model
from harness.engine.checkpoint import check_files
from harness.engine.trainee import Trainee
from harness.errors import UserError
from harness.train.batches import Item, answer_counts, load, pack
from harness.train.config import OptimiserConfig
from harness.train.evaluation import Evaluator
from harness.train.optimiser import optimisers, schedule

SAMPLE_SEQUENCES = 24
CLIP = 1.0

History = list[dict[str, Any]]
"""By step: `step`, `tokens` (roots so far) and `loss`, and under `held_out` a `Score` where one was taken."""


class Loop:
    def __init__(
        self, trainee: Trainee, target: Model, items: Sequence[Item], config: OptimiserConfig, seed: int
    ) -> None:
        self.trainee, self._device, self._config = trainee, target.device, config
        self._mixed = target.device.type == "cuda" or (
            target.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()
        )
        sequences = [
            s
            for epoch in range(config.epochs)
            for s in pack(items, config.sequence_length, f"{seed}/{epoch}")
        ]
        size = config.sequences_per_step
        self._steps = [sequences[start : start + size] for start in range(0, len(sequences), size)]
        sample = [load(sequence, trainee.taps, self._device) for sequence in sequences[:SAMPLE_SEQUENCES]]
        trainee.initialise(answer_counts(items, target.vocab_size), sample)
        self._optimisers = optimisers(trainee, config.learning_rate, config.weight_decay)
        self._saved: list[Any] = [trainee, *self._optimisers]
        self.history: History = []

    def run(
        self, evaluate: Evaluator, state: Path, keep_best: Callable[[], None], progress: Progress
    ) -> None:
        if state.exists():
            self._restore(state)
        task = progress.add_task("Training", total=len(self._steps), completed=len(self.history))
        while (step := len(self.history) + 1) <= len(self._steps):
            record = self._step(step)
            last = step == len(self._steps)
            if last or step % self._config.evaluate_every == 0:
                score = evaluate(self.trainee)
                record["held_out"] = asdict(score)
                by_depth = " ".join(f"{accuracy:.3f}" for accuracy in score.accuracy)
                progress.console.print(f"Step {step}: loss {score.loss:.3f}, accuracy by position {by_depth}")
            self.history.append(record)
            if best_record(self.history) is record:
                keep_best()  # Before the state: a run that is stopped between the two repeats this step.
            if "held_out" in record or step % self._config.save_every == 0:
                self._save(state)
            progress.update(task, advance=1, description=f"Training, loss {record['loss']:.3f}")

    def _step(self, step: int) -> dict[str, Any]:
        batches = [load(sequence, self.trainee.taps, self._device) for sequence in self._steps[step - 1]]
        roots = sum(int(batch.reach.count_nonzero()) for batch in batches)
        self.trainee.train()
        total = 0.0
        for batch in batches:
            with torch.autocast(self._device.type, torch.bfloat16, enabled=self._mixed):
                loss = self.trainee.loss(batch) / roots
            loss.backward()
            total += float(loss.detach())
        if not math.isfinite(total + torch.nn.utils.clip_grad_norm_(self.trainee.parameters(), CLIP)):
            raise UserError(
                f"Training diverged at step {step}. Lower optimiser.learning_rate, in a new output_dir."
            )
        for optimiser in self._optimisers:
            for group in optimiser.param_groups:
                group["lr"] = self._config.learning_rate * schedule(step - 1, len(self._steps))
            optimiser.step()
            optimiser.zero_grad()
        return {
            "step": step,
            "tokens": roots + (self.history[-1]["tokens"] if self.history else 0),
            "loss": total,
        }

    def _save(self, file: Path) -> None:
        states = [part.state_dict() for part in self._saved]
        with replacing(file) as partial:
            torch.save({"states": states, "history": self.history}, partial)

    def _restore(self, file: Path) -> None:
        check_files(str(file))
        saved = torch.load(file, map_location="cpu", weights_only=True)
        for part, state in zip(self._saved, saved["states"], strict=True):
            part.load_state_dict(state)
        self.history = saved["history"]


def best_record(history: History) -> dict[str, Any] | None:
    """The latest of the evaluated steps with the longest chains."""
    scored = [record for record in history if "held_out" in record]
    return max(reversed(scored), key=lambda record: record["held_out"]["chain_length"], default=None)
