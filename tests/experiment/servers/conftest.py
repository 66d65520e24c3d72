import json
import os
import shlex
import socket
import sys
import time
from pathlib import Path

import psutil
import pytest

from harness.config.composer import quote
from harness.runners.servers.process import Process

STAND_IN = Path(__file__).with_name("stand_in.py")
PROGRAM = (sys.executable, "-IS", str(STAND_IN))


class StandIns:
    """Starts stand-in servers, or has a sweep start them, and reads what they saw."""

    def __init__(self, journal):
        self.journal, self.started = journal, []

    def keys(self, flags=""):
        args = f"--test-journal {shlex.quote(str(self.journal))} {flags}"
        return f"runner.executable={quote(shlex.join(PROGRAM))}", f"runner.args={quote(args)}"

    def url(self, *flags, program=PROGRAM):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        self.started.append(Process([*program, *flags, "--host", "127.0.0.1", "--port", str(port)], {}))
        return f"http://127.0.0.1:{port}"

    def entries(self, key):
        lines = self.journal.read_text().splitlines() if self.journal.exists() else []
        return [entry for entry in map(json.loads, lines) if key in entry]

    def survivors(self, patience=0):
        pids = [pid for entry in self.entries("argv") for pid in (entry["pid"], entry["worker"])]
        until = time.monotonic() + patience
        while (alive := list(filter(psutil.pid_exists, pids))) and time.monotonic() < until:
            time.sleep(0.05)
        return alive


@pytest.fixture
def stand_ins(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setitem(os.environ, "VLLM_API_KEY", "")
    found = StandIns(tmp_path / "journal")
    yield found
    for process in found.started:
        process.stop()
    assert not found.survivors()
