"""Check the GPU path with no network: the kernels, conformance, graphs against eager, then the benchmark."""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any
from xml.etree import ElementTree

import pandas as pd
import torch

from harness.bench.synthetic import LLAMA_8B
from harness.experiment import provenance

# Compiling dominates the kernel tests, and runs on the host's cores.
_WORKERS = ["-n", str(min(8, os.cpu_count() or 1))] if find_spec("xdist") else []
SUITES = {
    "kernels": ["tests/kernels", "-m", "gpu", *_WORKERS],
    "conformance": ["tests/strategies/test_conformance.py"],
    "graphs": ["tests/engine/test_graphs.py"],
}
BENCHMARK = ["--device", "cuda", "--models", LLAMA_8B]
TAIL = 6000  # characters of a failed step's output that the result keeps


def _python(*arguments: str) -> dict[str, Any]:
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-m", *arguments],
        cwd=provenance.ROOT,
        env=os.environ | {"HF_HUB_OFFLINE": "1"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
    )
    step = {"passed": done.returncode == 0, "seconds": round(time.perf_counter() - began, 1)}
    return step if step["passed"] else step | {"output": done.stdout[-TAIL:]}


def run_tests(arguments: Sequence[str]) -> dict[str, Any]:
    """A suite whose every test was skipped has shown nothing, and does not pass."""
    with TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        step = _python("pytest", "-q", "--tb=short", f"--junitxml={junit}", *arguments)
        suite = ElementTree.parse(junit).getroot()[0].attrib if junit.exists() else {}
    counts = {name: int(suite.get(name, 0)) for name in ("tests", "failures", "errors", "skipped")}
    return step | counts | {"passed": step["passed"] and counts["tests"] > counts["skipped"]}


def run_benchmark() -> dict[str, Any]:
    with TemporaryDirectory() as folder:
        step = _python("harness.bench", *BENCHMARK, "--output-dir", folder)
        for table in Path(folder).glob("*.csv"):
            step[table.stem] = json.loads(pd.read_csv(table).to_json(orient="records"))
        for page in Path(folder).glob("*.md"):
            step["report"] = page.read_text(encoding="utf-8")
    return step


def check() -> dict[str, Any]:
    with ThreadPoolExecutor() as pool:
        steps = dict(zip(SUITES, pool.map(run_tests, SUITES.values()), strict=True))
    steps["benchmark"] = run_benchmark()  # alone, once the tests have left the device
    facts = {
        "hardware": provenance.hardware(),
        "packages": provenance.packages(),
        "commit": provenance.commit(),
    }
    return {"passed": all(step["passed"] for step in steps.values()), **facts, "steps": steps}


def _obstacle() -> str | None:
    if not torch.cuda.is_available():
        return "PyTorch finds no CUDA device. Run this on a GPU machine, with a CUDA build of PyTorch."
    if missing := [name for name in ("pytest", "triton") if not find_spec(name)]:
        return f"The check needs {' and '.join(missing)}. Install with: pip install -e '.[dev]'."
    if not (provenance.ROOT / "tests").is_dir():
        return "The check runs the project's tests, which a wheel lacks. Run it from a clone."
    return None


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m harness.bench.gpu_check", description=__doc__)
    parser.add_argument(
        "--output", type=Path, default=Path("results/runs/gpu-check.json"), help="%(default)s"
    )
    output = parser.parse_args(argv).output
    if obstacle := _obstacle():
        print(f"Error: {obstacle}", file=sys.stderr)
        return 2
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(
            '{"passed": false}\n'
        )  # An interrupted check must not leave an earlier pass behind.
    except OSError as error:
        print(f"Error: {error}. Give another --output.", file=sys.stderr)
        return 2
    result = check()
    output.write_text(json.dumps(result, indent=1) + "\n")
    print(result["steps"]["benchmark"].get("report", ""))
    for name, step in result["steps"].items():
        print(
            f"{name}: {'passed' if step['passed'] else 'FAILED'} in {step['seconds']} s",
            step.get("output", ""),
        )
    print(f"Result: {output}")
    return 0 if result["passed"] else 1


if __name__ == "__main__":
    sys.exit(main())
