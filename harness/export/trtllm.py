"""TensorRT-LLM, after `docs/source/features/speculative-decoding.md` and `llmapi/llm_args.py`."""

import re
from collections.abc import Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import yaml

from harness.export.checkpoints import ModelFiles
from harness.export.deployments import Deployment, TreeSize
from harness.export.heads import ARCHITECTURE, Eagle3Head, Eagle3Reader
from harness.export.launch import Launch, Site
from harness.export.server import Server, upper_bounds


class TensorRT(Server):
    name = "TensorRT-LLM"
    version = "commit 028d35a"
    program = ("trtllm-serve",)
    port = 8000
    methods = MappingProxyType(
        {"draft": "Draft_Target", "ngram": "NGram", "eagle3": "Eagle3"}
        | {"mtp": "MTP", "dflash": "DFlash", "dspark": "DSpark"}
    )
    eagle3 = Eagle3Reader(
        "option", ("fc_norm",), ("norm_output", "norm_before_fc"), (ARCHITECTURE, "LlamaForCausalLM")
    )
    trees = (
        "drafts chains, and dynamic trees only for eagle3 and greedy mtp, with at most width x depth nodes, "
        "on targets without sliding windows or latent attention"
    )
    schedules = ("draft", "eagle3", "mtp", "dflash")  # NGram reads the keys as lower bounds.

    def nearest(self, cell: Deployment) -> TreeSize:
        tree, layers = cell.tree, cell.target.size("num_nextn_predict_layers") or 1
        branches = cell.strategy == "eagle3" or (cell.strategy, cell.facts.temperature, layers) == (
            "mtp",
            0,
            1,
        )
        if tree.width == 1 or not branches or not _attends_plainly(cell.target):
            return super().nearest(cell)
        return replace(tree, kind="dynamic", nodes=min(tree.nodes, tree.width * tree.depth))

    def can_schedule(self, picks: Sequence[Deployment]) -> bool:
        """Its smallest batch must draft, unless none does."""
        return super().can_schedule(picks) and (not picks[0].is_plain or all(p.is_plain for p in picks))

    def serve(self, cell: Deployment, site: Site) -> Launch:
        launch = Launch([[*site.program, cell.target.argument]])
        launch.add_set("--hf_revision", cell.target.revision)
        if cell.trust_remote_code or cell.option("trust_remote_code"):
            launch.add("--trust_remote_code")
        launch.add_set("--max_seq_len", site.context)
        if cell.is_plain:
            _write_options(launch, cell, site, {})
        return launch

    def speculate(self, launch: Launch, cell: Deployment, site: Site) -> None:
        tree = cell.tree
        config: dict[str, Any] = {"decoding_type": self.method(cell), "max_draft_len": tree.depth}
        if cell.is_capped:
            launch.add("--max_batch_size", cell.facts.batch_size)
        if cell.strategy == "ngram":
            config |= {"max_matching_ngram_size": cell.option("max_match", 6), "is_public_pool": False}
            launch.notes.append(
                "TensorRT-LLM has its own n-gram lookup, without min_match, so acceptance will differ. "
                "It is deprecated, and due to go in January 2027."
            )
        elif not cell.drafter_is_bundled:
            config["speculative_model"] = self.drafter_files(launch, cell, site).argument
        if cell.strategy == "eagle3" and (taps := Eagle3Head(cell).taps) is not None:
            # It counts blocks' outputs, and -1 is the final state.
            config["eagle3_layers_to_capture"] = [tap - 1 for tap in taps] or [-1]
        if tree.kind == "dynamic":
            config |= {"use_dynamic_tree": True, "dynamic_tree_max_topK": tree.width}
            config["max_total_draft_tokens"] = tree.nodes
            if not cell.target.config:
                launch.notes.append("Check that the target has no sliding window or latent attention.")
        if cell.schedule:
            config |= _schedule(launch, cell.schedule)
        overlap = {"disable_overlap_scheduler": True} if cell.strategy in ("draft", "ngram") else {}
        _write_options(launch, cell, site, overlap | {"speculative_config": config})


def _attends_plainly(target: ModelFiles) -> bool:
    if not (config := target.text_config):
        return not re.search("gpt-oss|deepseek-v", target.path, re.IGNORECASE)  # as its manual names them
    kinds = config.get("layer_types") or ["sliding_attention"] * bool(config.get("use_sliding_window", True))
    return not ((config.get("sliding_window") and "sliding_attention" in kinds) or config.get("kv_lora_rank"))


def _schedule(launch: Launch, schedule: Sequence[Deployment]) -> dict[str, Any]:
    """It stops drafting above the last key by itself."""
    most = schedule[0].tree.depth
    if any(each.tree.depth > most for each in schedule):
        launch.notes.append(f"No length may exceed the smallest batch's, so longer ones are cut to {most}.")
    cut = [replace(each, tree=TreeSize.chain(min(each.tree.depth, most))) for each in schedule]
    launch.notes.append("draft_len_schedule is experimental, and counts requests in prefill too.")
    return {"max_draft_len": most, "draft_len_schedule": upper_bounds(cut)}


def _write_options(launch: Launch, cell: Deployment, site: Site, options: dict[str, Any]) -> None:
    name = "plan" if cell.schedule else re.sub(r"[^\w.-]+", "_", f"{cell.name}-b{cell.facts.batch_size}")
    file = str(site.folder / f"trtllm-{name}.yaml")
    launch.files[file] = yaml.safe_dump({"dtype": site.dtype or "auto"} | options, sort_keys=False)
    launch.add("--config", file)
