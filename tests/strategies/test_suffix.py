"""Suffix decoding against upstream's traces, and against its definition written out with plain counts."""

import json
import random
import weakref
from collections import Counter, defaultdict
from dataclasses import replace

import numpy as np
import pytest

from harness.engine import Engine, Request, shapes
from harness.engine.round import PREFILL_CHUNK
from harness.engine.tree import ABSENT
from strategies.suffix import Suffix
from strategies.suffix.index import SuffixIndex
from strategies.suffix.stencil import stencil
from strategies.suffix.trie import search
from tests.engine.test_graphs import ON_GPU, models, record  # noqa: F401
from tests.tiny import CONFORMANCE, PROMPTS, decode, outputs, traces

EXPECTED = json.loads((CONFORMANCE / "expected_block.json").read_text())
F32 = np.float32


@pytest.mark.parametrize("method", ["suffix_local7", "suffix_global7"])
def test_rounds_are_upstreams(target, method):
    drafter = Suffix(target, **EXPECTED["methods"][method]["upstream_args"])
    engine = Engine(target, drafter, shapes.chain(7), max_length=160)
    engine.warm_up(Request("warm-up", PROMPTS[0], 16))  # which must leave nothing behind
    done = engine.generate(Request(str(index), prompt, 72) for index, prompt in enumerate(PROMPTS))
    for completion, expected in zip(done, EXPECTED["prompts"], strict=True):
        wanted = list(zip(expected["proposed"][method], expected["accepted"][method], strict=True))
        assert [(each.drafted, each.accepted) for each in completion.rounds[: len(wanted)]] == wanted


class Counts:
    """The definition: every string's count, and its followers in upstream's order."""

    def __init__(self, depth):
        self.depth, self.counts, self.followers = depth, Counter(), defaultdict(list)

    def change(self, string, step):
        self.counts[string] += step
        order, count = self.followers[string[:-1]], self.counts[string]
        place = order.index(string) if string in order else len(order)
        order[place : place + 1] = []
        counts = [self.counts[other] for other in order]
        if step > 0 and count > 1 and place and counts[place - 1] <= count:
            place = counts.index(counts[place - 1])
        order[(place := max(place, sum(n > count for n in counts))) : place] = [string] * (count > 0)

    def append(self, text):
        for size in range(1, min(self.depth, len(text)) + 1):
            self.change(tuple(text[-size:]), 1)

    def remove(self, text):
        for start in range(len(text)):
            for end in range(start + 1, min(start + self.depth, len(text)) + 1):
                self.change(tuple(text[start:end]), -1)

    def draft(self, text, shape, factor, offset, least):
        """The best draft's score, and its nodes as token paths."""
        best = F32(0), []
        for size in range(1, min(self.depth, len(text))):
            match, taken, score = tuple(text[-size:]), [], F32(0)
            offers = self.children(match, (), F32(1), shape)
            while offers and len(taken) < min(shape.nodes, int(factor * size + offset + 1e-6)):
                chance, string, ranks = max(offers, key=lambda offer: offer[0])
                if chance < F32(least):
                    break
                offers.remove((chance, string, ranks))
                offers += self.children(string, ranks, chance, shape)
                taken, score = [*taken, string[size:]], score + chance
            best = (score, taken) if score >= best[0] else best
        return best

    def children(self, string, ranks, chance, shape):
        return [
            (chance * (F32(self.counts[child]) / F32(self.counts[string])), child, (*ranks, rank))
            for rank, child in enumerate(self.followers[string])
            if (
                (*ranks, rank) in shape.paths
                if shape.paths
                else len(ranks) < shape.depth and rank < shape.width
            )
        ]


def drafted(index, text, shape, *limits):
    size = shape.nodes + 1
    tokens, parents, confidence = np.full(size, ABSENT), np.zeros(size, int), np.zeros(size, F32)
    asked = np.array(text), stencil(shape), np.array(limits, F32)
    score = search(index.nodes, index.buckets, index.depth, *asked, tokens, parents, confidence, 0.0)
    paths = [()]
    for token, parent in zip(tokens[1:], parents[1:], strict=True):
        paths += [(*paths[parent], token)] * int(token != ABSENT)
    return score, paths[1:]


@pytest.mark.parametrize("seed", range(8))
def test_drafts_follow_the_definition_while_texts_grow_side_by_side_and_leave(seed):
    chance = random.Random(seed)
    depth, vocabulary = chance.choice([2, 4, 7]), [1, 2, 3, 6][seed % 4]
    index, counts, texts = SuffixIndex(depth, 4000, most_texts=5), Counts(depth), []
    trees = [shapes.dynamic(3, 6, 2), shapes.paths(paths=[[0], [2], [0, 1], [2, 0], [2, 0, 0]])]
    for _ in range(400):
        if not texts or chance.random() < 0.08:
            index.begin(len(texts))
            counts.remove(texts[-5] if len(texts) >= 5 else [])
            texts.append([])
        key = chance.choice(range(len(texts))[-3:])
        for token in chance.choices(range(vocabulary), k=chance.randint(1, 3)):
            texts[key].append(token)
            counts.append(texts[key])
        index.extend(key, np.array(texts[key]))
        asked = [0, *chance.choice([text for text in texts if text])]
        limits = chance.choice([(1, 0, 0.1), (0.5, 2, 0.0), (4, -3, 0.3)])
        assert drafted(index, asked, shapes.chain(5), *limits) == counts.draft(
            asked, shapes.chain(5), *limits
        )
        for shape in trees:  # Which of two equal nodes a tree takes is not defined, so nothing is left out.
            whole = shape if shape.paths else shapes.dynamic(2, 6, 2)
            assert drafted(index, asked, whole, 0, 9, 0.0)[0] == pytest.approx(
                counts.draft(asked, whole, 0, 9, 0.0)[0]
            )
    for key in range(5):
        index.begin(-1 - key)
    assert (index.used_bytes, index.buckets.any()) == (index.buckets.nbytes + 5 * 32, False)


def test_a_tree_takes_the_likeliest_nodes_first():
    index = SuffixIndex(8, 1000, most_texts=20)
    for key, text in enumerate([[1, 2, 3]] * 4 + [[1, 2, 4]] * 2 + [[1, 5, 6]] * 3 + [[1, 7]]):
        index.begin(key)
        index.extend(key, np.array(text))
    score, paths = drafted(index, [0, 1], shapes.dynamic(2, 8), 0, 5, 0.15)
    assert (score, paths) == (pytest.approx(1.8), [(2,), (2, 3), (5,), (5, 6), (2, 4)])
    assert drafted(index, [0, 1], shapes.dynamic(2, 8), 3, 0, 0.15)[1] == paths[:3]


def test_the_memory_limit_drops_the_oldest_outputs_and_says_so(target):
    index = SuffixIndex(24, 3000, most_texts=100)
    texts = np.random.default_rng(0).integers(50, size=(40, 80))
    for key, text in enumerate(texts):
        index.begin(key)
        index.extend(key, text)
    assert index.overflowed
    assert [drafted(index, text[:6], shapes.chain(5), 1, 0, 0.1)[0] == 5 for text in texts[[0, -1]]] == [0, 1]

    drafter = Suffix(target, max_tree_depth=128, max_memory_mib=1)
    engine = Engine(target, drafter, max_length=64)
    assert drafter.index.nodes.nbytes + drafter.index.buckets.nbytes <= 2**20
    drafter.index.begin("long")
    drafter.index.extend("long", np.zeros(300, int))
    list(engine.generate([Request("0", PROMPTS[0], 2)]))
    assert "max_memory_mib=1" in engine.notes[0]


def test_the_compiled_code_lets_go_of_an_index():
    index = SuffixIndex(4, 100)
    for key in range(2):
        index.begin(key)
        index.extend(key, np.arange(5))
    arrays = weakref.ref(index.nodes), weakref.ref(index.buckets)
    del index
    assert [array() for array in arrays] == [None, None]


def test_only_what_was_output_enters_the_global_index(target):
    """The second request's last round accepts tokens beyond its end, which no later one may be offered."""
    engine = Engine(target, Suffix(target, max_cached_requests=2), shapes.chain(7), max_length=96)
    whole, cut = engine.generate([Request("0", PROMPTS[0], 40), Request("1", PROMPTS[0], 20)])
    assert cut.rounds[-1].drafted > cut.rounds[-1].emitted
    engine.drafter.index.begin("one more, so that the first leaves")
    found = drafted(engine.drafter.index, [0, *whole.output_ids[:17]], shapes.chain(7), 1, 0, 0.1)[1]
    assert found[-1] == tuple(whole.output_ids[17:20])
    held = list(engine.drafter.index._texts.values())
    assert [text.length for text in held] == [len(cut.output_ids), 0]  # without the prompt


def test_a_running_request_drafts_from_another_that_is_ahead(target):
    def rounds(**keys):
        engine = Engine(target, Suffix(target, **keys), shapes.chain(7), batch_size=2, max_length=128)
        asked = [("ahead", PROMPTS[0], 64), ("delay", PROMPTS[1], 24), ("behind", PROMPTS[0], 16)]
        done = {each.request.prompt_id: each for each in engine.generate(Request(*each) for each in asked)}
        return list(done), len(done["behind"].rounds)

    order, shared = rounds()
    assert order == ["delay", "behind", "ahead"]
    assert shared <= 0.6 * rounds(max_cached_requests=0)[1]


def test_a_later_turn_drafts_as_if_its_whole_prompt_were_new(target, monkeypatch):
    monkeypatch.setitem(PREFILL_CHUNK, "cpu", 16)

    def follow_up(done):
        prompt = [*done.request.prompt_ids, *done.output_ids[:-3], *PROMPTS[0][2:]]
        return None if done.request.turn else replace(done.request, prompt_ids=prompt, turn=1)

    def engine():
        return Engine(target, Suffix(target), shapes.dynamic(4, 8), max_length=160)

    turns = list(engine().generate([Request("0", PROMPTS[0], 24)], follow_up))
    apart = list(engine().generate(each.request for each in turns))
    assert turns[1].reused_tokens > 0 == apart[1].reused_tokens
    assert traces(turns) == traces(apart)


@pytest.mark.parametrize("shape", [shapes.sparse(4, 8), shapes.adaptive(4, 0.6)])
def test_capturing_and_padding_a_batch_leave_nothing_in_the_index(models, shape):  # noqa: F811
    target, options = models[0], {"prompts": [PROMPTS[0], PROMPTS[1], PROMPTS[0]], "batch_size": 4}
    drafters = Suffix(target), Suffix(target)
    eager = decode(target, drafters[0], shape, tokens=12, graphs=False, **options)
    graphed = decode(target, drafters[1], shape, tokens=12, graphs=ON_GPU or record, **options)
    assert (outputs(graphed), traces(graphed)) == (outputs(eager), traces(eager))
    assert drafters[0].index.used_bytes == drafters[1].index.used_bytes
