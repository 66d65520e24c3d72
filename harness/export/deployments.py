"""What could be served: a run's cells and its plan's chains, reduced to what a launch command needs."""

import json
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import pandas as pd
import yaml

from harness.analysis import Results, store
from harness.analysis.intervals import Interval
from harness.analysis.plan import Plan
from harness.analysis.ranking import contenders
from harness.analysis.stored_plan import CostSource
from harness.analysis.throughput import SPEEDUP
from harness.export.checkpoints import ModelFiles

DYNAMIC_WIDTH = 4
UNKNOWN = Interval()


@dataclass(frozen=True)
class TreeSize:
    kind: Literal["chain", "adaptive", "dynamic", "other"]
    depth: int
    nodes: int  # without the root
    width: int
    threshold: float = 0.0  # the confidence below which an adaptive chain stops

    @classmethod
    def chain(cls, depth: int) -> "TreeSize":
        return cls("chain", depth, depth, 1)

    def __str__(self) -> str:
        if self.kind == "chain":
            return f"a chain of {self.depth}"
        if self.kind == "adaptive":
            return f"a chain of up to {self.depth} that stops below a confidence of {self.threshold:g}"
        return f"a dynamic tree of depth {self.depth}, width {self.width} and {self.nodes} nodes"


@dataclass(frozen=True)
class Deployment:
    facts: store.CellFacts
    tree: TreeSize  # of depth 0 for plain decoding
    target: ModelFiles
    drafter: ModelFiles  # with an empty path where the strategy has none
    dtype: str | None  # None for `auto` in a cell that has not run
    trust_remote_code: bool
    chat_template: str | None
    is_plugin: bool = False  # whether its strategy is the user's own, whatever its name
    setting: str = ""
    speedup: Interval = UNKNOWN  # end to end, so with prefill
    timed: bool = True  # False for a cell that did not run, or whose runner has no clock
    contends: bool = False  # timed, and neither lossy nor faulty
    basis: Literal["measured", "predicted", "untried"] = "measured"
    notes: tuple[str, ...] = ()
    schedule: tuple["Deployment", ...] = ()  # for one server whose draft length follows the batch size

    def noting(self, *notes: str) -> "Deployment":
        return replace(self, notes=(*self.notes, *notes))

    def __str__(self) -> str:
        figure = f"{'predicted ' * (self.basis == 'predicted')}{self.speedup.value:.2f}x"
        return self.name if math.isnan(self.speedup.value) else f"{self.name} ({figure})"

    @property
    def name(self) -> str:
        return self.facts.cell

    @property
    def strategy(self) -> str:
        return self.facts.strategy

    @property
    def is_plain(self) -> bool:
        return self.strategy == "baseline"

    @property
    def is_capped(self) -> bool:
        """Whether concurrent requests are held to the batch size, which is to keep a speed-up."""
        return self.timed and not (self.is_plain or self.schedule)

    @property
    def drafts_itself(self) -> bool:
        return self.drafter.path == self.target.path

    @property
    def drafter_is_bundled(self) -> bool:
        """Whether a server finds it in the target's own files."""
        return self.strategy == "mtp" and (self.drafts_itself or not self.drafter.path)

    @property
    def has_confidence(self) -> bool:
        """False for a DSpark drafter that is known to lack its confidence head."""
        return not self.drafter.tensors or any("confidence_head" in name for name in self.drafter.tensors)

    def option(self, key: str, default: Any = None) -> Any:
        return self.facts.options.get(key, default)

    @property
    def family(self) -> tuple[str, ...]:
        """Equal for all that use one drafter."""
        return self.strategy, self.drafter.path, json.dumps(self.facts.options, sort_keys=True)

    @property
    def complexity(self) -> tuple[Any, ...]:
        """A sort key: plain decoding, then what ran, no weights to load, a chain, and few nodes."""
        drafter, tree = (self.basis != "measured", bool(self.drafter.path)), self.tree
        return () if self.is_plain else (*drafter, tree.kind != "chain", tree.nodes, -self.speedup.value)

    def plain(self) -> "Deployment":
        """Plain decoding in the same setting."""
        facts = replace(self.facts, cell="plain decoding", strategy="baseline", options={}, verify=None)
        tree, speedup = TreeSize.chain(0), Interval(1, 1, 1)
        return replace(self, facts=facts, tree=tree, speedup=speedup, drafter=ModelFiles(""), notes=())


def deployment(facts: store.CellFacts, config: Mapping[str, Any], weights: Mapping[str, Any]) -> Deployment:
    """A cell by its settings alone. `config` is its resolved config."""
    model, drafter = config.get("model", {}), facts.drafter or ""
    origin = (config.get("strategy") or {}).get("_target_")
    target = ModelFiles(facts.model, model.get("revision"), str(weights.get(facts.model) or ""))
    # On recorded answers the target never decodes, so what suited that machine says nothing.
    usual = target.stored_dtype if facts.runner_options.get("answers") == "recorded" else facts.dtype
    return Deployment(
        facts=facts,
        tree=_tree(facts),
        target=target,
        drafter=ModelFiles(drafter, None, str(weights.get(drafter) or "")),
        dtype=usual if model.get("dtype", "auto") == "auto" else model["dtype"],
        trust_remote_code=bool(model.get("trust_remote_code")),
        chat_template=model.get("chat_template"),
        is_plugin=bool(origin) and not str(origin).startswith("strategies."),
    )


def read_cells(results: Results, folder: Path) -> list[Deployment]:
    (manifest,) = results.manifests.values()
    sound = set(contenders(results.summary)["cell"])
    return [
        replace(
            deployment(
                store.read_facts(folder, row["cell"]),
                yaml.safe_load(store.read_config(folder, row["cell"])) or {},
                manifest.get("models", {}),
            ),
            setting=row["setting"],
            speedup=Interval(*(row[SPEEDUP + end] for end in ("", "_low", "_high"))),
            timed=pd.notna(row["tokens_per_s"]),
            contends=row["cell"] in sound,
        )
        for row in results.summary.to_dict("records")
    ]


def on_server(cell: Deployment, source: CostSource) -> Deployment:
    """As the server was started whose costs a plan took."""
    started = {"runner": source.runner, "runner_options": source.runner_options, "dtype": source.dtype}
    facts = replace(cell.facts, device=None, **started)  # type: ignore[arg-type]
    return replace(cell, facts=facts, dtype=source.dtype, timed=True)


def predicted_chains(plan: Plan, cells: Sequence[Deployment]) -> Iterator[Deployment]:
    """The plan's chains that have a prediction and no measurement, at every batch size."""
    rows, estimated = plan.throughput, set(plan.candidates["drafter"][~plan.candidates["exact"]])
    baselines = {cell.facts.batch_size: cell for cell in cells if cell.is_plain}
    files: dict[str | None, ModelFiles] = {cell.drafter.path: cell.drafter for cell in cells}
    plugins = {cell.strategy for cell in cells if cell.is_plugin}
    if source := plan.stored.server:
        baselines = {size: on_server(cell, source) for size, cell in baselines.items()}
    chains = rows[~rows["measured"] & (rows["nodes"] == rows["depth"]) & (rows["depth"] > 0)]
    for row in chains.itertuples() if baselines else ():
        drafter, size = plan.stored.drafters[row.drafter], int(row.batch_size)
        plain = baselines.get(size) or replace(next(iter(baselines.values())), setting=f"batch_size={size}")
        facts = replace(plain.facts, cell=row.setup, strategy=drafter.strategy, options=drafter.options)
        yield replace(
            plain,
            facts=replace(facts, batch_size=size),
            speedup=Interval(float(row.end_to_end_speedup)),
            tree=TreeSize.chain(int(row.depth)),
            drafter=files.get(drafter.path) or ModelFiles(drafter.path or ""),
            is_plugin=drafter.strategy in plugins,
            basis="predicted",
            notes=("The prediction rests on estimated acceptance.",) * (row.drafter in estimated),
        )


def _tree(facts: store.CellFacts) -> TreeSize:
    """By its shape rather than its name: `tree=kary tree.width=1` is a chain."""
    if paths := facts.tree_paths:
        depth, width = max(map(len, paths)), 1 + max(map(max, paths))
        return TreeSize.chain(depth) if width == 1 else TreeSize("other", depth, len(paths), width)
    depth = facts.draft_length or 0
    nodes, width = facts.nodes or depth, facts.tree_width or DYNAMIC_WIDTH
    if facts.tree == "adaptive" and facts.tree_threshold:
        return TreeSize("adaptive", depth, depth, 1, facts.tree_threshold)
    narrow = width == 1 and facts.strategy not in ("dflash", "dspark")  # No width limits DDTree.
    if facts.tree in (None, "chain", "adaptive") or (facts.tree == "dynamic" and (narrow or nodes == 1)):
        return TreeSize.chain(min(depth, nodes))
    return TreeSize("dynamic" if facts.tree == "dynamic" else "other", min(depth, nodes), nodes, width)
