"""The formats of a target's weights, side by side: how fast each runs, and how far it is from the model."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn

from harness.bench import llama_bench
from harness.bench.findings import Findings, milliseconds
from harness.bench.models import DRAFT_LENGTH, FULL, BenchModel, Options
from harness.bench.passes import SHORT, filled_cache, pass_watch
from harness.engine import Engine, Model, Request
from harness.engine.linear import is_plain_linear
from harness.engine.loading import adopt, choose_device, read_model
from harness.workloads import DatasetConfig, Prompter, load_workload
from spec_kernels import Backend
from spec_kernels.quantised import SCHEMES, fits, quantise

PROMPT_SCALE = 16  # a prompt's tokens, over those that are decoded
WEIGHTS_ALONE = "int4 weights alone"

Watches = dict[str, Callable[[], float]]


def speed(model: BenchModel, options: Options) -> Findings:
    """llama-bench's two tests, which are a text from an empty context and a prompt; and a five-token pass."""
    targets = {name: model.load(options, **keys) for name, keys in options.formats.items()}
    prompt = min(PROMPT_SCALE * options.tokens, targets[FULL].context_limit - 1)
    notes = [f"The prompt has {prompt} tokens.", *(note for each in targets.values() for note in each.notes)]
    decoding: Watches = {}
    prefill: Watches = {}
    for name, target in targets.items():
        engine = Engine(target, max_length=prompt + 1)
        engine.warm_up(Request("0", [0], 2, ignore_eos=True))
        decoding[name] = partial(_seconds, engine, Request("0", [0], options.tokens, ignore_eos=True))
        ids = [token % target.vocab_size for token in range(prompt)]
        prefill[name] = partial(_seconds, engine, Request("0", ids, 1))
    peers = {name: f"llama.cpp, {name}" for name, _ in zip((FULL, *SCHEMES), options.gguf, strict=False)}
    for peer, file in zip(peers.values(), options.gguf, strict=True):
        decoding[peer] = partial(llama_bench.seconds, options.llama_bench, file, 0, options.tokens, notes)
        prefill[peer] = partial(llama_bench.seconds, options.llama_bench, file, prompt, 0, notes)
    rates = {
        "decoding, tokens/s": 1e3 * options.tokens / milliseconds(decoding, options.repeats),
        "prefill, tokens/s": 1e3 * prompt / milliseconds(prefill, min(options.repeats, 2)),
    }
    ratios = {
        f"{name} over {rival}: {unit}": table[name] / table[rival]
        for unit, table in rates.items()
        for name in targets
        if (rival := peers.get(name if name in SCHEMES else FULL))
    }
    for name, target in targets.items():
        cache = filled_cache(target, context := min(SHORT, prompt - 5), 5)
        watches = {str(nodes): pass_watch(target, cache, context, nodes) for nodes in (1, 5)}
        times = milliseconds(watches, 3 * options.repeats)
        ratios[f"{name}: five-token pass over one-token pass"] = times["5"] / times["1"]
    return Findings(rates, ratios, notes if peers else [*notes, "Give --llama-bench to time llama.cpp too."])


def fidelity(model: BenchModel, options: Options) -> Findings:
    """Each format reads the full model's greedy answers. A sample is all of them, so it has no range."""
    target = model.load(options)
    texts = _answers(target, 3 * options.prompts, 2 * options.tokens)
    expected = _log_probabilities(target, texts)
    del target
    loaders = {name: partial(model.load, options, **keys) for name, keys in options.formats.items() if keys}
    rows = {
        name: compare(_log_probabilities(load(), texts), expected)
        for name, load in (loaders | {WEIGHTS_ALONE: partial(_weights_alone, model, options)}).items()
    }
    samples = {unit: row.to_frame().T for unit, row in pd.DataFrame(rows).iterrows()}
    lengths = samples["tokens/round"]
    ratios = {f"int4 over {WEIGHTS_ALONE}, tokens/round": lengths["int4"] / lengths[WEIGHTS_ALONE]}
    note = f"{sum(map(len, expected))} tokens of {len(texts)} answers. Rounds draft {DRAFT_LENGTH} tokens."
    return Findings({str(unit): table for unit, table in samples.items()}, ratios, [note])


def compare(found: Sequence[Tensor], expected: Sequence[Tensor]) -> dict[str, float]:
    """Log probabilities [tokens, V] of each answer. The rounds are those of `found` as a greedy drafter."""
    divergence, hits, rounds = 0.0, 0, 0
    for ours, full in zip(found, expected, strict=True):
        divergence += float((full.exp() * (full - ours)).masked_fill(full.isneginf(), 0).sum())
        same, room = (ours.argmax(1) == full.argmax(1)).tolist(), 0
        hits += sum(same)
        for hit in same:
            if not room:
                rounds, room = rounds + 1, DRAFT_LENGTH + 1
            room = room - 1 if hit else 0
    tokens = sum(map(len, expected))
    return {
        "KL divergence, nats": divergence / tokens,
        "% with the same best token": 100 * hits / tokens,
        "tokens/round": tokens / rounds,
    }


def _seconds(engine: Engine, request: Request) -> float:
    began = time.perf_counter()
    list(engine.generate([request]))
    return time.perf_counter() - began


def _answers(target: Model, count: int, tokens: int) -> list[tuple[list[int], int]]:
    """Each prompt with its answer, and where that starts."""
    config = DatasetConfig(limit=count, turns=1)
    prompter = Prompter(target.tokenizer, config)
    conversations = load_workload(config).conversations
    requests = [Request(each.prompt_id, prompter.encode(each), tokens) for each in conversations]
    longest = max(len(request.prompt_ids) for request in requests)
    engine = Engine(target, max_length=longest + tokens, batch_size=len(requests), graphs=False)
    return [([*c.request.prompt_ids, *c.output_ids], c.prompt_tokens) for c in engine.generate(requests)]


def _log_probabilities(target: Model, texts: Sequence[tuple[list[int], int]]) -> list[Tensor]:
    return [torch.cat(list(target.logits(*text))).log_softmax(1).cpu() for text in texts]


def _weights_alone(model: BenchModel, options: Options) -> Model:
    """int4's weights in 16-bit layers, which shows what the kernels' rounding of their inputs costs."""
    device = choose_device(options.device)
    module, tokenizer, _ = read_model(model.path, None, device)
    layers: list[Any] = [layer for layer in module.modules() if is_plain_linear(layer)]
    for layer in (each for each in layers if fits(each.in_features)):
        weight = quantise(layer.weight.detach().to(device), "int4").weight().bfloat16()
        layer.weight = nn.Parameter(weight, requires_grad=False)
    return adopt(module, tokenizer, None, device, Backend(options.backend, device), model.path)
