from itertools import product

import pandas as pd
import pytest

from harness.analysis import figures, load, publish
from tests.analysis.synthetic import store, turn


def accepting(tokens):
    return [turn("a", [(4, tokens, tokens + 1)] * 3)]


def test_a_swept_option_is_a_column_with_a_figure(tmp_path):
    for least in (1, 2, 3):
        store(tmp_path, f"ngram-{least}", accepting(4 - least), options={"min_match": least, "max_match": 6})
    store(tmp_path, "eagle3", accepting(1))
    results = load(tmp_path)
    assert results.summary.groupby("strategy.min_match")["accepted_length"].max().to_dict() == {
        1: 4,
        2: 3,
        3: 2,
    }
    assert set(results.summary["strategy.max_match"].dropna()) == {6}
    drawn = dict(figures.draw(results))
    assert [name for name in drawn if "strategy." in name] == ["accepted_length_by_strategy.min_match"]
    (line,) = drawn["accepted_length_by_strategy.min_match"].axes[0].lines
    assert line.get_xydata().tolist() == [[1, 4], [2, 3], [3, 2]]


def test_an_unset_value_of_any_key_is_drawn_beside_the_others(tmp_path):
    for tokens, quantize in enumerate((None, "int4", "int8")):
        options = {"quantize": quantize} if quantize else {}
        config = {"model": {"quantize": quantize, "revision": None}}
        store(tmp_path, f"ngram-{quantize}", accepting(tokens), model_options=options, config=config)
    results = load(tmp_path)
    assert [column for column in results.summary if "." in column] == ["model.quantize"]
    (ax,) = dict(figures.draw(results))["accepted_length_by_model.quantize"].axes
    shown = zip((label.get_text() for label in ax.get_xticklabels()), ax.lines[0].get_ydata(), strict=True)
    assert dict(shown) == {"int4": 2, "int8": 3, "none": 1}


def test_a_key_with_values_of_several_types_is_still_stored(tmp_path):
    for index, value in enumerate((1, "auto", [1, 2], True)):
        store(tmp_path, f"mine-{index}", accepting(1), options={"size": value})
    publish(tmp_path, report=False)
    assert list(pd.read_parquet(tmp_path / "summary.parquet")["strategy.size"]) == [
        "1",
        "auto",
        "[1, 2]",
        "True",
    ]


@pytest.mark.parametrize(
    ("datasets", "settings"),
    [
        ([{"path": "d/chat.jsonl"}, {"path": "d/code.v2.csv.gz"}], ["dataset=chat", "dataset=code.v2"]),
        ([{"path": "a/test.jsonl"}, {"path": "b/test.jsonl"}], ["dataset=a/test", "dataset=b/test"]),
        ([{"path": "d/x.csv"}, {"path": "d/x.jsonl"}], ["dataset=x.csv", "dataset=x.jsonl"]),
        ([{"path": "a.jsonl", "name": "Law"}, {"path": "b.jsonl"}], ["dataset=Law", "dataset=b"]),
        ([{"path": "a.txt", "limit": n} for n in (4, 8)], ["dataset.limit=4", "dataset.limit=8"]),
        ([{"path": "edited.txt"}] * 2, ["prompts=0", "prompts=1"]),
    ],
)
def test_prompts_are_named_as_the_user_named_them(tmp_path, datasets, settings):
    for index, dataset in enumerate(datasets):
        facts = {"dataset": dataset.get("name", "file"), "dataset_hash": str(index)}
        store(tmp_path, f"ngram-{index}", accepting(1), config={"dataset": dataset}, **facts)
    assert list(load(tmp_path).summary["setting"]) == settings


def test_a_file_that_moved_is_the_same_dataset(tmp_path):
    for name in ("old", "new"):
        store(
            tmp_path / name,
            "ngram",
            accepting(1),
            dataset="file",
            config={"dataset": {"path": f"{name}.txt"}},
        )
    assert list(load(tmp_path / "old", tmp_path / "new").summary["setting"]) == ["", ""]


def test_a_key_of_the_target_does_not_hide_the_drafters_namesake(tmp_path):
    for target, draft in product((None, "int8"), ("int4", "int8")):
        facts = {"options": {"quantize": draft}, "model_options": {"quantize": target} if target else {}}
        store(
            tmp_path, f"draft-{target}-{draft}", accepting(1), config={"model": {"quantize": target}}, **facts
        )
    (legend,) = dict(figures.draw(load(tmp_path)))["accepted_length_by_model.quantize"].legends
    assert [text.get_text() for text in legend.texts] == [
        f"Draft model quantize=int{bits}" for bits in (4, 8)
    ]
