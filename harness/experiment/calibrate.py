"""`python -m harness.experiment.calibrate`: can this machine's speed-up intervals be trusted?

Times the baseline against itself, as it is and then with a planted slowdown, through the code that times,
stores and analyses any cell. It takes the overrides of `python -m harness`.
"""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from harness.analysis import load, store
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


def run_trials(parts: Parts, trials: int, slowdown: float) -> pd.DataFrame:
    """A summary with one row for each trial."""
    runner = Component("engine", "harness.experiment.calibrate.SlowedRunner", {"slowdown": slowdown})
    with TemporaryDirectory() as folder:
        for trial in range(trials):
            job = replace(parts.job, name=f"trial-{trial}", cell=replace(parts.job.cell, runner=runner))
            group, plain, slowed = Group(Loader()), Member(parts), Member(replace(parts, job=job))
            group.members = {member.job.name: member for member in (plain, slowed)}
            group.run()
            if slowed.error:
                raise slowed.error
            result = records.Measurement(slowed.completions, slowed.runner.facts(), [])
            verdict = judge_greedy(parts.target, result.completions, plain.completions)
            store.write_cell(folder, records.measured(slowed.parts, result, verdict, plain.completions))
        return load(folder).summary


def describe(summary: pd.DataFrame, slowdown: float) -> str:
    low, high, truth = summary["speedup_low"], summary["speedup_high"], 1 / (1 + slowdown)
    covered = ((low <= truth) & (truth <= high)).sum()
    return (
        f"Slowdown {slowdown:.0%}: the interval covers {truth:.3f} in {covered} "
        f"of {len(summary)} trials, and lies below 1 in {(high < 1).sum()}. Mean speed-up "
        f"{summary['speedup'].mean():.3f}, median half-width {(high - low).median() / 2:.3f}."
    )


@user_errors()
def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m harness.experiment.calibrate", description=__doc__)
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--slowdown", type=float, default=0.1)
    args, overrides = parser.parse_known_args(argv)
    if args.trials < 1 or not args.slowdown > 0:
        raise UserError("--trials and --slowdown must be above 0.")
    sweep = expand(Composer([*DEFAULTS, *overrides, "strategy=baseline"]))
    if len(sweep.cells) > 1:
        raise UserError("Calibration times one setting. Remove the sweep from the command.")
    quiet_loading(sweep.cells)
    parts = Loader().prepare(make_jobs(sweep)[0])
    print(f"{parts.target.path}, {parts.prompts.count} prompts, {provenance.hardware()}", flush=True)
    for slowdown in (0.0, args.slowdown):
        print(describe(run_trials(parts, args.trials, slowdown), slowdown), flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
