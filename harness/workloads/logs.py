"""A row of a request log -> the one request that was sent, and its answer."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from harness.workloads.config import DatasetConfig
from harness.workloads.fields import PROMPT_FIELDS, SYSTEM_FIELDS, Record, has_messages
from harness.workloads.messages import (
    READ_FIELDS,
    SYSTEM_ROLES,
    Message,
    read_messages,
    read_tools,
    with_preface,
)
from harness.workloads.packed import Packed, Spool
from harness.workloads.remarks import Remark
from harness.workloads.responses import read_response
from harness.workloads.values import InvalidRowError, as_text, key, parsed, without

WRAPPERS = ("body", "request", "request_body")
VAGUE_WRAPPERS = ("payload", "params", "kwargs", "input")  # Beside a prompt, these hold what it is about.
LIMITS = ("max_completion_tokens", "max_tokens", "max_output_tokens", "max_new_tokens", "n_predict")
PARAMETERS = (
    *LIMITS,
    *("temperature", "top_p", "stop", "stream", "response_format", "tool_choice", "chat_template_kwargs"),
)
# They change no token, so no note names them.
BOOKKEEPING = (
    *(
        "method",
        "url",
        "path",
        "endpoint",
        "headers",
        "stream",
        "stream_options",
        "user",
        "metadata",
        "store",
    ),
    *("timestamp", "time", "ts", "created", "created_at", "latency", "latency_ms", "duration_ms"),
    *("status", "status_code", "usage", "conversation_id", "session_id", "user_id"),
)
EXCERPT = 200  # characters
WRAPPED = "\0wrapped"  # a field that no file has


class Chat(NamedTuple):
    """What a chat template is given."""

    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    arguments: dict[str, Any] | None = None
    raw: bool = False  # a completion request, which takes no template


@dataclass(frozen=True, slots=True)
class Logged:
    request: Packed  # a Chat
    limit: int | None  # its own, in output tokens
    answer: Packed | None  # a Message
    cut: bool  # whether the answer ended without a stop token

    @property
    def chat(self) -> Chat:
        return Chat(*self.request.open())

    def moved(self, spool: Spool) -> "Logged":
        return replace(self, request=spool.move(self.request), answer=self.answer and spool.move(self.answer))


def unwrapped(row: Any) -> Any:
    """A batch file's line, or a request with its response, with the body's fields beside the others."""
    if isinstance(row, list) and len(row) > 1 and isinstance(row[1], dict) and "choices" in row[1]:
        row = {"request": row[0], "response": row[1]}
    if not isinstance(row, dict):
        return row
    for name in filter(row.get, WRAPPERS + VAGUE_WRAPPERS):
        body, rest = parsed(row[name]), without(row, name)
        is_subject = name in VAGUE_WRAPPERS and any(map(rest.get, PROMPT_FIELDS))
        if isinstance(body, dict) and body.keys() & {"messages", "prompt", "body"} and not is_subject:
            return unwrapped(rest | body | {WRAPPED: True})
    # OpenAI's SDK sends these as fields of the body.
    extra = row.get("extra_body")
    return without(row, "extra_body") | extra if isinstance(extra, dict) else row


def is_body(record: Record) -> bool:
    """Datasets have a `model` column too, so beside a `prompt` that alone shows little."""
    if WRAPPED in record.fields:
        return True
    # A table's cells are all text, so its `temperature` column may be anything.
    parameters = {name for name in PARAMETERS if not isinstance(record.peek(name), str | None)}
    has_model = record.peek("model") is not None
    if record.peek("messages") is not None:
        return bool(parameters) or has_model
    if has_model:
        return "prompt" in record.fields and (bool(parameters) or len(record.fields) == 2)
    return "prompt" in record.fields and not parameters.isdisjoint(LIMITS)


def is_log(rows: list[Any]) -> bool:
    """Most rows show it. The others are then bodies too, though they set no parameter."""
    bodies = [is_body(Record(row)) for row in rows if isinstance(row, dict)]
    return any(bodies) and 2 * sum(bodies) >= len(bodies)


def has_tools(record: Record, messages: list[Message]) -> bool:
    tools = parsed(record.peek("tools") or record.peek("functions"))
    declared = isinstance(tools, list) and any(isinstance(tool, dict) for tool in tools)
    return declared or any("tool_calls" in each or each["role"] == "tool" for each in messages)


def read_request(
    record: Record, prompt: list[Any], config: DatasetConfig, in_log: bool
) -> tuple[Logged, str] | None:
    """The request and an excerpt of its last user message, unless the model is to continue the row."""
    body, remarks = in_log or is_body(record), record.remarks.copy()
    has_roles = has_messages(prompt)
    messages = read_messages(prompt if has_roles else [{"role": "user", "content": prompt[:1]}], remarks)
    if config.history == "auto" and not (body or has_tools(record, messages)):
        return None
    raw = body and not has_roles and record.took("prompt")
    if not has_roles and len(prompt) > 1 and not raw:
        record.remarks.append((Remark.UNRECORDED, "lists of the user's turns"))
        return None
    record.remarks[:] = [each for each in remarks if each[0] is not Remark.NO_ROLES]
    if raw:
        record.remarks.append((Remark.RAW, "completion requests"))
    if raw and len(prompt) > 1:
        record.remarks.append((Remark.PART, "a request's prompts after its first"))
    for message in prompt if has_roles else ():
        unread = [name for name, value in message.items() if value and key(name) not in READ_FIELDS]
        record.remarks += [(Remark.UNAPPLIED, f"a message's {name}") for name in unread]
    answer, cut = read_response(record, record.remarks)
    if not answer and len(messages) > 1 and messages[-1]["role"] == "assistant":
        last = messages.pop()
        answer = last if last["content"] or "tool_calls" in last else None
    messages = _with_system(record, messages, config)
    if not any(each["content"].strip() for each in messages):
        raise InvalidRowError("has an empty prompt. Fill it in or set dataset.field")

    arguments = parsed(record.take("chat_template_kwargs"))
    if not isinstance(arguments, dict | None):
        raise InvalidRowError("has chat_template_kwargs that are not a JSON object. Mend them")
    tools = None if raw else read_tools(record.take("tools", "functions")) or None
    chat = Chat(with_preface(messages, config.instruction), tools, arguments, raw)
    if model := as_text(record.take("model")):
        record.remarks.append((Remark.MODELS, model))
    if config.turns and sum(each["role"] == "user" for each in messages) > config.turns:
        record.remarks.append((Remark.UNAPPLIED, "dataset.turns"))
    question = next((each["content"] for each in reversed(messages) if each["role"] == "user"), "")
    excerpt = question if len(question) <= EXCERPT else f"{question[:EXCERPT]} [...]"
    return Logged(Packed.of(chat), _limit(record), Packed.of(answer) if answer else None, cut), excerpt


def _with_system(record: Record, messages: list[Message], config: DatasetConfig) -> list[Message]:
    if config.system is None and messages[0]["role"] in SYSTEM_ROLES:
        return messages
    own = record.take(*SYSTEM_FIELDS)
    system = own if config.system is None else config.system
    others = [each for each in messages if config.system is None or each["role"] not in SYSTEM_ROLES]
    return read_messages([{"role": "system", "content": system}] if system else [], record.remarks) + others


def _limit(record: Record) -> int | None:
    # A table holds 64 as text, and pandas as 64.0 where another row has no limit.
    limit = as_text(record.take(*LIMITS)).strip().removesuffix(".0")
    if limit in ("", "-1"):  # llama.cpp's "no limit"
        return None
    if not (limit.isdecimal() and len(limit) < 20 and int(limit)):
        raise InvalidRowError(f"has the token limit {limit!r:.40}. Give a whole number above 0")
    return int(limit)
