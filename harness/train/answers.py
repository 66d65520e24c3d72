"""The target answers scripts through the batched engine, and its features are kept as it goes."""

from collections.abc import Generator, Sequence
from typing import Any

import torch

from harness.engine import Commit, Completion, Drafter, Engine, Model, Request, Sampling, Scheduler
from harness.engine.shapes import FixedShape
from harness.train.scripts import TEXT, Script
from harness.train.store import Example, Features, split_taps
from harness.workloads import Conversation, Prompter


class FeatureRecorder(Drafter):
    """Drafts nothing, and keeps what a drafter would see. That saves a second pass over the corpus."""

    capturable = True

    def __init__(self, target: Model, taps: Sequence[int]) -> None:
        super().__init__(target)
        self.taps = tuple(taps)

    def allocate(self, slots: int, capacity: int) -> None:
        width = len(self.taps) * self.target.hidden_size
        self.features = torch.zeros(slots, capacity, width, dtype=torch.bfloat16, device=self.target.device)

    def observe(self, commit: Commit) -> None:
        positions = commit.starts[:, None] + torch.arange(commit.tokens.shape[1], device=commit.starts.device)
        self.features[commit.slots[:, None], positions] = commit.features.bfloat16()


def answer_scripts(
    target: Model,
    prompter: Prompter,
    scripts: Sequence[Script],
    sampling: Sampling,
    taps: Sequence[int],
    batch_size: int,
    max_length: int,
) -> list[tuple[Example, Features]]:
    """Every conversation of the scripts, in the scripts' order."""
    recorder, slots = FeatureRecorder(target, taps), min(batch_size, len(scripts))
    engine = Engine(target, recorder, FixedShape([]), sampling, "match", slots, max_length)
    results: dict[str, list[tuple[Example, Features]]] = {script.name: [] for script in scripts}

    def converse(script: Script) -> Generator[Request | None, Any, None]:
        """Yields each request and is sent its completion. None ends a script, as when it is too long."""
        prompts: list[str] = []
        done: list[Completion] = []

        def keep() -> None:
            turns = [(each.request.prompt_ids, each.output_ids) for each in done]
            example = Example.of(script.name, script.task, prompts[: len(done)], turns)
            features = recorder.features[done[-1].slot, : done[-1].length - 1]
            results[script.name].append((example, split_taps(features, taps)))

        for step, turn in enumerate(script.turns):
            prompt = turn.prompt
            if turn.quotes:
                keep()
                text = target.tokenizer.decode(done[-1].output_ids, skip_special_tokens=True)
                prompt, prompts, done = prompt.replace(TEXT, text.strip()), [], []
            prompts.append(prompt)
            conversation = Conversation(script.name, script.task, tuple(prompts), system=script.system)
            ids = prompter.encode(conversation, [each.output_ids for each in done])
            if (room := min(turn.max_new_tokens, max_length - len(ids))) <= 0 or not prompt:
                break
            done.append((yield Request(script.name, ids, room, step)))
        if done:
            keep()
        yield None

    running = {script.name: converse(script) for script in scripts}
    first = [request for each in running.values() if (request := next(each))]
    scheduler = Scheduler(engine, first, lambda c: running[c.request.prompt_id].send(c), share_prefixes=True)
    while not scheduler.done:
        scheduler.step()
    return [result for script in results.values() for result in script]
