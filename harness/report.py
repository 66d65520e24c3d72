"""`python -m harness.report DIR...`: rebuild a run's report, or compare several runs in one."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from harness.analysis import load, print_summary, publish
from harness.analysis.outputs import write_outputs
from harness.errors import UserError


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m harness.report",
        description="Rebuild a run's report, tables and figures, or compare several runs.",
    )
    parser.add_argument("runs", nargs="+", type=Path, metavar="DIR", help="a run's output_dir")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        help="the folder to write (default: DIR; for several, comparison/ in the first)",
    )
    parser.add_argument("--pool", action="store_true", help="join cells that differ only in seed or prompts")
    args = parser.parse_args(argv)
    first, single = args.runs[0], len({run.resolve() for run in args.runs}) == 1 and not args.pool
    folder = args.output or (first if single else first / "comparison")
    try:
        if single and folder.resolve() == first.resolve():
            results = publish(folder, force=True, say=print)
        elif (folder / "manifest.json").exists():
            raise UserError(f"{folder} is a run, whose own report would be lost. Give another --output.")
        else:
            results = load(args.runs, pool=args.pool)
            write_outputs(results, folder)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Error: cannot write to {folder}: {error}. Give another --output.", file=sys.stderr)
        return 2
    print_summary(results)
    print(f"Wrote {folder / 'report.html'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
