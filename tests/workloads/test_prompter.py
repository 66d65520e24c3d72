import json
from pathlib import Path

import pytest
from transformers import PreTrainedTokenizerFast

from harness.errors import UserError
from harness.workloads import Conversation, DatasetConfig, Prompter, load_workload
from tests.workloads.tokenizer import TAGS, make_tokenizer

CONFORMANCE = Path(__file__).parents[1] / "fixtures" / "conformance"
CHAT = Conversation("0", "all", ("the cat", "the dog", "the end"))
BRACKETS = "{% for m in messages %}[{{ m.content }}]{% endfor %}"
VICUNA_SYSTEM = (
    "A chat between a curious user and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the user's questions."
)


def prompt_text(tokenizer, *answers, conversation=CHAT, supplied=None, **keys):
    outputs = [tokenizer.encode(answer, add_special_tokens=False) for answer in answers]
    return tokenizer.decode(
        Prompter(tokenizer, DatasetConfig(**keys), supplied).encode(conversation, outputs)
    )


def test_prompts_equal_the_conformance_ids():
    prompter = Prompter(PreTrainedTokenizerFast.from_pretrained(CONFORMANCE / "target"), DatasetConfig())
    workload = load_workload(DatasetConfig(path=str(CONFORMANCE / "prompts.jsonl")))
    expected = json.loads((CONFORMANCE / "expected.json").read_text())["prompts"]
    assert [prompter.encode(each) for each in workload.conversations] == [
        each["prompt_ids"] for each in expected
    ]


@pytest.mark.parametrize(
    ("template", "adds_bos", "expected"),
    [
        (TAGS, True, "<s><user>the cat</s><assistant>"),
        (TAGS, False, "<s><user>the cat</s><assistant>"),
        (BRACKETS, True, "<s>[the cat]"),
        (BRACKETS, False, "[the cat]"),
        (None, True, "<s>the cat"),
        (None, False, "the cat"),
    ],
)
def test_one_bos_whoever_adds_it(template, adds_bos, expected):
    assert prompt_text(make_tokenizer(template, adds_bos)) == expected


def test_two_targets_each_use_their_own_template():
    tokenizers = [make_tokenizer(TAGS), make_tokenizer(BRACKETS)]
    config = DatasetConfig()
    prompters = [Prompter(tokenizer, config) for tokenizer in tokenizers]
    texts = [tokenizers[0].decode(prompter.encode(CHAT)) for prompter in prompters]
    assert texts == ["<s><user>the cat</s><assistant>", "<s>[the cat]"]


def test_the_datasets_template_beats_the_presets_which_beats_the_tokenizers(tmp_path):
    (tmp_path / "chat.jinja").write_text(BRACKETS)
    supplied = str(tmp_path / "chat.jinja")
    assert prompt_text(make_tokenizer(), supplied=supplied) == "<s>[the cat]"
    assert prompt_text(make_tokenizer(), supplied=supplied, template="plain") == "<s>the cat"


def test_vicuna():
    tokenizer = make_tokenizer(None)
    assert prompt_text(tokenizer, " Yes.</s>", supplied="vicuna_v1.1") == (
        f"<s>{VICUNA_SYSTEM} USER: the cat ASSISTANT: Yes.</s>USER: the dog ASSISTANT:"
    )
    assert prompt_text(tokenizer, supplied="vicuna_v1.1", system="Hi.") == "<s>Hi. USER: the cat ASSISTANT:"


@pytest.mark.parametrize(("system", "expected"), [(None, "[own][q]"), ("new", "[new][q]"), ("", "[q]")])
def test_the_system_prompt(system, expected):
    conversation = Conversation("0", "all", ("q",), system="own")
    assert prompt_text(make_tokenizer(BRACKETS, False), conversation=conversation, system=system) == expected


def test_template_arguments():
    tokenizer = make_tokenizer(
        "{{ 'think' if enable_thinking is not defined or enable_thinking else 'act' }}"
    )
    assert prompt_text(tokenizer, template_args={"enable_thinking": False}) == "<s>act"
    assert prompt_text(tokenizer, template_args={"enable_thinking": None}) == "<s>think"
    assert not Prompter(tokenizer, DatasetConfig(template_args={"enable_thinking": False})).notes
    assert prompt_text(tokenizer, template_args={"enable_thinkng": False}) == "<s>think"
    assert (
        "enable_thinkng" in Prompter(tokenizer, DatasetConfig(template_args={"enable_thinkng": 0})).notes[0]
    )


def test_a_prompt_does_not_change_with_the_date():
    assert prompt_text(make_tokenizer("{{ strftime_now('%Y-%m-%d') }}")) == "<s>2025-01-01"


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("vicuna.jinja", "one of plain, vicuna_v1.1"),
        ("{{ raise_exception('No system role') }}", "No system role"),
        ("{% for %}", "template failed"),
        ("{{ nothing }}", "empty prompt"),
    ],
)
def test_a_bad_template_is_refused(template, message):
    with pytest.raises(UserError, match=message):
        prompt_text(make_tokenizer(), template=template)


def test_later_turns_hold_the_models_answers_not_the_datasets():
    conversation = Conversation("0", "all", ("a", "b", "c"), answers=("given", "given"))
    assert prompt_text(make_tokenizer(), "one</s>", "cut of", conversation=conversation) == (
        "<s><user>a</s><assistant>one</s><user>b</s><assistant>cut of</s><user>c</s><assistant>"
    )
    assert prompt_text(make_tokenizer(None), " one</s>", conversation=conversation) == "<s>a one\n\nb"


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("template", [TAGS, "vicuna_v1.1", "plain"])
@pytest.mark.parametrize("stops", [False, True])
def test_later_turns_extend_the_models_own_spelling(sentencepiece, template, stops):
    tokenizer = make_tokenizer(sentencepiece=sentencepiece)
    prompter = Prompter(tokenizer, DatasetConfig(template=template))
    space = "▁" if sentencepiece else "Ġ"
    letters = tokenizer.convert_tokens_to_ids(list(("" if template == TAGS else space) + f"the{space}dog"))
    output = letters + [tokenizer.eos_token_id] * stops
    for turn in (1, 2):
        cached = prompter.encode(CHAT, [output] * (turn - 1)) + (letters if template == "plain" else output)
        ids = prompter.encode(CHAT, [output] * turn)
        assert ids[: len(cached)] == cached
        assert CHAT.turns[turn] in tokenizer.decode(ids[len(cached) :])


def test_an_answer_cut_inside_a_character_keeps_its_tokens():
    tokenizer = make_tokenizer()
    prompter = Prompter(tokenizer, DatasetConfig())
    output = tokenizer.encode("the é", add_special_tokens=False)[:-1]
    closing = tokenizer.encode("</s><user>the dog</s><assistant>", add_special_tokens=False)
    assert prompter.encode(CHAT, [output]) == prompter.encode(CHAT) + output + closing


def test_a_template_that_trims_costs_only_the_trimmed_tokens():
    tokenizer = make_tokenizer(TAGS.replace("m.content", "m.content | trim"))
    prompter = Prompter(tokenizer, DatasetConfig())
    output = tokenizer.convert_tokens_to_ids(list("theĠ"))
    closing = tokenizer.encode("</s><user>the dog</s><assistant>", add_special_tokens=False)
    assert prompter.encode(CHAT, [output]) == prompter.encode(CHAT) + output[:-1] + closing


@pytest.mark.parametrize(
    ("template", "answer"),
    [
        (TAGS.replace("m.content", "m.content.split('</think>')[-1]"), "<think>hmm</think>yes"),
        (TAGS + "{# <|channel|> #}", "<|channel|>analysis<|message|>hmm<|channel|>final<|message|>yes"),
    ],
)
def test_thinking_leaves_the_history_where_the_template_wants_it_gone(template, answer):
    expected = "<s><user>the cat</s><assistant>yes</s><user>the dog</s><assistant>"
    assert prompt_text(make_tokenizer(template), answer) == expected


@pytest.mark.parametrize("sentencepiece", [False, True])
@pytest.mark.parametrize("tokens", [100, 257, 1024])
def test_filler_makes_the_first_prompt_exactly_as_long_as_asked(sentencepiece, tokens):
    tokenizer = make_tokenizer(sentencepiece=sentencepiece)
    prompter = Prompter(tokenizer, DatasetConfig(context_tokens=tokens))
    ids = prompter.encode(CHAT)
    assert len(ids) == tokens
    assert tokenizer.decode(ids).startswith("<s><user>Synthetic filler")
    assert tokenizer.decode(ids).endswith("\n\nthe cat</s><assistant>")
    assert prompter.encode(CHAT, [[5]])[: tokens + 1] == [*ids, 5]


def test_a_prompt_longer_than_the_context_asked_for_stays_whole():
    assert prompt_text(make_tokenizer(), context_tokens=3) == "<s><user>the cat</s><assistant>"
    prompter = Prompter(make_tokenizer(), DatasetConfig(context_tokens=3))
    prompter.encode(CHAT)
    assert "stays whole (prompts affected: 1)" in prompter.notes[0]
