"""What a row's fields may hold, and how much of it."""

import ast
import json
import math
import re
import reprlib
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache, partial
from typing import Any, TextIO

from harness.errors import UserError

# Where a row stands, as in "a.csv, line 3", and what it holds: an InvalidRowError if it is unreadable.
Row = tuple[str, Any]

MOST_PROMPT_CHARACTERS = 10_000_000  # over two million tokens of prose
MOST_READ_CHARACTERS = 200_000_000  # of a line or a JSON value, which is held whole
MOST_REPR_CHARACTERS = 1_000_000  # Python's parser needs hundreds of bytes for each item
TOO_DEEP = "is nested too deeply to read. Flatten it"


class InvalidRowError(Exception):
    """Completes the sentence "line 3 ..."."""


class _Number(float):
    """Remembers its spelling, since the ids 1.1 and 1.10 differ."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


DECODER = json.JSONDecoder(parse_float=_Number)


def lines(stream: TextIO, location: str) -> Iterator[str]:
    for number, line in enumerate(iter(partial(stream.readline, MOST_READ_CHARACTERS + 1), ""), start=1):
        if len(line) > MOST_READ_CHARACTERS:
            raise too_large(f"{location}, line {number}")
        yield line


def too_large(where: str) -> UserError:
    return UserError(
        f"{where} runs on past the limit of {MOST_READ_CHARACTERS:,} characters. "
        "Write the rows as JSON Lines, one to a line."
    )


@lru_cache(1024)
def key(name: Any) -> str:
    """A header's "Question ID" is `question_id`."""
    return "_".join(str(name).lower().replace("-", " ").split())


def is_missing(value: Any) -> bool:
    if isinstance(value, float):
        return math.isnan(value)
    return value is None or (isinstance(value, str | list | dict) and not value)


def is_list_of(value: Any, kind: type) -> bool:
    return isinstance(value, list) and all(isinstance(item, kind) for item in value)


def without(record: dict[str, Any], *names: str) -> dict[str, Any]:
    return {name: value for name, value in record.items() if name not in names}


def not_text(value: Any) -> InvalidRowError:
    return InvalidRowError(f"has {reprlib.repr(value)} where text belongs. Mend it or set dataset.field")


def as_text(value: Any) -> str:
    if isinstance(value, dict | list | bytes):
        raise not_text(value)
    text = value.spelling if isinstance(value, _Number) else "" if is_missing(value) else str(value)
    check_length(len(text))
    try:
        text.encode()
    except UnicodeEncodeError as error:  # JSON can spell half an emoji, which no tokenizer accepts.
        raise InvalidRowError(
            f"has half a character, {text[error.start]!a}. Remove it, and save the file as UTF-8"
        ) from error
    return text


def check_length(characters: int) -> None:
    if characters > MOST_PROMPT_CHARACTERS:
        raise InvalidRowError(
            f"is too long: it has {characters:,} characters of text, "
            f"and the limit is {MOST_PROMPT_CHARACTERS:,}. Shorten it"
        )


def parsed(value: Any) -> Any:
    """A list or object as such, where a table's cell or a log holds it as text."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return DECODER.decode(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return _from_repr(value)
    return value


def _from_repr(text: str) -> Any:
    """pandas writes a list into a cell as Python prints it, and an array with line breaks for commas."""
    if len(text) > MOST_REPR_CHARACTERS or not re.match(r"[\[{]+['\"]", text):
        return text
    spelling = re.sub(r"\r?\n +", ", ", text)
    value = ast.literal_eval(spelling)
    # Python would also read a short array, `['a' 'b']`, but as the one text "ab".
    return value if repr(value) == spelling else text


def without_nulls(row: dict[str, Any]) -> dict[str, Any]:
    """Arrow gives each object in a column the keys of all the others, which would swell a tool's schema."""

    def pruned(value: Any) -> Any:
        if isinstance(value, dict):
            return {name: pruned(item) for name, item in value.items() if item is not None}
        return list(map(pruned, value)) if isinstance(value, list) else value

    return {name: pruned(value) for name, value in row.items()}


def unpacked(value: Any) -> Any:
    """As `parsed`, and Arrow may hold a list as columns."""
    value = parsed(value)
    if isinstance(value, dict) and is_list_of([*value.values()], list):
        return transposed(value) or value
    return value


def transposed(columns: dict[str, list[Any]]) -> list[dict[str, Any]]:
    """The rows of several columns of one length, or else none."""
    if len(columns) < 2 or len(set(map(len, columns.values()))) > 1:
        return []
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]
