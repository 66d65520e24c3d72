"""SGLang, after `python/sglang/srt/arg_groups/`. Its count of draft tokens includes the root."""

from dataclasses import replace
from types import MappingProxyType

from harness.export.deployments import Deployment, TreeSize
from harness.export.launch import Launch, Site
from harness.export.server import Server, add_loading

ARCHITECTURE = "LlamaForCausalLMEagle3"
TAPS = "eagle_aux_hidden_state_layer_ids"


class SGLang(Server):
    name = "SGLang"
    version = "commit 0078525"
    program = ("python", "-m", "sglang.launch_server")
    port = 30000
    methods = MappingProxyType({"draft": "STANDALONE", "ngram": "NGRAM", "eagle3": "EAGLE3"})
    trees = "drafts only chains and dynamic trees"

    def nearest(self, cell: Deployment) -> TreeSize:
        tree = cell.tree
        if tree.kind != "other":
            return tree
        candidates = tree.width + (tree.depth - 1) * tree.width**2
        return replace(tree, kind="dynamic", nodes=min(tree.nodes, candidates))

    def serve(self, cell: Deployment, site: Site) -> Launch:
        launch = Launch([[*site.program]])
        launch.add("--model-path", cell.target.argument)
        add_loading(launch, cell, site)
        launch.add_set("--context-length", site.context)
        return launch

    def speculate(self, launch: Launch, cell: Deployment, site: Site) -> None:
        tree = cell.tree
        if cell.is_capped:
            launch.add("--max-running-requests", cell.facts.batch_size)
        launch.add("--speculative-algorithm", self.methods[cell.strategy])
        if cell.strategy == "ngram":
            launch.add("--speculative-ngram-max-bfs-breadth", tree.width)
            launch.notes.append(
                "SGLang has its own n-gram lookup, which shapes its own tree. The node count and the width "
                "carry over, but not the depth, min_match or max_match, so acceptance will differ."
            )
        else:
            launch.add("--speculative-draft-model-path", cell.drafter.argument)
            launch.add("--speculative-num-steps", tree.depth)
            launch.add("--speculative-eagle-topk", tree.width)
        launch.add("--speculative-num-draft-tokens", tree.nodes + 1)
        launch.notes.append(
            f"SGLang counts the root, so it takes {tree.nodes + 1} draft tokens for our {tree.nodes}."
        )
        if cell.strategy == "eagle3":
            launch.notes += _eagle3_notes(cell)


def _eagle3_notes(cell: Deployment) -> list[str]:
    config, notes = cell.drafter.config, []
    if ARCHITECTURE not in (config.get("architectures") or ()):
        notes.append(
            f"SGLang's EAGLE-3 architecture is {ARCHITECTURE}. Check that the drafter is saved for it."
        )
    if config.get(TAPS) and TAPS not in (config.get("eagle_config") or ()):
        notes.append(
            f"The drafter's taps are {config[TAPS]}. SGLang looks for {TAPS} inside eagle_config, "
            "and numbers them differently: see docs/strategies.md."
        )
    return notes
