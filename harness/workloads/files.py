"""The rows of a data file, local or at a URL.

JSON and CSV are parsed here: the readers of `datasets` and pandas infer column types, which makes 7 of "007",
a null of "NA" and a timestamp of "2024-01-01".
"""

import csv
import gzip
import io
import json
import re
import zlib
from collections.abc import Callable, Iterator
from functools import partial
from http.client import HTTPException
from pathlib import Path, PurePosixPath
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from harness.errors import UserError

# Where a row stands, for messages ("line 3"), and what it holds.
Row = tuple[str, Any]

_VISIBLE = re.compile(r"\S")


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def read_file(location: str) -> Iterator[Row]:
    """Yield each row that is not blank. The extension gives the format."""
    name = (urlsplit(location).path if is_url(location) else _existing(location).name).lower()
    suffix = PurePosixPath(name.removesuffix(".gz")).suffix
    if suffix != ".parquet" and suffix not in _PARSERS:
        raise UserError(
            f"Cannot tell the format of {location} from its name. "
            f"End it in {', '.join(_PARSERS)} or .parquet, followed by .gz if it is gzipped."
        )
    try:
        with urlopen(location, timeout=30) if is_url(location) else _existing(location).open("rb") as source:
            data = io.BytesIO(gzip.decompress(source.read()) if name.endswith(".gz") else source.read())
        if suffix == ".parquet":
            from pyarrow.parquet import read_table

            for number, record in enumerate(read_table(data).to_pylist()):
                yield f"{location}, row {number}", record
        else:
            yield from _PARSERS[suffix](io.TextIOWrapper(data, "utf-8-sig").read(), location)
    except UnicodeError as error:
        raise UserError(f"{location} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, EOFError, ValueError, HTTPException, zlib.error) as error:
        remedy = (
            "Check the address and the network, or give a local copy as dataset.path."
            if is_url(location)
            else "Check that the file is whole, and is what its extension says."
        )
        raise UserError(f"Cannot read {location}: {str(error).rstrip('.')}. {remedy}") from error


def _existing(location: str) -> Path:
    path = Path(location).expanduser().absolute()
    if path.is_dir():
        raise UserError(
            f"dataset.path={location} is a folder. Name a file in it, "
            f"or read a folder laid out like a hub dataset with dataset=hub dataset.name={location}."
        )
    if not path.is_file():
        raise UserError(f"The dataset file {path} does not exist. Check dataset.path.")
    return path


def _parse_json(text: str, location: str) -> Iterator[Row]:
    """JSON Lines, an array, or an object that wraps one array; extensions do not tell these apart."""
    decoder = json.JSONDecoder(parse_int=str, parse_float=str)
    values, line, start, end = [], 1, 0, 0
    while found := _VISIBLE.search(text, end):
        line += text.count("\n", start, found.start())
        start = found.start()
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise UserError(f"{location} is not valid JSON: {error}. Mend the file there.") from error
        values.append((f"{location}, line {line}", value))
    if len(values) == 1 and (items := _array(values[0][1])) is not None:
        values = [(f"{location}, item {number}", item) for number, item in enumerate(items)]
    yield from values


def _array(document: Any) -> list[Any] | None:
    if isinstance(document, dict):
        wrappers = ("data", "rows", "records", "prompts", "questions")
        document = next((value for key, value in document.items() if key.lower() in wrappers), None)
    if not isinstance(document, list):
        return None
    is_one_conversation = all(
        isinstance(item, dict) and {"role", "content"} <= set(item) for item in document
    )
    return None if document and is_one_conversation else document


def _parse_table(text: str, location: str, delimiters: str) -> Iterator[Row]:
    """A header and its rows. The header shows the delimiter: prompts are too full of punctuation to."""
    first_line = text.lstrip("\n ").partition("\n")[0]
    delimiter = max(delimiters, key=first_line.count)
    # The default refuses a cell of 128 KiB, which is a 32k-token prompt.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    padded = f"{delimiter} " in first_line
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=padded, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = f"{location}, line {line}", reader.line_num + 1
            if not "".join(cells).strip():
                continue
            if not header:
                header = _header(cells, where)
            elif len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                raise UserError(
                    f"{where} has {len(cells)} cells, but the header {header} has {len(header)}. "
                    f"Put the header first, and quote any text that holds {delimiter!r} or a line break."
                )
            else:
                yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(
            f"{location}, line {line} has a stray quote ({error}). "
            "Put double quotes around the whole cell, and double those inside it."
        ) from error


def _header(cells: list[str], where: str) -> list[str]:
    names = [cell.strip().lower() for cell in cells]
    for name in filter(None, names):
        if names.count(name) > 1:
            raise UserError(f"{where}: two columns are called {name!r}. Rename one.")
    return cells


def _parse_lines(text: str, location: str) -> Iterator[Row]:
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            yield f"{location}, line {number}", line


_PARSERS: dict[str, Callable[[str, str], Iterator[Row]]] = {
    ".jsonl": _parse_json,
    ".ndjson": _parse_json,
    ".json": _parse_json,
    ".csv": partial(_parse_table, delimiters=",;\t|"),
    ".tsv": partial(_parse_table, delimiters="\t,;|"),
    ".txt": _parse_lines,
}
