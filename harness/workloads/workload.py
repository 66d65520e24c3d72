"""A dataset's config -> the conversations that a cell runs."""

import hashlib
import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from harness.errors import UserError
from harness.workloads.chat_template import read_template
from harness.workloads.config import DatasetConfig
from harness.workloads.files import is_url, read_file
from harness.workloads.hub import read_hub
from harness.workloads.packed import Spool
from harness.workloads.prompter import system_prompt
from harness.workloads.records import Conversation, to_conversations
from harness.workloads.remarks import listed, summarise
from harness.workloads.selection import select
from harness.workloads.values import Row

SHIPPED = {name: str(Path(__file__).with_name(f"{name}.jsonl")) for name in ("builtin", "sample_log")}
MOST_TURNS = 500
MOST_HELD = 2_000  # logged requests; those of a larger sample wait on disk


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

    @property
    def has_answers(self) -> bool:
        """Whether any conversation has a recorded answer."""
        return any(each.answered(0) for each in self.conversations)

    @cached_property
    def answers_digest(self) -> str:
        """Of the recorded answers, which `digest` leaves out."""
        return _hash(
            [
                (each.logged.answer.digest, each.logged.cut)
                if each.logged and each.logged.answer
                else each.answers
                for each in self.conversations
            ]
        )


def load_workload(config: DatasetConfig, seed: int = 0) -> Workload:
    # A path given without `dataset=file` must not leave the user's prompts labelled as ours.
    name = "file" if config.name in SHIPPED and config.path else config.name
    notes: list[str] = []
    conversations = to_conversations(_rows(config, seed, notes), config, notes)
    if config.limit is None or config.limit > MOST_HELD:
        spool = Spool()
        conversations = (
            replace(each, logged=each.logged and each.logged.moved(spool)) for each in conversations
        )
    selected = tuple(_shape(each, config) for each in select(conversations, config, seed, notes))
    if not selected:
        raise UserError(
            f"The dataset {config.path or name} is empty. Add a prompt to it, or choose another dataset."
        )
    ((commonest, times),) = Counter(each.prompt_id for each in selected).most_common(1)
    if times > 1:  # The reader remembers only so many ids of a dataset that is being sampled.
        raise UserError(f"The sample has the duplicate id {commonest!r}. Give each row its own id.")
    notes += [*summarise([each.remarks for each in selected]), *_repeats(selected, config)]
    label = f"{name}+synthetic{config.context_tokens}" if config.context_tokens else name
    model_written = all(each.model_written for each in selected)
    return Workload(label, selected, _digest(selected, config), model_written, tuple(notes))


def _rows(config: DatasetConfig, seed: int, notes: list[str]) -> Iterator[Row]:
    if path := config.path or SHIPPED.get(config.name):
        return read_file(path, config.fields, notes)
    if config.name == "file":
        raise UserError("dataset=file needs a file. Add dataset.path=prompts.jsonl.")
    if config.name == "hub":
        raise UserError("dataset=hub needs a dataset's id. Add dataset.name=owner/dataset.")
    origin = config.origin or config.name
    return read_file(origin, config.fields, notes) if is_url(origin) else read_hub(origin, config, seed)


def _shape(conversation: Conversation, config: DatasetConfig) -> Conversation:
    if conversation.logged:
        return conversation
    first, *later = conversation.turns[: config.turns]
    if len(later) >= MOST_TURNS:
        raise UserError(
            f"Conversation {conversation.prompt_id} has {len(later) + 1:,} turns, over the limit of "
            f"{MOST_TURNS:,}. Keep the first few, as with dataset.turns=8."
        )
    if config.instruction:
        first = f"{config.instruction}\n\n{first}"
    return replace(conversation, turns=(first, *later), answers=conversation.answers[: config.turns])


def _repeats(conversations: tuple[Conversation, ...], config: DatasetConfig) -> Iterator[str]:
    """Copies of a prompt get one answer under greedy decoding, yet count as independent samples."""
    twins = defaultdict(list)
    for each in conversations:
        opening = each.logged.request.digest if each.logged else system_prompt(each, config)
        twins[opening, *(turn.strip() for turn in each.turns)].append(each.prompt_id)
    if len(twins) < len(conversations):
        repeated = sum(len(ids) for ids in twins.values() if len(ids) > 1)
        yield (
            f"{repeated:,} of the {len(conversations):,} conversations are identical to another, leaving "
            f"{len(twins):,} distinct. The commonest has the ids {listed(max(twins.values(), key=len))}. "
            "Copies count as separate conversations, so intervals are too narrow. "
            "Remove placeholders, or check dataset.field."
        )


def _prompts(conversation: Conversation, config: DatasetConfig) -> tuple[Any, ...]:
    if logged := conversation.logged:
        return logged.request.digest, logged.limit
    return system_prompt(conversation, config), conversation.turns


def _digest(conversations: tuple[Conversation, ...], config: DatasetConfig) -> str:
    # Ids count because they key the random draws and the filler; categories, because results carry them.
    rows = [(each.prompt_id, each.category, *_prompts(each, config)) for each in conversations]
    template = read_template(config.template) if config.template else None
    return _hash([rows, template, config.template_args, config.context_tokens])


def _hash(content: Any) -> str:
    total = hashlib.sha256()
    for piece in json.JSONEncoder(sort_keys=True).iterencode(content):
        total.update(piece.encode())
    return total.hexdigest()[:16]
