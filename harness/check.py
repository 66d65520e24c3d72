"""`python -m harness.check`: what a command would run, what it would not and why, and the memory needed.

It takes the overrides of `python -m harness`, loads each model and warms each cell up, but times and stores
nothing.
"""

import sys
from collections.abc import Sequence
from dataclasses import replace

from harness.config import user_errors
from harness.config.composer import Composer
from harness.config.sweep import expand


@user_errors()
def main(argv: Sequence[str]) -> int:
    composer = Composer(argv)
    if composer.answer_flags():
        return 0
    sweep = expand(composer)
    from harness.experiment.dry_run import dry_run, print_forecasts

    forecasts = dry_run(replace(sweep, single=False))
    print_forecasts(forecasts)
    # As the run itself would end: only a sweep goes on past a skipped cell.
    fatal = {"fails", "skipped"} if sweep.single else {"fails"}
    return int(any(each.outcome in fatal for each in forecasts))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
