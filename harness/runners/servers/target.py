"""What a server's cells share: the tokenizer, the commands, and the servers that are running."""

import os
import random
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch

from harness.config import Cell
from harness.config.sweep import baseline_of
from harness.engine import Request, Sampling, Shape
from harness.errors import CellError, NoBaselineError, UserError
from harness.experiment.hashes import cache_folder
from harness.experiment.loader import Parts
from harness.export.launch import Launch, Site
from harness.export.servers import SERVERS, launch_cell
from harness.runners.replay.target import WeightlessTarget
from harness.runners.servers.client import Client, Description, Reply
from harness.runners.servers.options import read_options, split
from harness.runners.servers.server import FLEET, HOST, CellServer

CONVERTER = "convert_hf_to_gguf.py"
HEADROOM = 256  # positions beyond the longest request, so that no draft is cut short
WARM_UP_PROMPT, WARM_UP_OUTPUT = 24, 8


class ServerTarget:
    """It reads no weights."""

    device = torch.device("cpu")  # the client's

    def __init__(self, cell: Cell, client: type[Client]) -> None:
        self._client, self.options = client, read_options(cell)
        self._program = [] if self.options.url else self._find_program()
        files = WeightlessTarget(replace(cell, device="cpu", backend="torch"), lambda dtype: NotImplemented)
        self.path, self.tokenizer, self.eos_ids = files.path, files.tokenizer, files.eos_ids
        self.vocab_size, self.notes = files.vocab_size, files.notes
        self.context_limit = files.context_limit - min(client.reserve, files.context_limit // 8)
        self._declared_limit = files.context_limit
        self.dtype = files.stored_dtype if cell.model.dtype == "auto" else files.dtype
        self.is_ready_made = bool(self.options.url or self.options.gguf)
        """Whether the server has weights of its own, whose dtype we do not set."""
        self.first_answers: dict[str, tuple[Description, Reply]] = {}  # by the cell's identity
        self._servers: dict[str, CellServer] = {}

    def server(self, parts: Parts, plain: bool = False) -> CellServer:
        """The cell's, or its baseline's."""
        cell, shape = (baseline_of(parts.job.cell), None) if plain else (parts.job.cell, parts.job.shape)
        if cell.identity not in self._servers:
            self._servers[cell.identity] = CellServer(
                self.options,
                self.options.url_of(cell),
                partial(self.launch, cell, shape, parts.job.revisions, parts.prompts.max_length),
                self._connect,
                partial(self._warm_up, cell, shape, parts.sampling),
                parts.memory_share,
            )
        return self._servers[cell.identity]

    def release(self) -> None:
        while self._servers:
            self._servers.popitem()[1].stop()
        FLEET.alternates = False

    def launch(
        self, cell: Cell, shape: Shape | None, weights: Mapping[str, str], length: int, port: int
    ) -> Launch:
        """The exported command, then our flags for measuring, then the user's."""
        options, drafter = self.options, cell.drafter_path or ""
        converter = _file("converter", options.converter, CONVERTER) or shutil.which(CONVERTER)
        site = Site(
            host=HOST,
            port=port,
            dtype=str(self.dtype).removeprefix("torch."),
            context=min(length + HEADROOM, self._declared_limit),
            folder=cache_folder("servers"),
            program=self._program,
            python=sys.executable,
            converter=converter or CONVERTER,
            target_gguf=_file("gguf", options.gguf),
            drafter_gguf=_file("draft_gguf", options.draft_gguf or drafter * drafter.endswith(".gguf")),
        )
        launch = launch_cell(self._client.name, cell, shape, site, weights)
        pending = (step for step in launch.preparation if not Path(step.output).exists())
        if not (options.url or converter) and any(CONVERTER in step.command for step in pending):
            raise UserError(
                f"llama.cpp reads only GGUF files. Give {CONVERTER}, from its source, as runner.converter; "
                "or give ready files as runner.gguf and runner.draft_gguf."
            )
        launch.add(*self._client.measuring_flags(cell, launch.argv), *options.flags)
        return launch

    def _find_program(self) -> list[str]:
        given = self.options.executable or SERVERS[self._client.name].program[0]
        if not self.options.executable and given == "python":
            given = sys.executable
        is_one = os.path.exists(os.path.expanduser(given))  # noqa: PTH110, PTH111  # Path raises if it is long
        first, *rest = [given] if is_one else split("executable", given) or [""]
        if not (found := shutil.which(os.path.expanduser(first))):  # noqa: PTH111  # Path would drop a ./
            raise UserError(
                f"Cannot find the program {first}. Install {self._client.name} and put it on PATH, give the "
                "program as runner.executable, or give a running server as runner.url."
            )
        return self._client.program([found, *rest])

    def _connect(self, url: str) -> Client:
        letter = self.tokenizer.encode("a", add_special_tokens=False)[-1]
        return self._client(url, self.options.api_key, self.options.timeout_s, sorted(self.eos_ids), letter)

    def _warm_up(self, cell: Cell, shape: Shape | None, sampling: Sampling, client: Client) -> None:
        """On made-up tokens, so that no drafter sees a measured prompt early."""
        depth = shape.depth if shape else 0
        words = self.tokenizer.encode("The quick brown fox jumps over a lazy dog", add_special_tokens=False)
        ids = random.Random(0).choices(words, k=WARM_UP_PROMPT + depth)
        request = Request("warm-up", ids, WARM_UP_OUTPUT + depth, ignore_eos=True)
        reply = client.warm_up(request)
        if cell.batch_size > 1 or not sampling.greedy:  # These have kernels of their own.
            with suppress(CellError):  # It may refuse the text of nonsense. Any other error will recur.
                client.send([client.body(request, sampling) for _ in range(cell.batch_size)], cell.batch_size)
        description = client.describe()
        self.first_answers[cell.identity] = description, reply
        if cell.is_baseline and (description.speculates or reply.longest):
            if self.options.url and not self.options.baseline_url:
                raise NoBaselineError(
                    f"The server at {self.options.url} speculates, so it gives no baseline and no speed-up. "
                    "Give its strategy, and one that decodes plainly as runner.baseline_url."
                )
            raise CellError("The baseline's server speculates. Remove what sets that, for this server alone.")


def _file(key: str, given: str | None, inside: str = "") -> str | None:
    if not given:
        return None
    path = Path(given).expanduser()
    if not (path := path / inside if path.is_dir() else path).is_file():
        raise UserError(f"runner.{key}={given} is not a file. Check the path.")
    return str(path.absolute())
