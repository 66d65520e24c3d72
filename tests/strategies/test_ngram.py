import random

import numpy as np
import pytest

from harness.config import Component
from harness.engine import shapes
from harness.errors import UserError
from harness.experiment.plugins import unset_keys
from strategies.ngram import NGram
from strategies.ngram_index import BUCKETS, NOTHING, NGramIndex
from tests.tiny import PROMPTS, decode


def write(index, start, tokens, slot=0):
    index.write(*map(np.array, ([slot], [start], [len(tokens)], [tokens])))


def search(index, context, min_match, max_match, most=16, slot=0):
    context = np.array([[[*[NOTHING] * max_match, *context][-max_match:]]])
    scores, tokens = (each[0, 0] for each in index.continuations(np.array([slot]), context, min_match, most))
    return {token: score for token, score in zip(tokens, scores, strict=True) if score > -np.inf}


def continuations(text, context, min_match=1, max_match=3):
    index = NGramIndex(1, 64, 128)
    write(index, 0, [*map(ord, text)])
    found = search(index, map(ord, context), min_match, max_match)
    assert list(found.values()) == sorted(set(found.values()), reverse=True)
    return "".join(map(chr, found))


def test_longest_match_first_then_commonest_then_latest():
    assert continuations("abc1 bc2 bc2 bc3 c4 c5", "abc") == "12354"


def test_a_match_claims_its_share_of_what_is_left():
    index = NGramIndex(1, 16, 8)
    write(index, 0, [1, 2, 3, 2, 4, 2, 4, 1, 2])
    assert np.exp([*search(index, [1, 2], 1, 2).values()]) == pytest.approx([2 / 3, 1 / 3 * 1 / 2 * 2 / 3])


def test_match_lengths_are_bounded():
    assert continuations("abc1 bc2 bc2 c4", "abc", max_match=2) == "214"
    assert continuations("abc1 bc2 bc2 c4", "abc", min_match=3) == "1"
    assert continuations("abc", "x") == ""


@pytest.mark.parametrize(("min_match", "max_match"), [(1, 1), (1, 6), (3, 4)])
def test_lookups_between_tokens_equal_a_search_of_the_text(min_match, max_match):
    """Two of the tokens share a bucket, and the texts are cut back now and then."""
    chance, index, texts = random.Random(0), NGramIndex(2, 1024, BUCKETS + 2), [[], []]
    words = [0, 1, 2, BUCKETS + 1]
    for step in range(400):
        slot = chance.randrange(2)
        text, added = texts[slot], chance.choices(words, [8, 4, 1, 2], k=chance.randint(1, 3))
        start = len(text) if step % 25 else chance.choice([0, len(text) // 2])
        text[start:] = added
        write(index, start, added, slot)
        assert index.endings(np.array([slot]), 4).tolist() == [[*[NOTHING] * 4, *text][-4:]]
        context, ranked = [*text[-8:], *chance.choices(words, k=chance.randint(0, 2))], []
        for size in range(max_match, min_match - 1, -1):
            latest = [text[at] for at in range(size, len(text)) if text[at - size : at] == context[-size:]][
                ::-1
            ]
            ranked += sorted(latest, key=latest.count, reverse=True)
        most = chance.randint(1, 4)
        assert (
            list(search(index, context, min_match, max_match, most, slot)) == [*dict.fromkeys(ranked)][:most]
        )


@pytest.mark.parametrize(("start", "tokens"), [(3, [1, 1]), (0, [8])])
def test_a_text_that_does_not_fit_the_index_is_refused(start, tokens):
    with pytest.raises(IndexError):
        write(NGramIndex(1, 4, 8), start, tokens)


def test_without_a_match_nothing_is_proposed(target):
    (done,) = decode(target, NGram(target, 30, 30), prompts=PROMPTS[:1], tokens=6)
    assert {(record.drafted, record.depth, record.emitted) for record in done.rounds} == {(0, 0, 1)}


def test_several_continuations_make_a_tree(target):
    rounds = [
        record
        for done in decode(target, NGram(target), shapes.kary(2, 3), tokens=40)
        for record in done.rounds
    ]
    assert max(record.drafted for record in rounds) > 3
    assert any(record.path[:1] == (1,) for record in rounds)


def test_an_empty_range_is_refused(target):
    with pytest.raises(UserError, match="min_match <= max_match"):
        NGram(target, 4, 2)


def test_an_endless_match_is_refused_with_or_without_a_target(target):
    with pytest.raises(UserError, match="max_match <= 128"):
        NGram(target, max_match=10**9)
    with pytest.raises(UserError, match=r"strategy\.max_match=1000000000 is not valid.*128"):
        unset_keys(Component("ngram", "strategies.ngram.NGram", {"max_match": 10**9}), "strategy")
