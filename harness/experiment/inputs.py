"""What a sweep's results depend on, found without torch, so that a finished sweep is known in a moment."""

import hashlib
import json
from dataclasses import replace
from functools import cache
from typing import Any

from harness.config import Cell
from harness.config.composer import uses_launcher
from harness.config.sweep import Sweep
from harness.experiment import provenance
from harness.workloads import Workload, load_workload


class Inputs:
    """Reads each dataset, checkpoint and plug-in of one sweep once."""

    def __init__(self, sweep: Sweep) -> None:
        self._workload, self._revision = cache(load_workload), cache(provenance.weights_revision)
        self._code: dict[str, str] = {}
        # Workers may differ from the machine that launches them; each records its own hardware.
        self._machine = "launched" if uses_launcher(sweep.config) else provenance.machine()

    def workload(self, cell: Cell) -> Workload:
        """With the template that applies, whose text then counts in its hash."""
        dataset = replace(cell.dataset, template=cell.dataset.template or cell.model.chat_template)
        return self._workload(dataset, cell.seed)

    def weights(self, cell: Cell) -> list[tuple[str, str]]:
        """The path and revision of the target, and then of any drafter."""
        sources = (cell.model.path, cell.model.revision), (cell.drafter_path, None)
        return [(path, self._revision(path, revision)) for path, revision in sources if path]

    def fingerprint(self, cell: Cell) -> str:
        """Equal only where settings, prompts, weights, code and machine all are."""
        code = [provenance.harness_code(), provenance.packages()]
        for part in (cell.runner, cell.strategy, cell.tree):
            if part and part.target:
                if repr(part) not in self._code:
                    self._code[repr(part)] = provenance.plugin_code(part.target, part.options)
                code.append(self._code[repr(part)])
        return digest(cell.identity, self.workload(cell).digest, self.weights(cell), code, self._machine)


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:16]
