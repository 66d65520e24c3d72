"""Measure the engine against the hardware's limit and against transformers."""

import argparse
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from harness.analysis.tables import one_line
from harness.bench import llama_bench, report, steps, suite, synthetic
from harness.bench.models import PRETRAINED, BenchModel, Options
from harness.bench.synthetic_drafters import BLUEPRINTS
from harness.config import user_errors
from harness.engine.loading import choose_device
from harness.errors import UserError
from harness.sources import locate

WITH_CHECKPOINTS = ("draft", "medusa", *BLUEPRINTS)


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m harness.bench", description=__doc__)
    add, presets = parser.add_argument, ", ".join([*PRETRAINED, *synthetic.SHAPES])
    add("--sections", nargs="+", choices=list(suite.SECTIONS), default=suite.SECTIONS, help="default: all")
    add(
        "--models",
        nargs="+",
        metavar="MODEL",
        help=f"smallest first: {presets}, a hub id or a folder. "
        "Default: the first two on a CPU, the third on a GPU",
    )
    for strategy in WITH_CHECKPOINTS:
        add(f"--{strategy}", metavar="PATH", help="this drafter for the first model, or none")
    add("--device", default="auto")
    add("--backend", choices=("auto", "triton", "torch"), default="auto", help="triton allows no fallback")
    add("--prompts", type=int, default=Options.prompts, help="per case; twice for trees (%(default)s)")
    add("--tokens", type=int, default=Options.tokens, help="per prompt; twice for trees (%(default)s)")
    add("--repeats", type=int, default=Options.repeats, help="of each pass and kernel (%(default)s)")
    add("--llama-bench", default="", metavar="PROGRAM", help="llama.cpp's, to time beside us in formats")
    add("--gguf", nargs="+", default=[], metavar="FILE", help="for it, the last model: 16-bit, Q8_0 and Q4_0")
    add("--time-limit", type=steps.seconds, default=1800, help="seconds for each section (%(default)s)")
    add("--output-dir", type=Path, default=Path(time.strftime("results/runs/bench-%Y%m%d-%H%M%S")))
    args = parser.parse_args(argv)
    if min(args.prompts, args.repeats) < 1 or args.tokens < 3:
        parser.error("--prompts and --repeats must be at least 1, and --tokens at least 3.")
    return args


def choose_models(args: argparse.Namespace, device: str) -> list[BenchModel]:
    first, *rest = map(
        BenchModel.named, args.models or (PRETRAINED if device == "cpu" else [synthetic.LLAMA_8B])
    )
    given = {strategy: path for strategy in WITH_CHECKPOINTS if (path := getattr(args, strategy))}
    if given and first.shape:
        raise UserError(
            f"{first.name} has random weights, so no real drafter fits it. Name a model with --models."
        )
    drafters = {strategy: path for strategy, path in (first.drafters | given).items() if path != "none"}
    models = [replace(first, drafters=drafters), *rest]
    if len({model.name for model in models}) < len(models):
        raise UserError("Two of --models have the same name. Measure them in separate runs.")
    for model in models:  # A wrong path should stop the run before its minutes are spent.
        for path in filter(None, (model.path, *model.drafters.values())):
            locate(path)
    return models


@user_errors()
def main(argv: Sequence[str] | None = None) -> int:
    args = parse(argv)
    llama_bench.check(args.llama_bench, args.gguf)
    sizes, peer = (args.prompts, args.tokens, args.repeats), (args.llama_bench, tuple(args.gguf))
    options = Options(str(choose_device(args.device)), args.backend, *sizes, *peer)
    pieces = suite.pieces(args.sections, choose_models(args, options.device), options)
    hardware = suite.hardware(options.device)
    for records in steps.run_all(pieces, args.output_dir / "bench.json", args.time_limit, hardware):
        ratios = report.write(records, hardware, args.output_dir)
    print(f"\n{hardware}\n", *(": ".join(map(one_line, row)) for row in ratios.rows), sep="\n")
    failures = [steps.status(name, records[name]) for name in pieces if not records[name]["passed"]]
    print(*failures, f"Tables, notes and plot: {args.output_dir}", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
