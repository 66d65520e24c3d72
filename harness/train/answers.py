"""The target answers scripts through the batched engine, and its features are kept as it goes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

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


@dataclass
class _Progress:
    """How far one script has come, and its current conversation."""

    script: Script
    step: int = 0
    prompts: list[str] = field(default_factory=list)
    completions: list[Completion] = field(default_factory=list)


class Answerer:
    def __init__(
        self, target: Model, prompter: Prompter, taps: Sequence[int], batch_size: int, max_length: int
    ) -> None:
        self._target, self._prompter = target, prompter
        self._recorder = FeatureRecorder(target, taps)
        self._batch_size, self._max_length = batch_size, min(max_length, target.context_limit)

    def answer(
        self, scripts: Sequence[Script], sampling: Sampling, on_step: Callable[[], None] = lambda: None
    ) -> list[tuple[Example, Features]]:
        """Every conversation of the scripts, in the scripts' order."""
        engine = Engine(
            self._target,
            self._recorder,
            FixedShape([]),
            sampling,
            "match",
            self._batch_size,
            self._max_length,
        )
        running = {script.name: _Progress(script) for script in scripts}
        results: dict[str, list[tuple[Example, Features]]] = {name: [] for name in running}

        def follow_up(completion: Completion) -> Request | None:
            progress = running[completion.request.prompt_id]
            progress.completions.append(completion)
            progress.step += 1
            ended = replace(progress, prompts=list(progress.prompts), completions=list(progress.completions))
            request = self._next_request(progress)
            if request is None or not progress.completions:
                features = self._recorder.features[completion.slot, : completion.length - 1]
                results[ended.script.name].append(
                    (_example(ended), split_taps(features, self._recorder.taps))
                )
            return request

        first = [request for progress in running.values() if (request := self._next_request(progress))]
        scheduler = Scheduler(engine, first, follow_up, share_prefixes=True)
        while not scheduler.done:
            scheduler.step()
            on_step()
        return [result for script in results.values() for result in script]

    def _next_request(self, progress: _Progress) -> Request | None:
        """None when the script is over, or has outgrown the length limit."""
        if progress.step == len(progress.script.turns):
            return None
        turn = progress.script.turns[progress.step]
        prompt = turn.prompt
        if turn.quotes:
            text = self._target.tokenizer.decode(
                progress.completions[-1].output_ids, skip_special_tokens=True
            )
            prompt = prompt.replace(TEXT, text.strip())
            progress.prompts, progress.completions = [], []
        progress.prompts.append(prompt)
        conversation = Conversation(
            progress.script.name, progress.script.task, tuple(progress.prompts), system=progress.script.system
        )
        ids = self._prompter.encode(conversation, [c.output_ids for c in progress.completions])
        room = min(turn.max_new_tokens, self._max_length - len(ids))
        return Request(progress.script.name, ids, room, progress.step) if room > 0 and prompt else None


def _example(progress: _Progress) -> Example:
    turns = [(c.request.prompt_ids, c.output_ids) for c in progress.completions]
    return Example.of(progress.script.name, progress.script.task, progress.prompts, turns)
