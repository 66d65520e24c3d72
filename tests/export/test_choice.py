"""Which cell and tree are exported."""

import json
from dataclasses import replace

import pytest

from tests.analysis import synthetic

CAPS = {"--max-num-seqs", "--max-running-requests", "--parallel"}

PLAIN = ["vllm", "serve", "org/target", "--dtype", "float32", "--port", "8000"]


def speculation(words):
    if "--speculative-config" not in words:
        return None
    config = json.loads(words[-1])
    return config["method"], config["num_speculative_tokens"]


def ranges(words):
    return json.loads(words[-1])["num_speculative_tokens_per_batch_size"]


def test_lossy_and_faulty_cells_never_win_but_may_be_named(run, export):
    run.chain("medusa", 4, 4, verify="typical", lossless="lossy").chain("draft", 3, 3, lossless="fault")
    run.chain("eagle3", 2, 2).chain("ngram", 1.5, 5)
    assert speculation(export("vllm")[0][0]) == ("eagle3", 2)
    assert "medusa is lossy" in export("vllm", "--cell", "medusa")[1]
    assert "was faulty" in export("vllm", "--cell", "draft")[1]


def test_it_falls_to_the_best_that_the_server_can_run(run, export):
    run.chain("medusa", 3, 4).chain("draft", 2, 3).chain("ngram", 1.5, 5)
    [words], comments = export("sglang")
    assert "STANDALONE" in words
    assert "Passed over medusa (3.00x): SGLang has no medusa strategy" in comments


def test_each_setting_gets_a_command_and_plain_decoding_may_win(run, export):
    run.chain("eagle3-b1", 2, 3).chain("eagle3-b8", 0.8, 3, batch_size=8)
    (small, large), comments = export("vllm")
    assert speculation(small) == ("eagle3", 3)
    assert large == PLAIN
    assert "Plain decoding wins. The nearest is eagle3-b8 (0.80x)" in comments
    assert "Plain decoding is faster" in export("vllm", "--cell", "eagle3-b8")[1]
    assert export("vllm", "--cell", "baseline-b8")[0] == [large]


def test_a_tree_gives_way_to_the_best_chain_of_its_own_drafter(run, export):
    run.dynamic("eagle3-tree", 3).chain("eagle3-k2", 1.5, 2).chain("eagle3-k3", 1.8, 3)
    run.chain("eagle3-other", 2, 4, drafter="org/other").chain("eagle3-b8", 2.5, 6, batch_size=8)
    [words], comments = export("vllm", "--cell", "eagle3-tree")
    assert speculation(words) == ("eagle3", 3)
    assert "cannot express eagle3-tree (3.00x)" in comments
    assert speculation(export("vllm")[0][0]) == ("eagle3", 4)


def test_plain_decoding_beats_a_slow_chain(run, export):
    run.dynamic("eagle3-tree", 1.5).chain("eagle3-k2", 0.9, 2)
    [words], comments = export("vllm")
    assert speculation(words) is None
    assert "Plain decoding wins among the setups that vLLM can run" in comments


def test_with_nothing_to_go_by_the_nearest_tree_is_labelled(run, export):
    run.fixed("eagle3", 2)
    [words], comments = export("vllm")
    assert speculation(words) == ("eagle3", 3)
    assert "neither measured nor predicted" in comments
    [words], comments = export("sglang")
    assert words[-6:][1::2] == ["3", "2", "6"]
    assert "neither measured nor predicted" in comments


def test_a_chain_is_known_by_its_shape(run, export):
    run.chain("eagle3-paths", 2, 3, tree="paths")
    run.add("eagle3-dynamic", 1.5, tree="dynamic", draft_length=4, nodes=2, tree_width=1)
    for cell, depth in (("eagle3-paths", 3), ("eagle3-dynamic", 2)):
        [words], comments = export("vllm", "--cell", cell)
        assert speculation(words) == ("eagle3", depth)
        assert "cannot express" not in comments


def test_prefill_decides_between_two_cells(run, export):
    run.chain("draft", 2, 3, prefill_s=3).chain("eagle3", 1.25, 3)
    [words], comments = export("vllm")
    assert speculation(words) == ("eagle3", 3) and "measured 1.25x with prefill" in comments
    assert "Plain decoding is faster" in export("vllm", "--cell", "draft")[1]


@pytest.mark.parametrize(
    ("noise", "ngram", "expected"),
    [(0, 1.06, ("eagle3", 2)), (0.6, 1.06, ("ngram", 1)), (0.6, 0.5, None)],
)
def test_a_lead_within_noise_gives_way_to_the_simpler_setup(run, export, noise, ngram, expected):
    run.prompts = 24
    run.chain("eagle3", 1.1, 2, noise=noise).chain("ngram", ngram, 1)
    [words], comments = export("vllm")
    assert speculation(words) == expected
    assert ("eagle3 (1.10x) is ahead, but not clearly" in comments) == bool(noise)


@pytest.mark.parametrize(("speedup", "expected"), [(1.04, None), (1.5, ("ngram", 2))])
def test_without_an_interval_a_lead_must_pass_five_percent(run, export, speedup, expected):
    run.prompts = 1
    run.chain("ngram", speedup, 2)
    assert speculation(export("vllm")[0][0]) == expected


@pytest.mark.parametrize("server", ["vllm", "sglang", "llama.cpp"])
def test_plain_decoding_is_not_capped_at_one_request(run, export, server):
    run.chain("ngram", 0.5, 2)
    [words], _ = export(server)
    assert not CAPS & set(words)
    [words], comments = export(server, "--cell", "ngram")
    assert CAPS & set(words) and "capped at 1" in comments


@pytest.mark.parametrize(
    ("ran", "depth", "label"), [(True, 2, "measured 1.50x"), (False, 4, "predicted 1.80x")]
)
def test_a_trees_drafter_gets_a_predicted_chain_only_if_none_ran(run, export, ran, depth, label):
    run.fixed("eagle3-tree", 2)
    if ran:
        run.chain("eagle3-k2", 1.5, 2)
    run.plan(("ours", 1, 3, 5, 2.1, "eagle3-tree"), ("ours", 1, 4, 4, 1.8, None))
    [words], comments = export("vllm")
    assert speculation(words) == ("eagle3", depth)
    assert label in comments


@pytest.mark.parametrize(("favourite", "offered"), [(1.3, True), (0.8, False)])
def test_a_drafter_that_never_ran_is_offered_only_if_the_favourite_paid(run, export, favourite, offered):
    run.chain("medusa", favourite, 2).plan(("heads", 1, 2, 2, 1.4, "medusa"), ("another", 1, 3, 3, 1.2, None))
    [words], comments = export("llama.cpp")
    assert ("ngram-simple" in words) == offered
    assert ("predicted 1.20x" in comments and "estimated acceptance" in comments) == offered


def test_a_plan_becomes_one_drafter_with_a_length_for_each_range(run, export):
    run.chain("eagle3-b1", 2, 4).chain("ngram-b1", 1.2, 2)
    run.chain("eagle3-b4", 1.3, 2, batch_size=4).chain("ngram-b4", 1.5, 1, batch_size=4)
    run.plan(
        *[("ours", 1, 4, 4, 2, "eagle3-b1"), ("another", 1, 2, 2, 1.2, "ngram-b1")],
        *[("ours", 4, 2, 2, 1.3, "eagle3-b4"), ("another", 4, 1, 1, 1.5, "ngram-b4")],
        *[("ours", 8, 2, 2, 1.2, None), ("ours", 16, 1, 1, 1.02, None), ("ours", 64, 1, 1, 0.7, None)],
    )
    [words], comments = export("vllm")
    assert speculation(words) == ("eagle3", 4) and "--max-num-seqs" not in words
    assert ranges(words) == [[1, 1, 4], [2, 8, 2], [9, 64, 0]]
    assert "predicted 1.20x at batch size 8" in comments
    assert "ngram-b4 (1.50x) is faster here, but one server loads one drafter" in comments
    assert len(export("sglang")[0]) == 2


def test_a_prediction_does_not_stand_in_for_a_lead_within_noise(run, export):
    run.prompts = 24
    run.chain("eagle3", 1.1, 2, noise=0.6)
    run.plan(("ours", 1, 2, 2, 1.4, "eagle3"), ("another", 1, 3, 3, 1.3, None))
    [words], comments = export("vllm")
    assert speculation(words) is None and "eagle3 (1.10x) is ahead, but not clearly" in comments


def test_the_chosen_drafter_drafts_wherever_it_clearly_pays(run, export):
    """EAGLE-3 has the greater product by a lead within noise, and does not pay at batch size 4."""
    run.prompts = 24
    run.chain("eagle3-b1", 2.3, 4, noise=0.9).chain("ngram-b1", 2, 2)
    run.chain("eagle3-b4", 0.8, 2, batch_size=4).chain("ngram-b4", 1.1, 1, batch_size=4)
    run.plan(
        *[("ours", 1, 4, 4, 2.3, "eagle3-b1"), ("another", 1, 2, 2, 2, "ngram-b1")],
        *[("ours", 4, 2, 2, 0.8, "eagle3-b4"), ("another", 4, 1, 1, 1.1, "ngram-b4")],
    )
    [words], _ = export("vllm")
    assert speculation(words) == ("ngram", 2) and ranges(words) == [[1, 1, 2], [2, 4, 1], [5, 5, 0]]


def test_one_drafters_noise_does_not_hide_anothers_clear_gain(run, export):
    run.prompts = 24
    run.chain("eagle3", 1.1, 2, noise=0.6).chain("ngram", 1.06, 1)
    run.plan(("ours", 1, 2, 2, 1.1, "eagle3"), ("another", 1, 1, 1, 1, "ngram"), ("ours", 4, 1, 1, 0.8, None))
    assert ranges(export("vllm")[0][0]) == [[1, 1, 1], [2, 4, 0]]


def test_drafting_stops_beyond_the_largest_planned_batch(run, export):
    run.chain("ngram", 2, 3, batch_size=4)
    run.plan(("another", 4, 3, 3, 2, "ngram"), ("another", 16, 3, 3, 1.5, None), batch_size=4)
    [words], comments = export("vllm")
    assert ranges(words) == [[1, 16, 3], [17, 17, 0]] and "stops above batch size 16" in comments


def test_a_plan_in_which_nothing_pays_is_one_plain_command(run, export):
    run.chain("ngram", 0.9, 3).plan(("another", 1, 3, 3, 1.1, "ngram"), ("another", 4, 1, 1, 0.8, None))
    assert export("vllm")[0] == [PLAIN]


def test_medusa_goes_to_vllm_only_by_name_and_with_a_warning(run, export):
    run.dynamic("medusa-tree", 3).chain("medusa", 2, 3).chain("ngram", 1.5, 2)
    [words], comments = export("vllm")
    assert speculation(words) == ("ngram", 2) and "vLLM 0.35 has no Medusa" in comments
    for cell in ("medusa", "medusa-tree"):
        [words], comments = export("vllm", "--cell", cell)
        assert speculation(words) == ("medusa", 3) and "Warning: vLLM 0.35 has no Medusa" in comments


@pytest.mark.parametrize(("measured", "predicted", "expected"), [(0.8, 2.7, ("eagle3", 2)), (1.5, 0.9, None)])
def test_a_users_costs_outrank_this_devices_timings(run, export, measured, predicted, expected):
    run.chain("eagle3-k2", measured, 2)
    run.plan(("ours", 1, 2, 2, predicted, "eagle3-k2"), own_costs=True)
    [words], comments = export("vllm")
    assert speculation(words) == expected
    assert "costs that you gave" in comments


def test_mistakes(run, refusal):
    assert "is not a run" in refusal("vllm")
    run.add("eagle3", status="skipped", reason="No drafter.")
    assert "baseline, eagle3" in refusal("vllm", "--cell", "eagle")
    assert "No drafter." in refusal("vllm", "--cell", "eagle3")
    (run.folder / "cells/eagle3/config.yaml").write_text("[")
    assert "Restore the file" in refusal("vllm")


def test_each_runner_is_its_own_setting(run, export):
    run.chain("ngram", 2, 3)
    run.add("ngram-hf", 1.5, runner="transformers", baseline="baseline-hf", verify=None, draft_length=2)
    commands, comments = export("vllm")
    assert [speculation(words) for words in commands] == [("ngram", 3), ("ngram", 2)]
    assert "with runner=transformers" in comments


def test_a_run_without_times_has_no_best_cell_but_one_may_be_named(run, export, refusal):
    def untimed(tokens):
        request, rounds = synthetic.plain("0", tokens)
        request = replace(request, prefill_s=None, decode_s=None, share_s=None)
        return [(request, [replace(row, seconds=None) for row in rounds])]

    for cell in ("baseline", "ngram"):
        synthetic.store(run.folder, cell, untimed(4), runner="replay", dtype=None, device=None)
    assert "No cell of this run has been timed" in refusal("vllm")
    [words], comments = export("vllm", "--cell", "ngram")
    assert speculation(words) == ("ngram", 4) and "speed-up is unknown" in comments
    for server in ("vllm", "sglang", "llama.cpp"):
        [words], comments = export(server, "--cell", "ngram")
        assert not CAPS & set(words) and "capped" not in comments
