"""What a sweep's results depend on, found without torch, so that a finished sweep is known in a moment."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from harness.config import Cell
from harness.config.composer import uses_launcher
from harness.config.sweep import Sweep
from harness.errors import UserError
from harness.experiment import provenance
from harness.workloads import DatasetConfig, Workload, load_workload


class Inputs:
    """Reads each dataset, checkpoint and plug-in of one sweep once."""

    def __init__(self, sweep: Sweep) -> None:
        self._workload, self._revision = cache(_workload), cache(provenance.weights_revision)
        self._code: dict[str, str] = {}
        # Workers may differ from the machine that launches them; each records its own hardware.
        self._machine = "launched" if uses_launcher(sweep.config) else provenance.machine()

    def workload(self, cell: Cell) -> Workload:
        """With the template that applies, whose text then counts in its hash."""
        dataset = replace(cell.dataset, template=cell.dataset.template or cell.model.chat_template)
        return self._workload(dataset, cell.seed, reads_answers(cell))

    def weights(self, cell: Cell) -> list[tuple[str, str]]:
        """The path and revision of the target, and then of any adapter and drafter."""
        sources = (
            (cell.model.path, cell.model.revision),
            (cell.model.adapter, None),
            (cell.drafter_path, None),
        )
        return [(path, self._revision(path, revision)) for path, revision in sources if path]

    def fingerprint(self, cell: Cell) -> str:
        """Equal only where settings, prompts, weights, code and machine all are."""
        code = [provenance.harness_code(), provenance.packages()]
        for part in (cell.runner, cell.strategy, cell.tree):
            if part and part.target:
                if repr(part) not in self._code:
                    self._code[repr(part)] = _code(part.target, part.options)
                code.append(self._code[repr(part)])
        return digest(cell.identity, self.workload(cell).digest, self.weights(cell), code, self._machine)


def _code(target: str, options: Mapping[str, Any]) -> str:
    """A server's program counts by when it was installed. Its converter doesn't, as it runs only once."""
    if not target.startswith("harness.runners.servers."):
        return provenance.plugin_code(target, options)
    program = provenance.installed_at(str(options.get("executable") or ""))
    return provenance.plugin_code(target, {**options, "converter": None}) + program


def reads_answers(cell: Cell) -> bool:
    """Whether its runner takes the dataset's answers, and so may do without the target's weights."""
    return cell.runner.options.get("answers") == "recorded"


def _workload(dataset: DatasetConfig, seed: int, answered: bool) -> Workload:
    """With `answered`, each conversation ends before its first turn without an answer, and answers count."""
    workload = load_workload(dataset, seed)
    if not answered:
        return workload
    kept, lost, first = [], 0, ""
    for each in workload.conversations:
        turns = next((turn for turn in range(len(each.turns)) if not each.answered(turn)), len(each.turns))
        if turns < len(each.turns):
            lost, first = lost + len(each.turns) - turns, first or each.prompt_id
        if turns:
            kept.append(replace(each, turns=each.turns[:turns], answers=each.answers[:turns]))
    if not kept:
        raise UserError(
            f"{dataset.path or workload.name} has no recorded answers. Use runner.answers=target to have the "
            "target write them, or give a log that pairs each request with its response."
        )
    note = f"Turns left out for want of a recorded answer: {lost:,}, the first in conversation {first}."
    return replace(
        workload,
        conversations=tuple(kept),
        digest=digest(workload.digest, workload.answers_digest),
        notes=(*workload.notes, note) if lost else workload.notes,
    )


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]
