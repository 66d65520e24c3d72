"""The steps of `make gpu-check`. To add one, write a function of a `Machine`, and name it in STEPS."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeVar
from xml.etree import ElementTree

import pandas as pd

from harness.analysis import Results
from harness.bench import suite, sweeps, synthetic
from harness.bench.models import BenchModel, Options
from harness.bench.sweeps import path
from harness.errors import UserError
from harness.experiment import provenance

T = TypeVar("T")
Found = dict[str, Any]
CONFORMANCE = provenance.ROOT / "tests/fixtures/conformance"
PROMPTS = ["dataset=file", path("dataset.path", CONFORMANCE / "prompts.jsonl")]
TRAINED = ("medusa", "eagle", "eagle3", "mtp", "dflash", "dspark")  # Each has its folder there.
KEPT = ["cell", "dtype", "backend", "graphs", "kernels", "lossless", "accepted_length", "speedup", "notes"]


@dataclass(frozen=True)
class Machine:
    device: str

    def pick(self, gpu: T, cpu: T) -> T:
        """A CPU only tries the steps out, on the least that takes them through their code."""
        return cpu if self.device == "cpu" else gpu

    def tiny_target(self, interpreted: bool = False) -> list[str]:
        """The conformance target with its drafters. Triton's interpreter is too slow for every CPU step."""
        folders = {"path": "target", "drafters.draft": "target"}
        folders |= {f"drafters.{name}": name for name in TRAINED}
        return [
            *(path(f"model.{key}", CONFORMANCE / name) for key, name in folders.items()),
            *PROMPTS,
            f"device={self.device}",
            f"backend={'triton' if interpreted else self.pick('triton', 'auto')}",
        ]


def perform(name: str, machine: Machine) -> Found:
    """A step's findings, with the code that gave them: it may change between calls."""
    return {"commit": provenance.commit(), "packages": provenance.packages(), **STEPS[name](machine)}


def run_tests(gpu: Sequence[str], cpu: Sequence[str], machine: Machine) -> Found:
    """How many tests of each file passed. A file whose tests were all skipped has shown nothing."""
    # Compiling dominates the tests, and runs on the host's cores.
    workers = ["-n", str(min(8, os.cpu_count() or 1))] if find_spec("xdist") else []
    with TemporaryDirectory() as folder:
        junit = Path(folder, "junit.xml")
        options = ["-q", "-rs", "--tb=short", "--durations=3", f"--junitxml={junit}"]
        options += machine.pick([*gpu, "--backend=triton", *workers], [*cpu])
        if code := subprocess.call([sys.executable, "-m", "pytest", *options], cwd=provenance.ROOT):
            raise UserError(f"pytest exited with {code}.")
        passed: dict[str, int] = {}
        for case in ElementTree.parse(junit).iter("testcase"):
            file = case.get("classname") or case.attrib["name"]
            passed[file] = passed.get(file, 0) + (case.find("skipped") is None)
    if skipped := [file for file, count in passed.items() if not count]:
        raise UserError(f"Every test was skipped in: {', '.join(skipped)}.")
    return {"tests": passed}


def tests(file: str, few: str) -> Callable[[Machine], Found]:
    """A GPU runs the whole file, and a CPU the tests that match `few`."""
    return partial(run_tests, [file], [file, "-k", few])


def sweep(machine: Machine) -> Found:
    sizes = machine.pick(
        ["strategy=draft,ngram,medusa,eagle3", "tree=chain,dynamic", "max_new_tokens=48"],
        ["strategy=ngram", "draft_length=2", "max_new_tokens=3", "dataset.limit=1"],
    )
    return _cells(sweeps.sweep([*machine.tiny_target(interpreted=True), *sizes]))


def strategy(name: str, machine: Machine) -> Found:
    """Greedy and sampled, as a chain and a tree, alone and in a batch that is padded."""
    sizes = machine.pick(["batch_size=1,4", "max_new_tokens=64"], ["batch_size=4", "max_new_tokens=8"])
    common = [*machine.tiny_target(), f"strategy={name}", "tree=chain,dynamic", "ignore_eos=true", *sizes]
    results = sweeps.sweep([*common, "sampling.temperature=0,1"])
    cells = results.summary.query("strategy != 'baseline'")
    if idle := list(cells["cell"][~(cells["acceptance_rate"] > 0)]):  # A wrong draft is still lossless.
        raise UserError(f"Nothing was accepted in: {', '.join(idle)}.")
    return _cells(results)


def adaptive(machine: Machine) -> Found:
    """A graph masks the nodes that an eager round never drafts, so both must give the same rounds."""
    names = machine.pick(["draft", "ngram", "suffix", *TRAINED], ["suffix", "dspark"])
    common = [*machine.tiny_target(), f"strategy={','.join(names)}", "tree=adaptive", "batch_size=4"]
    common += ["sampling.temperature=0,1", f"max_new_tokens={machine.pick(48, 8)}"]
    results = sweeps.sweep([*common, "cuda_graphs=true,false"])
    cells = results.summary.assign(eager=results.summary["overrides"].str.contains(sweeps.EAGER))
    _compare_rounds(results, cells, "eager", ["temperature"], "A graph differs from the eager round")
    return _cells(results)


def sampled_sweep(machine: Machine) -> Found:
    """Each cell's tokens are tested against the target's distribution."""
    tokens = machine.pick(256, 8)
    common = [*machine.tiny_target(), "sampling.temperature=1", "ignore_eos=true", f"max_new_tokens={tokens}"]
    rejection = ["strategy=eagle3", "tree=sparse", "verify=rejection"]
    match = ["strategy=draft", "tree=dynamic", "verify=match"]
    filtered = ["strategy=eagle3", "sampling.top_k=20", "sampling.top_p=0.9"]
    return _cells(sweeps.sweep(common, rejection, match, filtered))


def batches(machine: Machine) -> Found:
    """Six prompts, so that slots are refilled at a batch size of 4 and pad the batch at 8."""
    sizes = machine.pick(["batch_size=4,8", "max_new_tokens=48"], ["batch_size=4", "max_new_tokens=8"])
    return _cells(sweeps.sweep([*machine.tiny_target(), "strategy=ngram,eagle3", "tree=sparse", *sizes]))


def long_context(machine: Machine) -> Found:
    """The draft model is the target, so that long paths are accepted although the weights are random."""
    folder = synthetic.checkpoint(machine.pick("synthetic-small", "synthetic-tiny"))
    overrides = [
        *(path(f"model.{key}", folder) for key in ("path", "drafters.draft")),
        path("model.drafters.eagle3", folder / "eagle3"),
        *PROMPTS,
        *("model.dtype=bfloat16", "strategy=draft,eagle3", "tree=sparse", "dataset.limit=2"),
        *("dataset.context_tokens=2000", f"max_new_tokens={machine.pick(128, 8)}"),
        *(f"device={machine.device}", f"backend={machine.pick('triton', 'auto')}"),
    ]
    return _cells(sweeps.sweep(overrides))


def hybrid(machine: Machine) -> Found:
    """Trees over recurrent layers. The draft model is the target, so that paths are kept in both."""
    folder = synthetic.checkpoint("synthetic-tiny-hybrid")
    sizes = machine.pick(
        ["strategy=draft,eagle3", "tree=chain,dynamic", "batch_size=1,4", "max_new_tokens=48"],
        ["strategy=draft", "tree=sparse", "max_new_tokens=8", "dataset.limit=1"],
    )
    overrides = [
        *(path(f"model.{key}", folder) for key in ("path", "drafters.draft")),
        path("model.drafters.eagle3", folder / "eagle3"),
        *(f"device={machine.device}", f"backend={machine.pick('triton', 'auto')}"),
    ]
    return _cells(sweeps.sweep([*overrides, *PROMPTS, *sizes]))


def quantised(machine: Machine) -> Found:
    """PyTorch's weight-only kernels against the rounded weights, and then inside captured rounds."""
    found = tests("tests/kernels/test_quantised.py", "same_weights and int4")(machine)
    sizes = machine.pick(
        ["model.quantize=null,int8,int4", "strategy.quantize=int8,int4", "max_new_tokens=48"],
        ["model.quantize=int8", "strategy.quantize=int4", "max_new_tokens=8", "dataset.limit=1"],
    )
    return found | _cells(sweeps.sweep([*machine.tiny_target(), "strategy=draft", *sizes]))


def replay(machine: Machine) -> Found:
    """Over the target's own answers, it must accept what the engine does, round for round."""
    sizes = machine.pick(
        ["strategy=draft,ngram,medusa,eagle3", "tree=chain,dynamic", "max_new_tokens=48"],
        ["strategy=eagle3", "max_new_tokens=8"],
    )
    results = sweeps.sweep([*machine.tiny_target(), "runner=engine,replay", *sizes])
    _compare_rounds(results, results.summary, "runner", ["tree"], "Replay differs from the engine")
    return _cells(results)


def plan(machine: Machine) -> Found:
    sizes = machine.pick(
        ["strategy=ngram,eagle3", "max_new_tokens=48", "plan.max_nodes=8", "plan.batch_sizes=[1,4]"],
        ["strategy=eagle3", "max_new_tokens=8", "plan.max_nodes=2", "plan.batch_sizes=[1]"],
    )
    arguments = [*machine.tiny_target(), *sizes, "draft_length=2", "plan.confirm=1"]
    return _cells(sweeps.command("harness.plan", arguments))


def train(machine: Machine) -> Found:
    """Train a head, and decode with it."""
    from harness.train.__main__ import main

    with TemporaryDirectory() as folder:
        prompts = Path(folder, "prompts.txt")
        prompts.write_text("\n".join(f"Write about {name} in Oslo." for name in ("Mia", "Oto", "Uri", "Lea")))
        main(
            [
                *(path("model.path", CONFORMANCE / "target"), f"device={machine.device}", "strategy=eagle3"),
                *(path("output_dir", f"{folder}/head"), path("cache_dir", f"{folder}/cache")),
                *("dataset=file", path("dataset.path", prompts), "data.max_new_tokens=32", "data.held_out=0"),
                *("recipe.vocabulary=64", "optimiser.sequence_length=128", "optimiser.epochs=2"),
            ]
        )
        head = ["strategy=eagle3", path("strategy.path", f"{folder}/head/drafter"), "max_new_tokens=8"]
        return _cells(sweeps.sweep([*machine.tiny_target(), *head]))


def section(name: str, machine: Machine) -> Found:
    """One of the benchmark's."""
    options = machine.pick(Options("cuda", "triton"), Options("cpu", prompts=1, tokens=4, repeats=1))
    model = BenchModel.named(machine.pick(synthetic.LLAMA_8B, "synthetic-tiny"))
    [measure] = suite.pieces([name], [model], options).values()
    return measure()


def _compare_rounds(results: Results, cells: pd.DataFrame, side: str, keys: list[str], fault: str) -> None:
    """Cells that agree in strategy and `keys`, and differ in `side`, must draft and accept alike."""
    rounds = results.rounds.query("strategy != 'baseline'").merge(cells[["cell", side, *keys]])
    first, second = (
        part.set_index(["strategy", *keys, "prompt_id", "round"])[["drafted", "accepted"]]
        for _, part in rounds.groupby(side)
    )
    if differing := list((gaps := first - second).index[gaps.ne(0).any(axis=1)]):
        raise UserError(f"{fault} in {len(differing)} rounds, first in {differing[0]}.")


def _cells(results: Results) -> Found:
    return {"cells": json.loads(results.summary[KEPT].to_json(orient="records"))}


STEPS: dict[str, Callable[[Machine], Found]] = {
    "kernels": partial(run_tests, ["tests/kernels", "-m", "gpu"], ["tests/kernels/test_silu_mul.py"]),
    "conformance": tests("tests/strategies/test_conformance.py", "first_tree"),
    "graphs": tests("tests/engine/test_graphs.py", "equal_eager and baseline"),
    "sampling": tests("tests/engine/test_sampling.py", "argmax_draft"),
    "sweep": sweep,
    "sampled-sweep": sampled_sweep,
    **{name: partial(strategy, name) for name in ("suffix", "eagle", "mtp", "dflash", "dspark")},
    "adaptive": adaptive,
    "batches": batches,
    "long-context": long_context,
    "hybrid": hybrid,
    "quantised": quantised,
    "replay": replay,
    "plan": plan,
    "train": train,
    **{f"bench-{name}": partial(section, name) for name in suite.SECTIONS},
}
