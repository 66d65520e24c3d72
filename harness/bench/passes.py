"""The target's pass against node count and context length, and a plain step against the bandwidth limit."""

from functools import partial

import pandas as pd
import torch

from harness.bench.bandwidth import read_time
from harness.bench.findings import Findings, milliseconds
from harness.bench.models import BenchModel, Options
from harness.engine import Engine
from harness.engine.attention import chain_layout
from harness.errors import UserError
from harness.timing import stopwatch

NODES = (1, 2, 3, 5, 8, 16, 32)
SHORT = 128
CONTEXTS = {"cpu": (SHORT, 1024), "cuda": (SHORT, 1024, 4096)}
STEP, LIMIT = "baseline", "read bandwidth"


def passes(model: BenchModel, options: Options) -> Findings:
    target, (_, read) = model.load(options), model.weight_bytes()
    contexts = [each for each in CONTEXTS[target.device.type] if each + max(NODES) <= target.context_limit]
    if not contexts:
        raise UserError(f"{model.name} has too short a context for this section. Leave it out of --sections.")
    cache = target.new_cache(1, max(contexts) + max(NODES), max(NODES))
    for keys, values in cache.layers.values():  # Untouched zeros would all be one page, always in the cache.
        keys.normal_(), values.normal_()
    slot, watches = torch.zeros(1, dtype=torch.long, device=target.device), {}
    for context in contexts:
        for nodes in NODES:
            tokens = torch.arange(nodes, device=target.device)[None]
            layout = chain_layout(slot, slot + context, nodes, context)
            work = partial(target.score, tokens, layout, cache, final=int(nodes == 1))  # as in a round
            watches[_name(context, nodes)] = stopwatch(work, target.device)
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


def _name(context: int, nodes: int) -> str:
    return f"context {context}, nodes {nodes}"
