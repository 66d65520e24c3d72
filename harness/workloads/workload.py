"""A dataset's config -> the conversations that a cell runs."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from harness.errors import UserError
from harness.workloads import selection
from harness.workloads.config import DatasetConfig
from harness.workloads.files import Row, is_url, read_file
from harness.workloads.hub import read_hub
from harness.workloads.prompter import read_template, system_prompt
from harness.workloads.records import Conversation, to_conversations

BUILTIN = Path(__file__).with_name("builtin.jsonl")


@dataclass(frozen=True)
class Workload:
    """Workloads with one `digest` give a model the same prompts, wherever they were read from.

    `notes` say what of the dataset was left out, or could be read in two ways.
    """

    name: str
    conversations: tuple[Conversation, ...]
    digest: str
    model_written: bool
    notes: tuple[str, ...] = ()


def load_workload(config: DatasetConfig, seed: int = 0) -> Workload:
    # A path given without `dataset=file` must not leave the user's prompts labelled as ours.
    name = "file" if config.name == "builtin" and config.path else config.name
    conversations = to_conversations(_rows(config, seed), config.field, config.skip_invalid)
    if not conversations:
        raise UserError(
            f"The dataset {config.path or name} is empty. Add a prompt to it, or choose another dataset."
        )
    selected = tuple(_shape(each, config) for each in _select(conversations, config, seed))
    label = f"{name}+synthetic{config.context_tokens}" if config.context_tokens else name
    return Workload(label, selected, _digest(selected, config), model_written=name == "builtin")


def _rows(config: DatasetConfig, seed: int) -> Iterator[Row]:
    if config.path:
        return read_file(config.path)
    if config.name == "builtin":
        return read_file(str(BUILTIN))
    if config.name == "file":
        raise UserError("dataset=file needs a file. Add dataset.path=prompts.jsonl.")
    if config.name == "hub":
        raise UserError("dataset=hub needs a dataset's id. Add dataset.name=owner/dataset.")
    origin = config.origin or config.name
    return read_file(origin) if is_url(origin) else read_hub(origin, config, seed)


def _select(conversations: list[Conversation], config: DatasetConfig, seed: int) -> list[Conversation]:
    conversations = selection.merge_spellings(conversations)
    grouped = config.spec_bench_groups
    if grouped or (grouped is None and selection.is_spec_bench(conversations)):
        conversations = selection.group_mt_bench(conversations)
    if config.categories is not None:
        conversations = selection.keep_categories(conversations, config.categories)
    if config.limit is not None:
        conversations = selection.sample_evenly(conversations, config.limit, seed)
    return conversations


def _shape(conversation: Conversation, config: DatasetConfig) -> Conversation:
    first, *later = conversation.turns[: config.turns]
    if config.instruction:
        first = f"{config.instruction}\n\n{first}"
    return replace(conversation, turns=(first, *later), answers=conversation.answers[: config.turns])


def _digest(conversations: tuple[Conversation, ...], config: DatasetConfig) -> str:
    # Ids count because they key the random draws and the filler; categories, because results carry them.
    content = [
        [(each.prompt_id, each.category, system_prompt(each, config), each.turns) for each in conversations],
        read_template(config.template) if config.template else None,
        config.template_args,
        config.context_tokens,
    ]
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
