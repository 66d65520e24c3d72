import random

import pytest

from harness.config import Component
from harness.engine import shapes
from harness.errors import UserError
from harness.experiment.plugins import unset_keys
from strategies.ngram import NGram, NGramIndex
from tests.tiny import PROMPTS, decode


def continuations(text, context, min_match=1, max_match=3):
    index = NGramIndex(min_match, max_match)
    for letter in text:
        index.extend([ord(letter)])
    found = index.continuations(tuple(map(ord, context)))
    assert list(found.values()) == sorted(set(found.values()), reverse=True)
    return "".join(map(chr, found))


def test_longest_match_first_then_commonest_then_latest():
    assert continuations("abc1 bc2 bc2 bc3 c4 c5", "abc") == "12354"


def test_match_lengths_are_bounded():
    assert continuations("abc1 bc2 bc2 c4", "abc", max_match=2) == "214"
    assert continuations("abc1 bc2 bc2 c4", "abc", min_match=3) == "1"
    assert continuations("abc", "x") == ""


@pytest.mark.parametrize(("min_match", "max_match"), [(1, 1), (1, 6), (3, 4)])
def test_lookups_between_tokens_equal_a_search_of_the_text(min_match, max_match):
    chance, index, text = random.Random(0), NGramIndex(min_match, max_match), []
    for _ in range(150):
        added = chance.choices(range(4), [8, 4, 1, 1], k=chance.randint(1, 3))
        text += added
        index.extend(added)
        context, ranked = [*text[-8:], *chance.choices(range(4), k=chance.randint(0, 2))], []
        for size in range(max_match, min_match - 1, -1):
            latest = [text[at] for at in range(size, len(text)) if text[at - size : at] == context[-size:]][
                ::-1
            ]
            ranked += sorted(latest, key=latest.count, reverse=True)
        most = chance.randint(1, 4)
        assert list(index.continuations(tuple(context), most)) == list(dict.fromkeys(ranked))[:most]


def test_the_index_grows_by_each_token_once(target, monkeypatch):
    added, extend = [], NGramIndex.extend
    monkeypatch.setattr(
        NGramIndex, "extend", lambda self, tokens: (added.extend(tokens), extend(self, tokens))
    )
    (done,) = decode(target, NGram(target), shapes.chain(1), PROMPTS[:1], tokens=40, graphs=False)
    assert added[: done.length] == PROMPTS[0] + done.output_ids
    assert len(added) <= done.length + 1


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
