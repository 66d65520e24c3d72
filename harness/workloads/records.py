"""Rows in any known layout -> conversations."""

import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import chain, islice
from typing import Any

from harness.errors import UserError
from harness.workloads.config import DatasetConfig
from harness.workloads.fields import (
    ID_FIELDS,
    LIST_FIELDS,
    SOLUTION_FIELDS,
    SYSTEM_FIELDS,
    PromptFinder,
    Record,
)
from harness.workloads.logs import BOOKKEEPING, WRAPPED, Logged, is_log, read_request, unwrapped
from harness.workloads.messages import dialogue
from harness.workloads.regroup import regroup
from harness.workloads.remarks import MOST_NAMED, Remark, doubts, listed
from harness.workloads.responses import RESPONSE_FIELDS, read_response
from harness.workloads.values import TOO_DEEP, InvalidRowError, Row, as_text, check_length, key

UNCATEGORISED = "all"
MODEL_WRITTEN = "model-written"
REQUEST_FIELDS = {*LIST_FIELDS, "prompt"}
LAYOUT_ROWS = 32  # from which columns are judged
MOST_NAME_CHARACTERS = 1_000
MOST_IDS = 100_000  # remembered while sampling, to find duplicates by
MOST_COUNTED = 100_000  # rows read on after an invalid one that stops the run, to count the others


@dataclass(frozen=True, slots=True)
class Conversation:
    """`turns` are the user's. `answers[i]` is the dataset's reply to `turns[i]`; no prompt holds it.

    A logged request has all that in `logged`, and its one turn is an excerpt of its last user message.
    """

    prompt_id: str
    category: str
    turns: tuple[str, ...]
    answers: tuple[str, ...] = ()
    system: str | None = None
    logged: Logged | None = None
    model_written: bool = field(default=False, compare=False)
    remarks: tuple[tuple[Remark, str], ...] = field(default=(), compare=False)

    @property
    def characters(self) -> int:
        if self.logged:
            return self.logged.request.characters
        return sum(map(len, [self.system or "", *self.turns, *self.answers]))

    def answered(self, turn: int) -> bool:
        return bool(self.logged.answer) if self.logged else any(self.answers[turn : turn + 1])


def to_conversations(rows: Iterable[Row], config: DatasetConfig, notes: list[str]) -> Iterator[Conversation]:
    if config.fields in ((), ("messages",), ("prompt",)):
        rows = ((where, unwrapped(row)) for where, row in rows)
    rows = iter(rows) if config.field else regroup(rows)
    head = list(islice(rows, LAYOUT_ROWS))
    in_log = is_log([row for _, row in head])
    finder = PromptFinder((row for _, row in head), config.fields, in_log)
    # A dataset can be mended. A log is what it is, and a day's log has a few damaged lines.
    skips = in_log if config.skip_invalid is None else config.skip_invalid
    places: dict[str, str] = {}
    faults = _Faults()
    for number, (where, row) in enumerate(chain(head, rows)):
        place = where.rpartition(", ")[2]
        remembers = config.limit is None or len(places) < MOST_IDS
        try:
            conversation = _conversation(row, number, finder, config, in_log)
            check_length(conversation.characters)
            name = conversation.prompt_id
            if conversation.logged and (name in places or not (remembers or name == str(number))):
                # A retry has its request's id, and each batch file numbers its own from the start.
                conversation = replace(conversation, prompt_id=f"{name}#{number}")
            elif name in places:
                raise InvalidRowError(
                    f"has the duplicate id {name!r} ({places[name]} has it too). Give each row its own id"
                )
        except (InvalidRowError, RecursionError) as error:
            faults.add(number, place, f"{where} {TOO_DEEP if isinstance(error, RecursionError) else error}")
        else:
            if remembers:
                places[conversation.prompt_id] = place
            if conversation.logged and config.skip_invalid is None:
                skips = True
            yield conversation
        if faults.count and not (skips and places) and number > faults.start + MOST_COUNTED:
            faults.complete = False
            break
    if faults.count and not skips:
        others = f" Invalid rows: {faults}." if faults.count > 1 else ""
        raise UserError(f"{faults.first}, or leave such rows out with dataset.skip_invalid=true.{others}")
    if faults.count and not places:
        raise UserError(f"No row of the dataset is valid. Invalid rows: {faults}. The first: {faults.first}.")
    if faults.count:
        notes.append(f"Invalid rows left out: {faults}. The first: {faults.first}.")


class _Faults:
    def __init__(self) -> None:
        self.count, self.start, self.first, self.complete = 0, 0, "", True
        self._places: list[str] = []

    def add(self, number: int, place: str, message: str) -> None:
        if not self.count:
            self.start, self.first = number, message
        if self.count < MOST_NAMED:
            self._places.append(place)
        self.count += 1

    def __str__(self) -> str:
        return f"{'' if self.complete else 'at least '}{self.count:,} ({listed(self._places, self.count)})"


def _conversation(
    row: Any, number: int, finder: PromptFinder, config: DatasetConfig, in_log: bool
) -> Conversation:
    if isinstance(row, InvalidRowError):
        raise row
    # A server logs other things too, whose `text` or `input` no model was asked to answer.
    if in_log and not config.field and not (isinstance(row, dict) and REQUEST_FIELDS & {*map(key, row)}):
        raise InvalidRowError("is not a chat or completion request: it has no messages or prompt. Remove it")
    if isinstance(row, str | list):
        # pandas writes a table's rows as bare lists too, so a note names these.
        name = "prompt" if isinstance(row, str) else "list"
        row, finder = {name: row}, PromptFinder([], [name])
    if not isinstance(row, dict):
        raise InvalidRowError(f"is {reprlib.repr(row)}, not a record or a text. Remove it")
    record = Record(row)
    prompt = finder.prompt(record)
    request = None if config.history == "generated" else read_request(record, prompt, config, in_log)
    logged, excerpt = request or (None, "")
    system, turns, answers = ("", [excerpt], list[str]()) if logged else _dialogue(record, prompt)
    # A log has many requests of one conversation.
    prompt_id = _name(record.take(*(name for name in ID_FIELDS if not logged or name != "conversation_id")))
    category = _name(record.take("category"))
    model_written = record.peek("source") == MODEL_WRITTEN and bool(record.take("source"))
    unused = record.left_out(WRAPPED, *SOLUTION_FIELDS, *(BOOKKEEPING if logged else ()))
    kind = Remark.UNAPPLIED if logged else Remark.FIELD
    remarks = [(kind, name or "unnamed") for name in unused if record.fields[name] not in turns]
    return Conversation(
        prompt_id=prompt_id or str(number),
        category=category or UNCATEGORISED,
        turns=tuple(turns),
        answers=tuple(answers),
        system=system or None,
        logged=logged,
        model_written=model_written,
        remarks=_shared((*record.remarks, *remarks, *(() if logged else doubts(turns[0])))),
    )


def _dialogue(record: Record, prompt: list[Any]) -> tuple[str, list[str], list[str]]:
    system, turns, answers = dialogue(prompt, record.remarks)
    if not turns or not all(turn.strip() for turn in turns):
        if any(remark is Remark.PART for remark, _ in record.remarks):
            raise InvalidRowError("has a turn that is not text, such as an image alone. Give it a question")
        raise InvalidRowError("has an empty prompt or turn. Fill it in or set dataset.field")
    # A number or a list under `answer` is a benchmark's key, and nothing that a model wrote.
    is_response = isinstance(record.peek(next(filter(record.peek, RESPONSE_FIELDS), "")), str | dict)
    last = len(turns) - 1
    lacks_only_last = len(answers) >= last and not any(answers[last:])
    if lacks_only_last and is_response and (answer := read_response(record, [])[0]):
        answers[last:] = [answer["content"]]
    return system or as_text(record.take(*SYSTEM_FIELDS)), turns, answers


@lru_cache(1024)
def _shared(remarks: tuple[tuple[Remark, str], ...]) -> tuple[tuple[Remark, str], ...]:
    """Most rows have the same remarks, which can then be held once."""
    return remarks


def _name(value: Any) -> str:
    name = as_text(value).strip()
    if len(name) > MOST_NAME_CHARACTERS:
        raise InvalidRowError(
            f"has an id or category of over {MOST_NAME_CHARACTERS:,} characters. Shorten it"
        )
    return name
