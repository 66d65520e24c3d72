"""Compares a run's acceptance with a reference's, cell by cell. Time plays no part."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from harness.analysis.intervals import Interval, ratio_interval
from harness.analysis.reference import GatedCell, Measure
from harness.errors import UserError

DEFAULTS = {"runner": "engine", "answers": "target", "replayed": False}  # of the keys that may be lacking
FALSE_ALARMS = 1e-3  # of a sampled run, over all its cells and metrics
MOST_LOSSES = 3  # categories named for a cell that fails, and prompts


@dataclass(frozen=True)
class Change:
    reference: float
    run: float  # NaN if the run no longer proposes anything
    floor: float  # the lowest value that passes
    paired: Interval | None = None  # the run over the reference, in a test against a margin

    @property
    def result(self) -> str:
        if not self.paired or not self.run > 0 or not self.reference:
            return "regression" if np.nan_to_num(self.run) < self.floor - 1e-12 else "pass"
        if self.paired.high * self.reference < self.floor - 1e-12:
            return "regression"
        return "pass" if self.paired.low * self.reference >= self.floor - 1e-12 else "inconclusive"


class Loss(NamedTuple):
    """The accepted length of one category or prompt."""

    kind: str
    name: str
    reference: float
    run: float


@dataclass(frozen=True)
class Comparison:
    name: str
    result: str
    changes: dict[str, Change] = field(default_factory=dict)
    losses: Sequence[Loss] = ()

    @property
    def passed(self) -> bool:
        return self.result in ("pass", "new", "skipped")


def differences(run: Sequence[GatedCell], reference: Sequence[GatedCell]) -> list[str]:
    """What makes the runs incomparable: a setting of the reference that the run replaced with another.

    A run that only lacks one of the reference's settings has missing cells instead.
    """
    ours, theirs = ([cell for cell in cells if cell.status == "ok"] for cells in (run, reference))
    added = [cell for cell in ours if all(cell.setting != other.setting for other in theirs)]
    # A setting whose cells all failed is still there, though they may not have learnt their dtype.
    present = [cell.setting for cell in run]
    found = []
    for old in theirs:
        if added and old.setting not in present and old.setting | {"dtype": None} not in present:
            new = min(added, key=lambda cell: len(_unequal(cell.setting, old.setting)))
            found += [
                f"{key}: {_shown(new, key)} in the run, {_shown(old, key)} in the reference"
                for key in _unequal(new.setting, old.setting)
            ]
    # A replay follows the rule `match`, and rejection sampling accepts other tokens.
    for index, own in _match(ours, theirs).items():
        new, old = ours[own], theirs[index]
        if {"replayed", "verify"} <= set(_unequal(new.hints, old.hints)) and old.design[
            "strategy"
        ] != "baseline":
            rules = f"{new.hints['verify']} in the run, {old.hints['verify']} in the reference"
            found.append(f"verify: {rules}, of which one is a replay")
    return list(dict.fromkeys(found))


def compare(
    run: Sequence[GatedCell], reference: Sequence[GatedCell], tolerance: float, paired: bool = False
) -> list[Comparison]:
    """An outcome for each measured cell of the reference, and for each other cell of the run.

    If `paired`, a cell passes only where its interval rules out a drop greater than `tolerance`.
    """
    expected = [cell for cell in reference if cell.status == "ok"]
    matches = _match(run, expected)
    tests = sum(len(cell.measures) for cell in expected if cell.design["strategy"] != "baseline")
    sigmas = -float(special.ndtri(FALSE_ALARMS / max(tests, 1)))
    outcomes = [
        _judge(run[matches[index]], old, tolerance, None if paired else sigmas)
        if index in matches
        else Comparison(old.name, "missing")
        for index, old in enumerate(expected)
    ]
    for index, cell in enumerate(run):
        if index not in matches.values():
            result = (
                "not lossless" if cell.lossless == "fault" else {"ok": "new"}.get(cell.status, cell.status)
            )
            outcomes.append(Comparison(cell.name, result))
    return outcomes


def _match(run: Sequence[GatedCell], expected: Sequence[GatedCell]) -> dict[int, int]:
    """Indices into `run` by indices into `expected`, one to one, the closest pairs first."""
    candidates = sorted(
        (len(_unequal(new.hints, old.hints)), new.status != "ok", theirs, ours)
        for theirs, old in enumerate(expected)
        for ours, new in enumerate(run)
        if new.design == old.design and new.setting in (old.setting, old.setting | {"dtype": None})
    )
    matches: dict[int, int] = {}
    for *_, theirs, ours in candidates:
        if theirs not in matches and ours not in matches.values():
            matches[theirs] = ours
    return matches


def _judge(new: GatedCell, old: GatedCell, tolerance: float, sigmas: float | None) -> Comparison:
    if new.status != "ok":
        return Comparison(new.name, "failed" if new.status == "failed" else "missing (skipped)")
    changes = {}
    for metric, before in old.measures.items():
        now = new.measures.get(metric, Measure(math.nan))
        floor = before.value * (1 - tolerance) - (sigmas or 0) * _noise(now, before)
        paired = _paired(now, before) if sigmas is None and now.counts else None
        changes[metric] = Change(before.value, now.value, floor, paired)
    if new.lossless == "fault" or (new.lossless == "lossy" and old.lossless != "lossy"):
        return Comparison(new.name, "not lossless", changes)
    results = {change.result for change in changes.values()}
    result = next((word for word in ("regression", "inconclusive") if word in results), "pass")
    return Comparison(new.name, result, changes, () if result == "pass" else _losses(new, old))


def _paired(now: Measure, before: Measure) -> Interval:
    if now.sums.shape != before.sums.shape:
        raise UserError(
            "--margin needs the reference's counts for each of the run's conversations, and it lacks them. "
            "Make the reference again, with --update."
        )
    if now.counts == before.counts:  # however few the conversations
        return Interval(1, 1, 1)
    return ratio_interval([now.sums[0], before.sums[1]], [now.sums[1], before.sums[0]])


def _losses(new: GatedCell, old: GatedCell) -> list[Loss]:
    """Those that cost the most rounds beyond what the reference needed for as many tokens."""
    now, before = (cell.measures.get("accepted_length", Measure(math.nan)).sums for cell in (new, old))
    if now.shape != before.shape:
        return []
    sums = pd.DataFrame(
        np.concatenate([now, before]).T, columns=["tokens", "rounds", "old_tokens", "old_rounds"]
    )
    names = pd.DataFrame(list(new.prompts), columns=["prompt", "category"])[["category", "prompt"]]
    losses = []
    for kind in names.columns[names.nunique() > 1]:
        own = sums.groupby(names[kind]).sum()
        own = own.assign(run=own["tokens"] / own["rounds"], reference=own["old_tokens"] / own["old_rounds"])
        extra = (own["rounds"] - own["tokens"] / own["reference"])[own["run"] < own["reference"]]
        losses += [
            Loss(kind, name, *own.loc[name, ["reference", "run"]])
            for name in extra.nlargest(MOST_LOSSES).index
        ]
    return losses


def _noise(now: Measure, before: Measure) -> float:
    """The standard error of a difference between two sampled runs; 0 for greedy ones.

    Rounds give a steady estimate, which misses that one sampled answer is easier than another throughout.
    Paired conversations see that, but may be few. We take the larger.
    """
    variance = now.variance + before.variance
    if (count := len(now.residuals)) == len(before.residuals) > 1:
        paired = np.sum(np.subtract(now.residuals, before.residuals) ** 2) * count / (count - 1)
        variance = max(variance, float(paired))
    return math.sqrt(variance)


def _unequal(first: dict, second: dict) -> list[str]:
    first, second = DEFAULTS | first, DEFAULTS | second
    return [key for key in first if first[key] != second.get(key)]


def _shown(cell: GatedCell, key: str) -> str:
    value, name = (
        str(cell.setting.get(key, DEFAULTS.get(key))),
        {"target": cell.target, "dataset": cell.dataset}.get(key),
    )
    return value if name in (None, value) else f"{name} ({value.removeprefix('sha256:')[:10]})"
