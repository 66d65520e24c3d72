"""The table over batch sizes, on stored runs whose times are known."""

import json

import pytest

import harness
from harness.analysis import plan_text, plots
from harness.analysis.stored_plan import PLAN_FILE, seal_of
from tests.export.conftest import Run


@pytest.fixture
def run(tmp_path):
    """A request has 5 tokens. Plain decoding takes 1 s for the first, and then 4 s."""
    made = Run(tmp_path)
    made.prefill_s = 1.0
    return made


def best(run):
    plan = harness.load(run.folder).plan
    return plan, {row.batch_size: row for row in plan.by_batch_size.itertuples()}


def test_figures_worked_by_hand(run):
    run.chain("eagle3-b1", 4, 3, prefill_s=0.5).chain("eagle3-b16", 1.1, 1, batch_size=16, prefill_s=0.5)
    rows = [
        ("ours", 1, 3, 3, 3.5, "eagle3-b1"),
        ("ours", 4, 2, 2, 2, None),
        ("ours", 16, 1, 1, 1.2, "eagle3-b16"),
    ]
    plan, at = best(run.plan(*rows, plain_ms={1: 1000, 4: 2000, 16: 16000}))
    # At batch size 4, decoding takes a request 2 s, or 1 s with the drafter, whose prefill takes 1.5 s.
    assert [(row.setup, row.measured) for row in at.values()] == [
        ("ours K=3", True),
        ("ours K=2", False),
        ("plain decoding", True),
    ]
    assert [row.end_to_end_speedup for row in at.values()] == pytest.approx([5 / 2.5, 3 / 2.5, 1])
    assert [row.end_to_end_tokens_per_s for row in at.values()] == pytest.approx([2, 2, 1])
    assert [row.user_tokens_per_s for row in at.values()] == pytest.approx([2, 2 / 4, 1 / 16])
    assert plan_text.load_advice(plan)[0] == (
        "Speculation pays at batch size 1 and 4 (predicted), and was measured to stop paying by 16."
    )
    assert [row[2] for row in plan_text.loads(plan).rows] == ["measured", "predicted", "measured"]
    lines = {line.get_label(): line for line in plots.throughput(harness.load(run.folder)).get_lines()}
    assert list(lines["plain decoding"].get_ydata()) == pytest.approx([1, 5 / 3, 1])


@pytest.mark.parametrize("noise", [0, 0.6])
def test_a_loss_within_noise_is_called_so(run, noise):
    run.prompts = 24
    plan, _ = best(run.chain("eagle3", 0.95, 3, noise=noise).plan(("ours", 1, 3, 3, 2, "eagle3")))
    doubt = "Plain decoding's lead may be noise at batch size 1."
    assert (doubt in plan_text.load_advice(plan)) == bool(noise)


@pytest.mark.parametrize("runner_up", [1.1, 1.5])
def test_the_table_says_where_it_differs_from_the_best_tree(run, runner_up):
    run.chain("eagle3", 1.2, 3).chain("ngram", runner_up, 2)
    plan, _ = best(run.plan(("ours", 1, 3, 3, 2, "eagle3"), ("another", 1, 2, 2, 1.9, "ngram")))
    assert ("differs from best_tree.json" in " ".join(plan_text.load_advice(plan))) == (runner_up > 1.2)


def test_an_untested_runner_up_does_not_overtake_the_measured_favourite(run):
    run.chain("eagle3", 1.2, 3).plan(("ours", 1, 3, 3, 2, "eagle3"), ("another", 1, 2, 2, 1.9, None))
    assert best(run)[1][1].cell == "eagle3"


def test_a_faulty_drafter_is_not_recommended_with_another_tree(run):
    run.chain("eagle3", 2, 3, lossless="fault")
    plan, at = best(run.plan(("ours", 1, 3, 3, 2, "eagle3"), ("ours", 1, 2, 2, 1.9, None)))
    assert at[1].setup == "plain decoding" and "no batch size" in plan_text.load_advice(plan)[0]


@pytest.mark.parametrize(("chains_only", "setup"), [(False, "ours dynamic K=5 N=15"), (True, "ours K=3")])
def test_a_measured_tree_wins_unless_the_plan_keeps_to_chains(run, chains_only, setup):
    run.chain("eagle3", 2, 3).dynamic("eagle3-dynamic", 3)
    assert best(run.plan(("ours", 1, 3, 3, 2, "eagle3"), chains_only=chains_only))[1][1].setup == setup


def test_supplied_costs_give_their_servers_figures(run):
    run.chain("eagle3", 0.5, 3)
    plan, at = best(run.plan(("ours", 1, 3, 3, 2, "eagle3"), own_costs=True, plain_ms={1: 10}))
    assert (at[1].end_to_end_tokens_per_s, at[1].measured) == (200, False)
    assert "leave out prefill" in plan_text.load_advice(plan)[-1]


def test_a_plan_of_the_first_release_has_the_batch_sizes_that_ran(run):
    run.chain("eagle3", 2, 3).plan(("ours", 1, 3, 3, 2, "eagle3"), ("ours", 4, 2, 2, 1.5, None))
    path = run.folder / PLAN_FILE
    content = json.loads(path.read_text())
    del content["plain_ms"], content["chains_only"]
    path.write_text(json.dumps(content))
    seal_of(path).unlink()
    plan, at = best(run)
    assert list(at) == [1] and len(plan.candidates) == 2
