"""What `strategy=suffix` costs once it has seen many outputs. No target runs: the answers are made up."""

import time
from collections import defaultdict
from functools import partial

import numpy as np
import pandas as pd
import torch

from harness.bench.findings import Findings
from harness.bench.models import BenchModel, Options
from harness.config import Component
from harness.config.composer import Composer
from harness.engine import Commit, Drafter, Shape, Tree, shapes
from harness.experiment import memory, plugins
from harness.timing import sample

INDEXED, PROMPT, ANSWER = 1_000_000, 1000, 500  # tokens
VOCABULARY, PHRASES, LONGEST_PHRASE = 128_256, 50_000, 12
TREES = {"chain of 7": shapes.chain(7), "dynamic 15, depth 7": shapes.dynamic(7, 15)}


class Phrases:
    """Text of stock phrases. Both they and their tokens are drawn by Zipf's law."""

    def __init__(self) -> None:
        self._chance = np.random.default_rng(0)
        sizes = self._chance.integers(1, LONGEST_PHRASE + 1, PHRASES)
        self._stock = np.split(self._zipf(VOCABULARY, sizes.sum()), sizes.cumsum()[:-1])

    def text(self, size: int) -> list[int]:
        return np.concatenate([self._stock[index] for index in self._zipf(PHRASES, size)])[:size].tolist()

    def _zipf(self, kinds: int, count: int) -> np.ndarray:
        return ((kinds + 1) ** self._chance.random(count)).astype(int) - 1


def suffix(_: BenchModel, options: Options) -> Findings:
    """A sample is the mean over the rounds of one request."""
    phrases, keys = Phrases(), dict(Composer([]).preset("strategy", "suffix"))
    drafter = plugins.resolve(Component("suffix", keys.pop("_target_")), "strategy")(None, **keys)
    drafter.allocate(1, 2 * (PROMPT + ANSWER))
    earlier = [phrases.text(ANSWER) for _ in range(INDEXED // ANSWER)]
    _decode(drafter, shapes.chain(1), [0], earlier[0])  # compiles
    drafter.clear_memory()
    meter = memory.Meter(torch.device("cpu"))
    with meter.building():
        for answer in earlier:
            _commit(drafter, [0, *answer], 0, 1, is_prompt=True)
            drafter.propose(_tree(shapes.chain(1), 1, answer[0]))
            _commit(drafter, [0, *answer], 1, ANSWER - 1)
            drafter.end_request(0, ANSWER + 1)
    answers = {
        "a new answer": lambda: phrases.text(ANSWER),
        "an answer seen before": lambda: earlier.pop(len(earlier) // 2),
        "one token repeated": lambda: [VOCABULARY - 1] * ANSWER,
    }

    def request(tree: str, kind: str, _repeat: int) -> dict[str, float]:
        return _decode(drafter, TREES[tree], phrases.text(PROMPT), answers[kind]())

    cases = {f"{tree}, {kind}": partial(request, tree, kind) for tree in TREES for kind in answers}
    taken = pd.concat({case: pd.DataFrame(rows) for case, rows in sample(cases, options.repeats).items()})
    samples = {str(unit): taken[unit].unstack(0)[list(cases)] for unit in taken}
    samples["MiB"] = pd.DataFrame({"the global index": [meter.held / 2**20]})
    slowest = samples["µs/draft"][samples["µs/draft"].median().idxmax()]
    return Findings(
        samples,
        {f"µs/draft with {INDEXED:,} tokens indexed, in the slowest case": slowest},
        ["The text is synthetic, and no target's pass empties the processor's caches between rounds."],
    )


def _decode(drafter: Drafter, shape: Shape, prompt: list[int], answer: list[int]) -> dict[str, float]:
    """Each round accepts the nodes that follow the answer."""
    text, length, rounds = [*prompt, *answer], len(prompt), defaultdict(list)
    prefill = _commit(drafter, text, 0, length, is_prompt=True)
    while length + shape.depth + 1 < len(text):
        tree, began = _tree(shape, length, text[length]), time.perf_counter()
        draft = drafter.propose(tree)
        rounds["µs/draft"].append(1e6 * (time.perf_counter() - began))
        edges = list(zip(draft.parents[0].tolist(), draft.tokens[0].tolist(), strict=True))
        node, count = 0, 1
        while (node, text[length + count]) in edges:
            node, count = edges.index((node, text[length + count])), count + 1
        rounds["µs/commit"].append(1e6 * _commit(drafter, text, length, count))
        rounds["nodes/round"].append(len(edges) - 1)
        length += count
    drafter.end_request(0, length + 1)
    means = {unit: float(np.mean(values)) for unit, values in rounds.items()}
    return means | {"µs/prompt token": 1e6 * prefill / len(prompt)}


def _tree(shape: Shape, length: int, root: int) -> Tree:
    slots, lengths, roots = torch.tensor([[0], [length], [root]])
    return Tree(shape, slots, lengths, roots, slots, length, VOCABULARY, None, eager=True)


def _commit(drafter: Drafter, text: list[int], start: int, count: int, is_prompt: bool = False) -> float:
    """Returns the drafter's seconds."""
    slots, starts, counts = torch.tensor([[0], [start], [count]])
    ids = torch.tensor([text[start : start + count + 1]])
    entries = None if is_prompt else torch.arange(count)[None]
    commit = Commit(slots, starts, counts, ids[:, :-1], ids[:, 1:], torch.zeros(1, count, 0), entries, start)
    began = time.perf_counter()
    drafter.observe(commit)
    return time.perf_counter() - began
