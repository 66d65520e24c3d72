"""Keeps evaluation prompts out of training."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from harness.config import structure
from harness.config.composer import Composer
from harness.errors import UserError
from harness.workloads import DatasetConfig, Workload, load_workload
from harness.workloads.selection import is_spec_bench

SHINGLE = 8
THRESHOLD = 0.8
OPEN_DATASETS = ("file", "hub")


class EvaluationSets:
    """A prompt overlaps if it holds 80% of an evaluation prompt's runs of eight words, or is a shorter one.

    Case, spacing and punctuation don't count.
    """

    def __init__(self, sources: Sequence[str]) -> None:
        self._sizes: dict[tuple[str, str, int], int] = {}
        self._holders: dict[tuple[str, ...], list[tuple[str, str, int]]] = defaultdict(list)
        for source in dict.fromkeys(["builtin", *sources]):
            for conversation in load_turns(_dataset(source)).conversations:
                for turn, text in enumerate(conversation.turns):
                    key, shingles = (source, conversation.prompt_id, turn), _shingles(text)
                    self._sizes[key] = len(shingles)
                    for shingle in shingles:
                        self._holders[shingle].append(key)

    def match(self, prompts: Iterable[str]) -> str | None:
        """Names an evaluation prompt that one of these overlaps."""
        for prompt in prompts:
            hits = Counter(key for shingle in _shingles(prompt) for key in self._holders.get(shingle, ()))
            for key, count in hits.items():
                if count >= THRESHOLD * self._sizes[key]:
                    return f"prompt {key[1]} of {key[0]}"
        return None

    def refuse(self, config: DatasetConfig, workload: Workload) -> None:
        remedy = (
            "Acceptance on prompts that a drafter was trained on is inflated. Train on other conversations."
        )
        if config.name in _presets() or is_spec_bench(list(workload.conversations)):
            raise UserError(f"{config.path or config.name} is an evaluation set. {remedy}")
        for conversation in workload.conversations:
            if found := self.match(conversation.turns):
                raise UserError(f"Training conversation {conversation.prompt_id} overlaps {found}. {remedy}")


def load_turns(config: DatasetConfig, seed: int = 0) -> Workload:
    """The trainer has the target answer turn by turn, so it reads a log as conversations too."""
    if config.history == "recorded":
        raise UserError("The trainer reads every dataset turn by turn. Unset dataset.history=recorded.")
    return load_workload(replace(config, history="generated"), seed)


def _presets() -> set[str]:
    return set(Composer([]).options("dataset")).difference(OPEN_DATASETS)


def _dataset(source: str) -> DatasetConfig:
    if source not in _presets():
        return DatasetConfig(name="file", path=source)
    composer = Composer([f"dataset={source}"])
    return structure(DatasetConfig, composer.compose(composer.overrides).dataset, "dataset")


def _shingles(text: str) -> set[tuple[str, ...]]:
    words = re.findall(r"\w+", text.casefold()) or [text.strip()]
    return {tuple(words[start : start + SHINGLE]) for start in range(max(1, len(words) - SHINGLE + 1))}
