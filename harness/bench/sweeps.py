"""Run the real sweep, and refuse one that did not take the route that it should."""

import json
from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from harness.analysis import Results, load
from harness.config.composer import quote
from harness.errors import UserError

LAYER_KERNELS = {"tree_attention", "add_rms_norm", "silu_mul"}
HYBRID_KERNELS = {"tree_attention", "rms_norm"}  # Its blocks are not fused as a whole.
ON_THE_HOST = ("ngram", "suffix")  # They can't be captured, so that a graph holds only the target's part.
EAGER = "cuda_graphs=False"  # as a sweep writes it among a cell's overrides


def path(key: str, value: str | Path) -> str:
    return f"{key}={quote(str(value))}"


def sweep(overrides: Sequence[str], *parts: Sequence[str], strict: bool = True) -> Results:
    """`python -m harness`, on an experiment of these parts."""
    with TemporaryDirectory() as folder:
        Path(folder, "experiment").mkdir()
        Path(folder, "experiment/parts.yaml").write_text(f"# @package _global_\nparts: {json.dumps(parts)}")
        return command("harness", ["--config-dir", folder, "-m", "+experiment=parts", *overrides], strict)


def command(package: str, arguments: Sequence[str], strict: bool = True) -> Results:
    """`python -m package`, which stores cells. `strict` allows no skipped cell and no fallback."""
    with TemporaryDirectory() as folder:
        code = import_module(f"{package}.__main__").main(
            [*arguments, path("output_dir", folder), "report=false"]
        )
        results = load(folder)
    faults = [
        f"{cell.cell}: {fault}" for cell in results.summary.itertuples() for fault in _faults(cell, strict)
    ]
    if faults or code:
        raise UserError("\n".join(faults) or f"python -m {package} exited with {code}.")
    return results


def _faults(cell: Any, strict: bool) -> Iterator[str]:
    if cell.status == "failed" or (strict and cell.status != "ok") or cell.lossless == "fault":
        yield f"{'it is not lossless' if cell.status == 'ok' else cell.status}. {cell.reason}"
    elif strict and cell.runner == "engine":
        is_eager = cell.device == "cpu" or EAGER in cell.overrides
        graphs = "off" if is_eager else "target" if cell.strategy in ON_THE_HOST else "round"
        if cell.graphs != graphs:
            yield f"it has graphs={cell.graphs}, not {graphs}. {cell.notes}"
        # Under backend=triton no kernel gives way to its twin, but a layer that is not fused calls none.
        ran = set(cell.kernels.split(","))
        wanted = HYBRID_KERNELS if "tree_conv" in ran else LAYER_KERNELS
        verifier = "sampled_verify" if cell.temperature else "greedy_verify"
        if cell.backend == "triton" and (absent := {*wanted, verifier} - ran):
            yield f"these kernels did not run: {', '.join(sorted(absent))}. {cell.notes}"
