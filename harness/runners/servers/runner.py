"""Runs a cell on a server: sends its requests a block at a time, and turns the answers into completions."""

import math
import shlex
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import torch

from harness.config import Cell
from harness.engine import Completion, Request, Shape
from harness.engine.generation import special_tokens
from harness.engine.scheduler import FollowUp
from harness.errors import CellError, IncompatibleError, UserError
from harness.experiment.loader import Parts
from harness.experiment.lossless import LosslessVerdict
from harness.experiment.records import Measurement
from harness.export.servers import launch_cell
from harness.runners import Runner, StepResult, expected_of
from harness.runners.servers.client import Client, Row
from harness.runners.servers.drafting import Drafting
from harness.runners.servers.options import read_options
from harness.runners.servers.server import FLEET
from harness.runners.servers.target import ServerTarget
from harness.runners.servers.timeline import Exchange, Timeline
from harness.runners.servers.verdict import Judge

TURNS, MOST_BATCHES = 4, 4  # A block is as many batches, up to 4, as leave a repeat 4 turns.
ENGINE_KEYS = {"device": "auto", "backend": "auto", "cuda_graphs": True}
OVERLAPPING = (
    "On a server, decoding time includes the waits for other requests' prefills. Compare runners by "
    "end_to_end_tokens_per_s."
)
ESTIMATED = (
    "Some first tokens arrived together with later ones, and the server gave no times, so the split between "
    "prefill and decoding is estimated. End-to-end figures do not depend on it."
)
ALTERNATED = (
    "The servers did not fit in memory together, so they alternated in blocks, {} a repeat, and were "
    "restarted between them. The machine's drift between blocks is in the speed-up."
)


class ServerRunner(Runner):
    client: ClassVar[type[Client]]

    def __init__(self, parts: Parts, **_keys: Any) -> None:
        super().__init__(parts)
        job, self._target = parts.job, parts.target
        self._server, options = self._target.server(parts), self._target.options
        self._drafting = Drafting(self.client.name, job.cell, job.shape, bool(options.url))
        launch = self._target.launch(job.cell, job.shape, job.revisions, parts.prompts.max_length, 1)
        with self._server.turn():
            self._description, reply = self._target.first_answers[job.cell.identity]
            self._drafting.begin(self._description, launch, reply)
        self.remembers, self._is_used = job.cell.strategy.name in self.client.remembering, False
        self.notes = [*launch.notes, *self._caveats()]

    @classmethod
    def check(cls, cell: Cell, shape: Shape | None) -> None:
        options = read_options(cell)
        for word in options.flags:
            flag = word.partition("=")[0].partition(".")[0].replace("_", "-")
            if flag in ("--host", "--port", *cls.client.decided):
                raise UserError(
                    f"runner.args holds {flag}, which would overrule the settings that label the cell. "
                    "Remove it, and set the model, strategy, tree or batch_size instead."
                )
        if cell.verify != "auto":
            raise IncompatibleError(
                f"A server has its own rule, and not verify={cell.verify}. Use verify=auto."
            )
        if options.gguf and cell.model.options.get("quantize"):
            raise IncompatibleError("runner.gguf is used as it is. Remove it or model.quantize.")
        is_ready = options.draft_gguf or str(cell.drafter_path).endswith(".gguf")
        if is_ready and cell.strategy.options.get("quantize"):
            raise IncompatibleError("A drafter's GGUF file is used as it is. Remove strategy.quantize.")
        if options.url and cell.repeats > 1 and cell.strategy.name in cls.client.remembering:
            raise IncompatibleError(
                f"{cls.client.name}'s {cell.strategy.name} would draft a repeat from the last one's answers. "
                "Use repeats=1, or leave out runner.url."
            )
        launch_cell(cls.client.name, cell, shape)

    @classmethod
    def check_together(cls, cells: Sequence[Cell]) -> None:
        """A running server or a ready file is one thing, so it can stand for only one setting."""
        labels: dict[tuple[str, str], str] = {}
        for cell in cells:
            options, drafting = read_options(cell), (cell.strategy, cell.tree, cell.draft_length)
            claims = [
                ("url", options.url, "model", cell.model),
                ("url", not cell.is_baseline and options.url, "strategy, tree and draft_length", drafting),
                ("gguf", options.gguf, "model", cell.model),
                ("draft_gguf", cell.drafter_path and options.draft_gguf, "drafter", cell.drafter_path),
            ]
            for key, value, what, label in claims:
                if value and labels.setdefault((value, what), repr(label)) != repr(label):
                    raise UserError(
                        f"runner.{key}={value} has one {what}, and this sweep asks it for several. Run one "
                        f"at a time, or leave out runner.{key}."
                    )

    @classmethod
    def load(cls, cell: Cell) -> ServerTarget:
        return ServerTarget(cell, cls.client)

    @classmethod
    def release(cls, target: ServerTarget) -> None:
        target.release()

    def has_room(self, cells: int) -> bool:
        return FLEET.alternates or FLEET.fits(cells, self.parts.memory_share)

    def steps(self, requests: Iterable[Request], follow_up: FollowUp) -> Iterator[StepResult]:
        """A server can't stop between rounds, so a step is a block of whole requests."""
        if self.remembers and self._is_used:  # Only a restart empties its memory.
            self._server.stop()
        self._is_used = True
        width, count = self.parts.job.cell.batch_size, self.parts.prompts.count
        size = width * (1 if width == 1 else min(MOST_BATCHES, max(1, count // (TURNS * width))))
        waiting, requests, emitted, finished = deque[Request](), iter(requests), 0, list[Completion]()
        while True:
            quota = math.ceil(count / self._target.options.blocks) if FLEET.alternates else 1
            waiting += islice(requests, max(0, size + width - len(waiting)))
            if finished and (len(finished) >= quota or not waiting):
                yield StepResult(emitted, finished)
                finished = []
            if not waiting:
                return
            # Fewer than a batch are not left to run alone.
            block = [waiting.popleft() for _ in range(size if len(waiting) >= size + width else len(waiting))]
            done = self._run(block)
            waiting.extendleft(filter(None, reversed([follow_up(each) for each in done])))
            emitted += sum(each.output_tokens for each in done)
            finished += done

    def facts(self) -> dict[str, Any]:
        try:
            self._drafting.end()
        except CellError as error:
            raise self._server.explained(error) from None
        if not (self._drafting.drafted or self.parts.job.cell.is_baseline):
            self._note("Speculation was on, but the server found nothing to draft in these answers.")
        return {
            "verify": "greedy" if self.parts.sampling.greedy else None,
            "device": None,
            "peak_memory_bytes": None,
            "server_version": self._description.version,
            "server_command": shlex.join(self._server.argv) or None,
        } | ({"dtype": None} if self._target.is_ready_made else {})

    @classmethod
    def judge(cls, parts: Parts, result: Measurement, baseline: Measurement | None) -> LosslessVerdict:
        target, first = parts.target, result.completions[0]
        server = target.server(parts, plain=baseline is not None)

        def score(ids: Sequence[int], start: int) -> list[Row]:
            with server.turn() as client:
                return client.score(ids, start)

        # llama.cpp also stops at special tokens that it knows by name, such as <|endoftext|>.
        special = special_tokens(target.tokenizer)
        own = {c.output_ids[-1] for repeat in result.completions for c in repeat if c.finish_reason == "stop"}
        # Servers keep caches or attend in 16 bits even for float32 weights. Unknown ones may be quantised.
        coarse = target.is_ready_made or target.dtype == torch.bfloat16
        banned = special | target.eos_ids if cls.client.bans_eos and parts.job.cell.ignore_eos else ()
        stops, dtype = target.eos_ids | (own & special), torch.bfloat16 if coarse else torch.float16
        judge = Judge(score, dtype, stops, target.context_limit, target.vocab_size, banned)
        if not parts.sampling.greedy:
            return judge.sampled(parts.sampling, first, parts.job.alpha)
        if baseline is None:
            return judge.alone([each for repeat in result.completions for each in repeat])
        return judge.against_baseline(result.completions, expected_of(result, baseline))

    def _run(self, requests: Sequence[Request]) -> list[Completion]:
        cell, shape, limit = self.parts.job.cell, self.parts.job.shape, self._target.context_limit
        cut = [replace(r, max_new_tokens=min(r.max_new_tokens, limit - len(r.prompt_ids))) for r in requests]
        with self._server.turn() as client:
            bodies = [client.body(request, self.parts.sampling) for request in cut]
            answers, exchanges = client.send(bodies, cell.batch_size), []
            for request, asked, (sent, parts) in zip(requests, cut, answers, strict=True):
                reply = client.read(asked, client.parse(parts))
                if not reply.ids:
                    raise client.broken_off()
                self._drafting.see(reply)
                exchanges.append(Exchange(request, sent, reply))
        if any(each.is_estimated for each in exchanges):
            self._note(ESTIMATED)
        if FLEET.alternates and not self._target.options.url:
            self._note(ALTERNATED.format(self._target.options.blocks))
            if self.remembers:
                self._note("Each restart emptied the drafter's memory, which lowers its acceptance.")
        chain = shape is None or shape.nodes == shape.depth
        return Timeline(exchanges, time.time() - time.perf_counter()).completions(chain)

    def _note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)

    def _caveats(self) -> Iterator[str]:
        cell, options = self.parts.job.cell, self._target.options
        if cell.batch_size > 1:
            yield OVERLAPPING
        if self.remembers and options.url:
            yield "That server drafts from all that it has answered, so an earlier run inflates acceptance."
        if cell.ignore_eos and self.client.bans_eos:
            yield f"Under ignore_eos, {self.client.name} bans stop tokens, so its text is not the engine's."
        if unused := [
            f"{k}={getattr(cell, k)}" for k, usual in ENGINE_KEYS.items() if getattr(cell, k) != usual
        ]:
            yield f"These do not reach a server, whose own flags go in runner.args: {', '.join(unused)}."
        if self._target.is_ready_made:
            weights = options.gguf or f"The model at {options.url_of(cell)} ({self._description.model})"
            yield f"{weights} is taken to be {cell.model.path}. Nothing checks that, or its dtype."
        if cell.drafter_path and (options.url or options.draft_gguf):
            yield f"{options.draft_gguf or 'The drafter of that server'} is taken to be {cell.drafter_path}."
