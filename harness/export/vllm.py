"""vLLM, after `vllm/config/speculative.py` and `vllm/engine/arg_utils.py`."""

import json
from types import MappingProxyType
from typing import Any

from harness.export.deployments import Deployment
from harness.export.server import Launch, Server

MEDUSA_LAYOUT = "vLLM reads Medusa heads only in its own layout, with model_type medusa"


class VLLM(Server):
    name = "vLLM"
    version = "commit 001cd45"
    methods = MappingProxyType(
        {"draft": "draft_model", "ngram": "ngram", "medusa": "medusa", "eagle3": "eagle3"}
    )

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

    def launch(self, cell: Deployment) -> Launch:
        launch = Launch([["vllm", "serve", cell.target.argument]])
        launch.add_loading(cell)
        launch.add("--max-num-seqs", cell.facts.batch_size)
        if cell.is_plain:
            return launch
        config: dict[str, Any] = {
            "method": self.methods[cell.strategy],
            "num_speculative_tokens": cell.tree.depth,
        }
        if cell.strategy == "ngram":
            config["prompt_lookup_min"] = cell.option("min_match", 1)
            config["prompt_lookup_max"] = cell.option("max_match", 6)
            launch.notes.append("vLLM has its own n-gram lookup, so acceptance will differ.")
        else:
            config["model"] = cell.drafter.argument
        if cell.strategy == "medusa" and not cell.drafter.config:
            launch.notes.append(f"{MEDUSA_LAYOUT}. These are not on this machine, so check theirs.")
        launch.add("--speculative-config", json.dumps(config))
        return launch
