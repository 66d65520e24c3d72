"""The benchmark's sections, and the models that each runs on."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import torch

from harness.bench import decoding, formats, memory, synthetic
from harness.bench.findings import Findings
from harness.bench.kernels import kernels
from harness.bench.models import BenchModel, Options
from harness.bench.passes import passes, prefill
from harness.bench.suffix import suffix
from harness.experiment import provenance

SECTIONS: dict[str, Callable[[BenchModel, Options], Findings]] = {
    "decode": decoding.decode,
    "trees": decoding.trees,
    "drafters": decoding.drafters,
    "passes": passes,
    "prefill": prefill,
    "quantised": decoding.quantised,
    "formats": formats.speed,
    "fidelity": formats.fidelity,
    "kernels": kernels,
    "memory": memory.memory,
    "growth": memory.growth,
    "order": decoding.order,
    "suffix": suffix,
}
TEXT_ONLY = BenchModel("synthetic text")


def pieces(
    sections: Collection[str], models: Sequence[BenchModel], options: Options
) -> dict[str, Callable[[], Any]]:
    """Fixed costs are fairly judged on the last, largest model. The engine's show most on the cheapest."""
    first, draft = models[0], models[0].drafters.get("draft")
    chosen = {
        "kernels": [first if first.shape else BenchModel.named(synthetic.LLAMA_8B)],
        "drafters": [first],
        "prefill": [first],
        **dict.fromkeys(("quantised", "formats", "fidelity", "memory"), models[-1:]),
        "growth": [BenchModel(f"{first.name}'s draft model", draft) if draft else first],
        "order": [first],
        "suffix": [TEXT_ONLY],
    }
    return {
        f"{section}: {model.name}": partial(measure, section, model, options)
        for section in SECTIONS
        for model in chosen.get(section, models)
        if section in sections
    }


def measure(section: str, model: BenchModel, options: Options) -> dict[str, Any]:
    found = SECTIONS[section](model if section == "kernels" else model.on_disk(), options).record()
    if model.shape:
        found["notes"].append("It has random weights: its figures are costs, and say nothing of acceptance.")
    settings = {key: value for key, value in asdict(options).items() if key not in ("llama_bench", "gguf")}
    facts = settings | provenance.packages() | {"commit": provenance.commit() or "unknown"}
    return {"section": section, "model": model.name, "facts": facts, **found}


def hardware(device: str) -> str:
    if device != "cpu":
        return torch.cuda.get_device_name(device)
    return "{cpu} ({cpu_capability}), {threads} threads".format(**provenance.hardware())
