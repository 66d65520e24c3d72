"""Replayed rounds are a real run's, and the search finds what an enumeration does."""

import itertools
import random

import numpy as np
import pytest

from harness.engine import Sampling, load_model, shapes
from harness.errors import UserError
from harness.plan.costs import Cost, Costs
from harness.plan.predict import Predictor
from harness.plan.ranks import RankedTurn
from harness.plan.record import record
from harness.plan.replay import Replay
from harness.plan.search import search
from strategies.eagle3 import Eagle3
from tests.tiny import CONFORMANCE, TARGET, decode

DEPTH = 4


def random_tree(rng):
    tree = {(rng.choice([0, 0, 0, 1]),)}
    for _ in range(rng.randrange(40)):
        parent = rng.choice([(), *sorted(path for path in tree if len(path) < DEPTH)])
        tree.add((*parent, rng.choice([0, 0, 0, 1, 1, 2, 5])))
    return sorted(tree)


def replay_of(target, drafter, slots=4, **options):
    return Replay(record(target, drafter, decode(target, **options), DEPTH, slots))


def assert_replays(replay, target, drafter, trees, **options):
    accepted = set()
    for tree, length in zip(trees, replay.accepted_lengths(trees), strict=True):
        real = [
            [each.request.prompt_id, 0, number, record.accepted, record.emitted]
            for each in decode(target, drafter, shapes.paths(paths=tree), batch_size=6, **options)
            for number, record in enumerate(each.rounds)
        ]
        assert replay.rounds(tree).to_numpy().tolist() == real
        assert length == pytest.approx(sum(row[-1] for row in real) / len(real))
        accepted |= {row[-2] for row in real}
    assert {0, 1, 2} <= accepted


@pytest.mark.parametrize("strategy", ["draft", "ngram", "medusa", "eagle3"])
def test_random_trees_replay_round_for_round(target, drafters, strategy):
    rng = random.Random(strategy)
    trees = [shapes.chain(DEPTH).paths, *(random_tree(rng) for _ in range(6))]
    assert_replays(
        replay_of(target, drafters[strategy], tokens=40), target, drafters[strategy], trees, tokens=40
    )


@pytest.mark.parametrize("strategy", ["eagle", "mtp", "dflash", "dspark"])
def test_a_tree_replays_from_the_ranks_of_its_own_depth(target, drafters, strategy):
    drafter = drafters[strategy]
    replay = Replay(record(target, drafter, decode(target, tokens=24), 3, 4))
    assert_replays(replay, target, drafter, [shapes.chain(3).paths, shapes.sparse(3, 9).paths], tokens=24)


def test_outputs_that_end_at_different_lengths_replay(target):
    first, *_ = outputs = [each.output_ids for each in decode(target)]
    stopping = load_model(TARGET, dtype="float32")
    stopping.eos_ids = frozenset([first[0], outputs[1][9]])
    lengths = {len(each.output_ids) for each in decode(stopping)}
    assert 1 in lengths and len(lengths) > 2
    drafter = Eagle3(stopping, str(CONFORMANCE / "eagle3"))
    assert_replays(replay_of(stopping, drafter), stopping, drafter, [shapes.kary(DEPTH, 2).paths])


def test_sampling_replays_exactly_under_the_match_rule(target, drafters):
    options = {"sampling": Sampling(temperature=0.5, seed=3), "verify": "match"}
    replay = replay_of(target, drafters["draft"], **options)
    assert_replays(replay, target, drafters["draft"], [shapes.kary(3, 3).paths], **options)


def test_a_prompt_of_several_chunks_replays(target, drafters, monkeypatch):
    monkeypatch.setattr("harness.engine.round.PREFILL_CHUNK", {"cpu": 7, "cuda": 7})
    monkeypatch.setattr("harness.engine.model.SCORING_CHUNK", 5)
    replay = replay_of(target, drafters["eagle3"])
    assert_replays(replay, target, drafters["eagle3"], [shapes.sparse(4, 6).paths])


def turn_of(ranks, offered=9):
    ranks = np.array(ranks, np.int32)
    return RankedTurn("a", 0, 10, [0] * (len(ranks) + 1), ranks, np.broadcast_to(offered, ranks.shape))


BY_HAND = turn_of([[0, 1], [1, -1], [-1, -1], [2, 0], [0, 0], [0, -1]])


def test_rounds_worked_by_hand():
    replay = Replay([BY_HAND])
    assert replay.rounds([(0,), (0, 0)])[["accepted", "emitted"]].to_numpy().tolist() == [
        [1, 2],
        [0, 1],
        [0, 1],
        [2, 2],
    ]
    assert replay.joint([(0,), (0, 0)]) == [1 / 3, 0]
    assert replay.accepted_lengths([[(0,), (0, 1), (2,), (2, 0)], [(7,)]]).tolist() == [3, 1]
    with pytest.raises(UserError, match="recorded to depth 2"):
        replay.rounds([(0,), (0, 0), (0, 0, 0)])


def test_the_search_comes_within_one_percent_of_an_enumeration():
    rng = np.random.default_rng(0)
    ranks = np.stack([rng.choice(4, 3000, p=p) for p in ([0.4, 0.3, 0.2, 0.1], [0.7, 0.2, 0.05, 0.05])], 1)
    ranks[-1, 1] = -1
    replay = Replay([turn_of(ranks)])
    found = {(len(tree[-1]), len(tree)): tree for tree in search(replay, 2, 5)}
    assert sorted(found) == [(1, n) for n in range(1, 6)] + [(2, n) for n in range(2, 6)]
    nodes = [path for depth in (1, 2) for path in itertools.product(range(4), repeat=depth)]
    for size in (3, 4, 5):
        trees = [t for t in itertools.combinations(nodes, size) if all(p[:1] in t for p in t)]
        ours = replay.accepted_lengths([found[1, size], found[2, size]]).max()
        assert ours >= 0.99 * replay.accepted_lengths(trees).max()
        assert ours > replay.accepted_lengths([shapes.chain(2).paths])[0]


def test_a_prediction_worked_by_hand():
    rows = [("verify", size, 0, 0, nodes, 10 + size * nodes) for size in (1, 2) for nodes in (0, 2)]
    costs = Costs([Cost(*row) for row in [*rows, ("d", 1, 0, 2, 2, 3), ("d", 2, 0, 2, 2, 4)]])
    offered = [[9, 9], [9, 9], [0, 0], [9, 9], [9, 9], [9, 9]]
    predict = Predictor([turn_of(BY_HAND.ranks, offered)], costs, "d")
    chain = ((0,), (0, 0))
    assert [each.speedup for each in predict(chain, [1, 2, 4], False)] == [15 / 15, 15 / 18, None]
    # One round in four has nothing to verify, and so one pair of rounds in sixteen.
    assert [each.speedup for each in predict(chain, [1, 2], True)] == [15 / 14.5, 15 / 17.75]
    assert predict((*chain[:1], (1,), chain[1]), [1], False)[0].speedup is None
