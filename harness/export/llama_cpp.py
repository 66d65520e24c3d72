"""llama.cpp, after `tools/server/README.md` and `docs/speculative.md`. It reads only GGUF files."""

import re
from pathlib import PurePath
from types import MappingProxyType

from harness.export.checkpoints import ModelFiles
from harness.export.deployments import Deployment
from harness.export.server import Launch, Server

OUTTYPES = {None: "auto", "float32": "f32", "float16": "f16", "bfloat16": "bf16"}
QUANTISED = {"int8": "Q8_0", "int4": "Q4_K_S"}


class LlamaCpp(Server):
    name = "llama.cpp"
    version = "commit 001648d"
    methods = MappingProxyType({"draft": "draft-simple", "ngram": "ngram-simple", "eagle3": "draft-eagle3"})
    quantises = True

    def launch(self, cell: Deployment) -> Launch:
        launch, outtype = Launch([["llama-server"]]), OUTTYPES.get(cell.dtype, "auto")
        folder, file = _convert(launch, cell.target, _stem(cell.target), outtype)
        launch.add("--model", file)
        if cell.is_capped or cell.facts.batch_size > 1:  # Plain decoding needs slots, but no cap.
            launch.add("--parallel", cell.facts.batch_size)
        if cell.is_plain:
            return launch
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
            return launch
        if cell.drafter.path != cell.target.path or cell.target.revision:
            extra = ["--target-model-dir", folder] if cell.strategy == "eagle3" else []
            _, file = _convert(
                launch, cell.drafter, f"{_stem(cell.drafter)}-{cell.strategy}", outtype, *extra
            )
        if kind := QUANTISED.get(cell.option("quantize")):
            whole, file = file, f"{file.removesuffix('.gguf')}-{kind}.gguf"
            launch.preparation.append(["llama-quantize", whole, file, kind])
            launch.notes.append(
                f"{kind} rounds differently from our quantisation, so acceptance will differ."
            )
        launch.add("--spec-draft-model", file)
        launch.add("--spec-draft-p-min", 0)  # Above 0, it cuts a chain short where the drafter is unsure.
        return launch


def _stem(checkpoint: ModelFiles) -> str:
    return re.sub(r"[^\w.-]+", "_", PurePath(checkpoint.path).name).lstrip("-.") or "model"


def _convert(launch: Launch, checkpoint: ModelFiles, stem: str, outtype: str, *extra: str) -> tuple[str, str]:
    """Add the commands that make a GGUF file. Returns the folder that they read, and the file."""
    folder = stem if checkpoint.on_hub else checkpoint.argument
    file = f"{stem}.gguf" if outtype == "auto" else f"{stem}-{outtype}.gguf"
    if checkpoint.on_hub:
        revision = ["--revision", checkpoint.revision] if checkpoint.revision else []
        launch.preparation.append(["hf", "download", checkpoint.path, *revision, "--local-dir", folder])
    launch.preparation.append(
        ["python", "convert_hf_to_gguf.py", folder, *extra, "--outtype", outtype, "--outfile", file]
    )
    return folder, file
