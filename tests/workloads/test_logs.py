"""A logged request is sent as it was logged. transformers' `apply_chat_template` is the witness."""

import copy
import json
import random
import tracemalloc
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest

from harness.errors import IncompatibleError, UserError
from harness.experiment.prompts import Prompts
from harness.workloads import DatasetConfig, load_workload
from harness.workloads.workload import SHIPPED
from tests.workloads.tokenizer import make_tokenizer

TEMPLATE = (
    "{{ bos_token }}{% if tools %}<tools>{{ tools | tojson }}</s>{% endif %}"
    "{% for m in messages %}<{{ m.role }}{{ m.tool_call_id }}>"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for c in m.tool_calls %}<call>{{ c.function.name }}{{ c.function.arguments | tojson }}{% endfor %}"
    "</s>\n{% endfor %}{% if add_generation_prompt %}<assistant>{{ opening }}{% endif %}"
)
TEXT_ONLY = (
    "{% for m in messages if m.role != 'tool' %}{{ '<' + m.role + '>' + m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
SCHEMA = {"name": "weigh", "parameters": {"type": "object", "properties": {"pet": {"type": "string"}}}}
TOOLS = [{"type": "function", "function": SCHEMA}]
CALL = {"name": "weigh", "arguments": '{"pet": "cat"}'}
CALLING = {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]}
ASK = {"role": "user", "content": "the cat?"}
MESSAGES = [{"role": "system", "content": "Be brief."}, ASK, CALLING, {"role": "tool", "content": "4 kg"}]
BODY = {"model": "m", "messages": MESSAGES, "tools": TOOLS, "max_tokens": 9}
SENT = (
    f"<s><tools>{json.dumps(TOOLS)}</s><system>Be brief.</s>\n<user>the cat?</s>\n"
    '<assistant><call>weigh{"pet": "cat"}</s>\n<tool>4 kg</s>\n<assistant>'
)
SHAREGPT = [
    {"from": "human", "value": "the cat?"},
    {"from": "function_call", "value": json.dumps({"name": "weigh", "arguments": {"pet": "cat"}})},
    {"from": "observation", "value": "4 kg"},
    {"from": "gpt", "value": "It is old."},
]


def response(content="It is old.", finish_reason="stop", **more):
    message = {"role": "assistant", "content": content, **more}
    return {"choices": [{"index": 0, "message": message, "finish_reason": finish_reason}]}


def stream(*deltas, reason="stop"):
    return [{"choices": [each]} for each in [*({"delta": d} for d in deltas), {"finish_reason": reason}]]


def prompts_of(workload, config, tokenizer, max_new_tokens=64):
    target = SimpleNamespace(tokenizer=tokenizer, path="t", context_limit=4096, eos_ids={1})
    model = SimpleNamespace(chat_template=None)
    cell = SimpleNamespace(dataset=config, model=model, max_new_tokens=max_new_tokens, ignore_eos=False)
    return Prompts(target, cell, workload)


@pytest.fixture
def send(read):
    """What a target that is only a tokenizer makes of these rows."""

    def send(rows, name="log.jsonl", jinja=TEMPLATE, sentencepiece=False, **keys):
        tokenizer, workload = make_tokenizer(jinja, sentencepiece=sentencepiece), read(rows, name, **keys)
        prompts = prompts_of(workload, DatasetConfig(**keys), tokenizer)
        answers = [prompts.answer(each) for each in prompts.first_turns]
        return SimpleNamespace(
            prompts=prompts,
            tokenizer=tokenizer,
            ids=[each.prompt_id for each in prompts.first_turns],
            texts=[tokenizer.decode(each.prompt_ids) for each in prompts.first_turns],
            limits=[each.max_new_tokens for each in prompts.first_turns],
            answers=[each and tokenizer.decode(each) for each in answers],
            notes="\n".join([*workload.notes, *prompts.notes]),
        )

    return send


def test_the_sample_logs_ids_equal_the_chat_templates(preset):
    config, tokenizer = preset("sample_log"), make_tokenizer(TEMPLATE)
    workload = load_workload(config)
    prompts = prompts_of(workload, config, tokenizer, max_new_tokens=300)
    assert (workload.model_written, workload.has_answers, workload.notes) == (True, True, ())
    assert {each.category for each in workload.conversations} == {"chat", "code", "tools"}
    with Path(SHIPPED["sample_log"]).open(encoding="utf-8") as file:
        rows = [json.loads(line) for line in file]
    for row, request in zip(rows, prompts.first_turns, strict=True):
        body = row["request"]
        messages = [*body["messages"], row["response"]["choices"][0]["message"]]
        for each in messages:
            content = each["content"] or ""
            each["content"] = content if isinstance(content, str) else "\n".join(p["text"] for p in content)
            for call in each.get("tool_calls", []):
                call["function"]["arguments"] = json.loads(call["function"]["arguments"])
        keys = {"tools": body.get("tools"), "return_dict": False}
        assert request.prompt_ids == tokenizer.apply_chat_template(
            messages[:-1], add_generation_prompt=True, **keys
        )
        assert (
            request.prompt_ids + prompts.answer(request)
            == tokenizer.apply_chat_template(messages, **keys)[:-1]
        )
        assert prompts.lengths[request.prompt_id] == len(request.prompt_ids)
        assert request.max_new_tokens == body.get("max_tokens", 300)
    assert prompts.notes == []


LEGACY = [
    *MESSAGES[:2],
    {"role": "assistant", "function_call": CALL},
    {"role": "function", "content": "4 kg"},
]
PARTS = [each | {"content": [{"type": "text", "text": each["content"] or ""}]} for each in MESSAGES]
PAIR = {"request": BODY, "response": response()}
FORMS = {
    "body": BODY | {"response": response()},
    "parts": BODY | {"messages": PARTS, "response": "It is old."},
    "developer": BODY
    | {"messages": [MESSAGES[0] | {"role": "developer"}, *MESSAGES[1:]], "output": "It is old."},
    "legacy": {"messages": LEGACY, "functions": [SCHEMA], "max_completion_tokens": 9, "response": response()},
    "batch": {"method": "POST", "url": "/v1/chat/completions", "body": BODY}
    | {"response": {"status_code": 200, "body": response()}},
    "pair": PAIR,
    "nested": {"request": {"body": BODY}, "response": response()["choices"][0]["message"]},
    "twins": {"request": {"body": BODY}, "response": {"body": response()}},
    "strings": {"request_body": json.dumps(BODY), "response_body": json.dumps(response())},
    "chunks": {"request": BODY, "response": stream({"content": "It is"}, {"content": " old."})},
    "events": PAIR
    | {
        "response": "".join(f"data: {json.dumps(c)}\n\n" for c in stream({"content": "It is old."}))
        + "data: [DONE]"
    },
    "training": BODY | {"messages": [*MESSAGES, {"role": "assistant", "content": "It is old."}]},
    "sharegpt": {
        "conversations": SHAREGPT,
        "system": "Be brief.",
        "tools": json.dumps([SCHEMA]),
        "max_tokens": 9,
    },
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_log_gives_the_same_request(send, form):
    sent = send([FORMS[form]])
    assert (sent.texts, sent.limits, sent.answers, sent.notes) == ([SENT], [9], ["It is old.</s>"], "")


@pytest.mark.parametrize("name", ["log.csv", "log.parquet", "log.json"])
def test_a_log_saved_as_a_table(send, name):
    frame = pd.DataFrame([FORMS["strings" if name == "log.csv" else "pair"]])
    saved = {"log.csv": frame.to_csv(index=False), "log.json": frame.to_json(orient="split")}
    sent = send(saved.get(name) or frame.to_parquet(), name)
    assert (sent.texts, sent.limits, sent.answers) == ([SENT], [9], ["It is old.</s>"])


def test_a_request_is_named_by_its_own_id_not_its_conversations(send):
    rows = [{"custom_id": "a", "body": BODY}, *[BODY | {"conversation_id": "c"}] * 2]
    assert send(rows).ids == ["a", "1", "2"]


def test_history_decides_what_continues_from_the_models_answers(send):
    chat = {"messages": [ASK, {"role": "assistant", "content": "old"}, ASK]}
    first, whole = "<s><user>the cat?</s>\n<assistant>", "old</s>\n<user>the cat?</s>\n<assistant>"
    assert (send([chat]).texts, send([chat]).prompts.count) == ([first], 2)
    assert send([chat], history="recorded").texts == send([chat | {"model": "m"}]).texts == [first + whole]
    generated = send([PAIR], history="generated")
    assert generated.texts == ["<s><system>Be brief.</s>\n<user>the cat?</s>\n<assistant>"]
    assert all(f"{name} (1 of 1" in generated.notes for name in ("tools", "tool calls", "tool results"))
    assert "lists of the user's turns" in send([{"turns": ["a", "b"]}], history="recorded").notes


def test_a_completion_takes_no_template(send):
    row = {"request": {"prompt": "the cat"}, "response": {"choices": [{"text": " and the dog"}]}}
    sent = send([row, {"model": "m", "prompt": "def f("}, {"model": "m", "prompt": "Why?", "id": "x"}])
    assert sent.texts == ["<s>the cat", "<s>def f(", "<s>Why?"]
    assert sent.answers == [" and the dog</s>", None, None]
    assert "without a chat template: completion requests (3 of 3 rows)" in sent.notes


@pytest.mark.parametrize("more", [{"model": "m", "id": "x"}, {"temperature": 0.7}, {"stop": ["."]}])
def test_a_dataset_with_a_column_of_a_bodys_keeps_its_template(send, more):
    assert send([{"prompt": "Why?"} | more]).texts == ["<s><user>Why?</s>\n<assistant>"]


def test_in_a_log_a_body_without_parameters_is_one_request_too(send):
    earlier = [ASK, {"role": "assistant", "content": "Old."}, ASK]
    sent = send([BODY, {"messages": earlier}])
    assert sent.texts[1] == "<s><user>the cat?</s>\n<assistant>Old.</s>\n<user>the cat?</s>\n<assistant>"


def test_nothing_is_added_to_a_completions_prompt(send):
    row = {"model": "m", "prompt": "the cat", "max_tokens": 9, "context": [7, 8], "choices": [{"text": "x"}]}
    assert send([row]).texts == ["<s>the cat"]


@pytest.mark.parametrize(
    "row",
    [
        [BODY, response()],
        {"input": BODY, "output": response()},
        {"timestamp": "10:00", "payload": json.dumps(BODY | {"user": "u7"}), "response": response()},
        {"messages": MESSAGES, "extra_body": {"tools": TOOLS, "max_tokens": 9}, "response": response()},
    ],
)
def test_other_ways_to_log_a_pair(send, row):
    sent = send([row, row], name="day.log", limit=1)
    assert (sent.texts, sent.limits, sent.answers, sent.notes) == ([SENT], [9], ["It is old.</s>"], "")


def test_a_body_beside_an_instruction_is_its_subject(read):
    (each,) = read([{"instruction": "Check this.", "input": json.dumps(BODY)}]).conversations
    assert each.turns == (f"Check this.\n\n{json.dumps(BODY)}",)


@pytest.mark.parametrize("remembered", [100, 1])
def test_requests_that_share_an_id_all_run(read, monkeypatch, remembered):
    monkeypatch.setattr("harness.workloads.records.MOST_IDS", remembered)
    rows = [{"custom_id": name, "body": BODY | {"max_tokens": n + 1}} for n, name in enumerate("abb")]
    requests = read(rows, limit=3).conversations
    assert [each.logged.limit for each in requests] == [1, 2, 3]
    assert (requests[0].prompt_id, requests[2].prompt_id) == ("a", "b#2")


def test_each_request_has_its_own_limit_up_to_the_cells(send):
    sent = send([BODY | {"max_tokens": limit} for limit in (5, 500, None, -1, 7.0, "8")])
    assert sent.limits == [5, 64, 64, 64, 7, 8]
    assert "caps the token limit of 1 of 6 requests. The greatest is 500." in sent.notes


def test_what_is_not_applied_is_named_once_with_counts(send):
    image = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": "a.png"}}, "the cat?"]}
    rows = [BODY | {"temperature": 0}, BODY | {"temperature": 1, "stop": ["."], "model": "n"}]
    notes = send([*rows, {"model": "m", "messages": [image], "chat_template_kwargs": {"mood": "calm"}}]).notes
    expected = [
        "temperature (2 of 3 rows)",
        "stop (1 of 3",
        "image_url parts (1 of 3",
        "n (1 of 3",
        "the mood;",
    ]
    assert [notes.count(each) for each in expected] == [1] * 5


def test_an_unknown_key_of_a_message_is_named(send):
    assert "a message's weight (1 of 1 rows)" in send([BODY | {"messages": [ASK | {"weight": 1}]}]).notes


def test_an_empty_last_message_is_no_answer_and_an_empty_request_is_refused(read):
    assert not read([BODY | {"messages": [ASK, {"role": "assistant", "content": ""}]}]).has_answers
    with pytest.raises(UserError, match="empty prompt"):
        read([BODY | {"messages": MESSAGES[:1]}], system="")


def test_what_a_template_ignores_is_named(send):
    sent = send([BODY | {"response": response(None, tool_calls=CALLING["tool_calls"])}], jinja=TEXT_ONLY)
    assert all(f"leaves out the {part};" in sent.notes for part in ("tools", "tool calls", "tool results"))
    assert sent.answers == ['{"name": "weigh", "arguments": {"pet": "cat"}}</s>']
    assert "calls are plain JSON" in sent.notes


def test_a_tokenizers_template_for_tools_serves_requests_with_tools(send):
    sent = send([BODY, {"model": "m", "messages": [ASK]}], jinja={"default": TEXT_ONLY, "tool_use": TEMPLATE})
    assert sent.texts == [SENT, "<s><user>the cat?</s><assistant>"]


def test_a_request_that_the_template_refuses_is_left_out_by_name(send):
    jinja = "{{ raise_exception('No tools here') if tools }}" + TEMPLATE
    sent = send([BODY, {"model": "m", "messages": [ASK]}], jinja=jinja)
    assert (sent.ids, sent.prompts.total) == (["1"], 1)
    assert "Requests left out: 1 (0). The chat template failed: No tools here" in sent.notes
    with pytest.raises(IncompatibleError, match="No tools here"):
        send([BODY], jinja=jinja)


def test_the_datasets_keys_apply_to_a_logged_request(send):
    assert send([BODY], system="Hi.").texts == [SENT.replace("Be brief.", "Hi.")]
    assert send([BODY], system="").texts == [SENT.replace("<system>Be brief.</s>\n", "")]
    assert send([BODY], instruction="Now.").texts == [SENT.replace("the cat?", "Now.\n\nthe cat?")]
    assert len(send([BODY], context_tokens=600).prompts.first_turns[0].prompt_ids) == 600
    row = BODY | {"chat_template_kwargs": {"opening": "own"}}
    assert send([row]).texts == [SENT + "own"]
    assert send([row], template_args={"opening": "ours"}).texts == [SENT + "ours"]


PIECES = [
    {"tool_calls": [{"index": 0, "function": f}]}
    for f in ({"name": "weigh", "arguments": '{"pet"'}, {"arguments": ': "cat"}'})
]


@pytest.mark.parametrize(
    ("logged", "expected"),
    [
        (response("So", tool_calls=CALLING["tool_calls"]), 'So<call>weigh{"pet": "cat"}</s>'),
        (stream(*PIECES), '<call>weigh{"pet": "cat"}</s>'),
        (response("It is", "length"), "It is"),
        (stream({"content": "It is"}, reason=None), "It is"),
        (response("yes", reasoning_content="hmm"), "<think>hmm</think>yes</s>"),
        ('{"error": "none"}', '{"error": "none"}</s>'),
        ({"error": {"message": "busy"}}, None),
        ({"status_code": 502, "body": "Bad gateway"}, None),
        ({"choices": []}, None),
    ],
)
def test_an_answer_is_what_the_model_emitted(send, logged, expected):
    sent = send([{"request": BODY, "response": logged}])
    assert sent.answers == [expected]
    assert ("no recorded answer" in sent.notes) == (expected is None)


def test_an_answer_follows_a_prompt_that_opens_the_models_thinking(send):
    jinja = TEMPLATE.replace("{{ opening }}", "<think>").replace(
        "m.content", "m.content.split('</think>')[-1]"
    )
    rows = [
        BODY | {"response": each} for each in (response("hmm</think>yes"), response("yes", reasoning="hmm"))
    ]
    rows.append(BODY | {"response": response(None, tool_calls=CALLING["tool_calls"])})
    assert send(rows, jinja=jinja).answers == [*["hmm</think>yes</s>"] * 2, '<call>weigh{"pet": "cat"}</s>']


@pytest.mark.parametrize("template", [None, "vicuna_v1.1"])
def test_sentencepiece_gives_an_answer_a_space_only_where_the_template_does(send, template):
    sent = send([{"prompt": "Who?", "response": "the cat"}], sentencepiece=True, template=template)
    (request,) = sent.prompts.first_turns
    text = sent.tokenizer.decode(request.prompt_ids + sent.prompts.answer(request))
    assert text.endswith("ASSISTANT: the cat</s>" if template else "<assistant>the cat</s>")


def test_each_turn_of_a_conversation_has_its_answer(send):
    turns = [{"from": "human" if n % 2 == 0 else "gpt", "value": text} for n, text in enumerate("abcde")]
    sent = send([{"conversations": turns}])
    request, follow_up, answers = sent.prompts.first_turns[0], sent.prompts.follow_up(), []
    while answer := sent.prompts.answer(request):
        answers.append(sent.tokenizer.decode(answer))
        request = follow_up(SimpleNamespace(request=request, output_ids=answer))
    assert (answers, request.turn) == (["b</s>", "d</s>"], 2)


def test_one_digest_follows_the_requests_and_another_the_answers(read):
    plain, answered, other = read([BODY]), read([PAIR]), read([PAIR | {"response": response("No.")}])
    assert plain.digest == answered.digest == other.digest
    assert len({each.answers_digest for each in (plain, answered, other)}) == 3
    assert (plain.has_answers, answered.has_answers) == (False, True)
    edited = copy.deepcopy(BODY)
    edited["messages"][3]["content"] = "5 kg"
    changed = [BODY, edited, BODY | {"tools": None}, BODY | {"max_tokens": 8}]
    assert len({read([each]).digest for each in changed}) == 4


def test_malformed_lines_are_counted_and_named(read):
    good, unlimited = json.dumps(BODY), json.dumps(BODY | {"max_tokens": "many"})
    lines = [good[40:], good, "", good[:40], good, '{"prompt": [1, 2], "model": "m"}', unlimited, "null"]
    named = r"5 \(line 1, line 4, line 6, line 7, line 8\)"
    with pytest.raises(UserError, match=f"skip_invalid=true.*{named}"):
        read("\n".join(lines), skip_invalid=False)
    workload = read("\n".join(lines))
    assert len(workload.conversations) == 2
    assert named.replace("\\", "") in workload.notes[0]
    assert "left out: 4 (line 1, line 4," in read("\n".join(lines), history="generated").notes[0]


@pytest.mark.parametrize("row", [BODY, {"tools": TOOLS, "conversations": SHAREGPT}])
def test_a_log_runs_wherever_its_first_line_is_cut(read, row):
    line = json.dumps(row)
    for end in range(1, len(line)):
        workload = read(f"{line[:end]}\n{line}\n{line}\n")
        assert len(workload.conversations) == 2
        assert "left out: 1 (line 1)" in workload.notes[0]


def test_a_logs_other_lines_are_no_prompts(read):
    others = ["GET /health", {"level": "info", "text": "Server started"}, {"model": "e", "input": "Embed me"}]
    workload = read([BODY, *others, BODY])
    assert len(workload.conversations) == 2
    assert "left out: 3 (line 2, line 3, line 4)" in workload.notes[0]


@pytest.mark.parametrize("name", ["log.jsonl", "log.json"])
def test_a_large_log_is_sampled_without_holding_it(tmp_path, name):
    path, peaks = tmp_path / name, []
    for count in (400, 1600):
        rows = [json.dumps({"prompt": f"{n} " + "word " * 4000}) for n in range(count)]
        path.write_text("\n".join(rows) if name == "log.jsonl" else f"[{','.join(rows)}]")
        tracemalloc.start()
        assert len(load_workload(DatasetConfig(path=str(path), limit=4)).conversations) == 4
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0] < path.stat().st_size / 2


def test_the_trainer_reads_a_log_as_turns_with_their_answers(tmp_path):
    from harness.train.overlap import load_turns

    (tmp_path / "log.jsonl").write_text(json.dumps(PAIR))
    (each,) = load_turns(DatasetConfig(path=str(tmp_path / "log.jsonl"))).conversations
    assert (each.system, each.turns, each.answers) == ("Be brief.", ("the cat?",), ("It is old.",))
    with pytest.raises(UserError, match="turn by turn"):
        load_turns(DatasetConfig(history="recorded"))


def test_a_whole_logs_requests_wait_on_disk(tmp_path):
    texts = [random.Random(n).randbytes(20_000).hex() for n in range(200)]
    path = tmp_path / "log.jsonl"
    path.write_text("\n".join(json.dumps({"body": {"prompt": text}, "response": text}) for text in texts))
    tracemalloc.start()
    workload = load_workload(DatasetConfig(path=str(path)))
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    path.unlink()
    assert held < 1_000_000
    assert [each.logged.chat.messages[0]["content"] for each in workload.conversations] == texts
