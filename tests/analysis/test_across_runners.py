import math
from dataclasses import replace

import pytest
from pytest import approx

from harness.analysis import load, publish
from harness.analysis.findings import warnings
from tests.analysis.synthetic import counted, plain, store, turn, untimed

GOOD, POOR = [(2, 2, 3)] * 2, [(2, 1, 2)] * 3


def add(folder, runner, steps=GOOD, view=list, seconds=1.0, names="abcdefgh", cell="draft", **facts):
    baseline = view([plain(name, 6, seconds=seconds) for name in names])
    facts |= {"runner": runner, "baseline": f"baseline-{runner}"}
    store(folder, f"baseline-{runner}", baseline, **facts)
    turns = view([turn(name, steps, seconds=seconds) for name in names])
    return store(folder, f"{cell}-{runner}", turns, baseline, **{"drafter": "small"} | facts)


def shortfalls(results):
    return [line for line in warnings(results) if "accepts less" in line]


def test_a_server_that_accepts_less_is_compared_and_named(tmp_path):
    add(tmp_path, "engine")
    add(tmp_path, "llama_cpp", POOR, counted, seconds=0.5)
    add(tmp_path, "vllm", GOOD, counted, seconds=0.25)
    results = publish(tmp_path)
    rows = results.runners.set_index("cell")
    assert set(rows["reference_runner"]) == {"engine"} and set(rows["same_output"]) == {1}
    assert rows["tokens_per_s_ratio"].to_dict() == approx(
        {"baseline-llama_cpp": 2, "draft-llama_cpp": 4 / 3, "baseline-vllm": 4, "draft-vllm": 4}
    )
    assert list(rows["accepted_length_ratio"]) == approx([math.nan, 2 / 3, math.nan, 1], nan_ok=True)
    (warning,) = shortfalls(results)
    assert "2.00 against 3.00 tokens a round" in warning and "llama_cpp is misconfigured" in warning
    assert "Across runners" in (tmp_path / "report.html").read_text()
    assert "| engine | 0.67 | 1.33 | 1.25 | 100% |" in (tmp_path / "tables" / "runners.md").read_text()


def test_one_prompt_shows_a_shortfall_only_on_the_same_tokens(tmp_path):
    def other_tokens(turns):
        return [(replace(request, output_ids=[9] * 7), rounds) for request, rounds in turns]

    add(tmp_path, "engine", names="a")
    add(tmp_path, "sglang", POOR, other_tokens, names="a")
    rows = load(add(tmp_path, "vllm", POOR, names="a")).runners.query("strategy == 'draft'")
    assert rows[["runner", "same_output", "accepts_less"]].values.tolist() == [
        ["sglang", 0, False],
        ["vllm", 1, True],
    ]


def test_a_servers_own_lookup_is_no_bug(tmp_path):
    add(tmp_path, "replay", view=untimed, cell="ngram", drafter=None)
    results = load(add(tmp_path, "vllm", POOR, cell="ngram", drafter=None))
    assert results.runners["tokens_per_s_ratio"].isna().all()
    assert "than on replay" in shortfalls(results)[0] and "its own way" in shortfalls(results)[0]


@pytest.mark.parametrize(
    ("facts", "cause"),
    [
        ({"tree": "adaptive", "tree_threshold": 0.5}, "another rule"),
        ({"options": {"quantize": "int4"}}, "quantises"),
        ({"model_options": {"quantize": "int8"}}, "quantises"),
    ],
)
def test_an_expected_difference_is_no_bug(tmp_path, facts, cause):
    add(tmp_path, "engine", **facts)
    (warning,) = shortfalls(load(add(tmp_path, "llama_cpp", POOR, **facts)))
    assert cause in warning and "bug" not in warning


@pytest.mark.parametrize(
    "other",
    [
        {"draft_length": 3},
        {"drafter": "other"},
        {"temperature": 1.0},
        {"dataset_hash": "other"},
        {"runner_options": {"answers": "recorded"}},
    ],
)
def test_other_settings_are_another_cell(tmp_path, other):
    add(tmp_path, "engine")
    assert load(add(tmp_path, "replay", POOR, **other)).runners.query("strategy == 'draft'").empty


def test_speed_is_not_compared_between_runs(tmp_path):
    rows = load(add(tmp_path / "a", "engine"), add(tmp_path / "b", "vllm")).runners
    assert rows["tokens_per_s_ratio"].isna().all() and rows["accepted_length_ratio"].max() == 1


def test_compare_takes_acceptance_and_speed(tmp_path):
    add(tmp_path, "engine")
    results = load(add(tmp_path, "vllm", POOR, seconds=0.5))
    metrics = "acceptance_rate", "accepted_length", "tokens_per_s", "end_to_end_tokens_per_s"
    found = [results.compare("draft-vllm", "draft-engine", metric).value for metric in metrics]
    assert found == approx([1 / 2, 2 / 3, 4 / 3, 2.5 / 2])
