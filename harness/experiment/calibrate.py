"""`python -m harness.experiment.calibrate`: can this machine's speed-up intervals be trusted?

Times the baseline against itself, as it is and then with a planted slowdown, through the code that times,
stores and analyses any cell. It takes the overrides of `python -m harness`.
"""

import argparse
import random
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd
import torch

from harness.analysis import load, store
from harness.analysis.findings import TOO_FEW
from harness.analysis.metrics import SPEEDUPS
from harness.config import user_errors
from harness.config.composer import Composer
from harness.config.schema import Component
from harness.config.sweep import expand
from harness.engine import Engine
from harness.engine.round import Outcome
from harness.errors import UserError
from harness.experiment import provenance, records
from harness.experiment.group import Group, Member
from harness.experiment.jobs import make_jobs
from harness.experiment.loader import Loader, Parts
from harness.experiment.lossless import judge_greedy
from harness.experiment.progress import quiet_loading
from harness.runners.engine import EngineRunner

DEFAULTS = ("dataset.limit=6", "dataset.turns=1", "max_new_tokens=32")
SPELL_S = 2.0


class SlowedEngine(Engine):
    """Each round takes `1 + slowdown` times as long."""

    def __init__(self, slowdown: float, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        self._slowdown = slowdown

    def advance(self, slots: Sequence[int], bound: int) -> list[Outcome]:
        began = time.perf_counter()
        outcomes = super().advance(slots, bound)
        until = began + (time.perf_counter() - began) * (1 + self._slowdown)
        while time.perf_counter() < until:  # a sleep would overshoot, and let the cores idle
            pass
        return outcomes


class SlowedRunner(EngineRunner):
    def __init__(self, parts: Parts, slowdown: float) -> None:
        self.build = partial(SlowedEngine, slowdown)
        super().__init__(parts)


@contextmanager
def neighbours(count: int) -> Iterator[None]:
    """Threads that each take a core and stream memory, on and off together for up to SPELL_S at a time."""
    ended = threading.Event()

    def work() -> None:
        chance, memory = random.Random(0), np.ones(2**24)
        while not ended.wait(chance.uniform(0, SPELL_S)):
            until = time.monotonic() + chance.uniform(0, SPELL_S)
            while time.monotonic() < until and not ended.is_set():
                np.negative(memory, out=memory)  # without the interpreter's lock

    for _ in range(count):
        threading.Thread(target=work).start()
    try:
        yield
    finally:
        ended.set()


def run_trials(parts: Parts, trials: int, slowdown: float, folder: str) -> pd.DataFrame:
    """A summary with one row for each trial."""
    runner = Component("engine", "harness.experiment.calibrate.SlowedRunner", {"slowdown": slowdown})
    job = replace(parts.job, name="slowed", cell=replace(parts.job.cell, runner=runner))
    group, plain, slowed = Group(Loader()), Member(parts), Member(replace(parts, job=job))
    group.members = {member.job.name: member for member in (plain, slowed)}
    for trial in range(trials):
        plain.ended, slowed.ended = {}, {}
        group.run()
        if slowed.error:
            raise slowed.error
        result = records.Measurement(slowed.completions, {}, [])
        verdict = judge_greedy(parts.target, result.completions, plain.completions)
        named = replace(parts, job=replace(job, name=f"trial-{trial}"))
        store.write_cell(folder, records.measured(named, result, verdict, plain.completions))
    return load(folder).summary


def describe(summary: pd.DataFrame, metric: str, truth: float) -> str:
    value, low, high = (summary[metric + end] for end in ("", "_low", "_high"))
    if low.isna().all():
        return f"{metric} has no interval. {TOO_FEW}"
    return (
        f"{metric}: the interval covers {truth:.3f} in {((low <= truth) & (truth <= high)).sum()} "
        f"of {len(summary)} trials, and lies below 1 in {(high < 1).sum()}. Mean {value.mean():.3f}, "
        f"standard deviation {value.std():.3f}, median half-width {(high - low).median() / 2:.3f}."
    )


@user_errors()
def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m harness.experiment.calibrate", description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--slowdown", type=float, default=0.1, help="0 leaves out the slowed trials")
    parser.add_argument("--neighbour", action="store_true", help="load half of the cores, on and off")
    args, overrides = parser.parse_known_args(argv)
    if args.trials < 1 or not 0 <= args.slowdown <= 10:
        raise UserError("--trials must be above 0, and --slowdown from 0 to 10. For 10%, give 0.1.")
    sweep = expand(Composer([*DEFAULTS, *overrides, "strategy=baseline"]))
    if len(sweep.cells) > 1 or sweep.cells[0].runner.name != "engine":
        raise UserError("Calibration times one setting of the engine. Remove the sweep or the runner.")
    quiet_loading(sweep.cells)
    parts = Loader().prepare(make_jobs(sweep)[0])
    print(f"{parts.target.path}, {parts.prompts.count} prompts, {provenance.hardware()}", flush=True)
    for slowdown in sorted({0.0, args.slowdown}):
        with (
            TemporaryDirectory() as folder,
            neighbours(args.neighbour * max(1, torch.get_num_threads() // 2)),
        ):
            summary = run_trials(parts, args.trials, slowdown, folder)
        for metric in ("speedup",) if slowdown else SPEEDUPS:  # Prefill is not slowed.
            print(f"Slowdown {slowdown:.0%}, {describe(summary, metric, 1 / (1 + slowdown))}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
