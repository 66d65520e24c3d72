"""`python -m harness.plan`: find the best tree from one recorded run."""

import sys
from collections.abc import Sequence

from harness.config import user_errors
from harness.config.composer import Composer
from harness.plan.config import read_command


@user_errors()
def main(argv: Sequence[str]) -> int:
    composer = Composer(argv, "plan")
    if composer.answer_flags():
        return 0
    command = read_command(composer)
    from harness.experiment.sweep import succeeded
    from harness.plan.run import run_plan

    return 0 if succeeded(run_plan(composer, command)) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
