import json

import pytest

from harness.errors import IncompatibleError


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
