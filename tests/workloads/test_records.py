import pytest

from harness.errors import UserError
from harness.workloads import Conversation, DatasetConfig
from harness.workloads.records import to_conversations

DIALOGUE = [("system", "Be brief."), ("user", "q1"), ("assistant", "a1"), ("user", "q2")]
SHAREGPT_ROLES = {"system": "system", "user": "human", "assistant": "gpt"}


def convert(*records, field=None, skip_invalid=False, history="auto", notes=None):
    rows = [(f"line {number}", record) for number, record in enumerate(records, start=1)]
    config = DatasetConfig(field=field, skip_invalid=skip_invalid, history=history)
    return list(to_conversations(rows, config, [] if notes is None else notes))


def messages(pairs):
    return [{"role": role, "content": content} for role, content in pairs]


@pytest.mark.parametrize(
    "record",
    [
        messages(DIALOGUE),
        {"messages": messages(DIALOGUE), "prompt": "q1"},
        {"messages": messages((role, [{"type": "text", "text": text}]) for role, text in DIALOGUE)},
        {"system": "Be brief.", "messages": messages(DIALOGUE[1:])},
        {"conversations": [{"from": SHAREGPT_ROLES[role], "value": text} for role, text in DIALOGUE]},
    ],
)
def test_chat_records_keep_their_system_prompt_and_answers(record):
    assert convert(record) == [Conversation("0", "all", ("q1", "q2"), ("a1",), "Be brief.")]


def test_an_untidy_chat_becomes_alternating_turns():
    pairs = [("assistant", "Hi"), ("user", "a"), ("user", "b"), ("assistant", None), ("tool", "7")]
    (conversation,) = convert(messages([*pairs, ("assistant", "c"), ("user", "d")]), history="generated")
    assert (conversation.turns, conversation.answers) == (("a\n\nb", "d"), ("c",))


@pytest.mark.parametrize(
    ("record", "field", "turns"),
    [
        ({"turns": '["a", "b"]'}, None, ("a", "b")),
        ({"prompt": '["a", "b"]'}, None, ('["a", "b"]',)),
        ({"prompt": ["a", "b"]}, None, ("a", "b")),
        ({"turns": None, "prompt": "a"}, None, ("a",)),
        ({"instruction": "Sort.", "input": "b a"}, None, ("Sort.\n\nb a",)),
        ({"prompt": "a", "My Question": "b"}, "my_question", ("b",)),
    ],
)
def test_the_prompt_field(record, field, turns):
    assert convert(record, field=field)[0].turns == turns


def test_an_id_of_zero_is_an_id():
    conversations = convert({"id": 5, "text": "a"}, {"id": 0, "text": "b"})
    assert [each.prompt_id for each in conversations] == ["5", "0"]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"id": "1", "prompt": "b"}, "duplicate id '1' .line 1"),
        ({"body": "b"}, r"no prompt field.*\['body'\].*dataset.field"),
        ({"prompt": " "}, "empty prompt"),
        ({"turns": []}, "empty prompt"),
        ({"turns": "['a' 'b']"}, "not a JSON list"),
        ({"prompt": {"en": "b"}}, "where text belongs"),
        ({"prompt": "\ud83d"}, "half a character"),
        (messages([("narrator", "b")]), "role 'narrator'"),
        (messages([("user", [{"type": "image_url"}])]), "not text"),
        (None, "not a record"),
    ],
)
def test_an_invalid_row_is_named_and_can_be_left_out(record, message):
    notes, valid = [], {"id": 1, "prompt": "a"}
    with pytest.raises(UserError, match=f"line 2 .*{message}"):
        convert(valid, record)
    assert convert(valid, record, skip_invalid=True, notes=notes) == [Conversation("1", "all", ("a",))]
    assert "left out: 1" in notes[0]


@pytest.mark.parametrize("skip_invalid", [False, True])
def test_a_named_field_is_never_replaced_by_another(skip_invalid):
    with pytest.raises(UserError, match="no field 'promt'"):
        convert({"prompt": "a"}, field="promt", skip_invalid=skip_invalid)
