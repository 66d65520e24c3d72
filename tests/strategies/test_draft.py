import json
from pathlib import Path

import pytest
import torch

from harness.engine import Engine, Request, Sampling, load_model, shapes
from harness.engine.linear import prepare, scheme_of
from harness.engine.probe import TOLERANCE
from harness.errors import IncompatibleError, UserError
from spec_kernels.quantised import SCHEMES
from strategies.draft import DraftModel
from tests.tiny import PROMPTS, TARGET, decode, outputs, plain, random_model


@pytest.mark.parametrize("size", [256, 264])
def test_embeddings_may_be_padded_differently(target, tmp_path, size):
    drafter = DraftModel(target, random_model(tmp_path, vocab_size=size, bos_token_id=0, eos_token_id=0))
    assert outputs(decode(target, drafter, prompts=PROMPTS[:1])) == [plain(TARGET, PROMPTS[0], 24)]
    sampled = decode(target, drafter, shapes.kary(2, 3), PROMPTS[:1], sampling=Sampling(1.0, top_k=1))
    assert outputs(sampled) == [plain(TARGET, PROMPTS[0], 24)]


def test_swapped_token_ids_are_refused(target, tmp_path):
    file = Path(random_model(tmp_path)) / "tokenizer.json"
    tokenizer = json.loads(file.read_bytes())
    vocabulary = tokenizer["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(IncompatibleError, match="'b' has id 97 in it and 98 in the target's"):
        DraftModel(target, str(tmp_path))


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_a_prompt_beyond_the_drafters_positions(target, tmp_path, kind):
    prompt = (PROMPTS[0] * 2)[:40]
    engine = Engine(
        target, DraftModel(target, random_model(tmp_path, kind, max_position_embeddings=32)), max_length=64
    )
    assert outputs(engine.generate([Request("0", prompt, 12)])) == [plain(TARGET, prompt, 12)]
    assert "past the drafter's 32 positions" in engine.notes[-1]


@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.01), ("int4", 0.1)])
def test_a_quantised_layer_is_close_to_its_original(target, scheme, error):
    torch.manual_seed(0)
    linear, x = torch.nn.Linear(192, 80).to(target.device), torch.randn(2, 3, 192, device=target.device)
    with torch.no_grad():
        expected = linear(x)
        prepare(linear, torch.float32, target.device, scheme)
        assert 0 < (linear(x) - expected).norm() / expected.norm() < error


@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_quantised_copy_drafts_for_the_full_model(scheme):
    model = load_model(TARGET, dtype="float32")
    drafter = DraftModel(model, TARGET, scheme)
    assert scheme in map(scheme_of, drafter.model.module.modules())
    done = decode(model, drafter, prompts=PROMPTS[:2], batch_size=2)
    assert outputs(done) == [plain(TARGET, prompt, 24) for prompt in PROMPTS[:2]]
    assert sum(len(completion.rounds) for completion in done) < 20


def test_the_probe_allows_for_a_quantised_layers_rounding(target, monkeypatch):
    monkeypatch.setitem(TOLERANCE, torch.float32, -1.0)
    assert DraftModel(target, TARGET, "int4").model.dtype == torch.float32
    with pytest.raises(IncompatibleError, match="roll back"):
        DraftModel(target, TARGET)


def test_an_unknown_scheme_is_refused(target):
    with pytest.raises(UserError, match="int8 or int4"):
        DraftModel(target, TARGET, "fp8")
