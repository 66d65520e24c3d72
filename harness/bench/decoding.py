"""The sections that are sweeps. A sample is one prompt."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import partial
from tempfile import TemporaryDirectory
from typing import Any

import pandas as pd

from harness.bench import steps, sweeps
from harness.bench.findings import Findings
from harness.bench.models import DRAFT_LENGTH, FULL, BenchModel, Options
from harness.bench.synthetic_drafters import BLUEPRINTS
from spec_kernels.quantised import SCHEMES

BASELINE = "baseline"
MODES = {BASELINE: "plain", "draft": "assisted", "ngram": "prompt lookup"}  # transformers' own names
TREES = (
    ["draft_length=1,2,4"],
    ["tree=sparse", "tree.nodes=3", "draft_length=2"],
    ["tree=dynamic", "tree.nodes=4", "tree.width=2", "draft_length=3"],
    ["tree=dynamic", "tree.nodes=15", "draft_length=4"],
)
BOOKKEEPING = "% in verify, cache and host"


def decode(model: BenchModel, options: Options) -> Findings:
    """Our engine and transformers, on short prompts."""
    shared = [name for name in MODES if name in model.strategies]
    overrides = [f"strategy={','.join(shared)}", "dataset.categories=[chat,code,maths]"]
    dtypes = "bfloat16,float32" if options.device == "cpu" else "auto"
    found = _sweep(model, options, 1, overrides, [], ["runner=transformers", f"model.dtype={dtypes}"])
    rates = found.samples["tokens/s"]
    for strategy in shared:
        [ours] = (case for case in rates if case.startswith(strategy))
        fastest = rates.filter(like=f"transformers {MODES[strategy]}").max(axis=1)
        found.ratios[f"{ours} over transformers {MODES[strategy]}, tokens/s"] = rates[ours] / fastest
    return found


def trees(model: BenchModel, options: Options) -> Findings:
    """EAGLE-3 against our baseline. Acceptance varies by prompt, so it takes more and longer ones."""
    if "eagle3" not in model.drafters:
        return Findings({}, notes=[f"{model.name} has no EAGLE-3 head, so no tree was timed."])
    return _over_baseline(_sweep(model, options, 2, ["strategy=eagle3"], *TREES))


def drafters(model: BenchModel, options: Options) -> Findings:
    """Every strategy that the model has a drafter for, as a chain, a tree and an adaptive chain."""
    model = model.on_disk(BLUEPRINTS)
    overrides = [f"strategy={','.join([*model.drafters, 'suffix'])}", "tree=chain,dynamic,adaptive"]
    return _over_baseline(_sweep(model, options, 1, [*overrides, "draft_length=4"]))


def _over_baseline(found: Findings) -> Findings:
    for unit in ("tokens/s", "ms/round"):
        table = found.samples[unit]
        for case in table.columns.drop(BASELINE):
            found.ratios[f"{case} over the baseline, {unit}"] = table[case] / table[BASELINE]
    return found


def quantised(model: BenchModel, options: Options) -> Findings:
    """Each strategy over the baseline, for each format of the target, whose int4 copy drafts for it too."""
    others = [[f"strategy={name}"] for name in model.strategies if name != BASELINE]
    copy = ["strategy=draft", "strategy.quantize=int4", sweeps.path("strategy.path", model.path)]
    tables, ratios, notes = defaultdict(list), {}, list[str]()
    for name in (FULL, *SCHEMES):
        overrides = [f"model.{key}={value}" for key, value in options.formats[name].items()]
        parts = others if name == "int4" else [copy, *others]
        found = _sweep(model, options, 1, [*overrides, f"draft_length={DRAFT_LENGTH}"], *parts)
        for unit, table in found.samples.items():
            tables[unit].append(table.add_prefix(f"{name}: "))
        unit = "ms/round" if model.shape else "tokens/s"
        table = found.samples[unit]
        for case in table.columns.drop(BASELINE):
            ratios[f"{name}: {case} over the baseline, {unit}"] = table[case] / table[BASELINE]
        notes += [f"{name}: {note}" for note in found.notes]
    return Findings({unit: pd.concat(each, axis=1) for unit, each in tables.items()}, ratios, notes)


def order(model: BenchModel, options: Options) -> Findings:
    """Every strategy in turn, and then in reverse, each time with nothing compiled beforehand."""
    costs = []
    for strategies in (model.strategies, model.strategies[::-1]):
        with TemporaryDirectory() as cold:
            work = partial(_plain_steps, model, options, strategies)
            costs.append(pd.DataFrame(steps.call(work, NUMBA_CACHE_DIR=cold, TRITON_CACHE_DIR=cold)))
    forward, reverse = costs
    both = forward.add_suffix(": forward").join(reverse.add_suffix(": reverse"))
    ratios = {
        f"{case}: reverse over forward, plain steps/round": reverse[case] / forward[case] for case in forward
    }
    return Findings({"plain steps/round": both}, ratios)


def _plain_steps(model: BenchModel, options: Options, strategies: Sequence[str]) -> dict[str, list[float]]:
    overrides = [f"strategy={','.join(strategies)}", "draft_length=2", "ignore_eos=true"]
    times = _sweep(model, options, 1, overrides).samples["ms/round"]
    return times.drop(columns=BASELINE).div(times[BASELINE], axis=0).to_dict("list")


def _sweep(
    model: BenchModel, options: Options, scale: int, overrides: list[str], *parts: list[str]
) -> Findings:
    overrides += [
        sweeps.path("model.path", model.path),
        *(sweeps.path(f"model.drafters.{name}", path) for name, path in model.drafters.items()),
        *(f"device={options.device}", f"backend={options.backend}", "memory_share=0.9", "dataset.turns=1"),
        *(f"dataset.limit={scale * options.prompts}", f"max_new_tokens={scale * options.tokens}"),
    ]
    results = sweeps.sweep(overrides, *parts, strict=options.backend == "triton")
    cells = results.summary[results.summary["status"] == "ok"]
    cells = cells.set_index("cell").assign(case=[_case(cell) for cell in cells.itertuples()])
    rounds = results.rounds.groupby(["prompt_id", results.rounds["cell"].map(cells["case"])])
    seconds, tokens, nodes, counts = (
        column.unstack().reindex(columns=cells["case"])
        for column in (*(rounds[name].sum() for name in ("seconds", "emitted", "drafted")), rounds.size())
    )
    if model.shape:  # What a random drafter gets accepted means nothing.
        tokens[list(cells["case"][cells["strategy"] != BASELINE])] = float("nan")
    samples = {
        "tokens/s": tokens / seconds,
        "ms/round": 1e3 * seconds / counts,
        "tokens/round": tokens / counts,
        "nodes/round": nodes / counts,
    }
    if options.device == "cpu":  # A GPU's phases come from an eager pass, which says little of its graphs.
        shares = cells.set_index("case")[["verify_share", "cache_share", "host_share"]].dropna()
        samples[BOOKKEEPING] = 100 * shares.sum(axis=1).to_frame().T
    notes = [
        line
        for column in ("reason", "notes")
        for line in "\n".join(results.summary[column]).splitlines()
        if line
    ]
    if inexact := list(cells["case"][cells["lossless"] == "tie"]):
        notes.append(f"These differ from their baseline at a near-tie: {'; '.join(inexact)}.")
    began = (
        results.requests.explode("slice_began").dropna(subset="slice_began").groupby("cell")["slice_began"]
    )
    if began.min().max() > began.max().min():
        notes.append(
            "Not all cases took turns, for lack of memory or of prompts, so the ratios hold some drift."
        )
    return Findings(samples, notes=notes)


def _case(cell: Any) -> str:
    if cell.runner == "transformers":
        return f"transformers {MODES[cell.strategy]}, {cell.dtype}"
    if cell.strategy == BASELINE:
        return BASELINE
    chains = {"chain": "chain of", "adaptive": "adaptive, up to"}
    tree = chains.get(cell.tree, f"{cell.tree} {cell.nodes:.0f}, depth")
    name = f"{copy} self-draft" if (copy := json.loads(cell.options).get("quantize")) else cell.strategy
    return f"{name}, {tree} {cell.draft_length:.0f}"
