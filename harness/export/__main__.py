"""`python -m harness.export DIR --to SERVER`: print the launch command for a run's best cell."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from harness.analysis import load
from harness.errors import UserError
from harness.export.choice import Chooser
from harness.export.deployments import read_cells
from harness.export.launch import Site
from harness.export.script import script
from harness.export.servers import SERVERS


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m harness.export",
        description="Print the command that launches a server with a run's best cell, or with one you name.",
    )
    parser.add_argument("run", type=Path, metavar="DIR", help="a run's output_dir")
    parser.add_argument("--to", required=True, type=str.lower, choices=SERVERS, help="the server")
    parser.add_argument("--cell", metavar="NAME", help="from summary.csv (default: the best of each setting)")
    args = parser.parse_args(argv)
    server = SERVERS[args.to]
    try:
        results = load(args.run)
        chooser = Chooser(server, read_cells(results, args.run.expanduser()), results)
        text = script(server, chooser.best() if args.cell is None else [chooser.named(args.cell)], Site())
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Error: cannot read the run: {error}. Give a readable run's output_dir.", file=sys.stderr)
        return 2
    print(text)
    return 0


if __name__ == "__main__":
    sys.exit(main())
