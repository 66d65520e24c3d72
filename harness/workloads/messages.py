"""OpenAI's and ShareGPT's messages -> the one form that chat templates take."""

from collections.abc import Iterable
from typing import Any

from harness.workloads.fields import ROLE_FIELDS, Record, has_messages
from harness.workloads.remarks import Remark, Remarks
from harness.workloads.values import InvalidRowError, as_text, is_list_of, parsed

Message = dict[str, Any]

CONTENT_FIELDS = ("content", "value", "text", "refusal")
READ_FIELDS = (
    *ROLE_FIELDS,
    *CONTENT_FIELDS,
    *("tool_calls", "function_call", "reasoning_content", "reasoning", "name", "tool_call_id"),
)
CALL_ROLES = ("function_call", "tool_call")
RESULT_ROLES = ("tool", "function", "observation", "function_response", "tool_response", "ipython")
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model", *CALL_ROLES), "assistant"),
    **dict.fromkeys(RESULT_ROLES, "tool"),
}
SYSTEM_ROLES = ("system", "developer")


def read_messages(items: Iterable[Any], remarks: Remarks, separator: str = "\n") -> list[Message]:
    """As a server hands them to the template: content is text, and a call's arguments are an object."""
    messages: list[Message] = []
    for item in items:
        record = Record(item if isinstance(item, dict) else {})
        role = as_text(record.take(*ROLE_FIELDS)).strip().lower()
        if role not in ROLES:
            raise InvalidRowError(
                f"has a message with the role {role!r:.60}. Use system, user, assistant or tool"
            )
        if role in CALL_ROLES and isinstance(parsed(record.take(*CONTENT_FIELDS)), dict | list):
            # ShareGPT gives calls a message of their own, though they end the answer before it.
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": ""})
            messages[-1].setdefault("tool_calls", []).extend(_calls(record.take(*CONTENT_FIELDS)))
            continue
        message: Message = {"role": ROLES[role], "content": _join(_texts(record, remarks), separator)}
        if calls := record.take("tool_calls", "function_call"):
            message["tool_calls"] = _calls(calls)
        if reasoning := record.take("reasoning_content", "reasoning"):
            message["reasoning_content"] = as_text(reasoning)
        message |= {name: as_text(value) for name in ("name", "tool_call_id") if (value := record.take(name))}
        messages.append(message)
    return messages


def read_tools(value: Any) -> list[dict[str, Any]]:
    """ShareGPT, and OpenAI's older `functions`, give bare schemas."""
    return [
        {"type": "function", "function": tool} if "name" in tool and "type" not in tool else tool
        for tool in _objects(value, "tools")
    ]


def dialogue(prompt: list[Any], remarks: Remarks) -> tuple[str, list[str], list[str]]:
    """The system prompt, the user's turns and the given answers."""
    if not has_messages(prompt):
        return "", prompt, []
    system: list[str] = []
    turns: list[list[str]] = []
    answers: list[list[str]] = []
    for message in read_messages(prompt, remarks, "\n\n"):
        role, text = message["role"], message["content"]
        if "tool_calls" in message or role == "tool":
            remarks.append((Remark.TOOLS, "tool results" if role == "tool" else "tool calls"))
        if role in SYSTEM_ROLES:
            system.append(text)
            if turns:
                remarks.append((Remark.MOVED, "later system messages"))
        elif role == "user":
            if len(turns) == len(answers):
                turns.append([])
            turns[-1].append(text)
        elif role == "assistant" and not turns:
            remarks.append((Remark.PART, "assistant messages before the user's first"))
        elif role == "assistant":
            if len(answers) < len(turns):
                answers.append([])
            answers[-1].append(text)
    return _join(system), [_join(turn) for turn in turns], [_join(answer) for answer in answers]


def with_preface(messages: list[Message], preface: str | None) -> list[Message]:
    """With this text before the first user message's."""
    first = next((each for each in messages if each["role"] == "user"), None) if preface else None
    return [
        each | {"content": f"{preface}\n\n{each['content']}"} if each is first else each for each in messages
    ]


def _texts(message: Record, remarks: Remarks) -> list[str]:
    """The content's parts that are text."""
    content = message.take(*CONTENT_FIELDS)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and part.get("text") is None and isinstance(content, list):
            remarks.append((Remark.PART, f"{as_text(part.get('type')) or 'other'} parts"))
        else:
            texts.append(as_text(part.get("text", part) if isinstance(part, dict) else part))
    remarks += [(Remark.PART, name) for name in ("images", "audio", "attachments") if message.peek(name)]
    return texts


def _calls(value: Any) -> list[dict[str, Any]]:
    calls = []
    for call in _objects(value, "tool calls"):
        function = call.get("function") or call
        if not isinstance(function, dict) or not function.get("name"):
            raise InvalidRowError("has a tool call without a function's name. Mend it")
        arguments = parsed(function.get("arguments") or function.get("parameters") or {})
        named = {"type": "function", "function": {"name": as_text(function["name"]), "arguments": arguments}}
        calls.append({"id": as_text(call["id"]), **named} if call.get("id") else named)
    return calls


def _objects(value: Any, what: str) -> list[dict[str, Any]]:
    value = parsed(value) or []
    objects = value if isinstance(value, list) else [value]
    if not is_list_of(objects, dict):
        raise InvalidRowError(f"has {what} that are not JSON objects. Mend them")
    return objects


def _join(texts: Iterable[str], separator: str = "\n\n") -> str:
    return separator.join(filter(None, texts))
