"""specsweep: compare speculative decoding strategies on one engine.

Imports are left until a call, so that `load` needs no torch and the engine no Hydra.
"""

import os
import shlex
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.analysis import Results

Folder = str | os.PathLike[str]

__all__ = ["load", "run"]


def load(*output_dirs: Folder | Iterable[Folder], pool: bool = False) -> "Results":
    """Open one run or several, finished or not. `pool` joins cells that differ only in seed or prompts."""
    from harness import analysis

    return analysis.load(*output_dirs, pool=pool)


def run(overrides: str | Sequence[str] = ()) -> "Results":
    """Run what `python -m harness` would with these arguments. Comma-separated values need no `-m`.

    A mistake raises UserError. A failed cell does not: see `status` and `lossless` in the summary.
    """
    from harness.config.composer import Composer
    from harness.config.exits import as_user_errors
    from harness.config.sweep import expand
    from harness.experiment.sweep import run_sweep

    with as_user_errors():
        composer = Composer(shlex.split(overrides) if isinstance(overrides, str) else overrides)
        composer.multirun |= any(override.is_sweep_override() for override in composer.overrides)
        return run_sweep(composer, expand(composer))
