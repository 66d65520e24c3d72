"""Each expected value is worked out from the rounds written above it."""

import math

import pytest
from pytest import approx

from harness.analysis import load
from harness.analysis.metrics import repetition
from tests.analysis.synthetic import plain, store, turn


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    store(folder, "baseline", [plain("007", 7), plain("b", 3)], draft_s=0.1, target_s=1)
    turns = [
        # (depth, accepted, emitted, nodes). The last round ends at EOS, after one accepted token.
        turn("007", [(3, 3, 4, 6), (3, 1, 2, 6), (3, 1, 1, 6)], seconds=1, prefill_s=1, category="code"),
        turn("b", [(0, 0, 1, 0), (1, 0, 1, 2), (3, 0, 1, 6)], seconds=2, prefill_s=2),
    ]
    phases = {"draft_s": 2, "target_s": 5, "verify_s": 0.5, "cache_s": 0.25, "host_s": 0.25}
    store(folder, "ngram", turns, [plain("007", 7, seconds=2), plain("b", 3, seconds=2)], **phases)
    store(folder, "draft", turns)
    store(folder, "medusa", status="skipped", reason="No heads.", dtype=None)
    store(folder, "eagle3", status="failed", reason="Out of memory.")
    return load(folder)


def row(results, cell):
    return results.summary.set_index("cell").loc[cell]


@pytest.mark.parametrize(
    ("column", "value"),
    [
        ("accepted_length", 10 / 6),
        ("acceptance_rate", (3 + 1 + 0 + 0) / (3 + 3 + 0 + 1)),
        ("tokens_per_s", 10 / 9),
        ("baseline_tokens_per_s", 10 / 20),
        ("speedup", 20 / 9),
        ("end_to_end_tokens_per_s", 12 / (9 + 3)),
        ("end_to_end_speedup", (20 + 1) / (9 + 3)),
        ("ttft_median_s", 1.5),
        ("ttft_p95_s", 1.95),
        ("tpot_median_s", (3 / 7 + 2) / 2),
        ("tpot_p95_s", 3 / 7 + 0.95 * (2 - 3 / 7)),
        ("round_s", 9 / 6),
        ("mean_live", 1),
        ("draft_share", 0.25),
        ("free_drafter_speedup", 20 / 9 / 0.75),
        ("timing_noise", 1.0),
        ("specbench_tokens_per_s", (8 / 4 + 4 / 8) / 2),
        ("specbench_speedup", (8 / 4 + 4 / 8) / (8 / 14.5 + 4 / 6.5)),
        ("specbench_accepted_length", 10 / 6),
        ("vllm_accepted_length", 1 + 5 / 5),
        ("vllm_acceptance_rate", 5 / 26),
    ],
)
def test_summary(results, column, value):
    assert row(results, "ngram")[column] == approx(value)


def test_without_interleaved_timings_the_baseline_cell_is_used(results):
    assert row(results, "draft")["speedup"] == approx(10 / 9)
    assert [row(results, cell)["interleaved"] for cell in ("draft", "ngram")] == [False, True]


def test_the_baseline_is_one_and_has_no_acceptance_rate(results):
    baseline = row(results, "baseline")
    assert list(baseline[["accepted_length", "speedup", "speedup_low", "speedup_high"]]) == [1, 1, 1, 1]
    assert baseline["free_drafter_speedup"] == 1  # building its root-only tree is not drafting
    assert math.isnan(baseline["acceptance_rate"])


def test_cells_that_did_not_run_keep_their_rows(results):
    assert list(row(results, "medusa")[["status", "reason"]]) == ["skipped", "No heads."]
    assert list(row(results, "eagle3")[["status", "reason"]]) == ["failed", "Out of memory."]
    assert row(results, "eagle3")[["speedup", "accepted_length", "tokens_per_s", "lossless"]].isna().all()


def test_ids_keep_their_types_and_interleaved_timings_stay_apart(results):
    requests = results.requests[results.requests["cell"] == "ngram"]
    assert list(requests["prompt_id"]) == ["007", "b"]
    assert list(requests["output_ids"]) == [list(range(8)), list(range(4))]
    assert (len(results.requests), len(results.pairs)) == (6, 2)


def test_by_depth_leaves_out_last_rounds(results):
    depths = results.depths[results.depths["cell"] == "ngram"]
    assert list(depths["reached"]) == [3, 2, 1]
    assert list(depths["conditional"]) == approx([2 / 3, 1 / 2, 1])
    assert list(depths["joint"]) == approx([2 / 4, 1 / 4, 1 / 4])
    assert list(depths["vllm_position_rate"]) == approx([3 / 5, 1 / 5, 1 / 5])


def test_by_category(results):
    table = results.categories[results.categories["cell"] == "ngram"].set_index("category")
    assert table["speedup"].to_dict() == approx({"chat": 6 / 6, "code": 14 / 3})
    assert table["acceptance_rate"].to_dict() == approx({"chat": 0, "code": 4 / 6})
    assert table["speedup_low"].isna().all()


def test_by_context(results):
    # The rounds start at contexts 6, 10, 12 and 6, 7, 8.
    table = results.contexts[results.contexts["cell"] == "ngram"]
    assert table[["context_from", "context_to", "rounds"]].to_numpy().tolist() == [[4, 7, 3], [8, 15, 3]]
    assert list(table["acceptance_rate"]) == approx([3 / 4, 1 / 3])


def test_by_node(results):
    nodes = results.nodes[results.nodes["cell"] == "ngram"]
    assert list(zip(nodes["path"], nodes["joint"], strict=True)) == [
        ([0], 0.5),
        ([0, 0], 0.25),
        ([0, 0, 0], 0.25),
    ]


def test_a_round_shared_by_a_batch_counts_once(tmp_path):
    # Two requests share three rounds of a second each; then a third runs one round alone.
    turns = [turn(name, [(2, 1, 2)] * 3, live=2) for name in "ab"] + [turn("c", [(2, 1, 2)])]
    cell = row(load(store(tmp_path, "ngram", turns, batch_size=2)), "ngram")
    assert list(cell[["tokens_per_s", "mean_live", "round_s"]]) == approx([14 / 4, 7 / 4, 1])


def test_every_turn_and_repeat_has_a_last_round_but_they_make_one_conversation(tmp_path):
    turns = [turn("a", [(2, 2, 3), (2, 0, 1)], turn=t, repeat=r) for t in (0, 1) for r in (0, 1)]
    cell = row(load(store(tmp_path, "ngram", turns, repeats=2)), "ngram")
    assert list(cell[["acceptance_rate", "conversations"]]) == [1, 1]
    assert math.isnan(cell["accepted_length_low"])


def test_always_wrong_is_zero_and_never_proposing_is_null(tmp_path):
    store(tmp_path, "draft", [turn(name, [(4, 0, 1)] * 5) for name in "ab"])
    results = load(store(tmp_path, "ngram", [plain(name, 5) for name in "ab"]))
    assert list(row(results, "draft")[["acceptance_rate", "accepted_length"]]) == [0, 1]
    assert math.isnan(row(results, "ngram")["acceptance_rate"])


def test_an_answer_of_one_token_has_no_round_and_spoils_nothing(tmp_path):
    turns = [plain("a", 0), turn("b", [(2, 1, 2)] * 2)]
    cell = row(load(store(tmp_path, "ngram", turns, [plain("a", 0), plain("b", 4)])), "ngram")
    assert list(cell[["speedup", "tpot_median_s", "accepted_length"]]) == [2, 0.5, 2]


def test_repetition():
    assert repetition([1, 2, 3, 4, 5]) == 0
    assert repetition([1, 2, 1, 2, 1, 2, 1, 2]) == approx(3 / 5)
    assert math.isnan(repetition([1, 1, 1]))
