"""SGLang, after `python/sglang/srt/arg_groups/`. Its count of draft tokens includes the root."""

from dataclasses import replace
from types import MappingProxyType

from harness.export.checkpoints import ModelFiles
from harness.export.deployments import Deployment, TreeSize
from harness.export.heads import ARCHITECTURE, Eagle3Reader, copy_if
from harness.export.launch import Launch, Site
from harness.export.server import Server, add_loading

LONGER_CONTEXT = "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"
BRANCHING = ("draft", "ngram", "eagle", "eagle3")


class SGLang(Server):
    name = "SGLang"
    runner = "sglang"
    version = "commit 0078525"
    program = ("python", "-m", "sglang.launch_server")
    port = 30000
    methods = MappingProxyType(
        {"draft": "STANDALONE", "mtp": "NEXTN"}
        | {name: name.upper() for name in ("ngram", "eagle", "eagle3", "dflash", "dspark")}
    )
    eagle3 = Eagle3Reader(
        "nested",
        ("norm_output", "fc_norm"),
        architectures=(ARCHITECTURE,),
        lost_taps="SGLang captures blocks' inputs, so for most targets it will fail on that.",
    )
    trees = f"drafts only chains, and dynamic trees for {', '.join(BRANCHING)}"

    def nearest(self, cell: Deployment) -> TreeSize:
        tree = cell.tree
        if tree.width == 1 or cell.strategy not in BRANCHING:
            return super().nearest(cell)
        candidates = tree.width + (tree.depth - 1) * tree.width**2
        return replace(tree, kind="dynamic", nodes=min(tree.nodes, candidates))

    def drafter_files(self, launch: Launch, cell: Deployment, site: Site) -> ModelFiles:
        files = super().drafter_files(launch, cell, site)
        if cell.strategy != "eagle":
            return files
        if not (names := files.config.get("architectures")):
            launch.notes.append("SGLang needs the drafter's architecture to end in Eagle. Check its config.")
        reasons = ["its architecture has another name"] * bool(names and "Eagle" not in str(names))
        return copy_if(launch, cell, site, reasons, {"architecture": names and f"{names[0]}Eagle"})

    def serve(self, cell: Deployment, site: Site) -> Launch:
        launch = Launch([[*site.program]])
        launch.add("--model-path", cell.target.argument)
        add_loading(launch, cell, site)
        launch.add_set("--context-length", site.context)
        return launch

    def speculate(self, launch: Launch, cell: Deployment, site: Site) -> None:
        tree, method = cell.tree, self.method(cell)
        if cell.is_capped:
            launch.add("--max-running-requests", cell.facts.batch_size)
        launch.add("--speculative-algorithm", method)
        if cell.drafter.path and not cell.drafter_is_bundled:
            launch.add("--speculative-draft-model-path", self.drafter_files(launch, cell, site).argument)
            if cell.drafts_itself:
                launch.add_set("--speculative-draft-model-revision", cell.target.revision)
            else:
                _allow_shorter_context(launch, cell, site)
        if method == "NGRAM":
            launch.add("--speculative-ngram-max-bfs-breadth", tree.width)
            launch.notes.append(
                "SGLang has its own n-gram lookup, which shapes its own tree. The node count and the width "
                "carry over, but not the depth, min_match or max_match, so acceptance will differ."
            )
        elif method == "DSPARK":
            launch.add("--speculative-dspark-block-size", tree.depth)
        elif method != "DFLASH":
            launch.add("--speculative-num-steps", tree.depth)
            launch.add("--speculative-eagle-topk", tree.width)
        launch.add("--speculative-num-draft-tokens", tree.nodes + 1)
        launch.notes.append(
            f"SGLang counts the root, so it takes {tree.nodes + 1} draft tokens for our {tree.nodes}."
        )


def _allow_shorter_context(launch: Launch, cell: Deployment, site: Site) -> None:
    """Wherever the drafter's might be shorter. SGLang may stretch the target's by its RoPE scaling."""
    positions, wanted = (files.size("max_position_embeddings") for files in (cell.drafter, cell.target))
    wanted, scaled = site.context or wanted, cell.target.scales_rope and not site.context
    if not (positions and wanted) or positions < wanted or scaled:
        launch.environment[LONGER_CONTEXT] = "1"
        launch.notes.append(
            f"Without {LONGER_CONTEXT}, SGLang refuses a drafter whose context is shorter than the target's. "
            "Beyond its own, a drafter accepts less, and the output is the same."
        )
