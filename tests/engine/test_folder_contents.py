"""Whatever in a model's folder changes its output is applied, refused or named."""

import io
import json
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer, GenerationConfig

from harness.engine import load_model
from harness.engine.checkpoint import check_files
from harness.engine.generation import generation_notes
from harness.errors import UserError
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode, outputs, plain, random_model, reference


@pytest.fixture
def copy(tmp_path):
    return Path(shutil.copytree(TARGET, tmp_path / "target"))


def edit(file, **values):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | values))


def answer(folder):
    return outputs(decode(load_model(str(folder), dtype="float32"), prompts=PROMPTS[:1]))[0]


def notes(folder):
    return " ".join(load_model(str(folder)).notes)


@pytest.mark.parametrize("file", ["generation_config.json", "config.json", "tokenizer_config.json"])
def test_an_eos_that_only_one_file_declares_ends_the_answer(copy, target, file):
    whole = plain(TARGET, PROMPTS[0], 24)
    stop = whole[5]
    edit(copy / "generation_config.json", eos_token_id=257)
    token = target.tokenizer.convert_ids_to_tokens(stop)
    edit(copy / file, **{"eos_token": token} if file == "tokenizer_config.json" else {"eos_token_id": [stop]})
    if file == "config.json":
        edit(copy / "tokenizer_config.json", pad_token=token)  # any special token
    assert answer(copy) == whole[: whole.index(stop) + 1]


def test_a_stale_eos_that_is_ordinary_text_is_named_and_ends_nothing(copy):
    whole = plain(TARGET, PROMPTS[0], 24)
    edit(copy / "config.json", eos_token_id=whole[5])
    assert answer(copy) == whole
    assert f"eos_token_id=[{whole[5]}]" in notes(copy)
    (copy / "generation_config.json").unlink()
    assert answer(copy) == whole[: whole.index(whole[5]) + 1]


def test_a_template_that_only_the_processor_holds_is_applied(copy, target):
    edit(copy / "tokenizer_config.json", chat_template=None)
    edit(copy / "chat_template.json", chat_template=target.tokenizer.chat_template)
    assert load_model(str(copy)).tokenizer.chat_template == target.tokenizer.chat_template


def test_a_tokenizer_with_no_notion_of_added_tokens_loads(target, monkeypatch):
    monkeypatch.setattr(AutoTokenizer, "from_pretrained", lambda *_, **__: target.tokenizer)
    monkeypatch.delattr(type(target.tokenizer), "get_added_vocab")  # as that of mistral-common
    assert load_model(TARGET).eos_ids == {257}


def test_a_turn_that_ends_in_no_stop_token_is_named(copy):
    def ending_in(token):
        template = "{% for m in messages %}{{ m.role }}: {{ m.content }}" + token + "\n{% endfor %}"
        edit(copy / "tokenizer_config.json", chat_template=template)
        return notes(copy)

    assert not ending_in("{{ eos_token }}")
    assert not ending_in("")
    assert "token 256" in ending_in("{{ bos_token }}")


CHANGES = {
    "repetition_penalty": 1.3,
    "no_repeat_ngram_size": 2,
    "min_new_tokens": 5,
    "min_length": 40,
    "suppress_tokens": [9],
    "begin_suppress_tokens": [7],
    "bad_words_ids": [[7, 8]],
    "sequence_bias": [[[7], 2.0]],
    "forced_bos_token_id": 0,
    "forced_eos_token_id": 257,
    "exponential_decay_length_penalty": [5, 1.5],
    "stop_strings": ["\n"],
    "max_time": 0.5,
    "num_beams": 2,
    "guidance_scale": 1.5,
    "do_sample": True,
    "temperature": 0.6,
    "top_k": 20,
    "min_p": 0.1,
    "max_new_tokens": 3,
    "cache_implementation": "quantized",
    "watermarking_config": {"bias": 2.5},
    "presence_penalty": 1.5,  # vLLM reads it, and transformers does not
}


def test_every_generation_setting_is_named_and_none_applied(copy):
    edit(copy / "generation_config.json", **CHANGES)
    said = notes(copy)
    assert [key for key in CHANGES if f" {key}=" not in said] == []
    assert answer(copy) == plain(TARGET, PROMPTS[0], 24)


def test_settings_that_change_nothing_are_not_named(copy):
    edit(copy / "generation_config.json", do_sample=False, repetition_penalty=1.0, num_beams=1, min_length=0)
    edit(copy / "generation_config.json", use_cache=True, suppress_tokens=[], pad_token_id=0)
    assert not notes(copy)


def test_a_key_of_transformers_passes_unnamed_only_if_it_leaves_the_tokens_alone():
    module, silent = reference.__wrapped__(TARGET), set()
    for key in GenerationConfig().to_dict():
        module.generation_config = GenerationConfig()
        setattr(module.generation_config, key, 3)
        if not generation_notes(module, "", None):
            silent.add(key)
    kinds = ("output_", "return_", "_from", "transformers_", "low_memory", "prefill_chunk")
    speed = {"use_cache", "max_cache_len", "compile_config", "disable_compile"}
    tokens = {"bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id"}
    assert tokens <= {key for key in silent if not key.startswith(kinds)} <= speed | tokens


@pytest.mark.parametrize("file", ["generation_config.json", "config.json"])
def test_a_setting_is_named_wherever_transformers_would_find_it(copy, file):
    (copy / "generation_config.json").unlink(missing_ok=True)
    edit(copy / file, repetition_penalty=1.3)
    assert "repetition_penalty=1.3" in notes(copy)


@pytest.mark.parametrize("name", ["adapter_config.json", "adapter_model.safetensors", "adapter_model.bin"])
def test_an_adapter_beside_the_weights_is_refused(copy, name):
    (copy / name).write_text("{}")
    with pytest.raises(UserError, match=r"adapter.*merge_and_unload"):
        load_model(str(copy))


@pytest.mark.parametrize(
    "name",
    [
        "checkpoint-500/adapter_config.json",
        "pytorch_lora_weights.safetensors",
        "adapters.safetensors",
        "custom_generate/generate.py",
        "model.safetensors.index.json",
    ],
)
def test_a_file_that_is_not_applied_is_named(copy, name):
    (copy / name).parent.mkdir(exist_ok=True)
    (copy / name).write_text("{}")
    assert name in notes(copy)


def test_code_that_is_not_run_is_named(copy):
    edit(copy / "config.json", auto_map={"AutoModelForCausalLM": "modeling_own.OwnModel"})
    assert "trust_remote_code" in notes(copy)


def test_a_head_that_the_config_calls_tied_is_used_as_stored(tmp_path):
    folder = Path(random_model(tmp_path, tie_word_embeddings=False))
    expected = answer(folder)
    edit(folder / "config.json", tie_word_embeddings=True)
    assert answer(folder) == expected


def test_a_lone_sentencepiece_tokenizer_loads(copy):
    stream, text = io.BytesIO(), "the quick brown fox jumps over the lazy dog"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([text]), model_writer=stream, vocab_size=40, model_type="bpe", minloglevel=2
    )
    (copy / "tokenizer.json").unlink()
    (copy / "tokenizer.model").write_bytes(stream.getvalue())
    (copy / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "LlamaTokenizer"}))
    expected = sentencepiece.SentencePieceProcessor(model_proto=stream.getvalue()).encode(text)
    assert load_model(str(copy)).tokenizer.encode(text, add_special_tokens=False) == expected


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma"])
def test_a_folder_without_a_tokenizer_is_refused(tmp_path, kind):
    random_model(tmp_path, kind)
    for file in tmp_path.glob("tokenizer*"):
        file.unlink()
    with pytest.raises(UserError, match="tokenizer"):
        load_model(str(tmp_path))


JSON_FILES = ["config", "generation_config", "tokenizer_config", "tokenizer", "special_tokens_map"]


@pytest.mark.parametrize("depth", [400, 100_000])
@pytest.mark.parametrize("name", JSON_FILES)
def test_deeply_nested_json_is_refused_by_name(copy, name, depth):
    file = copy / f"{name}.json"
    edit(file, extra="HERE")
    file.write_text(file.read_text().replace('"HERE"', "[" * depth + "]" * depth))
    with pytest.raises(UserError, match=f"/{name}.json is nested too deeply"):
        load_model(str(copy))


@pytest.mark.parametrize("content", ["", "[]", '{"eos_token_id": 257,}'])
@pytest.mark.parametrize("name", JSON_FILES)
def test_json_that_does_not_parse_is_refused_by_name(copy, name, content):
    (copy / f"{name}.json").write_text(content)
    with pytest.raises(UserError, match=f"/{name}.json"):
        load_model(str(copy))


@pytest.mark.parametrize("name", JSON_FILES[:4])
def test_a_byte_order_mark_is_named(copy, name):
    file = copy / f"{name}.json"
    edit(file)
    file.write_text(file.read_text(), encoding="utf-8-sig")
    with pytest.raises(UserError, match=f"/{name}.json.*BOM"):
        load_model(str(copy))


@pytest.mark.parametrize(
    ("file", "values", "message"),
    [
        ("config.json", {"hidden_size": "32"}, "hidden_size"),
        ("config.json", {"hidden_act": "none"}, "none"),
        ("config.json", {"num_hidden_layers": 1}, "unknown tensors"),
        ("generation_config.json", {"eos_token_id": "</s>"}, "eos_token_id"),
        ("generation_config.json", {"eos_token_id": [[257]]}, "eos_token_id"),
        ("tokenizer.json", {"model": None}, "Can't load"),
    ],
)
def test_a_wrong_value_in_a_file_is_a_message(copy, file, values, message):
    edit(copy / file, **values)
    with pytest.raises(UserError, match=message):
        load_model(str(copy))


def truncate(file):
    file.write_bytes(file.read_bytes()[:-100])


def pickled(file):
    torch.save(load_file(file), file.with_name("pytorch_model.bin"))
    file.unlink()
    truncate(file.with_name("pytorch_model.bin"))


def lose_a_shard(file):
    save_file(load_file(file), file.with_name("one.safetensors"))
    file.unlink()
    shards = {"a": "one.safetensors", "b": "two.safetensors"}
    edit(file.with_name("model.safetensors.index.json"), weight_map=shards)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (truncate, "truncated"),
        (pickled, "truncated"),
        (lambda file: file.write_bytes(b""), "truncated"),
        (lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"), "git lfs pull"),
        (lose_a_shard, "lacks two.safetensors"),
        (lambda file: truncate(file.with_name("config.json")), "config.json"),
    ],
)
@pytest.mark.parametrize("name", ["target", "eagle3"])
def test_damage_is_found_without_loading(tmp_path, name, damage, message):
    folder = shutil.copytree(CONFORMANCE / name, tmp_path / name)
    check_files(str(folder))
    damage(folder / "model.safetensors")
    with pytest.raises(UserError, match=message):
        check_files(str(folder))
