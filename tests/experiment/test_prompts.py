import json
from contextlib import nullcontext

import pytest

from harness.engine import Engine, Request
from harness.errors import IncompatibleError
from harness.experiment.loader import Loader
from harness.experiment.prompts import Prompts
from harness.workloads import Prompter


def test_a_second_turn_continues_from_the_models_answer_and_equals_a_cold_run(run, plan, prompts_file):
    dataset = prompts_file(["Who sent ropes to Lima?", "And to Riga?"], ["List: Ivo."])
    results = run("strategy=eagle3 batch_size=2", *dataset)
    assert set(results.summary["lossless"]) == {"exact"}
    first, second = results.requests.query("strategy == 'eagle3' and prompt_id == '0'").itertuples()
    assert second.reused_tokens >= first.prompt_tokens

    parts = Loader().prepare(plan(" ".join(["strategy=baseline", *dataset]))[0])
    prompter = Prompter(parts.target.tokenizer, parts.job.cell.dataset)
    ids = prompter.encode(parts.prompts.conversations["0"], [first.output_ids])
    (cold,) = Engine(parts.target).generate([Request("0", ids, 12, turn=1)])
    assert (second.prompt_tokens, second.output_ids) == (len(ids), cold.output_ids)


def test_prompts_past_the_context_are_skipped_and_counted_in_every_cell_alike(run, prompts_file):
    dataset = prompts_file(["a" * 600, "and?"], ["Who?", "b" * 600], ["List: Ivo."])
    results = run("strategy=ngram,draft sampling.temperature=1", *dataset)
    assert results.summary["skipped_prompts"].tolist() == [3, 3, 3]
    assert results.summary["notes"].str.contains("3 of 5 turns were skipped").all()
    assert results.requests[["prompt_id", "turn"]].values.tolist() == [["1", 0], ["2", 0]] * 3


def test_a_prompt_near_the_limit_ends_at_it(run):
    results = run("dataset.context_tokens=507 ignore_eos=true")
    assert set(results.requests["output_tokens"]) == {5}
    assert set(results.summary["lossless"]) == {"exact"}


def test_no_prompt_that_fits_is_a_refusal(run):
    with pytest.raises(IncompatibleError, match="too long for the 512 positions"):
        run("dataset.context_tokens=512")


@pytest.mark.parametrize("line", ["", "dataset.context_tokens=2000000"])
def test_a_prompt_far_past_the_context_is_never_tokenized_whole(
    plan, prompts_file, target, monkeypatch, line
):
    long = "word " * 1_000_000
    (job,) = plan(" ".join(["strategy=baseline", line, *prompts_file([long], ["Who?", long])]))
    encode, lengths = target.tokenizer.encode, []
    monkeypatch.setattr(
        target.tokenizer, "encode", lambda text, **k: lengths.append(len(text)) or encode(text, **k)
    )
    with pytest.raises(IncompatibleError, match="too long") if line else nullcontext():
        assert Prompts(target, job.cell, job.workload).count == 1
    assert max(lengths) < 100_000


def test_a_log_runs_with_each_requests_own_limit(run, tmp_path):
    messages = [{"role": role, "content": "Who sent ropes?"} for role in ("user", "assistant", "user")]
    rows = [
        {"custom_id": f"r{n}", "body": {"messages": messages, "max_tokens": n, "top_p": 1}}
        for n in (1, 5, 99)
    ]
    (tmp_path / "log.json").write_text(json.dumps(rows))
    results = run("strategy=ngram ignore_eos=true dataset.limit=null", f"dataset.path={tmp_path}/log.json")
    assert set(results.summary["lossless"]) == {"exact"}
    assert (
        results.requests[["prompt_id", "output_tokens"]].values.tolist()
        == [["r1", 1], ["r5", 5], ["r99", 12]] * 2
    )
    assert (
        results.summary["notes"].str.contains(r"(?s)top_p \(3 of 3 rows\).*caps the token limit of 1").all()
    )
