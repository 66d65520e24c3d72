"""llama.cpp, after `tools/server/README.md` and `docs/speculative.md`. It reads only GGUF files."""

from pathlib import Path
from types import MappingProxyType

from harness.export.checkpoints import ModelFiles
from harness.export.deployments import Deployment
from harness.export.launch import Launch, Site
from harness.export.server import Server

OUTTYPES = {None: "auto", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
QUANTISED = {"int8": "Q8_0", "int4": "Q4_K_S"}


class LlamaCpp(Server):
    name = "llama.cpp"
    version = "commit 001648d"
    program = ("llama-server",)
    port = 8080
    methods = MappingProxyType({"draft": "draft-simple", "ngram": "ngram-simple", "eagle3": "draft-eagle3"})
    quantises = True

    def serve(self, cell: Deployment, site: Site) -> Launch:
        launch = Launch([[*site.program]])
        launch.add("--model", _target_file(launch, cell, site))
        if site.context:  # Its slots share it.
            launch.add("--ctx-size", site.context * cell.facts.batch_size)
        if cell.is_capped or cell.facts.batch_size > 1:  # Plain decoding needs slots, but no cap.
            launch.add("--parallel", cell.facts.batch_size)
        return launch

    def speculate(self, launch: Launch, cell: Deployment, site: Site) -> None:
        launch.add("--spec-type", self.methods[cell.strategy])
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
        launch.add("--spec-draft-model", site.drafter_gguf or _drafter_file(launch, cell, site))
        launch.add("--spec-draft-p-min", 0)  # Above 0, it cuts a chain short where the drafter is unsure.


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


def _target_file(launch: Launch, cell: Deployment, site: Site) -> str:
    return site.target_gguf or _convert(launch, cell.target, site, cell.target.stem())


def _drafter_file(launch: Launch, cell: Deployment, site: Site) -> str:
    target, drafter = cell.target, cell.drafter
    if drafter.path == target.path and not target.revision:
        file = _target_file(launch, cell, site)
    elif cell.strategy == "draft":
        file = _convert(launch, drafter, site, f"{drafter.stem()}-draft")
    else:
        beside = "--target-model-dir", _folder(launch, target, site, target.stem())
        file = _convert(launch, drafter, site, f"{drafter.stem(target.weights)}-{cell.strategy}", *beside)
    if kind := QUANTISED.get(cell.option("quantize")):
        small = str(site.folder / f"{Path(file).stem}-{kind}.gguf")
        program = str(Path(site.program[0]).with_name("llama-quantize"))
        launch.notes.append(f"{kind} rounds differently from our quantisation, so acceptance will differ.")
        return launch.prepare(small, program, file, small, kind)
    return file
