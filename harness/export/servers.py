"""The servers by name, and the one way from a cell's settings to a command, for export and for runners."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from harness.analysis.store import CellFacts
from harness.config import Cell
from harness.errors import IncompatibleError
from harness.export.deployments import Deployment, deployment
from harness.export.launch import Launch, Site
from harness.export.llama_cpp import LlamaCpp
from harness.export.server import Server
from harness.export.sglang import SGLang
from harness.export.trtllm import TensorRT
from harness.export.vllm import VLLM

SERVERS: dict[str, Server] = {
    "vllm": VLLM(),
    "sglang": SGLang(),
    "llama.cpp": LlamaCpp(),
    "trtllm": TensorRT(),
}


def launch_cell(
    server: str, cell: Cell, shape: Any, site: Site | None = None, weights: Mapping[str, str] | None = None
) -> Launch:
    """What export writes for this cell once it has run. Raises IncompatibleError if the server can't run it.

    `shape` is the cell's tree, or None. `weights` holds each checkpoint's revision or hash, by path. These go
    into the names of the files that are made, so one folder can cache them all. Nothing is run or written.
    """
    found, setup = SERVERS[server], _describe(cell, shape, weights or {})
    if reason := found.obstacle(setup):
        raise IncompatibleError(reason)
    if found.nearest(setup) != setup.tree:
        raise IncompatibleError(f"{found.name} {found.trees}. Use tree=chain, or runner=engine.")
    return found.launch(setup, site or Site())


def _describe(cell: Cell, shape: Any, weights: Mapping[str, str]) -> Deployment:
    tree = cell.tree.options if cell.tree else {}
    facts = CellFacts(
        cell=cell.strategy.name,
        strategy=cell.strategy.name,
        options={key: value for key, value in cell.strategy.options.items() if key != "path"},
        tree=cell.tree.name if cell.tree else None,
        draft_length=cell.draft_length or (shape.depth if shape else None),
        nodes=shape.nodes if shape else None,
        tree_width=tree.get("width"),
        tree_threshold=tree.get("threshold"),
        tree_paths=shape.paths if shape else None,
        model=cell.model.path,
        model_options=cell.model.options,
        drafter=cell.drafter_path,
        batch_size=cell.batch_size,
        temperature=cell.sampling.temperature,
    )
    config = {"model": asdict(cell.model), "strategy": {"_target_": cell.strategy.target}}
    return deployment(facts, config, weights)
