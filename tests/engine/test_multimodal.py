"""Vision-language checkpoints on text, against transformers' whole model."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from harness.engine import load_model, shapes
from harness.errors import UserError
from strategies.draft import DraftModel
from strategies.eagle3 import Eagle3
from tests.tiny import CONFORMANCE, EXPECTED, PROMPTS, SIZES, TARGET, decode, outputs, reference, save

VISION = {"hidden_size": 16, "intermediate_size": 16, "patch_size": 2}
PIXELS = VISION | {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 8}
QWEN_VISION = VISION | {"depth": 1, "num_heads": 2, "out_hidden_size": 32, "num_position_embeddings": 4}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1]}}
KINDS = {
    "mistral3": ({"model_type": "mistral"}, PIXELS | {"model_type": "pixtral", "head_dim": 8}),
    "qwen3_vl": (MROPE, QWEN_VISION | {"deepstack_visual_indexes": [0]}),
    "qwen2_5_vl": (MROPE, QWEN_VISION),
    "gemma3": ({}, PIXELS),
}


def vision_model(kind, text=SIZES):
    torch.manual_seed(0)
    own, vision = KINDS[kind]
    config = AutoConfig.for_model(
        kind, text_config=text | own, vision_config=vision, tie_word_embeddings=False
    )
    return AutoModelForImageTextToText.from_config(config).eval().requires_grad_(False)


def greedy(module, prompt, tokens):
    ids = torch.tensor([prompt])
    for _ in range(tokens):
        ids = torch.cat([ids, module(input_ids=ids).logits[:, -1:].argmax(-1)], 1)
    return ids[0, len(prompt) :].tolist()


@pytest.mark.parametrize(
    "kind", ["mistral3", "qwen3_vl", *(pytest.param(k, marks=pytest.mark.slow) for k in [*KINDS][2:])]
)
def test_the_language_model_runs_alone_as_target_and_draft(kind, tmp_path):
    whole = vision_model(kind)
    path = save(whole, tmp_path)
    model = load_model(path, "float32")
    assert any("without the vision weights" in note for note in model.notes)
    assert not [name for name, _ in model.module.named_modules() if "vis" in name or "projector" in name]
    done = decode(model, DraftModel(model, path), shapes.kary(2, 2), PROMPTS[:2], 8, batch_size=2)
    assert outputs(done) == [greedy(whole, prompt, 8) for prompt in PROMPTS[:2]]
    assert {record.accepted for each in done for record in each.rounds[:-1]} == {2}
    ids = [*PROMPTS[0], *done[0].output_ids]
    ours, witness = (torch.cat([*each.logits(ids, len(PROMPTS[0]))]) for each in (model, model.reference()))
    torch.testing.assert_close(ours, witness, atol=1e-4, rtol=1e-4)


def test_a_drafter_for_the_language_model_fits_and_only_vision_weights_may_be_absent(tmp_path):
    text = reference(TARGET)
    sizes = {key: getattr(text.config, key) for key in (*SIZES, "rope_parameters", "rms_norm_eps")}
    whole = vision_model("mistral3", sizes)
    whole.get_decoder().load_state_dict(text.model.state_dict())
    whole.lm_head.load_state_dict(text.lm_head.state_dict())
    file = f"{save(whole, tmp_path)}/model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(file).items() if "vision" not in name}
    save_file(tensors, file)
    model = load_model(str(tmp_path), "float32")
    name = next(name for name, method in EXPECTED["methods"].items() if method.get("top_k") == 1)
    chain = shapes.chain(EXPECTED["methods"][name]["max_depth"])
    (done,) = decode(model, Eagle3(model, str(CONFORMANCE / "eagle3")), chain, PROMPTS[:1], 72)
    expected = EXPECTED["prompts"][0]["accepted"][name]
    assert [record.accepted for record in done.rounds][: len(expected)] == expected

    (tmp_path / "model.safetensors").unlink()
    save_file({name: t for name, t in tensors.items() if "layers.1.mlp" not in name}, file)
    with pytest.raises(UserError, match="lacks tensors"):
        load_model(str(tmp_path))
