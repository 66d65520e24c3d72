"""`python -P guard.py COMMAND...`: runs a command, and ends it and all that it started when stdin closes.

The sweep holds the other end of stdin, which the system closes however the sweep ends, even by SIGKILL.
"""

import ctypes
import select
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress

import psutil

GRACE_S = 5.0
POLL_S = 0.2
PR_SET_CHILD_SUBREAPER = 36


def main(command: Sequence[str]) -> int:
    if sys.platform == "linux":  # A process whose parent has died becomes our child, so it can be found.
        ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda number, _frame: signals.append(number))
    try:
        child = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    except OSError as error:
        print(error)
        return 127
    while child.poll() is None and not signals and not select.select([sys.stdin], [], [], POLL_S)[0]:
        pass
    asked = _signal_all(signal.SIGCONT)
    child.terminate()
    with suppress(subprocess.TimeoutExpired):
        child.wait(GRACE_S)
    while left := _signal_all(signal.SIGKILL, asked):
        _, asked = psutil.wait_procs(left, POLL_S)
    code = child.wait()
    return code if code >= 0 else 128 - code


def _signal_all(number: int, known: Sequence[psutil.Process] = ()) -> list[psutil.Process]:
    reached = []
    for process in {*known, *psutil.Process().children(recursive=True)}:
        with suppress(psutil.Error):
            process.send_signal(number)
            reached.append(process)
    return reached


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
