"""One cell's server: started when it is needed, and paused whenever it is not its turn."""

import glob
import logging
import shutil
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from filelock import FileLock

from harness.errors import CellError
from harness.experiment import memory
from harness.export.launch import Launch, Prerequisite
from harness.runners.servers.client import Client
from harness.runners.servers.options import ServerOptions
from harness.runners.servers.process import Process

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
POLL_S, ANSWER_S, DYING_S = 0.05, 10.0, 0.5
# What reading a field can raise when a server's version is not one that we know.
UNREADABLE = (KeyError, IndexError, TypeError, ValueError, AttributeError)


class Fleet:
    """The servers that this process has running. Once two have not fitted, it keeps one at a time."""

    def __init__(self) -> None:
        self.sizes: dict[CellServer, np.ndarray] = {}  # the bytes that each takes on the host and on each GPU
        self.alternates = False

    def fits(self, more: int, share: float) -> bool:
        """As for a group: those after the first may take `share` of what it leaves."""
        if not self.sizes:
            return True
        _, *later = sizes = list(self.sizes.values())
        taken, needed, free = sum(later), more * np.max(sizes, axis=0), _free_memory()
        return free.shape == needed.shape and bool(np.all(taken + needed <= share * (taken + free)))

    def make_room(self) -> None:
        self.alternates = True
        for server in list(self.sizes):
            server.stop()


FLEET = Fleet()


class CellServer:
    """`launch` gives the command for a port, and `warm_up` is called after every start."""

    def __init__(
        self,
        options: ServerOptions,
        url: str | None,
        launch: Callable[[int], Launch],
        connect: Callable[[str], Client],
        warm_up: Callable[[Client], None],
        memory_share: float,
    ) -> None:
        self._options, self._url, self._launch, self._connect = options, url, launch, connect
        self._warm_up, self._share = warm_up, memory_share
        self._client: Client | None = None
        self._process: Process | None = None
        self._failure: CellError | None = None
        self._tail = ""
        self.argv: list[str] = []

    @contextmanager
    def turn(self) -> Iterator[Client]:
        """An idle server may spin on every core, so it is let run only inside this block."""
        if self._failure:  # Each cell of a baseline would otherwise wait for the same failure.
            raise self._failure
        try:
            if self._process:
                self._process.resume()
            yield self._client or self._start()
        except (CellError, *UNREADABLE) as error:
            self._failure = self.explained(error)
            raise self._failure from None
        except BaseException:
            if tail := self.stop():
                log.warning("The server was stopped. The end of its log:\n%s", tail)
            raise
        if self._process:
            self._process.pause()

    def stop(self) -> str:
        """Returns the end of its log."""
        process, self._process, self._client = self._process, None, None
        FLEET.sizes.pop(self, None)
        if process:
            self._tail = self._redacted(process.stop())
        return self._tail

    def _start(self) -> Client:
        if self._url:
            client = self._connect(self._url)
            self._await(client, self._url)
            self._warm_up(client)
        else:
            for step in self._launch(1).preparation:
                self._prepare(step)
            if FLEET.alternates or not FLEET.fits(1, self._share):
                FLEET.make_room()
            client = self._spawn()
        self._client = client
        return client

    def _spawn(self) -> Client:
        with socket.create_server((HOST, 0)) as probe:
            port = probe.getsockname()[1]
        launch, before, url = self._launch(port), _free_memory(), f"http://{HOST}:{port}"
        self.argv, client = launch.argv, self._connect(url)
        self._process = process = Process(launch.argv, launch.environment)
        try:
            self._await(client, url)
        except CellError:
            if not FLEET.sizes or process.exit_code() is None:
                raise
            self.stop()  # Not every device's memory can be read, so it gets a try with the machine to itself.
            alternated = FLEET.alternates
            FLEET.make_room()
            try:
                return self._spawn()
            except CellError:
                FLEET.alternates = alternated  # Memory was not the cause.
                raise
        self._warm_up(client)
        after = _free_memory()
        FLEET.sizes[self] = size = (before - after).clip(min=0) if after.shape == before.shape else before
        size[0] = process.resident_bytes()
        return client

    def _await(self, client: Client, url: str) -> None:
        patience = self._options.startup_s if self._process else min(ANSWER_S, self._options.startup_s)
        until = time.monotonic() + patience
        while not client.is_ready(min(ANSWER_S, patience)):
            if self._process and self._process.exit_code() is not None:
                raise CellError(f"{client.name} did not start.")
            if time.monotonic() > until:
                remedy = "If it is only slow, raise runner.startup_s" if self._process else "Start it first"
                raise CellError(f"{client.name} at {url} was not ready after {patience:g} s. {remedy}.")
            time.sleep(POLL_S)

    def _prepare(self, step: Prerequisite) -> None:
        """Its output appears whole or not at all, and is made once however many sweeps want it."""
        output = Path(step.output)
        output.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(output.with_name(f".{output.name}.lock")):
            if output.exists():
                return
            log.warning("Making %s", output)
            prefix = f".{output.name}-"
            for left in output.parent.glob(f"{glob.escape(prefix)}*"):  # by a sweep that was killed
                shutil.rmtree(left)
            with TemporaryDirectory(prefix=prefix, dir=output.parent) as folder:
                staging = Path(folder, output.name)
                self._process = Process(step.writing(str(staging)), {})
                if self._process.exit_code(None) or not staging.exists():
                    raise CellError(f"Could not make {output.name} with {_shown(step.command)}.")
                self.stop()
                staging.rename(output)

    def explained(self, error: Exception) -> CellError:
        """Stop it, and add how it ended to the error."""
        known = isinstance(error, CellError)
        text = str(error) if known else f"Cannot read the server's answer ({error!r}). Check its version."
        if self._process and (code := self._process.exit_code(DYING_S)) is not None:
            text += f" It exited with code {code}."
        if tail := self.stop():
            text += f" The end of its log:\n{tail}"
        return (type(error) if isinstance(error, CellError) else CellError)(self._redacted(text))

    def _redacted(self, text: str) -> str:
        return text.replace(key, "[API key]") if (key := self._options.api_key) else text


def _shown(command: Sequence[str]) -> str:
    return " ".join(Path(word).name for word in command[:3])


def _free_memory() -> np.ndarray:
    """Bytes, on the host and then on each GPU. Asking torch would take some of theirs."""
    gpus: list[int] = []
    with suppress(OSError, ValueError, subprocess.SubprocessError):
        query = ("nvidia-smi", "--query-gpu=memory.free", "--format=csv,noheader,nounits")
        gpus = [2**20 * int(word) for word in subprocess.check_output(query, timeout=60).split()]
    return np.array([memory.available(torch.device("cpu")), *gpus])
