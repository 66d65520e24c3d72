"""llama.cpp, after `tools/server/README.md` and `docs/speculative.md`. It reads only GGUF files."""

from pathlib import Path
from types import MappingProxyType

from harness.export.checkpoints import ModelFiles
from harness.export.deployments import Deployment, TreeSize
from harness.export.heads import ARCHITECTURE, Eagle3Head, Eagle3Reader
from harness.export.launch import Launch, Site
from harness.export.server import Server

OUTTYPES = {None: "auto", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
QUANTISED = {"int8": "Q8_0", "int4": "Q4_K_S"}
BLOCK_TAPS = "target_layer_ids", "aux_hidden_state_layer_ids"


class LlamaCpp(Server):
    name = "llama.cpp"
    runner = "llama_cpp"
    version = "commit f5e6915"
    has_run = True
    program = ("llama-server",)
    port = 8080
    methods = MappingProxyType(
        {"draft": "draft-simple", "ngram": "ngram-simple"}
        | {name: f"draft-{name}" for name in ("eagle3", "mtp", "dflash", "dspark")}
    )
    eagle3 = Eagle3Reader(
        "top",
        ("norm_before_fc", "norm_before_residual"),
        architectures=(ARCHITECTURE, "LlamaForCausalLM", "Eagle3Speculator", "Eagle3DraftModel"),
        lost_taps="For a Llama, among others, llama.cpp feeds zeros in its place, so it will accept less.",
    )
    trees = "drafts only chains, and cuts short only those of a drafter with weights"
    quantises = True
    spare_tokens = 128

    def obstacle(self, cell: Deployment, older: bool = False) -> str | None:
        if found := super().obstacle(cell, older):
            return found
        drafter, head = cell.drafter, Eagle3Head(cell)
        lacks = {}
        if cell.strategy == "eagle3":
            lacks = {
                f"has the taps {head.taps}, and it needs exactly three": head.taps is not None
                and len(head.taps) != 3,
                "has several layers": (drafter.size("num_hidden_layers") or 1) > 1,
                "has fc_norm": head.has("fc_norm"),
                "has biases": any(name.endswith(".bias") for name in drafter.tensors),
                "norms its queries and keys": head.norms_queries,
            }
        elif cell.strategy == "dspark":
            kind = (drafter.config.get("dflash_config") or {}).get("markov_head_type")
            kind = kind or drafter.config.get("markov_head_type") or "vanilla"
            lacks = {f"has a Markov head of type {kind}": kind != "vanilla"}
        elif cell.strategy == "dflash":
            lacks = {"is in the layout of speculators": "speculators_model_type" in drafter.config}
        elif cell.strategy == "mtp":
            lacks = {"is not in the target's own checkpoint": not cell.drafter_is_bundled}
        if cell.strategy in ("dflash", "dspark") and drafter.config:  # Its converter has no default ones.
            keys = drafter.config | (drafter.config.get("dflash_config") or {})
            lacks["names no taps in its config"] = not any(map(keys.get, BLOCK_TAPS))
            k, width = keys.get("selector_top_k") or 0, drafter.size("hidden_size")
            lacks["is too narrow for its selector_top_k"] = bool(width and width < k * (k + 1))
        if reason := next((reason for reason, holds in lacks.items() if holds), None):
            return f"llama.cpp cannot run {drafter.path}, which {reason}. Use another drafter or server."
        return None

    def nearest(self, cell: Deployment) -> TreeSize:
        rated = cell.has_confidence if cell.strategy == "dspark" else cell.strategy != "ngram"
        return cell.tree if cell.tree.kind == "adaptive" and rated else super().nearest(cell)

    def serve(self, cell: Deployment, site: Site) -> Launch:
        launch = Launch([[*site.program]])
        file = _whole_target(launch, cell, site)
        launch.add("--model", _quantised(launch, site, file, cell.facts.model_options.get("quantize")))
        if site.context:  # Its slots share it.
            launch.add("--ctx-size", site.context * cell.facts.batch_size)
        if cell.is_capped or cell.facts.batch_size > 1:  # Plain decoding needs slots, but no cap.
            launch.add("--parallel", cell.facts.batch_size)
        return launch

    def speculate(self, launch: Launch, cell: Deployment, site: Site) -> None:
        launch.add("--spec-type", self.methods[cell.strategy])  # draft-dflash finds a block's head itself.
        launch.add("--spec-draft-n-max", cell.tree.depth)
        if cell.strategy == "ngram":
            # It drops a draft that is shorter than its match, so a longer match would never draft.
            size = min(cell.option("max_match", 6), cell.tree.depth)
            launch.add("--spec-ngram-simple-size-n", size)
            launch.add("--spec-ngram-simple-size-m", cell.tree.depth)
            launch.notes.append(
                f"llama.cpp looks up n-grams of one size only, here {size}, so acceptance will differ."
            )
            return
        if not cell.drafter_is_bundled:
            file = self._drafter_file(launch, cell, site)
            launch.add("--spec-draft-model", _quantised(launch, site, file, cell.option("quantize")))
        # Above 0, it cuts a chain short where the drafter is unsure. Its default has not always been 0.
        launch.add("--spec-draft-p-min", f"{cell.tree.threshold:g}")
        if cell.tree.threshold:
            launch.notes.append(
                "Some earlier builds take DSpark's threshold as --spec-draft-conf-min."
                if cell.strategy == "dspark"
                else "llama.cpp takes a token's probability among the best few, so it stops later than we do."
            )

    def _drafter_file(self, launch: Launch, cell: Deployment, site: Site) -> str:
        target = cell.target
        if site.drafter_gguf:
            if cell.strategy == "eagle3":
                launch.notes += self.eagle3.warnings(self.name, Eagle3Head(cell))
            return site.drafter_gguf
        if cell.drafts_itself:
            return _whole_target(launch, cell, site)
        drafter = self.drafter_files(launch, cell, site)
        if cell.strategy == "draft":
            return _convert(launch, drafter, site, f"{drafter.stem()}-draft")
        beside = "--target-model-dir", _folder(launch, target, site, target.stem())
        return _convert(launch, drafter, site, f"{drafter.stem(target.weights)}-{cell.strategy}", *beside)


def _folder(launch: Launch, checkpoint: ModelFiles, site: Site, stem: str) -> str:
    """For the converter to read. Without one, the commands may be run on another machine."""
    if not checkpoint.on_hub:
        return checkpoint.argument
    if site.converter and checkpoint.has_weights:
        return str(checkpoint.folder)
    folder = str(site.folder / stem)
    revision = ["--revision", checkpoint.revision] if checkpoint.revision else []
    return launch.prepare(folder, "hf", "download", checkpoint.path, *revision, "--local-dir", folder)


def _convert(launch: Launch, checkpoint: ModelFiles, site: Site, stem: str, *extra: str) -> str:
    folder, outtype = _folder(launch, checkpoint, site, stem), OUTTYPES.get(site.dtype, "auto")
    file = str(site.folder / (f"{stem}.gguf" if outtype == "auto" else f"{stem}-{outtype}.gguf"))
    converter = site.python, site.converter or "convert_hf_to_gguf.py"
    return launch.prepare(file, *converter, folder, *extra, "--outtype", outtype, "--outfile", file)


def _whole_target(launch: Launch, cell: Deployment, site: Site) -> str:
    return site.target_gguf or _convert(launch, cell.target, site, cell.target.stem())


def _quantised(launch: Launch, site: Site, file: str, scheme: str | None) -> str:
    if not scheme:
        return file
    kind = QUANTISED[scheme]
    stem = Path(file).stem
    if file in (site.target_gguf, site.drafter_gguf):  # Unlike ours, its name says nothing of its weights.
        stamp = Path(file).stat().st_mtime_ns if Path(file).is_file() else None
        stem = ModelFiles(stem).stem(str(Path(file).absolute()), str(stamp))
    small = str(site.folder / f"{stem}-{kind}.gguf")
    program = str(Path(site.program[0]).with_name("llama-quantize"))
    launch.notes.append(
        f"{kind} rounds differently from our {scheme}, so its tokens and acceptance will differ."
    )
    return launch.prepare(small, program, file, small, kind)
