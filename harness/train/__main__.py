"""`python -m harness.train`: train a drafter for a target."""

import shlex
import sys
from collections.abc import Sequence

from rich.console import Console

from harness.config import user_errors
from harness.config.composer import Composer
from harness.train.config import read_config


@user_errors()
def main(argv: Sequence[str]) -> None:
    composer = Composer(argv, "train")
    if composer.answer_flags():
        return
    config = read_config(composer)
    from harness.train.run import train  # It imports torch, which a mistyped key need not wait for.

    console = Console(markup=False, highlight=False, soft_wrap=True)
    for row in train(config, console)["acceptance"]:
        console.print(f"Accepted length with tree={row['tree']}: {row['accepted_length']:.2f}")
    name = config.strategy.name
    overrides = [
        f"model.path={config.model.path}",
        *(f"model.{key}={value}" for key, value in config.model.options.items()),
        f"strategy={name}",
        f"strategy.path={config.folder / 'drafter'}",
    ]
    console.print(f"Run it with: python -m harness {shlex.join(overrides)}")


if __name__ == "__main__":
    main(sys.argv[1:])
