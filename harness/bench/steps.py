"""Work in pieces: each in a process of its own, under a time limit, and recorded as soon as it ends."""

import json
import math
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Thread
from typing import Any

from filelock import FileLock, Timeout

from harness.analysis import store
from harness.analysis.tables import one_line
from harness.errors import UserError

TAIL = 60  # lines of a failed step's output that its record keeps

Step = Callable[[], Any]
"""It can be pickled, returns what JSON can hold, and fails by raising."""

Record = dict[str, Any]


def run_all(steps: Mapping[str, Step], path: Path, limit: float, machine: str) -> Iterator[dict[str, Record]]:
    """Add each step's record to the JSON file `path`, and its output to a log beside it. Yields them all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_name(f".{path.name}.lock"), timeout=0):
            records = _earlier(path, machine)

            def keep(name: str, record: Record) -> None:
                records[name] = record
                passed = all(each["passed"] for each in records.values())
                with store.replacing(path) as staging:
                    staging.write_text(
                        json.dumps({"passed": passed, "machine": machine, "steps": records}, indent=1)
                    )

            with path.with_suffix(".log").open("a", encoding="utf-8", buffering=1) as log:

                def say(line: str) -> None:
                    for stream in (sys.stdout, log):
                        print(line, end="", file=stream, flush=True)

                for name, step in steps.items():
                    keep(name, {"passed": False, "error": "It was interrupted."})  # not an earlier pass
                    say(f"{time.strftime('%H:%M:%S')} {one_line(name)}\n")
                    keep(name, run(step, limit, say))
                    say(f"{status(name, records[name])}\n")
                    yield records
    except Timeout as error:
        raise UserError(
            f"Another run is writing {path}. Wait for it, or give another --output-dir."
        ) from error
    except (FileExistsError, NotADirectoryError) as error:
        raise UserError(
            f"{path.parent} cannot be a folder, since a file is in the way. Give another --output-dir."
        ) from error


def seconds(text: str) -> float:
    """The type of a time limit's flag."""
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def status(name: str, record: Record) -> str:
    outcome = f"passed in {record['seconds']} s" if record["passed"] else f"FAILED. {record['error']}"
    return one_line(f"{name}: {outcome}")


def run(step: Step, limit: float | None, say: Callable[[str], Any], **environment: str) -> Record:
    """Whatever the step started, and its temporary files, go when it ends."""
    began, tail = time.monotonic(), deque[str](maxlen=TAIL)
    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        job, answer = Path(scratch, "step.pickle"), Path(scratch, "answer.json")
        job.write_bytes(pickle.dumps(step))
        with subprocess.Popen(
            [sys.executable, "-m", __name__, job, answer],
            env=os.environ | {"TMPDIR": scratch, "PYTHONUNBUFFERED": "1"} | environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            start_new_session=True,
        ) as process:

            def relay() -> None:
                for line in process.stdout or ():
                    tail.append(line)
                    say(line)

            (reader := Thread(target=relay)).start()
            try:
                code = process.wait(limit)
                ending = (
                    f"was stopped by a signal: {signal.strsignal(-code)}"
                    if code < 0
                    else f"exited with {code}"
                )
                answered = code == 0 and answer.exists()
                record = json.loads(answer.read_bytes()) if answered else {"error": f"It {ending}."}
            except subprocess.TimeoutExpired:
                record = {"error": f"It ran past {limit:g} s. Raise --time-limit."}
            finally:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                reader.join()
    record = {"passed": "error" not in record, "seconds": round(time.monotonic() - began, 1), **record}
    return record if record["passed"] else record | {"output": "".join(tail)}


def call(step: Step, **environment: str) -> Any:
    """The step's result, from a fresh process."""
    record = run(step, None, partial(print, end=""), **environment)
    if not record["passed"]:
        raise UserError(record["error"])
    return record["result"]


def _earlier(path: Path, machine: str) -> dict[str, Record]:
    if not path.exists():
        return {}
    with store.reading(path):
        content = json.loads(path.read_bytes())
    if not isinstance(content, dict) or content.get("machine") != machine:
        raise UserError(f"{path} does not hold results from {machine}. Give another --output-dir.")
    return content["steps"]


def _end_with_parent() -> None:
    """Its end of the pipe closes however it dies, and no signal to it would reach our session."""
    os.read(0, 1)
    os.killpg(0, signal.SIGKILL)


def _serve(job: Path, answer: Path) -> None:
    Thread(target=_end_with_parent, daemon=True).start()
    try:
        record = {"result": pickle.loads(job.read_bytes())()}
    except UserError as error:
        record = {"error": str(error)}
    except Exception as error:
        traceback.print_exc()
        record = {"error": f"{type(error).__name__}: {error}"}
    answer.write_text(json.dumps(record))


if __name__ == "__main__":
    _serve(*map(Path, sys.argv[1:]))
