"""Which fields of a row make its prompt, by their names and by what they hold."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import permutations
from string import ascii_uppercase
from typing import Any

from harness.workloads.remarks import SPELT_MISSING, Remark, Remarks, listed
from harness.workloads.values import InvalidRowError, as_text, is_missing, key, not_text, parsed, unpacked

# Each in order of preference.
LIST_FIELDS = ("turns", "messages", "conversations", "conversation")
TEXT_FIELDS = ("prompt", "question", "instruction", "text", "query", "problem", "input", "inputs")
PROMPT_FIELDS = (*LIST_FIELDS, *TEXT_FIELDS)
ID_FIELDS = ("question_id", "prompt_id", "task_id", "id", "custom_id", "request_id", "conversation_id")
ROLE_FIELDS = ("role", "from")
SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
DOCUMENT_FIELDS = (
    *("context", "contexts", "ctxs", "document", "documents", "passage", "passages"),
    *("paragraph", "paragraphs", "article", "story"),
)
PASSAGE_FIELDS = ("title", "text", "content", "page_content", "passage_text", "paragraph_text", "sentences")
CHOICE_FIELDS = ("choices", "options")
CHOICE_COLUMNS = ("", "choice_", "option_")  # before each choice's letter
INDEX_COLUMNS = ("", "index", "unnamed:_0", "__index_level_0__")
# No part of any prompt, so not worth a note.
SOLUTION_FIELDS = (
    *("answer", "answers", "reference", "response", "completion", "output", "solution"),
    *("canonical_solution", "highlights", "chosen", "rejected", "answerkey", "expected", "ground_truth"),
)

_NUMBER = re.compile(r"[-+]?[\d.,]+(e[-+]?\d+)?|inf|true|false", re.IGNORECASE)
_WORD = re.compile(r"[\w./:#-]+", re.ASCII)
# A list of messages, unless a question about it follows.
_MESSAGES = re.compile(r"""\s*\[\s*\{\s*['"](role|from|content)['"]\s*:(?!.*\}\s*\]\s*\w)""", re.DOTALL)


class Record:
    """A row's fields. It keeps track of those that nothing has taken."""

    def __init__(self, row: dict[Any, Any]) -> None:
        self.fields = {key(name): value for name, value in row.items()}
        self.remarks: Remarks = []
        self._taken: set[str] = set()

    def peek(self, name: str) -> Any:
        value = self.fields.get(name)
        return None if is_missing(value) else value

    def take(self, *names: str) -> Any:
        """The first of these that holds something."""
        for name in names:
            if name in self.fields and (value := self.peek(name)) is not None:
                self._taken.add(name)
                return value
        return None

    def took(self, name: str) -> bool:
        return name in self._taken

    def left_out(self, *ignored: str) -> list[str]:
        """Not pandas' row numbers, nor an empty list that a table holds as text."""
        unused = {name: self.peek(name) for name in self.fields if not (self.took(name) or name in ignored)}
        return [
            name
            for name, value in unused.items()
            if value not in (None, "[]", "{}") and not (name in INDEX_COLUMNS and str(value).isdigit())
        ]


class PromptFinder:
    """Judges each column by the first rows, since one cell cannot tell a count from the prompt "42"."""

    def __init__(self, rows: Iterable[Any], chosen: Sequence[str], in_log: bool = False) -> None:
        self._chosen = chosen
        self._adds_parts = not (chosen or in_log)
        self._rivals: set[tuple[str, ...]] = set()  # filled in one row, so neither stands in for the other
        columns = defaultdict(list)
        for record in (Record(row) for row in rows if isinstance(row, dict)):
            filled = [name for name in (*PROMPT_FIELDS, *DOCUMENT_FIELDS) if record.peek(name) is not None]
            self._rivals.update(permutations(filled, 2))
            for name in filled:
                value = record.fields[name]
                columns[name].append("a b" if isinstance(value, list | dict) else str(value)[:200].strip())
        self._numbers = {name for name, cells in columns.items() if all(map(_NUMBER.fullmatch, cells))}
        self._words = {name for name, cells in columns.items() if all(map(_WORD.fullmatch, cells))}
        self._labels = {name for name in self._words if re.search(r"[\d_]", "".join(columns[name]))}
        self._prose = {name for name, cells in columns.items() if any(" " in cell for cell in cells)}

    def prompt(self, record: Record) -> list[Any]:
        """The user's turns as texts, or messages."""
        if len(self._chosen) > 1:
            return [_joined(record, self._chosen)]
        name = self._chosen[0] if self._chosen else self._choose(record)
        items = _items(name, _named(record, name))
        if has_messages(items):
            return items
        if len(items) > 1 and name not in ("turns", "prompt"):
            record.remarks.append((Remark.NO_ROLES, name))
        turns = list(map(as_text, items))
        if self._adds_parts and turns and turns[0].strip():
            parts = self._parts(record, name, turns[0])
            record.remarks.append((Remark.SOURCE, " + ".join(parts)))
            turns[0] = "\n\n".join(parts.values())
            return _after_history(record, turns)
        return turns

    def _choose(self, record: Record) -> str:
        names = [name for name in PROMPT_FIELDS if name in record.fields]
        for name in names:
            if name in LIST_FIELDS and _is_dialogue(unpacked(record.fields[name])):
                return name
        names = [name for name in names if name in TEXT_FIELDS or name not in self._numbers]
        if not names:
            raise _lacks(record, f"prompt field ({', '.join(PROMPT_FIELDS)}) with text in it")
        labels = self._labels if self._prose.intersection(names, TEXT_FIELDS) else ()
        best, *others = sorted(names, key=lambda n: (n in self._numbers, n in labels, n in LIST_FIELDS))
        spare = (
            n for n in others if (best, n) not in self._rivals and (n in TEXT_FIELDS or best in LIST_FIELDS)
        )
        return next((name for name in (best, *spare) if record.peek(name) is not None), best)

    def _parts(self, record: Record, name: str, question: str) -> dict[str, str]:
        """The question with the texts that it is about, and with its choices."""
        about = {}
        for other in ("input", *DOCUMENT_FIELDS):
            if other == name or other not in record.fields:
                continue
            text = "\n\n".join(_passages(record.fields[other]))
            # An instruction's subject may well be a number or one word. Beside a question, that is a label.
            labels = self._labels if other == "input" else self._words
            is_label = other in self._numbers or other in labels or text.lower() in SPELT_MISSING
            if text and (name == "instruction" or not is_label):
                record.take(other)
                if name == "instruction" or len(text) < 20 or text not in question:
                    about[other] = text
        if name == "instruction":
            parts = {name: question} | about
        else:
            subject = {"input": about.pop("input")} if "input" in about else {}
            parts = about | {name: question} | subject
        return parts | ({"choices": choices} if (choices := _choices(record)) else {})


def has_role(value: Any) -> bool:
    return isinstance(value, dict) and not value.keys().isdisjoint(ROLE_FIELDS)


def has_messages(prompt: list[Any]) -> bool:
    return any(isinstance(item, dict) for item in prompt)


def _lacks(record: Record, what: str) -> InvalidRowError:
    return InvalidRowError(
        f"has no {what}, only [{listed([f'{name!r:.60}' for name in record.fields])}]. "
        "Set dataset.field to one of those (a table's first row must be its header)"
    )


def _named(record: Record, name: str) -> Any:
    """A field, or with a dot one inside a field."""
    if key(name) in record.fields:
        return record.take(key(name))
    outer, _, inner = name.partition(".")
    if inner and isinstance(value := unpacked(record.take(key(outer))), dict):
        nested = Record(value)
        found = _named(nested, inner)
        record.remarks += [(Remark.FIELD, f"{outer}.{other}") for other in nested.left_out()]
        return found
    raise _lacks(record, f"field {name!r}")


def _joined(record: Record, names: Sequence[str]) -> str:
    texts = []
    for name in names:
        value = _named(record, name)
        text = (key(name) in CHOICE_FIELDS and _choices(record)) or "\n\n".join(_passages(value))
        texts.append(text or as_text(value))
    return "\n\n".join(filter(None, texts))


def _after_history(record: Record, turns: list[str]) -> list[Any]:
    """LLaMA-Factory keeps the earlier turns apart, as pairs of a question and its answer."""
    pairs = parsed(record.peek("history"))
    if not (pairs and isinstance(pairs, list) and all(isinstance(p, list) and len(p) == 2 for p in pairs)):
        return turns
    record.take("history")
    earlier = [each for pair in pairs for each in zip(("user", "assistant"), pair, strict=True)]
    return [{"role": role, "content": text} for role, text in (*earlier, *(("user", t) for t in turns))]


def _is_dialogue(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, str | dict) for item in value)


def _items(name: str, value: Any) -> list[Any]:
    inner = unpacked(value)
    if isinstance(inner, list) and (key(name) in LIST_FIELDS or any(map(has_role, inner))):
        value = inner
    elif isinstance(inner, str) and (
        _MESSAGES.match(inner) or (key(name) in LIST_FIELDS and inner.lstrip().startswith("["))
    ):
        raise InvalidRowError(f"has {name} that are not a JSON list. Write them as JSON, with double quotes")
    items = value if isinstance(value, list) else [value]
    if all(isinstance(item, dict) and item.keys() == {"content"} for item in items):  # as Arena-Hard's
        items = [item["content"] for item in items]
    items = [None if is_missing(item) else item for item in items]
    if isinstance(value, dict) and not has_role(value):
        raise not_text(value)
    if isinstance(value, bool) or (
        isinstance(value, list) and any(isinstance(item, int | float) for item in items)
    ):
        raise InvalidRowError(
            "has a number or a truth value where a turn's text belongs. "
            "Give prompts as text, not token ids, and give a table's columns their names"
        )
    return items


def _passages(value: Any) -> Iterator[str]:
    if isinstance(value, list):
        for item in value:
            yield from _passages(item)
    elif isinstance(value, dict):
        rows = unpacked(value)
        yield from _passages(rows if isinstance(rows, list) else [value.get(name) for name in PASSAGE_FIELDS])
    elif not isinstance(value, bytes) and (text := as_text(value)):
        yield text


def _choices(record: Record) -> str:
    """A line for each, from a list, a mapping of letters to texts, or a column for each letter."""
    options = []
    for name in CHOICE_FIELDS:
        value = unpacked(record.fields.get(name))
        if isinstance(value, dict) and all(len(label) == 1 for label in value):
            options = list(value.items())
        elif isinstance(value, list):
            options = [
                (each.get("label", letter), each.get("text")) if isinstance(each, dict) else (letter, each)
                for letter, each in zip(ascii_uppercase, value, strict=False)
            ]
        if (
            options
            and len(options) == len(value)
            and all(isinstance(t, str | int | float) for _, t in options)
        ):
            record.take(name)
            return _lettered(options)
    for prefix in CHOICE_COLUMNS:
        if all(prefix + letter in record.fields for letter in "abc"):
            options = [(letter, record.take(prefix + letter.lower())) for letter in ascii_uppercase[:10]]
            return _lettered([(letter, text) for letter, text in options if text is not None])
    return ""


def _lettered(options: Iterable[tuple[Any, Any]]) -> str:
    return "\n".join(f"{as_text(label)}. {as_text(text)}" for label, text in options)
