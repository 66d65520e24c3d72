"""Peak memory, and growth with the job. A peak never falls, so each needs a process of its own."""

import resource
import sys
import time
from functools import partial
from pathlib import Path

import pandas as pd
import torch

from harness.bench import steps
from harness.bench.findings import Findings, milliseconds
from harness.bench.models import FULL, BenchModel, Options
from harness.engine import Engine, Model, Request
from harness.engine.linear import scheme_of
from spec_kernels.quantised import SCHEMES

PROMPT = list(range(64))
JOB = "job"


def memory(model: BenchModel, options: Options) -> Findings:
    found = {name: steps.call(partial(_sizes, model, options, name)) for name in (FULL, *SCHEMES)}
    peak, held = (pd.DataFrame({name: [each[i] / 1e9] for name, each in found.items()}) for i in range(2))
    ratios = {
        f"{name}: peak memory beyond imports, over weights and cache": peak[name] / held[name]
        for name in found
    }
    return Findings({"peak beyond imports, GB": peak, "weights and cache, GB": held}, ratios)


def _sizes(model: BenchModel, options: Options, name: str) -> tuple[int, int]:
    weights, read = model.weight_bytes()  # This also imports the model's own code.
    imports = peak_bytes(options.device)
    target = model.load(options, **options.formats[name])
    _round_seconds(target, 1, options.tokens)
    peak = peak_bytes(options.device) - imports
    if target.quantize:
        layers = [layer for layer in target.module.modules() if scheme_of(layer)]
        table = 2 * target.module.get_input_embeddings().weight.shape.numel()  # no longer tied to the head
        weights = table + read + sum(each.matrix.nbytes - 2 * each.weight.shape.numel() for each in layers)
    return peak, weights + target.cache_bytes(1, len(PROMPT) + options.tokens)


def growth(model: BenchModel, options: Options) -> Findings:
    run, tokens = partial(_round_seconds, model.load(options)), options.tokens
    run(1, tokens)
    before = peak_bytes(options.device)
    jobs = {JOB: (1, tokens), "ten times the prompts": (10, tokens), "ten times the output": (1, 10 * tokens)}
    times = milliseconds({name: partial(run, *job) for name, job in jobs.items()}, min(options.repeats, 3))
    ratios = {f"{name} over the job, ms/round": times[name] / times[JOB] for name in jobs if name != JOB}
    ratios["ten times either over the job, peak memory"] = pd.Series(peak_bytes(options.device) / before)
    return Findings({"ms/round": times}, ratios)


def peak_bytes(device: str) -> int:
    """On a CPU it counts the pages of mapped files too."""
    if device != "cpu":
        torch.cuda.init()
        return torch.cuda.max_memory_allocated(device)
    if sys.platform == "linux":  # Here, getrusage would report the parent's peak if that were larger.
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss


def _round_seconds(target: Model, prompts: int, tokens: int) -> float:
    """By the wall clock, so that record-keeping between rounds counts."""
    engine, request = (
        Engine(target, max_length=len(PROMPT) + tokens),
        Request("0", PROMPT, tokens, ignore_eos=True),
    )
    engine.warm_up(request)
    began = time.perf_counter()
    completions = list(engine.generate([request] * prompts))
    seconds = time.perf_counter() - began - sum(completion.prefill_s for completion in completions)
    return seconds / sum(len(completion.rounds) for completion in completions)
