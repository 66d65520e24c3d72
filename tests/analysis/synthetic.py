"""Stored runs made without a model: exact ones for arithmetic, random ones for pictures and statistics."""

import itertools
import zlib
from dataclasses import fields, replace

import numpy as np
import yaml

from harness.analysis.store import (
    CellFacts,
    CellRecord,
    PairRow,
    RequestRow,
    RoundRow,
    Timing,
    update_manifest,
    write_cell,
)

CATEGORIES = ("chat", "code", "maths", "summary", "extraction", "translation")
WORDS = [
    "The",
    " quick",
    " test",
    " of",
    " a",
    " tree",
    " keeps",
    " every",
    " token",
    ",",
    " and",
    " more",
    ".\n",
]
# Chance that a first guess is right, and the cost of one level of drafting in target passes.
STRATEGIES = {"draft": (0.7, 0.35), "ngram": (0.25, 0.002), "medusa": (0.45, 0.02), "eagle3": (0.62, 0.06)}


def turn(
    prompt_id, steps, *, seconds=1.0, live=1, prefill_s=0.5, category="chat", ids=None, variance=0.0, **key
):
    """A request and its rounds. A step is (depth, accepted, emitted), and optionally the nodes drafted."""
    key = {"prompt_id": prompt_id, **key}
    rounds, emitted = [], 0
    for index, (depth, accepted, count, *nodes) in enumerate(steps):
        rounds.append(
            RoundRow(
                **key,
                round=index,
                drafted=nodes[0] if nodes else depth,
                depth=depth,
                accepted=accepted,
                emitted=count,
                context=6 + emitted,
                path=[0] * accepted,
                seconds=seconds,
                live=live,
            )
        )
        emitted += count
    request = RequestRow(
        **key,
        category=category,
        prompt_tokens=5,
        output_ids=ids or list(range(emitted + 1)),
        finish_reason="length",
        prefill_s=prefill_s,
        decode_s=seconds * len(steps),
        share_s=seconds * len(steps) / live,
        shared_variance=variance,
        output_text=f"answer {prompt_id}",
    )
    return request, rounds


def plain(prompt_id, tokens, **options):
    return turn(prompt_id, [(0, 0, 1)] * tokens, **options)


def untimed(turns):
    """As a runner that takes no times stores them."""
    return [
        (
            replace(request, prefill_s=None, decode_s=None, share_s=None),
            [replace(r, seconds=None) for r in rounds],
        )
        for request, rounds in turns
    ]


def counted(turns):
    """As a runner that sees no rounds, but counts them, stores them."""
    sums = [
        {name: sum(getattr(r, name) for r in rounds) for name in ("drafted", "accepted")}
        for _, rounds in turns
    ]
    return [(replace(t[0], rounds=len(t[1]), **own), []) for t, own in zip(turns, sums, strict=True)]


def sliced(turn, began, seconds):
    """A turn with a slice for each of `seconds`."""
    total, slices = sum(seconds), {"slice_began": list(began), "slice_s": list(seconds)}
    return replace(turn[0], share_s=total, slice_rounds=[1] * len(seconds), **slices), turn[1]


def pair(request):
    kept = ["category", *(field.name for field in fields(Timing))]
    return PairRow(**{name: getattr(request, name) for name in kept}, tokens=len(request.output_ids) - 1)


def store(folder, cell, turns=(), paired=(), divergences=(), config=None, **facts):
    strategy = facts.pop("strategy", cell.split("-")[0])
    defaults = {
        "model": "tiny",
        "dataset": "builtin",
        "dataset_hash": "abc",
        "dtype": "float32",
        "device": "cpu",
    }
    defaults |= {"baseline": "baseline", "verify": "greedy"}
    if strategy != "baseline":
        defaults |= {"tree": "chain", "draft_length": 4, "nodes": 4}
    if turns:
        defaults["lossless"] = "exact"
    record = CellRecord(
        CellFacts(cell=cell, strategy=strategy, **defaults | facts),
        config=yaml.safe_dump(config or {}),
        requests=[request for request, _ in turns],
        rounds=[row for _, rounds in turns for row in rounds],
        pairs=[pair(request) for request, _ in paired],
        divergences=divergences,
    )
    write_cell(folder, record)
    return folder


def shape(tree, depth):
    width = {"chain": 1, "kary": 2}.get(tree, 3)
    paths = [p for d in range(1, depth + 1) for p in itertools.product(range(width), repeat=d)]
    if tree not in ("chain", "kary"):
        paths = sorted(paths, key=lambda p: len(p) + 1.6 * sum(p))[
            : {"sparse": 3, "paths": 2}.get(tree, 4) * depth
        ]
    return sorted(paths)


def decode(rng, prompt, paths, chance, seconds, categories, tokens):
    """One random request against a fixed tree."""
    category = categories[prompt % len(categories)]
    chance *= 0.8 + 0.07 * (prompt * 7 % 6)
    key, start = {"prompt_id": str(prompt)}, 20 + 37 * (prompt % 11)
    depth, known, rounds, emitted = max(map(len, paths), default=0), set(paths), [], 0
    while emitted < tokens:
        path = ()
        while (step := (*path, int(rng.geometric(chance)) - 1)) in known:
            path = step
        count = min(len(path) + 1, tokens - emitted)
        path = path[:count]
        rounds.append(
            RoundRow(
                **key,
                round=len(rounds),
                drafted=len(paths),
                depth=depth,
                accepted=len(path),
                emitted=count,
                context=start + emitted,
                path=path,
                rejected=7 if len(path) < depth else None,
                rejected_text=" guess" if len(path) < depth else None,
                seconds=seconds * rng.lognormal(0, 0.05),
            )
        )
        emitted += count
    pieces = [WORDS[(prompt + index) % len(WORDS)] for index in range(tokens + 1)]
    total = sum(row.seconds for row in rounds)
    request = RequestRow(
        **key,
        category=category,
        prompt_tokens=start,
        output_ids=list(range(tokens + 1)),
        finish_reason="length",
        prefill_s=start * 1e-3,
        decode_s=total,
        share_s=total,
        prompt_text=f"A question of {category}." if prompt < 2 else None,
        output_text="".join(pieces),
        output_pieces=pieces,
    )
    return request, rounds


def sweep(
    folder, strategies=("ngram", "eagle3"), trees=("chain",), depths=(4,), *, prompts=12, tokens=40,
    categories=CATEGORIES, quality=1.0, suffix="", **facts,
):  # fmt: skip
    """A plausible sweep. `quality` scales every drafter's chance of being right."""
    hardware = {"cpu": "Synthetic CPU", "threads": 2}
    update_manifest(folder, {"commit": "0" * 40, "hardware": hardware, "packages": {"torch": "2.13.0"}})

    def run(name, paths=(), chance=0.5, seconds=0.03):
        rng = np.random.default_rng([facts.get("seed", 0), zlib.crc32(name.encode())])
        return [decode(rng, prompt, paths, chance, seconds, categories, tokens) for prompt in range(prompts)]

    facts["baseline"] = baseline = f"baseline{suffix}"
    phases = {"verify_s": 0.01, "cache_s": 0.005, "host_s": 0.02}
    store(folder, baseline, run(baseline), strategy="baseline", draft_s=0.0, target_s=1.0, **phases, **facts)
    for strategy, tree, depth in itertools.product(strategies, trees, depths):
        name, paths = f"{strategy}-{tree}-k{depth}{suffix}", shape(tree, depth)
        chance, cost = STRATEGIES.get(strategy, (0.5, 0.1))
        times = {"draft_s": cost * depth, "target_s": 1 + 0.02 * len(paths), **phases}
        turns = run(name, paths, chance * quality, 0.03 * sum(times.values()) / 1.035)
        described = {"tree": tree, "draft_length": depth, "nodes": len(paths)}
        described["tree_paths"] = None if tree == "dynamic" else paths
        store(folder, name, turns, run(f"pairs {name}"), **described, **times, **facts)
    return folder


def large_sweep(folder, **options):
    return sweep(folder, STRATEGIES, ("chain", "kary", "sparse", "paths", "dynamic"), (2, 4, 6), **options)
