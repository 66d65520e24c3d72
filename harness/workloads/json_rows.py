"""The rows of a JSON file: a line each, an array's items, or a table in one of pandas' orients."""

import re
from collections.abc import Iterable, Iterator
from io import TextIOWrapper
from itertools import chain, count, islice, pairwise
from json import JSONDecodeError
from typing import Any

from harness.errors import UserError
from harness.workloads.fields import ID_FIELDS, LIST_FIELDS, has_role
from harness.workloads.logs import WRAPPED, unwrapped
from harness.workloads.remarks import listed
from harness.workloads.values import (
    DECODER,
    MOST_READ_CHARACTERS,
    TOO_DEEP,
    InvalidRowError,
    Row,
    is_list_of,
    key,
    lines,
    too_large,
    transposed,
)

WRAPPERS = ("data", "rows", "records", "prompts", "questions", "requests")
CHUNK = 1 << 20
HEAD_LINES = 20
_VISIBLE = re.compile(r"\S")


def read_json(stream: TextIOWrapper, location: str, known: set[str], notes: list[str]) -> Iterator[Row]:
    # A log's line may be cut inside a character, which spoils only that line.
    stream.reconfigure(errors="surrogateescape")
    by_line = _is_json_lines(stream, location)
    stream.seek(0)
    if by_line:
        for number, line in enumerate(lines(stream, location), start=1):
            if not line.isspace():
                yield f"{location}, line {number}", _parse_line(line, number)
        return
    scanner = _Scanner(stream, location)
    items: Iterable[Any] | None = scanner.items()
    if scanner.peek() != "[":
        values = scanner.values()
        head = list(islice(values, 2))
        items = _table(head[0][1], known, notes) if len(head) == 1 else None
        if items is None:
            yield from chain(head, values)
    for number, item in enumerate(items or ()):
        yield f"{location}, item {number}", item


def _is_json_lines(stream: TextIOWrapper, location: str) -> bool:
    """Extensions do not tell, and a log's first line may be as damaged as any other."""
    opening = stream.read(CHUNK).lstrip()
    if opening.startswith("[") and "\n" not in opening:
        return False
    stream.seek(0)
    filled = chain(filter(None, map(str.strip, lines(stream, location))), [""])
    for number, (line, after) in enumerate(islice(pairwise(filled), HEAD_LINES)):
        if number == 0 and not line.startswith(("[", "{")):
            return True
        if number == 0 and (line == "[" or not after):
            return False
        # Inside a larger value, a comma or a closing bracket would follow a whole one.
        if isinstance(_parse_line(line, 0), dict | list) and not after.startswith((",", "]", "}")):
            return True
    return False


def _parse_line(line: str, number: int) -> Any:
    try:
        line.encode()
        return DECODER.decode(line.rstrip())
    except UnicodeError:
        return InvalidRowError("is not UTF-8 text. Save it as UTF-8")
    except RecursionError:
        return InvalidRowError(TOO_DEEP)
    except ValueError as error:
        cause = (
            f"{error.msg}: line {number} column {error.colno}"
            if isinstance(error, JSONDecodeError)
            else error
        )
        return InvalidRowError(f"is not valid JSON ({cause}). Mend it")


class _Scanner:
    """Reads one value at a time, so that an array is never held whole."""

    def __init__(self, stream: TextIOWrapper, location: str) -> None:
        self._stream, self._location = stream, location
        self._text, self._at, self._line = "", 0, 1

    def peek(self) -> str:
        """The next character that is not white space, or none at the end."""
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(found.start())
        return found[0]

    def values(self) -> Iterator[Row]:
        while self.peek():
            yield f"{self._location}, line {self._line}", self._value()

    def items(self) -> Iterator[Any]:
        for number in count():
            if self.peek() != ("," if number else "["):
                raise self._invalid("Expecting ',' or ']'")
            self._at += 1
            if self.peek() != "]":
                yield self._value()
            if self.peek() == "]":
                break
        self._at += 1
        if self.peek():
            raise self._invalid("More follows the array")

    def _value(self) -> Any:
        while True:
            near_end = len(self._text) - 32  # where a number, an escape or a word such as `null` may be cut
            try:
                value, end = DECODER.raw_decode(self._text, self._at)
            except JSONDecodeError as error:
                if (error.pos >= near_end or error.msg.startswith("Unterminated")) and self._read_more():
                    continue
                self._advance(error.pos)
                raise self._invalid(error.msg) from error
            except RecursionError:
                raise UserError(f"{self._location}, line {self._line} {TOO_DEEP}.") from None
            if end < near_end or not self._read_more():
                self._advance(end)
                return value

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read_more(self) -> bool:
        held = len(self._text) - self._at
        if held > MOST_READ_CHARACTERS:
            raise too_large(f"{self._location}, line {self._line}")
        if more := self._stream.read(min(max(CHUNK, 3 * held), MOST_READ_CHARACTERS + 1 - held)):
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)

    def _invalid(self, cause: str) -> UserError:
        return UserError(
            f"{self._location} is not valid JSON ({cause}: line {self._line}). Mend the file there."
        )


def _table(document: Any, known: set[str], notes: list[str]) -> list[Any] | None:
    """The rows of a file's only value, unless that is a single row."""
    if not isinstance(document, dict) or not document or WRAPPED in unwrapped(document):
        return None
    values = list(document.values())
    wrapper = next(
        (name for name in document if key(name) in WRAPPERS and isinstance(document[name], list)), None
    )
    if wrapper and document.keys() != {"id", "data"}:
        return _rows_under(document, wrapper, notes)
    if is_list_of(values, list):
        is_row = any(key(name) in LIST_FIELDS and not is_list_of(document[name], list) for name in document)
        if is_row or any(map(has_role, chain(*values))) or not (rows := transposed(document)):
            return None
        notes.append("The file's lists are read as a table's columns. Name a conversation's list `turns`.")
        return rows
    if is_list_of(values, dict) and all(value.keys() == values[0].keys() for value in values):
        numbered = all(map(str.isdigit, values[0]))
        if len(values) == 1 and not numbered and known.intersection(map(key, document)):
            return None
        if numbered or known.intersection(map(key, document)):
            document = {label: {name: document[name][label] for name in document} for label in values[0]}
        return [_labelled(label, row) for label, row in document.items()]
    return values if all(map(str.isdigit, document)) else None


def _rows_under(document: dict[str, Any], wrapper: str, notes: list[str]) -> list[Any]:
    rows, columns = document[wrapper], document.get("columns")
    others = [name for name in document if name not in (wrapper, "columns", "index", "schema", "version")]
    if others:
        notes.append(
            f"Keys beside the file's {wrapper!r} are left out: {listed([f'{n:.80}' for n in others])}."
        )
    if not (isinstance(columns, list) and is_list_of(rows, list)):
        return rows
    ragged = InvalidRowError(f"does not have a cell for each of the {len(columns)} columns. Mend it")
    names = list(map(str, columns))
    return [dict(zip(names, row, strict=True)) if len(row) == len(names) else ragged for row in rows]


def _labelled(label: str, row: dict[str, Any]) -> dict[str, Any]:
    """An index of names gives ids. One of numbers is pandas' own, which its other orients leave out."""
    return row if label.isdigit() or not set(ID_FIELDS).isdisjoint(map(key, row)) else row | {"id": label}
