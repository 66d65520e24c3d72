"""vLLM, after `vllm/config/speculative.py`, `engine/arg_utils.py` and `v1/spec_decode/dynamic/utils.py`."""

import json
from collections.abc import Iterator, Sequence
from types import MappingProxyType
from typing import Any

from harness.export.checkpoints import ModelFiles
from harness.export.deployments import Deployment, TreeSize
from harness.export.heads import NESTED, Eagle3Reader, copy_if
from harness.export.launch import Launch, Site
from harness.export.server import Server, add_loading, upper_bounds

# Its name for each option of a lookup, and the value where a cell has none.
LOOKUPS: dict[str, dict[str, tuple[str, Any]]] = {
    "ngram": {"min_match": ("prompt_lookup_min", 1), "max_match": ("prompt_lookup_max", 6)},
    "suffix": {
        "max_tree_depth": ("suffix_decoding_max_tree_depth", 24),
        "max_cached_requests": ("suffix_decoding_max_cached_requests", 10_000),
        "max_spec_factor": ("suffix_decoding_max_spec_factor", 1.0),
        "min_token_prob": ("suffix_decoding_min_token_prob", 0.1),
    },
}


class VLLM(Server):
    name = "vLLM"
    runner = "vllm"
    version = "commit 001cd45"
    program = ("vllm",)
    port = 8000
    methods = MappingProxyType(
        {"draft": "draft_model"}
        | {name: name for name in ("ngram", "suffix", "medusa", "eagle", "eagle3", "mtp", "dflash", "dspark")}
    )
    retired = MappingProxyType({"medusa": "vLLM 0.35 has no Medusa, so it needs an earlier release."})
    eagle3 = Eagle3Reader("top", tuple(NESTED), norms_queries=True)
    trees = "drafts only chains, and cuts only DSpark's short"
    schedules = ("draft", "ngram", "eagle", "eagle3", "mtp", "dflash")

    def nearest(self, cell: Deployment) -> TreeSize:
        is_kept = cell.tree.kind == "adaptive" and cell.strategy == "dspark" and cell.has_confidence
        return cell.tree if is_kept else super().nearest(cell)

    def carried(self, cell: Deployment) -> Sequence[str]:
        return (*super().carried(cell), *LOOKUPS.get(cell.strategy, ()))

    def drafter_files(self, launch: Launch, cell: Deployment, site: Site) -> ModelFiles:
        if cell.strategy != "medusa":
            return super().drafter_files(launch, cell, site)
        if not (config := cell.drafter.config):
            launch.notes.append(
                "vLLM reads Medusa heads only in its own layout, with model_type medusa. "
                "These are not on this machine, so check theirs."
            )
        foreign = bool(config) and config.get("model_type") != "medusa"
        return copy_if(launch, cell, site, ["vLLM reads only its own layout"] * foreign, {})

    def serve(self, cell: Deployment, site: Site) -> Launch:
        launch = Launch([[*site.program, "serve", cell.target.argument]])
        add_loading(launch, cell, site)
        launch.add_set("--max-model-len", site.context)
        return launch

    def speculate(self, launch: Launch, cell: Deployment, site: Site) -> None:
        config: dict[str, Any] = {"method": self.method(cell), "num_speculative_tokens": cell.tree.depth}
        if cell.schedule:
            config["num_speculative_tokens_per_batch_size"] = _ranges(cell.schedule)
            launch.notes += _schedule_notes(cell)
        if cell.is_capped:
            launch.add("--max-num-seqs", cell.facts.batch_size)
        if cell.strategy in LOOKUPS:
            config |= {name: cell.option(key, usual) for key, (name, usual) in LOOKUPS[cell.strategy].items()}
            launch.notes.append(f"vLLM has its own {cell.strategy} lookup, so acceptance may differ.")
        elif not cell.drafter_is_bundled:
            config["model"] = self.drafter_files(launch, cell, site).argument
        if cell.drafts_itself and cell.target.revision:
            config["revision"] = cell.target.revision
        if cell.tree.kind == "adaptive":
            config["enable_adaptive_verification"] = True
            launch.notes.append(
                "vLLM cuts drafts by their confidence and its load. It takes no threshold, so acceptance "
                "will differ."
            )
        if cell.facts.verify == "rejection":
            launch.notes.append(
                'To sample drafts as the run did, add "draft_sample_method": "probabilistic".'
            )
        launch.add("--speculative-config", json.dumps(config))


def _ranges(schedule: Sequence[Deployment]) -> list[list[int]]:
    """[first, last, length], inclusive and from 1.

    vLLM keeps the last length for all larger batches. Nothing is known of those, so drafting stops there.
    """
    lengths = upper_bounds(schedule)
    if lengths[max(lengths)]:
        lengths[max(lengths) + 1] = 0
    return [[before + 1, size, lengths[size]] for before, size in zip([0, *lengths], lengths, strict=False)]


def _schedule_notes(cell: Deployment) -> Iterator[str]:
    if cell.strategy not in LOOKUPS:
        yield "At length 0 vLLM still runs the drafter once a step, so that is slower than plain decoding."
    yield "With ranges, vLLM may fall back to piecewise CUDA graphs, which are slower. Check its log."
    yield "With --data-parallel-size above 1, vLLM ignores the ranges and always drafts the greatest length."
