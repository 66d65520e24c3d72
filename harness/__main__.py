"""`python -m harness`: run one cell or a sweep."""

import sys
from collections.abc import Sequence

from harness.config import user_errors
from harness.config.composer import Composer
from harness.config.sweep import expand


@user_errors()
def main(argv: Sequence[str]) -> int:
    composer = Composer(argv)
    if composer.answer_flags():
        return 0
    sweep = expand(composer)
    # Importing torch takes seconds, which --help and a mistyped key need not wait for.
    from harness.experiment.sweep import run_sweep, succeeded

    return 0 if succeeded(run_sweep(composer, sweep)) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
