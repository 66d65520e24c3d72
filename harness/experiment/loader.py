"""Keeps in memory the targets and prompts that the running cells share."""

from collections.abc import Hashable
from dataclasses import asdict, dataclass
from typing import Any

from harness.config.sweep import baseline_of
from harness.engine import Drafter, Sampling
from harness.engine.loading import choose_device
from harness.errors import IncompatibleError, UserError
from harness.experiment import memory, plugins
from harness.experiment.jobs import Job, runner_class, target_key
from harness.experiment.prompts import Prompts


@dataclass(frozen=True)
class Parts:
    """What a job's runner is built from."""

    job: Job
    target: Any  # from its runner's `load`
    prompts: Prompts
    memory_share: float = 1.0  # of its group

    @property
    def sampling(self) -> Sampling:
        return Sampling(**asdict(self.job.cell.sampling), seed=self.job.cell.seed)

    def new_drafter(self) -> Drafter | None:
        """One that has seen nothing. None for the baseline."""
        strategy = self.job.cell.strategy
        if strategy.target is None:
            return None
        drafter = plugins.resolve(strategy, "strategy")(self.target, **strategy.options)
        if not isinstance(drafter, Drafter):
            raise UserError(f"{strategy.target} is not a drafter. Derive it from harness.engine.Drafter.")
        return drafter


class Loader:
    def __init__(self) -> None:
        self.sizes: dict[Hashable, int] = {}  # the bytes of each target that it holds
        self._targets: dict[Hashable, Any] = {}
        self._refusals: dict[Hashable, str] = {}
        self._prompts: dict[str, Prompts] = {}

    def keep_only(self, job: Job) -> None:
        """Free whatever `job` does not need."""
        for key in self._targets.keys() - {target_key(job.cell)}:
            del self._targets[key], self.sizes[key]
        identity = baseline_of(job.cell).identity
        self._prompts = {key: prompts for key, prompts in self._prompts.items() if key == identity}
        memory.release_memory()

    def prepare(self, job: Job) -> Parts:
        """Raises IncompatibleError for a job or a target that is refused."""
        cell, key = job.cell, target_key(job.cell)
        if reason := job.obstacle or self._refusals.get(key):
            raise IncompatibleError(reason)
        if key not in self._targets:
            meter = memory.Meter(choose_device(cell.device))
            try:
                with meter.building():
                    self._targets[key] = runner_class(cell).load(cell)
            except IncompatibleError as error:
                self._refusals[key] = str(error)
                raise
            self.sizes[key] = meter.held
        identity = baseline_of(cell).identity
        if identity not in self._prompts:
            self._prompts[identity] = Prompts(self._targets[key], cell, job.workload)
        return Parts(job, self._targets[key], self._prompts[identity])
