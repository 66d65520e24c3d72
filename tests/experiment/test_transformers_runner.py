import json

import pytest
import torch

from harness.errors import IncompatibleError, UserError
from harness.runners.transformers import PlainModel
from tests.tiny import random_model, reference, save


def test_both_runners_give_the_reference_tokens_in_one_table_each_against_its_own_baseline(run, fixtures):
    results = run("runner=engine,transformers strategy=draft,ngram max_new_tokens=21")
    summary = results.summary.set_index("cell")
    assert len(summary) == 6 and set(summary["lossless"]) == {"exact"}
    assert (summary["runner"] == summary.loc[summary["baseline"], "runner"].to_numpy()).all()
    expected = json.loads((fixtures / "expected.json").read_text())["prompts"]
    for row in results.requests.itertuples():
        assert row.output_ids == expected[int(row.prompt_id) - 1]["greedy_ids"][:21]

    theirs = summary[summary["runner"] == "transformers"].set_index("strategy")
    assert theirs.loc["draft", "acceptance_rate"] == 1  # the draft is the target
    assert 0 < theirs.loc["ngram", "acceptance_rate"] < 1
    assert theirs[["graphs", "kernels", "target_s"]].isna().all().all() and (theirs["tokens_per_s"] > 0).all()
    rounds = results.rounds[results.rounds["cell"] == "draft-chain-k4-transformers"]
    assert rounds["emitted"].tolist() == [5, 5, 5, 1] * 2  # after the five of the prefill


def test_sampling_and_later_turns_pass_the_verdict(run, prompts_file):
    dataset = prompts_file(["Who sent ropes to Lima?", "And to Riga?"], ["List: Ivo."])
    line = "runner=transformers strategy=draft,ngram sampling.temperature=2 sampling.top_k=30 ignore_eos=true"
    results = run(line, *dataset)
    assert results.summary["lossless"].tolist() == ["exact"] * 3
    assert results.requests["turn"].tolist() == [0, 1, 0] * 3


@pytest.mark.parametrize("line", ["strategy=eagle3", "tree=dynamic", "batch_size=2", "strategy.min_match=2"])
def test_what_generate_cannot_do_is_refused_before_loading(plan, line):
    with pytest.raises(IncompatibleError, match="runner=transformers cannot run"):
        plan(f"runner=transformers {line}")


@pytest.mark.parametrize(
    ("line", "rows"),
    [
        ("strategy=ngram model.path=", slice(None)),
        ("strategy=ngram model.path=", slice(3, None)),  # A trial on a few made-up tokens passes.
        ("strategy=draft strategy.path=", slice(None)),
    ],
)
def test_non_finite_logits_are_refused(run, tmp_path, line, rows):
    module = reference(random_model(tmp_path / "sound")).requires_grad_(False)
    module.get_input_embeddings().weight[rows] = float("nan")
    with pytest.raises(UserError, match="non-finite"):
        run(f"runner=transformers {line}{save(module, tmp_path / 'broken')}")


def test_a_draft_model_with_too_few_positions_is_refused(run, tmp_path):
    path = random_model(tmp_path / "draft", max_position_embeddings=12)
    with pytest.raises(IncompatibleError, match="has 12 positions"):
        run(f"runner=transformers strategy=draft strategy.path={path}")


def test_rope_that_changes_with_the_length_cuts_the_context(run, tmp_path, prompts_file):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 4.0}
    path = random_model(tmp_path / "model", max_position_embeddings=16, rope_parameters=rope)
    line = f"runner=transformers model.path={path} max_new_tokens=40 ignore_eos=true"
    with pytest.raises(IncompatibleError, match="past the 16 positions"):
        run(f"{line} strategy=ngram", *prompts_file(["abab"]))
    results = run(f"{line} strategy=draft strategy.path={path}", *prompts_file(["abab"]))
    assert results.summary["lossless"].tolist() == ["exact"] * 2
    assert max(map(len, results.requests["output_ids"])) < 16


@pytest.mark.parametrize("start", [1, 10])
def test_a_recurrent_model_is_judged_by_its_own_logits(tmp_path, start):
    model = PlainModel.load(random_model(tmp_path, "mamba", state_size=4), torch.float32, torch.device("cpu"))
    ids = list(range(5, 25))
    expected = model.module(torch.tensor([ids[:-1]])).logits[0, start - 1 :]
    torch.testing.assert_close(torch.cat(list(model.logits(ids, start))), expected, atol=1e-4, rtol=1e-4)
