"""Trees are exact on every architecture that we accept, and the rest are refused."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from harness.engine import FINAL, load_model, shapes
from harness.errors import IncompatibleError, UserError
from strategies.draft import DraftModel
from strategies.ngram import NGram
from tests.tiny import PROMPTS, TARGET, decode, outputs, plain, random_model, reference

MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
NO_GQA = {"num_key_value_heads": ..., "head_dim": ...}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {"use_sliding_window": True, **MIXED},
    "qwen3": {},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "mistral": {"sliding_window": 8},
    "phi3": {"head_dim": ...},
    "gemma2": {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 4, **MIXED},
    "gemma3_text": {"query_pre_attn_scalar": 4, **MIXED},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, **MIXED},
    "gpt2": NO_GQA,
    "gpt_neox": NO_GQA,
}
STATEFUL = {"mamba": {"intermediate_size": ...}, "bloom": NO_GQA}


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16], ids=["float32", "bfloat16"])
@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_trees_are_exact(tmp_path, kind, stored):
    path = random_model(tmp_path, kind, stored, **ARCHITECTURES[kind])
    model, prompts = load_model(path, dtype="float32"), [[5, 9, 5, 7, 9, 5], list(range(20, 33))]
    expected = [plain(path, prompt, 24) for prompt in prompts]
    tree = shapes.paths(paths=[[1], [2], [0], [1, 0], [0, 1], [0, 0], [0, 0, 0], [0, 0, 0, 0]])
    for drafter in (DraftModel(model, path), NGram(model)):
        assert outputs(decode(model, drafter, tree, prompts, batch_size=2)) == expected

    ids = prompts[1] + expected[1]
    with torch.no_grad():
        theirs = reference(path)(torch.tensor([ids[:-1]]), output_hidden_states=True)
    (ours,) = model.passes(ids[:-1], 0, taps=(0, 1, FINAL))
    torch.testing.assert_close(ours.logits.cpu(), theirs.logits, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(ours.features.cpu(), torch.cat(theirs.hidden_states, -1), atol=1e-4, rtol=1e-4)


def test_the_last_boundary_precedes_the_final_norm(target):
    (scores,) = target.passes(PROMPTS[0], 0, taps=(target.layer_count, FINAL))
    before, after = scores.features.cpu().chunk(2, -1)
    torch.testing.assert_close(reference(TARGET).model.norm(before.clone()), after, atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("kind", STATEFUL)
def test_a_model_that_cannot_roll_back_is_refused(tmp_path, kind):
    with pytest.raises(IncompatibleError, match="roll back"):
        load_model(random_model(tmp_path, kind, **STATEFUL[kind]))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_16_bit_decoding(dtype):
    model = load_model(TARGET, dtype=dtype)
    assert outputs(decode(model, NGram(model), prompts=PROMPTS[:1], tokens=8)) == [
        plain(TARGET, PROMPTS[0], 8)
    ]


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(TARGET, tmp_path / "target"))


def test_a_repetition_penalty_is_plainly_not_applied(copy):
    (copy / "generation_config.json").write_text(json.dumps({"eos_token_id": 257, "repetition_penalty": 3.0}))
    model = load_model(str(copy), dtype="float32")
    assert "not applied" in model.notes[0]
    unpenalised = [plain(TARGET, PROMPTS[0], 24)]
    assert unpenalised != [plain(str(copy), PROMPTS[0], 24)]
    for drafter in (None, NGram(model)):
        assert outputs(decode(model, drafter, prompts=PROMPTS[:1])) == unpenalised


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks tensors.*model.norm.weight"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unknown tensors.*extra"),
        (lambda tensors: tensors["model.norm.weight"].fill_(torch.nan), "non-finite"),
    ],
)
def test_a_damaged_checkpoint_is_refused(copy, damage, message):
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / "model.safetensors").items()}
    damage(tensors)
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(UserError, match=message):
        load_model(str(copy))


def test_logits_that_go_bad_while_decoding_are_refused(copy):
    tensors = {name: tensor.clone() for name, tensor in load_file(copy / "model.safetensors").items()}
    tensors["model.embed_tokens.weight"][plain(TARGET, PROMPTS[0], 1)] = torch.inf
    save_file(tensors, copy / "model.safetensors")
    with pytest.raises(UserError, match="non-finite"):
        decode(load_model(str(copy)), prompts=PROMPTS[:1])


def test_a_truncated_checkpoint_is_refused(copy):
    file = copy / "model.safetensors"
    file.write_bytes(file.read_bytes()[:5000])
    with pytest.raises(UserError, match="download it again"):
        load_model(str(copy))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"path": "/no/such/folder"}, "not a folder"),
        ({"path": f"{TARGET}/config.json"}, "is a file"),
        ({"path": "pkg://strategy/heads"}, "no installed package"),
        ({"dtype": "half"}, "Use auto, float32"),
        ({"device": "cuda:99"}, "not available"),
        ({"backend": "cutlass"}, "triton"),
    ],
)
def test_a_wrong_value_names_its_remedy(options, message):
    with pytest.raises(UserError, match=message):
        load_model(**{"path": TARGET} | options)
