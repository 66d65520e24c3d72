"""Seeded scripts for the conversations that a target has with itself."""

import random
from dataclasses import dataclass
from pathlib import Path

import yaml

from harness.experiment.hashes import hash_files

TEXT = "{text}"
FILES = [Path(__file__).with_name(name) for name in ("tasks.yaml", "topics.txt", "coding_topics.txt")]


@dataclass(frozen=True)
class ScriptedTurn:
    prompt: str
    max_new_tokens: int
    quotes: bool = False
    """Whether it starts a new conversation, with the previous answer in place of `TEXT`."""


@dataclass(frozen=True)
class Script:
    name: str
    task: str
    turns: tuple[ScriptedTurn, ...]
    system: str | None = None


def scripts_digest() -> str:
    return hash_files(FILES)


def write_scripts(count: int, seed: int) -> list[Script]:
    """The first scripts are the same whatever the count, so a corpus can grow."""
    recipe = yaml.safe_load(FILES[0].read_bytes())
    topics, coding_topics = (file.read_text("utf-8").splitlines() for file in FILES[1:])
    pools = {
        **recipe["words"],
        "topic": topics,
        "other_topic": topics,
        "coding_topic": coding_topics,
        "small": range(2, 10),
        "other_small": range(2, 13),
        "large": range(12, 200),
        "text": [TEXT],
    }
    tasks = recipe["tasks"]
    rng = random.Random(seed)
    scripts = []
    for index in range(count):
        (task,) = rng.choices(list(tasks), [task["weight"] for task in tasks.values()])
        words = {name: rng.choice(pool) for name, pool in pools.items()}
        steps = [
            (rng.choice(step["prompts"]).format(**words), step["tokens"]) for step in tasks[task]["steps"]
        ]
        scripts.append(
            Script(str(index), task, tuple(ScriptedTurn(p, tokens, TEXT in p) for p, tokens in steps))
        )
    return scripts
