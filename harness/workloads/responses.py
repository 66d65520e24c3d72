"""A logged response, whole or streamed -> the assistant's message."""

from typing import Any

from harness.workloads.fields import Record
from harness.workloads.messages import Message, read_messages
from harness.workloads.remarks import Remark, Remarks
from harness.workloads.values import InvalidRowError, as_text, parsed

RESPONSE_FIELDS = ("response", "response_body", "completion", "output", "answer")


def read_response(record: Record, remarks: Remarks) -> tuple[Message | None, bool]:
    """The answer, if the row has one, and whether a token limit cut it off."""
    if (value := record.take(*RESPONSE_FIELDS)) is None:
        return None, False
    try:
        choice = _first_choice(value)
        message = choice.get("message") or choice
        (answer,) = read_messages([{**message, "role": "assistant"}], remarks)
    # A proxy may send anything.
    except (InvalidRowError, AttributeError, LookupError, TypeError, ValueError):
        answer = {}
    if not (answer.get("content") or answer.get("tool_calls") or answer.get("reasoning_content")):
        remarks.append((Remark.RESPONSE, "responses that are empty, failed or of an unknown form"))
        return None, False
    return answer, (choice.get("finish_reason") or record.take("finish_reason")) == "length"


def _first_choice(value: Any) -> Any:
    if isinstance(value, str) and value.startswith("data: {"):
        value = [parsed(line[5:]) for line in value.split("\n") if line.startswith("data: {")]
    elif isinstance(inner := parsed(value), dict) and {"choices", "status_code"} & inner.keys():
        value = inner  # Other JSON is the answer's own text.
    if isinstance(value, list) and any("choices" in each for each in value if isinstance(each, dict)):
        return _streamed(value)
    if not isinstance(value, dict):
        return {"content": value}
    if "body" in value:
        return _first_choice(value["body"]) if int(value.get("status_code") or 200) < 400 else {}
    return value["choices"][0] if "choices" in value else value


def _streamed(chunks: list[Any]) -> dict[str, Any]:
    texts = {"content": "", "reasoning_content": ""}
    calls: dict[int, dict[str, str]] = {}
    reason = None
    for choice in (each for chunk in chunks for each in chunk.get("choices") or () if not each.get("index")):
        delta = choice.get("delta") or {"content": choice.get("text")}
        texts["content"] += as_text(delta.get("content"))
        texts["reasoning_content"] += as_text(delta.get("reasoning_content") or delta.get("reasoning"))
        for piece in delta.get("tool_calls") or ():
            call = calls.setdefault(piece.get("index", 0), {"id": "", "name": "", "arguments": ""})
            for name in call:
                call[name] += as_text(piece.get(name) or (piece.get("function") or {}).get(name))
        reason = choice.get("finish_reason") or reason
    # A stream without a reason was broken off, so the model never stopped.
    return {**texts, "tool_calls": list(calls.values()), "finish_reason": reason or "length"}
