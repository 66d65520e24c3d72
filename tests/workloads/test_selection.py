from collections import Counter

import pytest

from harness.errors import UserError
from harness.workloads import Conversation, DatasetConfig
from harness.workloads.selection import is_spec_bench, sample_evenly, select

UNEVEN = [
    Conversation(f"{category}{number}", category, ("q",))
    for category, size in {"a": 30, "b": 10, "c": 2}.items()
    for number in range(size)
]


@pytest.mark.parametrize(
    ("limit", "counts"), [(2, [1, 1]), (6, [2, 2, 2]), (11, [2, 4, 5]), (99, [2, 10, 30])]
)
def test_a_sample_is_as_even_as_the_categories_allow(limit, counts):
    assert sorted(Counter(each.category for each in sample_evenly(UNEVEN, limit, 0)).values()) == counts


def test_a_sample_depends_on_the_seed_and_not_on_row_order():
    sample = set(sample_evenly(UNEVEN, 9, 0))
    assert sample == set(sample_evenly(UNEVEN[::-1], 9, 0))
    assert sample != set(sample_evenly(UNEVEN, 9, 1))
    assert sample < set(sample_evenly(UNEVEN, 12, 0))


def test_a_limit_below_the_number_of_categories_favours_none():
    assert {sample_evenly(UNEVEN, 1, seed)[0].category for seed in range(20)} == {"a", "b", "c"}


@pytest.mark.parametrize(
    ("categories", "expected"),
    [
        ({81: "writing", 111: "math", 161: "translation"}, True),
        ({1: "writing", 2: "math_reasoning"}, True),
        ({1: "writing", 2: "math", 3: "translation", 4: "qa"}, False),
        (dict.fromkeys(range(100), "writing"), False),
        ({81: "writing", 82: "legal"}, False),
    ],
)
def test_spec_bench_is_told_from_a_file_that_shares_its_category_names(categories, expected):
    assert (
        is_spec_bench([Conversation(str(id_), name, ("q",)) for id_, name in categories.items()]) is expected
    )


def test_an_unknown_category_is_reported():
    notes = []
    assert select(UNEVEN, DatasetConfig(categories=("c", "z")), 0, notes) == UNEVEN[-2:]
    assert "['z']" in notes[0]
    with pytest.raises(UserError, match=r"from \['a', 'b', 'c'\]"):
        select(UNEVEN, DatasetConfig(categories=("z",)), 0, [])


@pytest.mark.parametrize("seed", range(3))
def test_a_streamed_sample_is_the_sample_of_the_whole(seed):
    rows = [Conversation(str(n), "abc"[min(n % 50, 2)], ("q",)) for n in range(2000)]
    assert select(iter(rows), DatasetConfig(limit=20), seed, []) == sample_evenly(rows, 20, seed)
