"""Builds a corpus and its features a shard at a time, and picks up wherever it was stopped."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import Any

from rich.progress import Progress

from harness.engine import FINAL, Model, Sampling
from harness.engine.checkpoint import read_json
from harness.errors import UserError
from harness.experiment.inputs import digest
from harness.experiment.provenance import target_revision
from harness.train.answers import answer_scripts
from harness.train.batches import Item, index
from harness.train.config import TrainConfig
from harness.train.features import compute_features
from harness.train.scripts import Script, ScriptedTurn, scripts_digest, write_scripts
from harness.train.store import (
    Example,
    Features,
    read_examples,
    stored_taps,
    write_examples,
    write_features,
    write_json,
)
from harness.workloads import Conversation, DatasetConfig, Prompter, Workload
from harness.workloads.chat_template import PLAIN, read_template

SHARD = 128
TOP_K = 40
SOURCE = "source.json"


class CorpusBuilder:
    def __init__(
        self, config: TrainConfig, target: Model, workload: Workload | None, taps: Sequence[int]
    ) -> None:
        self._config, self._target, self._workload = config, target, workload
        self._taps = tuple(dict.fromkeys([*taps, FINAL]))
        self._weights = target_revision(config.model)
        self._prompter = Prompter(
            target.tokenizer, config.dataset or DatasetConfig(), config.model.chat_template
        )
        self._max_length = min(config.data.max_length, target.context_limit)

    def build(self, progress: Progress) -> tuple[dict[str, Any], list[Item]]:
        """The target and the data that the corpus was made from, and its items."""
        given = self._config.data.corpus
        source, shards = self._open(Path(given).expanduser()) if given else self._generate(progress)
        items = []
        for shard in progress.track(shards, description="Features"):
            examples = read_examples(shard)
            file = self._features_file(examples)
            if not stored_taps(file).issuperset(self._taps):
                taps = sorted(stored_taps(file).union(self._taps))
                write_features(file, compute_features(self._target, examples, taps))
            items += index(examples, file)
        for note in self._prompter.notes:
            progress.console.print(note)
        return source, [item for item in items if any(item.reach)]

    def _open(self, folder: Path) -> tuple[dict[str, Any], list[Path]]:
        if not (folder / SOURCE).is_file():
            raise UserError(
                f"data.corpus={folder} has no {SOURCE}. Give a corpus folder that the trainer wrote."
            )
        source = read_json(folder / SOURCE)
        if source["weights"] != self._weights:
            raise UserError(
                f"{folder} was written by {source['model']} at {source['weights']}, not by this target. "
                "Unset data.corpus, or set the model's path, revision and adapter to match."
            )
        # A corpus that has grown also holds the short last shard of its earlier size.
        longest = {file.name.partition("-")[0]: file for file in sorted(folder.glob("[0-9]*.parquet"))}
        return source, list(longest.values())

    def _generate(self, progress: Progress) -> tuple[dict[str, Any], list[Path]]:
        config, workload = self._config, self._workload
        source = {
            "model": config.model.path,
            "weights": self._weights,
            "template": config.model.chat_template,
            "dataset": workload and {"name": workload.name, "hash": workload.digest},
            "seed": config.seed,
            "temperatures": list(config.data.temperatures),
            "max_length": self._max_length,
        }
        if workload:
            source |= {"regenerate": config.data.regenerate, "max_new_tokens": config.data.max_new_tokens}
            if not config.data.regenerate and workload.has_answers:
                source["answers"] = workload.answers_digest
        # The source names a template and the scripts, and either can be edited under its name.
        texts = [read_template(config.model.chat_template or PLAIN), workload is None and scripts_digest()]
        name = digest(source, texts, str(self._target.dtype), sorted(self._target.eos_ids))
        folder = Path(config.cache_dir).expanduser() / f"corpus-{name}"
        write_json(folder / SOURCE, source)
        jobs: Sequence[Any] = (
            workload.conversations if workload else write_scripts(config.data.scripts, config.seed)
        )
        shards = []
        for number, start in enumerate(progress.track(range(0, len(jobs), SHARD), description="Answers")):
            part = jobs[start : start + SHARD]
            shard = folder / f"{start:07d}-{start + len(part):07d}.parquet"
            if not shard.exists():
                temperature = config.data.temperatures[number % len(config.data.temperatures)]
                results = self._answer(part, Sampling(temperature, TOP_K, seed=config.seed))
                if not results:
                    continue
                examples = [example for example, _ in results]
                write_features(self._features_file(examples), [features for _, features in results])
                write_examples(shard, examples)
            shards.append(shard)
        return source, shards

    def _answer(
        self, jobs: Sequence[Script | Conversation], sampling: Sampling
    ) -> list[tuple[Example, Features]]:
        data = self._config.data
        given, scripts = [], []
        for job in jobs:
            if isinstance(job, Script):
                scripts.append(job)
            elif not data.regenerate and (example := self._as_given(job)):
                given.append(example)
            else:
                turns = tuple(ScriptedTurn(turn, data.max_new_tokens) for turn in job.turns)
                scripts.append(Script(job.prompt_id, job.category, turns, job.system))
        results = list(zip(given, compute_features(self._target, given, self._taps), strict=True))
        if scripts:
            limits = data.batch_size, self._max_length
            results += answer_scripts(self._target, self._prompter, scripts, sampling, self._taps, *limits)
        return results

    def _as_given(self, conversation: Conversation) -> Example | None:
        """With the dataset's answers, as far as it has them."""
        given = range(len(conversation.answers))
        answers: list[Any] = [
            self._prompter.answer(conversation, turn, self._target.eos_ids) for turn in given
        ]
        if not (answers := list(takewhile(bool, answers))):
            return None
        turns = [
            (self._prompter.encode(conversation, answers[:turn]), answer)
            for turn, answer in enumerate(answers)
        ]
        example = Example.of(conversation.prompt_id, conversation.category, conversation.turns, turns)
        return example.cut(self._max_length)

    def _features_file(self, examples: Sequence[Example]) -> Path:
        """Named for the weights, their dtype and the tokens, so it can't be taken for those of others."""
        name = digest(self._weights, str(self._target.dtype), [example.ids for example in examples])
        return Path(self._config.cache_dir).expanduser() / "features" / f"{name}.safetensors"
