"""The target's pass against node count and context length, a plain step, and a prompt."""

from collections.abc import Callable
from functools import partial
from itertools import product

import pandas as pd
import torch

from harness.bench.bandwidth import read_time
from harness.bench.findings import Findings, milliseconds
from harness.bench.models import BenchModel, Options
from harness.engine import Engine, Model, Request
from harness.engine.attention import chain_layout
from harness.engine.cache import KVCache
from harness.errors import UserError
from harness.timing import stopwatch

NODES = (1, 2, 3, 5, 8, 16, 32)
SHORT = 128
CONTEXTS = {"cpu": (SHORT, 1024), "cuda": (SHORT, 1024, 4096)}
LONG_PROMPT = {"cpu": 2000, "cuda": 20000}
STEP, LIMIT = "baseline", "read bandwidth"


def passes(model: BenchModel, options: Options) -> Findings:
    target, (_, read) = model.load(options), model.weight_bytes()
    contexts = [each for each in CONTEXTS[target.device.type] if each + max(NODES) <= target.context_limit]
    if not contexts:
        raise UserError(f"{model.name} has too short a context for this section. Leave it out of --sections.")
    cache = filled_cache(target, max(contexts), max(NODES))
    watches = {_name(*size): pass_watch(target, cache, *size) for size in product(contexts, NODES)}
    slot = torch.zeros(1, dtype=torch.long, device=target.device)
    engine = Engine(target, max_length=SHORT + 2)
    engine.place(slot + SHORT, slot, live=False)
    # By the host's clock on any device: a round replays its own graph, and waits to read back its tokens.
    watches[STEP] = stopwatch(partial(engine.advance, [0], SHORT), torch.device("cpu"))
    times = milliseconds(watches | {LIMIT: read_time(target.device, read)}, options.repeats)
    rates: pd.DataFrame = read / 1e6 / times[[STEP, LIMIT]]
    ratios = {
        "baseline, % of the bandwidth limit for 16-bit weights": 100 * rates[STEP] / rates[LIMIT],
        "baseline's step over a one-token pass": times[STEP] / times[_name(SHORT, 1)],
        "five-token pass over one-token pass": times[_name(SHORT, 5)] / times[_name(SHORT, 1)],
    }
    notes = [*target.notes, *target.backend.notes, *engine.notes]
    return Findings({"ms": times.drop(columns=LIMIT), "GB/s": rates}, ratios, notes)


def prefill(model: BenchModel, options: Options) -> Findings:
    """The time to the first token, for a prompt and for one ten times as long."""
    target = model.load(options)
    short = min(LONG_PROMPT[target.device.type], target.context_limit - 1) // 10
    engine, watches = Engine(target, max_length=10 * short + 1, graphs=False), {}
    for length in (short, 10 * short):
        request = Request("prefill", [token % target.vocab_size for token in range(length)], 1)
        work = torch.inference_mode()(partial(engine.prefill, 0, request, 0))
        watches[f"{length} tokens"] = stopwatch(work, torch.device("cpu"))  # It reads its token back.
    times = milliseconds(watches, options.repeats)
    first, second = watches
    ratios = {f"prefill of {second} over {first}, ms": times[second] / times[first]}
    return Findings({"ms": times}, ratios, [*target.notes, *target.backend.notes])


def filled_cache(target: Model, context: int, nodes: int) -> KVCache:
    cache = target.new_cache(1, context + nodes, nodes)
    for keys, values in cache.layers.values():  # Untouched zeros would all be one page, always in the cache.
        keys.normal_(), values.normal_()
    return cache


def pass_watch(target: Model, cache: KVCache, context: int, nodes: int) -> Callable[[], float]:
    tokens = torch.arange(nodes, device=target.device)[None]
    slot = tokens.new_zeros(1)
    layout = chain_layout(slot, slot + context, nodes, context)
    work = partial(target.score, tokens, layout, cache, final=int(nodes == 1))  # as in a round
    return stopwatch(work, target.device)


def _name(context: int, nodes: int) -> str:
    return f"context {context}, nodes {nodes}"
