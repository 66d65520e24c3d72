"""`python -m harness.export DIR --to SERVER`: print the launch command for a run's best cell."""

import argparse
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from harness.analysis import load
from harness.errors import UserError
from harness.export.checkpoints import DTYPES
from harness.export.choice import Chooser
from harness.export.deployments import read_cells
from harness.export.launch import Prerequisite, Site
from harness.export.script import script
from harness.export.servers import SERVERS

COPIES = "export"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="python -m harness.export",
        description="Print the command that launches a server with a run's best cell, or with one you name.",
    )
    parser.add_argument("run", type=Path, metavar="DIR", help="a run's output_dir")
    parser.add_argument("--to", required=True, type=server_name, choices=SERVERS, help="the server")
    parser.add_argument("--cell", metavar="NAME", help="from summary.csv (default: the best of each setting)")
    parser.add_argument("--host", help="to listen on (default: the server's own)")
    parser.add_argument(
        "--port", type=port, help="(default: 8000, but 30000 for sglang and 8080 for llama.cpp)"
    )
    parser.add_argument("--dtype", choices=DTYPES, help="(default: the cell's)")
    parser.add_argument(
        "--files",
        type=_absolute,
        metavar="FOLDER",
        help=f"for what is made (default: DIR/{COPIES} for plain copies, the working folder for the rest)",
    )
    parser.add_argument(
        "--converter",
        type=_absolute,
        metavar="FILE",
        help="llama.cpp's convert_hf_to_gguf.py. With it, the script makes the GGUF files itself",
    )
    args = parser.parse_args(argv)
    if args.converter and not args.converter.is_file():
        parser.error(f"{args.converter} is not a file. Give the convert_hf_to_gguf.py in llama.cpp's source.")
    site = Site(
        host=args.host,
        port=args.port,
        dtype=args.dtype,
        folder=args.files or Path(),
        copies=args.files or _absolute(args.run) / COPIES,
        converter=args.converter and str(args.converter),
    )
    server = SERVERS[args.to]
    try:
        results = load(args.run)
        chooser = Chooser(server, read_cells(results, args.run.expanduser()), results)
        text = script(server, chooser.best() if args.cell is None else [chooser.named(args.cell)], site, make)
    except UserError as error:
        print(f"Error: {error}", file=sys.stderr)
        return 2
    except OSError as error:
        print(f"Error: cannot read the run: {error}. Give a readable run's output_dir.", file=sys.stderr)
        return 2
    print(text)
    return 0


def make(step: Prerequisite) -> str | None:
    """In a process of its own, since it needs torch. Returns why it failed."""
    if Path(step.output).exists():
        return None
    print(f"Writing {step.output}", file=sys.stderr)
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}  # A target can be hundreds of gigabytes.
    done = subprocess.run([sys.executable, *step.command[1:]], capture_output=True, text=True, env=offline)
    if not done.returncode:
        return None
    cause = " ".join(re.split(r"(?m)^Error: ", done.stderr)[-1][-500:].split())
    failure = f"Warning: the copy could not be written, so the script tries again before it starts. {cause}"
    print(failure, file=sys.stderr)
    return failure


def server_name(text: str) -> str:
    """A runner's name will do."""
    return text.lower().replace("_", ".")


def port(text: str) -> int:
    if not 0 < int(text) < 2**16:
        raise ValueError(text)
    return int(text)


def _absolute(path: str | Path) -> Path:
    return Path(path).expanduser().absolute()


if __name__ == "__main__":
    sys.exit(main())
