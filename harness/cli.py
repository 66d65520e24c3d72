"""The `specsweep` command: one name for every entry point."""

import argparse
import sys
from collections.abc import Sequence
from importlib import import_module, metadata
from pathlib import Path

COMMANDS = {
    "run": ("harness.__main__", "run one cell or a sweep"),
    "check": ("harness.check", "say what a run would do, without running it"),
    "plan": ("harness.plan.__main__", "find the best setup for each batch size"),
    "train": ("harness.train.__main__", "train a drafter for a target"),
    "report": ("harness.report", "rebuild a run's report, or compare several runs"),
    "gate": ("harness.gate", "fail if acceptance has dropped against a reference"),
    "export": ("harness.export.__main__", "print the command that launches a server"),
    "bench": ("harness.bench.__main__", "benchmark the engine and its kernels"),
}


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else list(argv)
    parser = argparse.ArgumentParser(
        prog="specsweep",
        description="Compare speculative decoding strategies.",
        epilog="Start with: specsweep run +experiment=quickstart. Each command has its own --help.",
    )
    parser.add_argument("--version", action="version", version=f"specsweep {metadata.version('specsweep')}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, purpose) in COMMANDS.items():
        commands.add_parser(name, help=purpose)
    command = parser.parse_args(argv[:1] or ["--help"]).command
    # As under `python -m`, a plug-in may be a module in the current folder. Here it hides no installed one.
    sys.path.append(str(Path.cwd()))
    return import_module(COMMANDS[command][0]).main(argv[1:]) or 0
