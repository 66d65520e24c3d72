"""Check the GPU path, step by step and with no network. docs/gpu-check.md describes each step."""

import argparse
import os
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch

from harness.bench import checks, report, steps, suite
from harness.config import user_errors
from harness.errors import UserError


@user_errors()
def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m harness.bench.gpu_check", description=__doc__)
    add, names = parser.add_argument, list(checks.STEPS)
    add("--steps", nargs="+", choices=names, default=names, metavar="STEP", help=f"of: {', '.join(names)}")
    add("--output-dir", type=Path, default=Path("results/runs/gpu-check"), help="calls add up in it")
    add(
        "--output", type=Path, metavar="FILE", help="for the steps' records, in place of gpu-check.json there"
    )
    add("--time-limit", type=steps.seconds, default=300, help="seconds for each step (%(default)s)")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the steps on tiny shapes")
    args = parser.parse_args(argv)
    if args.device == "cuda" and not torch.cuda.is_available():
        raise UserError(
            "PyTorch finds no CUDA device. Run this on a GPU machine, with a CUDA build of PyTorch."
        )
    if missing := [name for name in ("pytest", "triton") if not find_spec(name)]:
        raise UserError(f"The check needs {' and '.join(missing)}. Install with: pip install -e '.[dev]'.")
    if not checks.CONFORMANCE.is_dir():
        raise UserError("The check runs the project's tests, which a wheel lacks. Run it from a clone.")

    os.environ["HF_HUB_OFFLINE"] = "1"  # for the steps, which inherit it
    path, hardware = args.output or args.output_dir / "gpu-check.json", suite.hardware(args.device)
    work = {name: partial(checks.perform, name, checks.Machine(args.device)) for name in args.steps}
    for records in steps.run_all(work, path, args.time_limit, hardware):
        if timed := {name: record for name, record in records.items() if name.startswith("bench-")}:
            report.write(timed, hardware, path.parent)
    print()
    for name in names:
        print(steps.status(name, records[name]) if name in records else f"{name}: not run")
    if args.device == "cpu":
        print("This ran on a CPU, and shows nothing about a GPU.")
    print(f"Results: {path}")
    return int(not all(records[name]["passed"] for name in work))


if __name__ == "__main__":
    sys.exit(main())
