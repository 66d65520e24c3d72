"""vLLM, after `vllm/config/speculative.py`, `engine/arg_utils.py` and `v1/spec_decode/dynamic/utils.py`."""

import json
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

from harness.export.deployments import Deployment
from harness.export.launch import Launch, Site
from harness.export.server import Server, add_loading

MEDUSA_LAYOUT = "vLLM reads Medusa heads only in its own layout, with model_type medusa"


class VLLM(Server):
    name = "vLLM"
    version = "commit 001cd45"
    program = ("vllm",)
    port = 8000
    methods = MappingProxyType(
        {"draft": "draft_model", "ngram": "ngram", "medusa": "medusa", "eagle3": "eagle3"}
    )
    schedules = ("draft", "ngram", "eagle3")  # Its Medusa asserts one fixed length.

    def obstacle(self, cell: Deployment) -> str | None:
        if found := super().obstacle(cell):
            return found
        if (
            cell.strategy == "medusa"
            and cell.drafter.config
            and cell.drafter.config.get("model_type") != "medusa"
        ):
            return (
                f"{MEDUSA_LAYOUT}, and {cell.drafter.path} is in another. "
                "Convert it, or train heads with python -m harness.train."
            )
        if cell.strategy == "draft":
            sizes = [checkpoint.config.get("vocab_size") for checkpoint in (cell.target, cell.drafter)]
            if all(sizes) and sizes[0] != sizes[1]:
                return (
                    f"vLLM needs equal vocabulary sizes: the target's is {sizes[0]}, and that of "
                    f"{cell.drafter.path} is {sizes[1]}. Pad the smaller, or use another draft model."
                )
        return None

    def serve(self, cell: Deployment, site: Site) -> Launch:
        launch = Launch([[*site.program, "serve", cell.target.argument]])
        add_loading(launch, cell, site)
        launch.add_set("--max-model-len", site.context)
        return launch

    def speculate(self, launch: Launch, cell: Deployment, site: Site) -> None:
        config: dict[str, Any] = {
            "method": self.methods[cell.strategy],
            "num_speculative_tokens": cell.tree.depth,
        }
        if cell.schedule:
            config["num_speculative_tokens_per_batch_size"] = _ranges(cell.schedule)
            launch.notes += _schedule_notes(cell)
        if cell.is_capped:
            launch.add("--max-num-seqs", cell.facts.batch_size)
        if cell.strategy == "ngram":
            config["prompt_lookup_min"] = cell.option("min_match", 1)
            config["prompt_lookup_max"] = cell.option("max_match", 6)
            launch.notes.append("vLLM has its own n-gram lookup, so acceptance will differ.")
        else:
            config["model"] = cell.drafter.argument
        if cell.strategy == "medusa" and not cell.drafter.config:
            launch.notes.append(f"{MEDUSA_LAYOUT}. These are not on this machine, so check theirs.")
        launch.add("--speculative-config", json.dumps(config))


def _ranges(schedule: Sequence[Deployment]) -> list[list[int]]:
    """[first, last, length], inclusive and from 1. vLLM keeps the last length for all larger batches.

    A batch between two planned sizes takes the larger's length, since too long a draft costs more than too
    short a one. Nothing is known beyond the largest, so drafting stops there.
    """
    lengths = {each.facts.batch_size: each.tree.depth for each in schedule}
    if lengths[max(lengths)]:
        lengths[max(lengths) + 1] = 0
    ranges: list[list[int]] = []
    for size, length in lengths.items():
        if ranges and ranges[-1][2] == length:
            ranges[-1][1] = size
        else:
            ranges.append([ranges[-1][1] + 1 if ranges else 1, size, length])
    return ranges


def _schedule_notes(cell: Deployment) -> Iterator[str]:
    if not (largest := cell.schedule[-1]).is_plain:
        yield f"Drafting stops above batch size {largest.facts.batch_size}, the largest planned."
    if cell.drafter.path:
        yield "At length 0 vLLM still runs the drafter once a step, so that is slower than plain decoding."
    yield "With ranges, vLLM may fall back to piecewise CUDA graphs, which are slower. Check its log."
    yield "With --data-parallel-size above 1, vLLM ignores the ranges and always drafts the greatest length."
