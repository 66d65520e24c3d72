"""`model.adapter`, against peft's own unmerged model."""

import json
import shutil

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

from harness.engine import load_model, shapes
from harness.errors import UserError
from strategies.draft import DraftModel
from tests.engine.test_multimodal import vision_model
from tests.tiny import PROMPTS, TARGET, decode, random_model, save

IDS = PROMPTS[0]


def tune(base, folder, **options):
    """Saves a random adapter, and returns the logits of the model with it, unmerged."""
    torch.manual_seed(1)
    if isinstance(base, str):
        base = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tuned = get_peft_model(base, LoraConfig(**{"r": 2, "target_modules": ["q_proj", "down_proj"]} | options))
    with torch.no_grad():
        for parameter in tuned.parameters():
            parameter += parameter.requires_grad * 0.05 * torch.randn_like(parameter)
        tuned.save_pretrained(folder)
        return tuned.eval()(input_ids=torch.tensor([IDS[:-1]])).logits[0]


def assert_logits(model, expected):
    torch.testing.assert_close(torch.cat([*model.logits(IDS, 1)]).cpu(), expected, atol=2e-4, rtol=2e-4)


@pytest.fixture(scope="module")
def adapter(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lora")
    tune(TARGET, folder)
    return str(folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "options"),
    [
        ({"dtype": torch.bfloat16}, {"target_modules": "all-linear", "use_dora": True}),
        ({"tie_word_embeddings": True}, {"target_modules": ["lm_head", "v_proj"], "use_rslora": True}),
        ({"tie_word_embeddings": True}, {"modules_to_save": ["embed_tokens"]}),
    ],
)
def test_the_merged_model_is_the_fine_tuned_one(tmp_path, config, options):
    base = random_model(tmp_path / "base", **config)
    expected = tune(base, tmp_path / "lora", **options)
    model = load_model(base, "float32", adapter=str(tmp_path / "lora"))
    assert_logits(model, expected)
    assert any("is merged" in note for note in model.notes)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_tokens_and_a_template_that_the_fine_tune_added_are_used(tmp_path):
    base, tokenizer = AutoModelForCausalLM.from_pretrained(TARGET), AutoTokenizer.from_pretrained(TARGET)
    tokenizer.add_tokens(["<tool>"])
    tokenizer.chat_template = "<tool>{{ messages[0].content }}"
    tokenizer.save_pretrained(tmp_path)
    base.resize_token_embeddings(264, mean_resizing=False)
    expected = tune(base, tmp_path)
    model = load_model(TARGET, "float32", adapter=str(tmp_path))
    assert_logits(model, expected)
    assert model.tokenizer.chat_template == tokenizer.chat_template
    assert len(model.tokenizer) == len(tokenizer)


def test_an_adapter_of_a_whole_vision_language_model_is_merged(tmp_path):
    whole = vision_model("mistral3")
    base = save(whole, tmp_path / "base")
    expected = tune(whole, tmp_path / "lora")
    assert_logits(load_model(base, "float32", adapter=str(tmp_path / "lora")), expected)


def test_a_self_draft_has_the_adapter_unless_told_otherwise(adapter):
    model = load_model(TARGET, "float32", adapter=adapter)

    def accepted(note, **options):
        drafter = DraftModel(model, f"{TARGET}/", **options)
        assert note in drafter.notes[0]
        done = decode(model, drafter, shapes.chain(3), batch_size=6)
        return {record.accepted for each in done for record in each.rounds[:-1]}

    assert accepted("with its adapter") == {3}
    assert accepted("without its adapter", with_adapter=False) > {3}


LAYER = "base_model.model.model.layers.{}.self_attn.q_proj.lora_A.weight"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {LAYER.format(0): None}, "missing adapter keys"),
        ({}, {LAYER.format(20): torch.ones(2, 64)}, "unexpected adapter keys"),
        ({}, {LAYER.format(0): torch.ones(2, 32)}, "size mismatch"),
        ({}, {LAYER.format(0): torch.full((2, 64), torch.nan)}, "NaN"),
        ({"use_novel_scaling": True}, {}, "would ignore its use_novel_scaling"),
        (vars(PromptTuningConfig(num_virtual_tokens=2)), {}, "Can't merge"),
    ],
)
def test_an_adapter_is_merged_whole_or_refused(adapter, tmp_path, config, tensors, message):
    stored = load_file(f"{adapter}/adapter_model.safetensors") | tensors
    save_file({k: v for k, v in stored.items() if v is not None}, tmp_path / "adapter_model.safetensors")
    file = tmp_path / "adapter_config.json"
    shutil.copy(f"{adapter}/{file.name}", file)
    file.write_text(json.dumps(config if "peft_type" in config else json.loads(file.read_text()) | config))
    with pytest.raises(UserError, match=message):
        load_model(TARGET, adapter=str(tmp_path))


def test_a_model_and_an_adapter_are_told_apart(adapter):
    with pytest.raises(UserError, match=r"no adapter_config\.json"):
        load_model(TARGET, adapter=TARGET)
    with pytest.raises(UserError, match=r"model\.adapter"):
        load_model(adapter)
