"""The target's own answers, decoded once for all the cells of one baseline."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import dropwhile

from harness.engine import Completion, Engine, Request
from harness.experiment.loader import Parts
from harness.experiment.memory import fits
from harness.runners.replay.lanes import count_lanes


class TargetAnswers:
    """Decodes in the dataset's order and no further than is asked, so that a killed run loses little."""

    def __init__(self, parts: Parts) -> None:
        self._target, self._prompts, self._sampling = parts.target.model, parts.prompts, parts.sampling
        self._slots, self._graphs = count_lanes(parts, on_device=True), parts.job.cell.cuda_graphs
        self._answers: dict[tuple[str, int], list[int]] = {}
        self._sequels: dict[tuple[str, int, int], list[int]] = {}
        self._due: set[str] = set()  # the conversations that `_coming` has yet to finish
        self._coming: Iterator[Completion] = iter(())

    def answer(self, request: Request) -> list[int]:
        key = request.prompt_id, request.turn
        if key not in self._answers and request.prompt_id not in self._due:
            self._decode_from(request.prompt_id)
        due, self._due = self._due, set()  # If decoding raises, the next cell to ask starts it again.
        while key not in self._answers and next(self._coming, None):
            pass
        self._due = due
        if not self._due:
            self._coming = iter(())  # which frees the engine's cache
        return self._answers[key]

    def sequel(self, request: Request, count: int) -> list[int]:
        """How the target would go on after its answer. The engine's last round may commit that too."""
        key, text = (request.prompt_id, request.turn, count), [*request.prompt_ids, *self.answer(request)]
        if key not in self._sequels and len(text) < self._target.context_limit:
            engine = Engine(self._target, sampling=self._sampling, max_length=len(text) + count, graphs=False)
            (done,) = engine.generate(
                [replace(request, prompt_ids=text, max_new_tokens=count, ignore_eos=True)]
            )
            self._sequels[key] = done.output_ids
        return self._sequels.get(key, [])

    def _decode_from(self, first: str) -> None:
        prompts, next_turn = self._prompts, self._prompts.follow_up()
        ids = list(dropwhile(first.__ne__, prompts.conversations))
        due = set(ids)

        def follow_up(completion: Completion) -> Request | None:
            id_, turn = completion.request.prompt_id, completion.request.turn
            self._answers.setdefault((id_, turn), completion.output_ids)
            if (request := next_turn(completion)) is None:
                due.remove(id_)
            return request

        slots, length = self._slots, prompts.max_length
        if not fits(self._target.cache_bytes(slots, length), self._target.device):
            raise MemoryError
        engine = Engine(
            self._target,
            sampling=self._sampling,
            batch_size=slots,
            max_length=length,
            graphs=self._graphs,
        )
        self._due, self._coming = due, engine.generate(map(prompts.request, ids), follow_up)
