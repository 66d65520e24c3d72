"""The rows of a data file, local or at a URL, read one at a time.

JSON and CSV are parsed here: the readers of `datasets` and pandas infer column types, which makes 7 of "007",
a null of "NA" and a timestamp of "2024-01-01".
"""

import csv
import gzip
import re
import shutil
import zlib
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from http.client import HTTPException
from io import TextIOWrapper
from itertools import chain, islice
from pathlib import Path, PurePosixPath
from tempfile import TemporaryFile
from typing import Any
from urllib.parse import urlsplit
from urllib.request import urlopen

from harness.errors import UserError
from harness.workloads.fields import PROMPT_FIELDS
from harness.workloads.json_rows import read_json
from harness.workloads.values import MOST_READ_CHARACTERS, InvalidRowError, Row, key, lines, without_nulls

TITLE_LINES = 10


def is_url(location: str) -> bool:
    return location.startswith(("http://", "https://"))


def read_file(location: str, fields: Sequence[str], notes: list[str]) -> Iterator[Row]:
    """Each row that is not blank. The extension gives the format, and `fields` help to find a header."""
    name = (urlsplit(location).path if is_url(location) else _existing(location).name).lower()
    suffix = PurePosixPath(name.removesuffix(".gz")).suffix
    if suffix != ".parquet" and suffix not in _READERS:
        raise UserError(
            f"Cannot tell the format of {location} from its name. "
            f"End it in {', '.join(_READERS)} or .parquet, followed by .gz if it is gzipped."
        )
    known = {*PROMPT_FIELDS, *map(key, fields)}
    try:
        with TemporaryFile() if is_url(location) else _existing(location).open("rb") as file:
            data: Any = file
            if is_url(location):
                _download(location, data)
            if name.endswith(".gz"):
                data = gzip.GzipFile(fileobj=data, mode="rb")
            if suffix == ".parquet":
                yield from _read_parquet(data, location)
            else:
                with TextIOWrapper(data, "utf-8-sig") as stream:
                    yield from _READERS[suffix](stream, location, known, notes)
    except UnicodeError as error:
        raise UserError(f"{location} is not UTF-8 text ({error}). Save it as UTF-8.") from error
    except (OSError, EOFError, ValueError, NotImplementedError, HTTPException, zlib.error) as error:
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


def _download(url: str, copy: Any) -> None:
    with urlopen(url, timeout=30) as source:
        shutil.copyfileobj(source, copy)
        # urllib ends a read quietly where the connection drops, which would pass for a shorter dataset.
        if source.length:
            raise OSError(f"the download ended {source.length} bytes early")
    copy.seek(0)


def _read_parquet(data: Any, location: str) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile  # Slow to import, and text files do without it.

    batches = ParquetFile(data, buffer_size=1 << 20, pre_buffer=False).iter_batches(32, use_threads=False)
    for number, record in enumerate(chain.from_iterable(batch.to_pylist() for batch in batches)):
        yield f"{location}, row {number}", without_nulls(record)


def _first_line(stream: TextIOWrapper, location: str, known: set[str], delimiters: str) -> str:
    """The first that is not blank. A title there is refused, if a wider line below it is clearly a header."""
    numbered = enumerate(lines(stream, location), start=1)
    filled = ((number, line[:10_000]) for number, line in numbered if not line.isspace())
    head = list(islice(filled, TITLE_LINES + 1))
    stream.seek(0)
    widest = 0
    for number, line in head:
        cells = [cell.strip('" \n') for cell in re.split(f"[{delimiters}]", line)]
        width = sum(map(bool, cells))
        if known.intersection(map(key, cells)):
            if 0 < widest < width:
                raise UserError(
                    f"{location}, line {number} looks like a header, but a table's first row must be "
                    "its header. Delete the lines above it."
                )
            break
        widest = max(widest, width)
    return head[0][1].rstrip("\n") if head else ""


def _read_table(
    stream: TextIOWrapper, location: str, known: set[str], *_: Any, delimiters: str
) -> Iterator[Row]:
    """A header and its rows. The header shows the delimiter: prompts are too full of punctuation to."""
    first_line = _first_line(stream, location, known, delimiters)
    delimiter = max(delimiters, key=first_line.count)
    # The default refuses a cell of 128 KiB, which is a 32k-token prompt.
    csv.field_size_limit(max(csv.field_size_limit(), MOST_READ_CHARACTERS // 4))
    padded = f"{delimiter} " in first_line
    reader = csv.reader(lines(stream, location), delimiter=delimiter, skipinitialspace=padded, strict=True)
    header: list[str] = []
    line = 1
    try:
        for cells in reader:
            where, line = f"{location}, line {line}", reader.line_num + 1
            if not "".join(cells).strip() or (header and cells == header and len(header) > 1):
                continue
            if not header:
                header = _header(cells, where)
            elif len(cells) < len(header) or "".join(cells[len(header) :]).strip():
                fault = InvalidRowError(
                    f"has {len(cells)} cells, but the header {header!r:.200} has {len(header)}. "
                    f"Put the header first, and quote any text that holds {delimiter!r} or a line break"
                )
                yield where, fault
            else:
                yield where, dict(zip(header, cells, strict=False))
    except csv.Error as error:
        raise UserError(
            f"{location}, line {line} has a stray quote or too long a cell ({error}). "
            "Put double quotes around the whole cell, and double those inside it."
        ) from error


def _header(cells: list[str], where: str) -> list[str]:
    for name, times in Counter(filter(None, map(key, cells))).most_common(1):
        if times > 1:
            raise UserError(f"{where}: two columns are called {name!r:.80}. Rename one.")
    return cells


def _read_text(stream: TextIOWrapper, location: str, known: set[str], notes: list[str]) -> Iterator[Row]:
    """A prompt on each line, unless the first shows a table, as a spreadsheet saves one, or JSON Lines."""
    first = _first_line(stream, location, known, "\t")
    delimiter = (
        "\t" if "\t" in first or not re.fullmatch(r"[\w\",;|]+", first) else max("\t,;|", key=first.count)
    )
    if known.intersection(key(cell.strip('" ')) for cell in first.split(delimiter)):
        yield from _read_table(stream, location, known, delimiters=delimiter)
    elif first.startswith('{"') and any(f'"{name}":' in first for name in known):
        yield from read_json(stream, location, known, notes)
    else:
        tabs = 0
        for number, line in enumerate(lines(stream, location), start=1):
            tabs += "\t" in line.strip()
            if not line.isspace():
                yield f"{location}, line {number}", line.rstrip("\n")
        if tabs:
            notes.append(
                f"Each line is one prompt, though {tabs:,} of them hold tabs. If the file is a table, "
                "put its header first, and set dataset.field to the prompts' column."
            )


_READERS: dict[str, Callable[[TextIOWrapper, str, set[str], list[str]], Iterator[Row]]] = {
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".json": read_json,
    ".log": read_json,
    ".csv": partial(_read_table, delimiters=",;\t|"),
    ".tsv": partial(_read_table, delimiters="\t,;|"),
    ".txt": _read_text,
}
