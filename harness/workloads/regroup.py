"""Rows that hold less or more than one conversation -> a row for each conversation."""

from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

from harness.workloads.fields import ID_FIELDS, PROMPT_FIELDS, ROLE_FIELDS, Record
from harness.workloads.messages import CONTENT_FIELDS, ROLES
from harness.workloads.values import Row, is_list_of, without

THREAD_FIELDS = ("message_tree_id", "conversation_id", "thread_id", "session_id", "chat_id")
BRANCHES = "replies_in_other_branches"  # a field that nothing takes, so that a note names it


def regroup(rows: Iterable[Row]) -> Iterator[Row]:
    return _threads((where, each) for where, row in rows for each in _unfolded(row))


def _unfolded(row: Any) -> Iterator[Any]:
    if not isinstance(row, dict):
        yield row
    elif is_list_of(row.get("paragraphs"), dict) and all(
        is_list_of(each.get("qas"), dict) for each in row["paragraphs"]
    ):
        # SQuAD's files nest questions in paragraphs in articles.
        for paragraph in row["paragraphs"]:
            shared = without(row, "paragraphs", *ID_FIELDS) | without(paragraph, "qas", *ID_FIELDS)
            yield from (shared | question for question in paragraph["qas"])
    elif isinstance(row.get("prompt"), dict) and "replies" in row["prompt"]:
        # OpenAssistant's trees nest replies in messages.
        path = [row["prompt"]]
        while is_list_of(path[-1].get("replies"), dict) and path[-1]["replies"]:
            path.append(path[-1]["replies"][0])
        branches = any(len(each["replies"]) > 1 for each in path[:-1]) or None
        thread = {"id": row.get("message_tree_id"), "messages": path, BRANCHES: branches}
        yield without(row, "prompt", "message_tree_id") | thread
    elif row.keys() == {"id", "data"} and is_list_of(row["data"], str):
        # UltraChat's files alternate between the two speakers.
        speakers = zip(cycle(("user", "assistant")), row["data"])
        yield {"id": row["id"], "messages": [{"role": role, "content": text} for role, text in speakers]}
    else:
        yield row


def _threads(rows: Iterable[Row]) -> Iterator[Row]:
    """Gather neighbouring rows that are one message each. Of a tree, follow each message's first reply."""
    start, thread = "", dict[str, Any]()
    last = Record({})
    for where, row in rows:
        message = Record(row if isinstance(row, dict) else {})
        role = _role(message)
        if thread and not (role and _continues(last, message)):
            yield start, thread
            thread = {}
        if not role:
            yield where, row
        elif not thread:
            start, last = where, message
            id_ = message.take(*THREAD_FIELDS, *ID_FIELDS)
            own = (*ROLE_FIELDS, *CONTENT_FIELDS, *THREAD_FIELDS, *ID_FIELDS, "message_id")
            thread = without(message.fields, *own) | {"id": id_, "messages": [row]}
        elif (parent := message.peek("parent_id")) is None or parent == last.take("message_id", "id"):
            thread["messages"].append(row)
            last = message
        else:
            thread[BRANCHES] = True
    if thread:
        yield start, thread


def _role(message: Record) -> str | None:
    role = message.take(*ROLE_FIELDS)
    if not isinstance(role, str) or message.fields.keys().isdisjoint(CONTENT_FIELDS):
        return None
    has_prompt = any(name != "text" and message.peek(name) is not None for name in PROMPT_FIELDS)
    return None if has_prompt else ROLES.get(role.strip().lower())


def _continues(last: Record, message: Record) -> bool:
    ids = last.take(*THREAD_FIELDS), message.take(*THREAD_FIELDS)
    if ids != (None, None):
        return ids[0] == ids[1]
    before, role = _role(last), _role(message)
    return not (before == role == "user" or before != role == "system")
