"""OpenAI's and ShareGPT's messages -> the user's turns and the given answers."""

from collections.abc import Iterable
from typing import Any

from harness.workloads.fields import Record
from harness.workloads.remarks import Remark, Remarks
from harness.workloads.values import InvalidRowError, as_text

ROLE_FIELDS = ("role", "from")
CONTENT_FIELDS = ("content", "value", "text")
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
    **dict.fromkeys(
        ("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"
    ),
}


def role_of(message: Record) -> str:
    role = as_text(message.take(*ROLE_FIELDS)).strip().lower()
    if role not in ROLES:
        raise InvalidRowError(
            f"has a message with the role {role!r:.60}. Use system, user, assistant or tool"
        )
    return ROLES[role]


def texts_of(message: Record, remarks: Remarks) -> list[str]:
    """The content's parts that are text."""
    content = message.take(*CONTENT_FIELDS)
    texts = []
    for part in content if isinstance(content, list) else [content]:
        if isinstance(part, dict) and part.get("text") is None and isinstance(content, list):
            kind = as_text(part.get("type")) or "other"
            remarks.append((Remark.PART, f"{kind} parts"))
        else:
            texts.append(as_text(part.get("text", part) if isinstance(part, dict) else part))
    remarks += [(Remark.PART, name) for name in ("images", "audio", "attachments") if message.peek(name)]
    return texts


def dialogue(prompt: list[Any], remarks: Remarks) -> tuple[str, list[str], list[str]]:
    """The system prompt, the user's turns and the given answers."""
    if not any(isinstance(item, dict) for item in prompt):
        return "", prompt, []
    system: list[str] = []
    turns: list[list[str]] = []
    answers: list[list[str]] = []
    for item in prompt:
        message = Record(item if isinstance(item, dict) else {})
        role = role_of(message)
        if role == "call" or message.take("tool_calls", "function_call"):
            remarks.append((Remark.TOOLS, "tool calls"))
        if role == "tool":
            remarks.append((Remark.TOOLS, "tool results"))
        elif role == "system":
            system += texts_of(message, remarks)
            if turns:
                remarks.append((Remark.MOVED, "later system messages"))
        elif role == "user":
            if len(turns) == len(answers):
                turns.append([])
            turns[-1] += texts_of(message, remarks)
        elif role == "assistant" and not turns:
            remarks.append((Remark.PART, "assistant messages before the user's first"))
        elif role == "assistant":
            if len(answers) < len(turns):
                answers.append([])
            answers[-1] += texts_of(message, remarks)
    return _join(system), [_join(turn) for turn in turns], [_join(answer) for answer in answers]


def _join(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))
