"""The baseline is checked against the model's own attention, and noise is measured before a fault."""

import gc
import shutil
import weakref
from dataclasses import replace

import pytest
import torch

from harness.engine import Completion, Request, Sampling, load_model, probe
from harness.engine.loading import adopt
from harness.engine.reference import Reference
from harness.errors import IncompatibleError, UserError
from harness.experiment import distribution, lossless
from harness.experiment.lossless import judge_greedy, judge_sampled, witness
from spec_kernels import Backend
from tests.tiny import PROMPTS, TARGET, decode, random_model, reference

SAMPLINGS = [Sampling(), Sampling(temperature=1.0, top_p=0.9)]
LONG = [[5, 9, 7], list(range(20, 60))]


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "sampled"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_sound_baseline_passes(dtype, sampling):
    model = load_model(TARGET, dtype=dtype)
    assert witness(model, sampling, decode(model, prompts=PROMPTS[:2], sampling=sampling)) is None


@pytest.mark.parametrize("sampling", SAMPLINGS, ids=["greedy", "sampled"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_an_error_that_the_whole_engine_shares_is_a_fault(tmp_path, dtype, sampling):
    chunked = {"attention_chunk_size": 16, "num_local_experts": 1, "intermediate_size_mlp": 48}
    model = load_model(random_model(tmp_path, "llama4_text", **chunked), dtype=dtype)
    model.context_limit = 128  # as if we had not known to cut it
    short, long = decode(model, prompts=LONG, tokens=12, sampling=sampling)
    assert witness(model, sampling, [short]) is None
    assert "own attention" in (reason := witness(model, sampling, [short, long]))
    assert "prompt 1" in reason and "context of 40" in reason


def test_a_greedy_token_that_the_model_would_not_choose_is_a_fault(target):
    (completion,) = decode(target, prompts=PROMPTS[:1])
    completion.output_ids[-1] += 1
    assert "at 1 of 24 tokens" in witness(target, Sampling(), [completion])


def test_a_fused_layer_is_no_witness_for_itself():
    model = load_model(TARGET, dtype="float32", backend="torch")
    model.module.model.norm.eps = 10.0
    assert witness(model, Sampling(), decode(model, prompts=PROMPTS[:1]))


def test_the_reference_is_transformers_in_short_chunks(target, monkeypatch):
    monkeypatch.setattr("harness.engine.reference.MAX_SCORES", 200)
    ids, own = LONG[1], target.reference()
    chunks = list(own.logits(ids, 7))
    assert max(map(len, chunks)) == 5
    expected = reference(TARGET)(torch.tensor([ids[:-1]])).logits[0, 6:]
    torch.testing.assert_close(torch.cat(chunks).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_the_reference_keeps_no_weights_of_its_own():
    module, cpu = reference.__wrapped__(TARGET), torch.device("cpu")
    query = weakref.ref(module.model.layers[0].self_attn.q_proj)
    model = adopt(module, None, torch.float32, cpu, Backend("auto", cpu))
    own = model.reference().module
    gc.collect()
    assert query() is None
    for kind in (torch.nn.Linear, torch.nn.Parameter):
        ours, theirs = (
            {id(x) for x in (*each.modules(), *each.parameters()) if isinstance(x, kind)}
            for each in (module, own)
        )
        assert theirs and theirs <= ours


def test_a_plain_transformers_model_can_be_judged(target):
    plain = Reference(reference(TARGET), torch.float32, target.eos_ids, target.context_limit)
    hot = Sampling(temperature=3.0)
    drawn = decode(target, prompts=PROMPTS[:3], tokens=40, sampling=hot, batch_size=3)
    assert judge_sampled(plain, hot, drawn, 1e-3).lossless == "exact"
    assert judge_sampled(plain, replace(hot, temperature=1.0), drawn, 1e-3).lossless == "fault"


@pytest.fixture(scope="module")
def near_tie():
    """A bfloat16 model, and two answers that end in its closest pair of unequal favourites."""
    model = load_model(TARGET, dtype="bfloat16")
    prompt = torch.randint(256, (120,), generator=torch.Generator().manual_seed(0)).tolist()
    logits = torch.cat(list(model.logits([*prompt, 0], 1)))
    values, tokens = logits.sort(descending=True)
    gaps = values[:, 0] - values[:, 1]
    row = int(gaps.where(gaps > 0, 99).argmin())
    request = Request("p", prompt[: row + 1], 1)
    return model, *([Completion(request, 0, 0, 0.0, [int(tokens[row, rank])])] for rank in (0, 1, 100))


def test_measured_noise_excuses_an_outlier_and_no_more(near_tie, monkeypatch):
    model, best, second, unlikely = near_tie
    monkeypatch.setitem(distribution.ROUNDING_UNITS, torch.bfloat16, 0)  # Every difference is an outlier.
    assert judge_greedy(model, [second], [best]).lossless == "tie"
    assert judge_greedy(model, [unlikely], [best]).lossless == "fault"
    only_the_best = Sampling(temperature=1.0, top_k=1)
    assert judge_sampled(model, only_the_best, second, 1e-3).lossless == "tie"
    assert judge_sampled(model, only_the_best, unlikely, 1e-3).lossless == "fault"
    assert witness(model, Sampling(), second) is None
    assert witness(model, Sampling(), unlikely)


def test_noise_is_measured_only_until_it_explains_the_difference(near_tie, monkeypatch):
    model, _, second, _ = near_tie
    monkeypatch.setitem(distribution.ROUNDING_UNITS, torch.bfloat16, 0)
    monkeypatch.setattr(lossless, "NOISE_MARGIN", 1000)
    passes, logits = [], Reference.logits
    monkeypatch.setattr(Reference, "logits", lambda *args: passes.append(args[3]) or logits(*args))
    assert witness(model, Sampling(), second) is None
    assert passes == [0, 1]


def test_one_noisy_token_does_not_excuse_an_error_in_all(monkeypatch):
    model = load_model(TARGET, dtype="float32", backend="torch")
    model.module.model.norm.eps = 10.0
    noise = torch.zeros(24).index_fill(0, torch.tensor(3), 1e3).to(model.device)
    monkeypatch.setattr(lossless, "_noise", lambda *_: [noise])  # as where rounding picks another expert
    assert "at 23 of 24 tokens" in witness(model, Sampling(), decode(model, prompts=PROMPTS[:1]))


def test_a_witness_that_does_not_fit_is_named_and_costs_no_result(run, monkeypatch):
    def too_large(*_):
        raise torch.OutOfMemoryError("eager attention")

    monkeypatch.setattr(Reference, "logits", too_large)
    summary = run("strategy=ngram").summary
    assert list(summary["lossless"]) == ["exact", "exact"]
    assert "no outside witness" in str(summary["notes"].iloc[0])


def test_the_probe_tells_noise_from_a_node_that_sees_its_sibling(monkeypatch):
    monkeypatch.setitem(probe.TOLERANCE, torch.bfloat16, 1e-9)
    monkeypatch.setattr(probe, "MOST_EXCUSED", 1e12)
    load_model(TARGET, dtype="bfloat16")
    ancestry = probe.ancestry
    monkeypatch.setattr(
        probe, "ancestry", lambda tree: (torch.ones_like(ancestry(tree)[0]).tril(), ancestry(tree)[1])
    )
    with pytest.raises(IncompatibleError, match="under a tree"):
        load_model(TARGET, dtype="bfloat16")


def test_a_sweep_faults_every_cell_that_shares_an_error(run, tmp_path, monkeypatch):
    monkeypatch.setattr("harness.engine.model.exact_limit", lambda *_: (128, []))  # as if we knew of no cut
    path = random_model(tmp_path / "model", "phimoe", sliding_window=12, num_local_experts=2)
    summary = run(f"model.path={path} strategy=ngram").summary
    assert list(summary["lossless"]) == ["fault", "fault"]
    assert all("own attention" in reason for reason in summary["reason"])


def test_a_damaged_drafter_stops_a_sweep_before_its_first_cell(run, fixtures, out, tmp_path):
    weights = shutil.copytree(fixtures / "eagle3", tmp_path / "eagle3") / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(UserError, match="truncated"):
        run(f"strategy=ngram,eagle3 model.drafters.eagle3={weights.parent}")
    assert not list(out.rglob("*.parquet"))
