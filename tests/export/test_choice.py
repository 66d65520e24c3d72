"""Which cell and tree are exported."""

import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pandas as pd
import pytest

import harness
from harness.analysis.plan import PlannedDrafter
from harness.export import __main__ as command
from tests.analysis import synthetic


def speculation(words):
    if "--speculative-config" not in words:
        return None
    config = json.loads(words[-1])
    return config["method"], config["num_speculative_tokens"]


@pytest.fixture
def plan(monkeypatch):
    """Gives the run a plan. A row is (drafter, batch size, depth, nodes, predicted, cell)."""

    def plan(*rows, own_costs=False):
        def load(folder):
            results = harness.load(folder)
            table = pd.DataFrame(
                rows, columns=["drafter", "batch_size", "depth", "nodes", "predicted", "cell"]
            )
            drafters = {
                "ours": PlannedDrafter("eagle3", results.summary["drafter"].dropna().iloc[0], {}),
                "another": PlannedDrafter("ngram", None, {}),
            }
            stored = SimpleNamespace(drafters=drafters, own_costs=own_costs)
            planned = SimpleNamespace(
                candidates=table.assign(exact=table["drafter"] == "ours"), stored=stored
            )
            return SimpleNamespace(summary=results.summary, manifests=results.manifests, plan=planned)

        monkeypatch.setattr(command, "load", load)

    return plan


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
    assert large == ["vllm", "serve", "org/target", "--max-num-seqs", "8"]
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


@pytest.mark.parametrize(
    ("ran", "unrun", "depth", "label"),
    [
        (1.5, 1.8, 4, "predicted 1.80x"),
        (1.9, 1.8, 2, "measured 1.50x"),  # the plan itself prefers the chain that ran
        (1.2, 1.4, 2, "measured 1.50x"),
        (1.5, math.nan, 2, "measured 1.50x"),
    ],
)
def test_a_predicted_chain_must_beat_both_figures_of_a_measured_one(
    run, export, plan, ran, unrun, depth, label
):
    run.fixed("eagle3-tree", 2).chain("eagle3-k2", 1.5, 2)
    plan(
        ("ours", 1, 3, 5, 2.1, "eagle3-tree"),
        ("ours", 1, 2, 2, ran, "eagle3-k2"),
        ("ours", 1, 4, 4, unrun, None),
        ("ours", 8, 5, 5, 9.0, None),
        ("another", 1, 6, 6, 9.0, None),
    )
    [words], comments = export("vllm")
    assert speculation(words) == ("eagle3", depth)
    assert label in comments


def test_a_drafter_that_never_ran_is_offered_before_plain_decoding(run, export, plan):
    run.chain("eagle3-k2", 0.8, 2)
    plan(("ours", 1, 2, 2, 1.4, "eagle3-k2"), ("another", 1, 3, 3, 1.2, None))
    [words], comments = export("vllm")
    assert speculation(words) == ("ngram", 3)
    assert "predicted 1.20x" in comments and "estimated acceptance" in comments


@pytest.mark.parametrize(("measured", "predicted", "expected"), [(0.8, 2.7, ("eagle3", 2)), (1.5, 0.9, None)])
def test_a_users_costs_outrank_this_devices_timings(run, export, plan, measured, predicted, expected):
    run.chain("eagle3-k2", measured, 2)
    plan(("ours", 1, 2, 2, predicted, "eagle3-k2"), own_costs=True)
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
