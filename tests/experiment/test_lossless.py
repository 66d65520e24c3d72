from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

import harness
from harness.__main__ import main
from harness.engine import Completion, Request, Scheduler
from harness.engine.cache import KVCache
from harness.engine.verifier import Verifier
from harness.experiment.loader import Loader
from harness.experiment.lossless import judge_greedy

SAMPLED = "sampling.temperature=3 ignore_eos=true dataset.limit=6 batch_size=6 max_new_tokens=40"


def verdicts(out):
    return harness.load(out).summary.set_index("strategy")


def test_an_off_by_one_in_the_cache_is_a_fault(argv, out, plan, monkeypatch):
    Loader().prepare(plan("")[0])  # first, or the probe at loading would find the fault
    keep = KVCache.keep

    def shifted(self, backend, slots, lengths, path, last):
        keep(self, backend, slots, lengths, (path - 1).clamp(min=0), last)

    monkeypatch.setattr(KVCache, "keep", shifted)
    assert main(argv("strategy=eagle3 max_new_tokens=32")) == 1
    assert verdicts(out)["lossless"].to_dict() == {"baseline": "exact", "eagle3": "fault"}
    results = harness.load(out)
    row = next(results.divergences.itertuples())
    plain, ours = results.requests.query("prompt_id == @row.prompt_id")["output_ids"]
    assert plain[: row.position] == ours[: row.position]
    assert (plain[row.position], ours[row.position]) == (row.baseline_token, row.token)
    assert row.logit_gap > 0.01 and not row.tie


@pytest.mark.parametrize("line", ["", "sampling.temperature=1", "sampling.temperature=1 verify=typical"])
def test_a_truncated_output_is_a_fault(argv, out, monkeypatch, line):
    finish = Scheduler._finish

    def truncating(self, completion):
        if self._engine.shape.nodes:
            completion.output_ids.pop()
        return finish(self, completion)

    monkeypatch.setattr(Scheduler, "_finish", truncating)
    assert main(argv(line)) == 1
    assert verdicts(out)["lossless"].to_dict() == {"baseline": "exact", "ngram": "fault"}


def test_exact_samplers_pass_and_typical_acceptance_is_lossy(run):
    summary = run(
        f"{SAMPLED} sampling.top_p=0.95 strategy=eagle3 verify=match,rejection,typical repeats=2"
    ).summary
    assert summary["lossless"].tolist() == ["exact", "exact", "exact", "lossy"]
    assert summary["lossless_tokens"][:3].between(230, 240).all()  # of one repeat


@pytest.mark.parametrize(
    ("bias", "reason"), [({"temperature": 1.0}, "do not follow"), ({"top_k": 0}, "outside top-k")]
)
def test_a_biased_sampler_is_a_fault(argv, out, monkeypatch, bias, reason):
    verify = Verifier.__call__

    def biased(self, logits, draft, depth, *rest):
        wrong = replace(self, sampling=replace(self.sampling, **bias))
        return verify(wrong if depth else self, logits, draft, depth, *rest)

    monkeypatch.setattr(Verifier, "__call__", biased)
    assert main(argv(f"{SAMPLED} sampling.top_k=30")) == 1
    assert verdicts(out)["lossless"].to_dict() == {"baseline": "exact", "ngram": "fault"}
    assert reason in verdicts(out).loc["ngram", "reason"]


def test_bfloat16_differs_from_its_baseline_only_at_ties(run):
    results = run(
        "strategy=eagle3 tree=dynamic model.dtype=bfloat16 dataset.limit=6 batch_size=6 max_new_tokens=48"
    )
    assert set(results.summary["lossless"]) <= {"exact", "tie"}
    assert set(results.summary["dtype"]) == {"bfloat16"}


def turns(*outputs):
    return [[Completion(Request("p", [0], 2, turn), 0, 0, 0.0, ids) for turn, ids in enumerate(outputs)]]


@pytest.mark.parametrize(
    ("dtype", "expected", "token", "verdict", "gap"),
    [
        (torch.bfloat16, 0, 1, "tie", 0.125),
        (torch.float32, 0, 1, "fault", 0.125),
        (torch.bfloat16, 0, 2, "fault", 5.0),
        (torch.bfloat16, 2, 3, "fault", 0.0),  # close to each other, but neither is the target's choice
    ],
)
def test_a_divergence_is_a_tie_only_within_the_dtypes_rounding(dtype, expected, token, verdict, gap):
    logits = torch.tensor([[20.0, 19.875, 15.0, 15.0]])
    target = SimpleNamespace(
        precision=dtype, logits=lambda *_: iter([logits]), context_limit=99, eos_ids=set()
    )
    result = judge_greedy(target, turns([0, token], [3, 3]), turns([0, expected], [0, 0]))
    (row,) = result.divergences  # the second turn follows another answer, and is not compared
    assert (result.lossless, row.position, row.logit_gap) == (verdict, 1, gap)


def test_a_lost_turn_is_a_fault():
    assert judge_greedy(None, turns([0, 0]), turns([0, 0], [0, 0])).lossless == "fault"
