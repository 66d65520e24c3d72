"""`killed_sweep.py FOLDER ARGS...`: a sweep into FOLDER/unbroken, then with ten kills into FOLDER/killed.

A process of its own, so that it has no threads and can fork victims that start without the imports.
"""

import functools
import itertools
import os
import random
import signal
import sys
from pathlib import Path

import harness
from harness.__main__ import main
from harness.analysis import store
from harness.config.composer import quote
from harness.experiment import memory, saved, sweep
from harness.runners import engine

KILLS = 10
LATEST = 120  # file operations: enough to resume and then store a cell or two


def run_until_killed(command, folder, moment):
    """Moments are counted in operations on the folder, since nothing between them changes what is on disk."""
    if victim := os.fork():
        return os.waitstatus_to_exitcode(os.waitpid(victim, 0)[1])
    operations = itertools.count()

    def watch(event, args):
        if (
            event in ("open", "os.mkdir", "os.rename")
            and str(folder) in str(args[0])
            and next(operations) == moment
        ):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    try:
        main(command)
    finally:
        os._exit(0)


if __name__ == "__main__":
    root, *arguments = sys.argv[1:]
    sweep.publish, memory.release_memory = lambda folder, **_: harness.load(folder), lambda: None
    engine.load_model, saved.SAVE_EVERY_S = functools.cache(engine.load_model), 0
    unbroken, killed = (
        [*arguments, f"output_dir={quote(f'{root}/{name}')}"] for name in ("unbroken", "killed")
    )
    main(unbroken)
    folder, stored = Path(root, "killed"), [0]
    for moment in random.Random(0).sample(range(LATEST), KILLS):
        assert run_until_killed(killed, folder, moment) == -signal.SIGKILL
        stored.append(len(store.cell_names(folder)))
        assert not stored[-1] or len(harness.load(folder).summary) == stored[-1]
    assert stored == sorted(stored) and len(set(stored)) > 3, stored
    sys.exit(main(killed))
