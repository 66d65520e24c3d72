"""A program that cannot outlive the sweep, with its log."""

import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

GUARD = Path(__file__).with_name("guard.py")
TAIL_BYTES, TAIL_LINES = 2**15, 20
COLOURS = re.compile(r"\x1b\[[0-9;]*[A-Za-z]")
CAUSE = re.compile(r"\w(Error|Exception): |\berror: |\bfailed to ")


class Process:
    """In a session of its own, so that Ctrl-C reaches only the sweep, which then ends it in order."""

    def __init__(self, argv: Sequence[str], environment: Mapping[str, str]) -> None:
        self._log = tempfile.TemporaryFile("ab+")  # noqa: SIM115  # `stop` closes it
        self._tail = ""
        self._guard = subprocess.Popen(
            [sys.executable, "-P", GUARD, *argv],
            stdin=subprocess.PIPE,
            stdout=self._log,
            stderr=subprocess.STDOUT,
            env={**os.environ, "PYTHONUNBUFFERED": "1", **environment},
            start_new_session=True,
        )
        self._paused: list[psutil.Process] = []

    def exit_code(self, patience: float | None = 0) -> int | None:
        """None if it still runs after so many seconds."""
        with suppress(subprocess.TimeoutExpired):
            return self._guard.wait(patience)
        return None

    def resident_bytes(self) -> int:
        total = 0
        for process in self._family():
            with suppress(psutil.Error):
                total += process.memory_info().rss
        return total

    def pause(self) -> None:
        self._paused = self._family()
        _send(self._paused, signal.SIGSTOP)

    def resume(self) -> None:
        _send(self._paused, signal.SIGCONT)
        self._paused = []

    def stop(self) -> str:
        """Returns the end of its log as it was before, without what shutting down adds."""
        if not self._log.closed:
            self._tail = self._read_tail()
            self._log.close()
        assert self._guard.stdin
        self._guard.stdin.close()
        if self._guard.wait() < 0:  # The guard itself was killed.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._guard.pid, signal.SIGKILL)
        return self._tail

    def _read_tail(self) -> str:
        size = os.fstat(self._log.fileno()).st_size
        text = os.pread(self._log.fileno(), TAIL_BYTES, max(0, size - TAIL_BYTES)).decode(errors="replace")
        lines = ["".join(filter(str.isprintable, line)) for line in COLOURS.sub("", text).splitlines()]
        lines = [line for line in lines if line.strip()]
        # A worker's error is often followed by its parent's long traceback, which says nothing.
        causes = [line for line in lines[:-TAIL_LINES] if CAUSE.search(line)][-3:]
        return "\n".join([*causes, *["..."] * bool(causes), *lines[-TAIL_LINES:]])

    def _family(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            return (
                psutil.Process(self._guard.pid).children(recursive=True) if self._guard.poll() is None else []
            )
        return []


def _send(processes: Sequence[psutil.Process], number: int) -> None:
    for process in processes:
        with suppress(psutil.Error):
            process.send_signal(number)
