"""Messages -> the text that a model reads, and the text that it writes."""

import json
import re
from collections.abc import Iterator
from datetime import datetime
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from harness.errors import IncompatibleError, UserError
from harness.workloads.logs import Chat
from harness.workloads.messages import Message
from harness.workloads.values import without

PLAIN = "plain"
SHIPPED = {path.stem: path for path in Path(__file__).with_name("templates").glob("*.jinja")}
# Llama 3.2 and gpt-oss write today's date into the prompt, which would change results overnight.
TODAY = datetime(2025, 1, 1)
CLOCK_CALL = re.compile(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""")
MOST_TEMPLATE_CHARACTERS = 1_000_000
MARK = "\uf8fe"  # a private character, to find where a template puts a text


class TemplateRefusalError(IncompatibleError):
    """The template raised an error on these messages."""


def read_template(template: str) -> str:
    """Jinja source, from a shipped template's name, a file or the source itself. `plain` stays as it is."""
    if template == PLAIN or "{{" in template or "{%" in template:
        return template
    try:
        with SHIPPED.get(template, Path(template).expanduser()).open(encoding="utf-8-sig") as file:
            source = file.read(MOST_TEMPLATE_CHARACTERS)
            if file.read(1):
                raise OSError(f"it is over the limit of {MOST_TEMPLATE_CHARACTERS:,} characters")
            return source
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot read the chat template {template}: {error}. "
            f"Give a UTF-8 Jinja file, or one of {', '.join([PLAIN, *SHIPPED])}."
        ) from error


class ChatTemplate:
    def __init__(self, tokenizer: Any, supplied: str | None, arguments: dict[str, Any]) -> None:
        self._tokenizer, self._arguments = tokenizer, arguments

        def source(tools: list[Any] | None) -> str:
            if supplied or not tokenizer.chat_template:
                found = read_template(supplied or PLAIN)
            else:
                found = tokenizer.get_chat_template(tools=tools)
            return CLOCK_CALL.sub(lambda call: repr(TODAY.strftime(call[1])), found)

        # Some tokenizers hold a second template, for requests with tools.
        self.source, self._tool_source = source(None), source([{}])

    def render(self, chat: Chat, answer: Message | None = None) -> str:
        """The prompt, or with an answer the finished exchange."""
        source = self._source_for(chat)
        if source == PLAIN:
            pieces = [each["content"] + ("" if each["role"] == "user" else "\n\n") for each in chat.messages]
            return "".join(pieces) + (answer["content"] if answer else "")
        messages = [*chat.messages, answer] if answer else chat.messages
        if "developer" not in source:
            messages = [
                each | {"role": "system"} if each["role"] == "developer" else each for each in messages
            ]
        own = {name: value for name, value in (chat.arguments or {}).items() if name in source}
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=source,
                add_generation_prompt=not answer,
                tokenize=False,
                **({"tools": chat.tools} if chat.tools else {}) | own | self._arguments,
            )
        except (TemplateError, TypeError, ValueError, RecursionError) as error:
            raise TemplateRefusalError(
                f"The chat template failed: {error}. Check dataset.template and dataset.template_args; "
                "for a template that takes no system prompt, set dataset.system=''."
            ) from error

    def ignored(self, chat: Chat, text: str) -> Iterator[str]:
        """The parts of a chat that make no difference to its text."""
        yield from (name for name in chat.arguments or () if name not in self._source_for(chat))
        changed = {
            "tools": chat._replace(tools=None),
            "tool calls": chat._replace(messages=[without(each, "tool_calls") for each in chat.messages]),
            "tool results": _marked(chat, "tool"),
            "system messages": _marked(chat, "system"),
        }
        for name, other in changed.items():
            if other != chat and self._try(other) == text:
                yield name

    def answer(self, chat: Chat, prompt: str, answer: Message) -> tuple[str, bool]:
        """What the model writes after `prompt` to give this answer, and whether the template could say it.

        Where it could not, the missing parts are written in the commonest way: reasoning between `<think>`
        tags, and calls as JSON.
        """
        blank = self._try(chat, {"role": "assistant", "content": MARK})
        opening, _, closing = blank.rpartition(MARK)
        whole = self._try(chat, answer)
        # A finished exchange need not begin with the prompt, which may have opened the model's thinking.
        start = prompt if whole.startswith(prompt) else _shared_start(opening, whole)
        text = whole[len(start) :]
        reasoning, calls = answer.get("reasoning_content", ""), answer.get("tool_calls", [])
        parts = [reasoning.strip(), answer["content"].strip(), *(each["function"]["name"] for each in calls)]
        if text and all(part in text for part in parts):
            return text, True
        thought = f"{'' if prompt.rstrip().endswith('<think>') else '<think>'}{reasoning}</think>"
        lines = [answer["content"], *(json.dumps(each["function"], ensure_ascii=False) for each in calls)]
        spelt = (thought if reasoning else "") + "\n".join(filter(None, lines))
        return spelt + closing, not (reasoning or calls)

    def _source_for(self, chat: Chat) -> str:
        return PLAIN if chat.raw else self._tool_source if chat.tools else self.source

    def _try(self, chat: Chat, answer: Message | None = None) -> str:
        try:
            return self.render(chat, answer)
        except TemplateRefusalError:
            return ""


def _shared_start(first: str, second: str) -> str:
    """Two different tags begin alike, so this stops short of a tag that it would cut."""
    pairs = enumerate(zip(first, second, strict=False))
    end = next((place for place, (one, other) in pairs if one != other), len(first))
    return re.sub(r"<[^<>\s]*$", "", second[:end])


def _marked(chat: Chat, role: str) -> Chat:
    return chat._replace(
        messages=[each | {"content": MARK} if each["role"] == role else each for each in chat.messages]
    )
