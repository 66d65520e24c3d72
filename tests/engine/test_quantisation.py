import json
from functools import cache
from pathlib import Path

import pytest
import torch
from torch import nn

from harness.engine import Sampling, load_model, shapes
from harness.engine.fusion.blocks import FusedBlock
from harness.engine.linear import scheme_of
from harness.errors import IncompatibleError, UserError
from harness.experiment.lossless import judge_greedy, judge_sampled, witness
from spec_kernels.quantised import SCHEMES, quantise
from strategies import draft
from strategies.draft import DraftModel
from strategies.vocabulary import borrowed_head
from tests.hybrids import hybrid_model
from tests.tiny import PROMPTS, TARGET, decode, outputs, plain, random_model, reference


@cache
def quantised(scheme, dtype="float32", device="cpu"):
    return load_model(TARGET, dtype, device, quantize=scheme)


def logits(model, ids=PROMPTS[0]):
    return torch.cat(list(model.logits([*ids, 0], 1))).cpu()


def assert_has_rounded_weights(model, path, scheme):
    """It is far nearer to transformers on the same rounded weights than to the full model."""
    module, ids = reference.__wrapped__(path).requires_grad_(False), torch.tensor(PROMPTS[:1])
    full = module(ids).logits[0]
    for layer in module.modules():
        if type(layer) is nn.Linear and layer.in_features % 32 == 0:
            layer.weight = nn.Parameter(quantise(layer.weight, scheme).weight(), requires_grad=False)
    rounded = module(ids).logits[0]
    assert (logits(model) - rounded).norm() < 0.3 * (full - rounded).norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_target_has_the_rounded_weights(dtype):
    assert_has_rounded_weights(quantised("int4", dtype, "auto"), TARGET, "int4")


@pytest.mark.parametrize(("scheme", "dtype"), [("int8", "float32"), ("int4", "bfloat16"), (None, "bfloat16")])
def test_blocks_stay_whole_and_the_head_is_quantised_too(scheme, dtype):
    model = quantised(scheme, dtype)
    blocks = [layer for layer in model.module.modules() if isinstance(layer, FusedBlock)]
    assert len(blocks) == 8 and all(block.lookahead for block in blocks)
    linears = [scheme_of(layer) for layer in model.module.modules() if isinstance(layer, nn.Linear)]
    assert linears == [scheme] * (4 * 8 + 1)
    assert scheme_of(borrowed_head(model, torch.arange(9))) == scheme
    assert model.notes == []


@pytest.mark.parametrize(("scheme", "dtype"), [("int8", "float32"), ("int4", "float32"), (None, "bfloat16")])
def test_speculation_is_exact_in_any_tree_and_batch(scheme, dtype):
    model = quantised(scheme, dtype)
    drafter = DraftModel(model, TARGET, "int8" if scheme == "int4" else "int4")
    done = decode(model, drafter, shapes.kary(3, 2), PROMPTS[:3], batch_size=2)
    assert outputs(done) == outputs(decode(model, prompts=PROMPTS[:3]))
    ids, alone = PROMPTS[0], [next(model.logits([*PROMPTS[0][:end], 0], end)) for end in (1, 7)]
    assert torch.equal(logits(model, ids)[[0, 6]], torch.cat(alone))


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_verdicts_pass_a_sound_target_and_fail_another_ones_output(scheme):
    model, sampling = quantised(scheme, device="auto"), Sampling(5.0, top_k=5)
    own, sampled = (decode(model, prompts=PROMPTS[:2], sampling=each) for each in (Sampling(), sampling))
    assert witness(model, Sampling(), own) is None
    assert judge_sampled(model, sampling, sampled, 1e-4).lossless in ("exact", "tie")
    assert judge_greedy(model, [sampled], [own]).lossless == "fault"
    assert witness(model, Sampling(), sampled)


def test_the_witness_sees_a_fault_in_a_quantised_targets_fused_layers():
    model = load_model(TARGET, "float32", quantize="int4")
    model.module.model.norm.eps = 10.0
    assert witness(model, Sampling(), decode(model, prompts=PROMPTS[:1]))


@pytest.mark.parametrize(
    ("kind", "config", "left"),
    [
        ("qwen2", {"tie_word_embeddings": True}, "down_proj"),
        ("gemma2", {"intermediate_size": 64}, None),
        ("mixtral", {"num_local_experts": 2}, "down_proj, gate, gate_up_proj"),
    ],
)
def test_what_does_not_fit_stays_and_is_named(tmp_path, kind, config, left):
    path = random_model(tmp_path, kind, **config)
    model = load_model(path, "float32", quantize="int4")
    notes = [note for note in model.notes if "not int4" in note]
    assert [f"({left})" in note for note in notes] == [True] * bool(left)
    assert_has_rounded_weights(model, path, "int4")
    assert witness(model, Sampling(), decode(model, prompts=PROMPTS[:1], tokens=8)) is None
    copy = DraftModel(load_model(path, "float32"), path, "int4").model
    assert torch.equal(logits(copy), logits(model))


def test_a_self_draft_is_made_from_the_target_and_shares_all_but_its_matrices(monkeypatch):
    target = quantised(None)
    before = logits(target)
    monkeypatch.delattr(draft, "read_model")
    copy = DraftModel(target, TARGET, "int4").model
    assert torch.equal(logits(copy), logits(quantised("int4")))
    ours, theirs = ({each.data_ptr() for each in model.module.parameters()} for model in (copy, target))
    assert ours == theirs
    assert sum(isinstance(layer, FusedBlock) for layer in copy.module.modules()) == 8
    assert torch.equal(logits(target), before)
    assert witness(target, Sampling(), decode(target, prompts=PROMPTS[:1], tokens=4)) is None
    assert DraftModel(copy, TARGET, "int4").model is copy


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["qwen3_5_text", "nemotron_h", "lfm2"])
def test_a_hybrid_is_quantised_as_a_target_and_as_its_own_draft(tmp_path, kind):
    path = hybrid_model(tmp_path, kind)
    full, small = (load_model(path, "float32", "cpu", quantize=scheme) for scheme in (None, "int8"))
    drafter, before = DraftModel(full, path, "int8"), logits(full)
    assert torch.equal(logits(drafter.model), logits(small))
    assert 0 < (logits(small) - before).norm() < 0.1 * before.norm()
    assert outputs(decode(full, drafter, prompts=PROMPTS[:1])) == [plain(path, PROMPTS[0], 24)]
    assert witness(small, Sampling(), decode(small, prompts=PROMPTS[:1], tokens=8)) is None


def test_a_finer_self_draft_comes_from_the_files():
    copy = DraftModel(quantised("int4"), TARGET, "int8").model
    assert torch.equal(logits(copy), logits(quantised("int8")))


def test_what_cannot_be_quantised_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"model\.quantize=fp8 is unknown"):
        load_model(TARGET, quantize="fp8")
    path = random_model(tmp_path, hidden_size=24, head_dim=6)
    with pytest.raises(IncompatibleError, match="multiple of 32"):
        load_model(path, quantize="int8")
    file = Path(path, "config.json")
    file.write_text(
        json.dumps(json.loads(file.read_text()) | {"quantization_config": {"quant_method": "mxfp4"}})
    )
    with pytest.raises(IncompatibleError, match="quantised already"):
        load_model(path, quantize="int8")
