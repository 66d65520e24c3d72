"""What was left out of the rows, or could be read in two ways. Each kind becomes one note, with counts."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from enum import Enum

MOST_NAMED = 20
# How pandas, databases and spreadsheets write an empty or failed cell. A prompt may mean such a word.
SPELT_MISSING = {
    *("nan", "null", "none", "na", "n/a", "<na>", "\\n", "undefined"),
    *("#n/a", "#name?", "#ref!", "#value!", "#error!"),
}
_MARKUP = re.compile(
    r"<\|im_start\|>|<\|start_header_id\|>|\[INST\]|### (?:Assistant|Response):|\n\nAssistant:"
)


class Remark(Enum):
    FIELD = "Fields left out of the prompts: {}. To use several, list them, as in dataset.field=[title,body]."
    SOURCE = "The prompts are made of the fields {}. Set dataset.field to choose others."
    PART = "Left out of the conversations: {}."
    TOOLS = "Left out of the prompts: {}. A sweep sends them with dataset.history=recorded."
    UNAPPLIED = "Not applied to the logged requests: {}. The sweep's own settings hold for all of them."
    MODELS = "The requests were sent to several models, and all go to one target here: {}."
    RAW = "Sent without a chat template: {}. For one, set dataset.history=generated."
    UNRECORDED = "Continued from the model's own answers, since the rows record none: {}."
    RESPONSE = "Requests are run, but have no recorded answer, for {}."
    MOVED = "Moved to the start of their conversations: {}."
    NO_ROLES = (
        "Texts without roles are all read as the user's turns: {}. "
        "If some are answers or other columns, give them roles or names, or set dataset.turns=1."
    )
    MISSING = "Some prompts may be empty cells that an export spelt out: {}. Remove those rows if so."
    MARKUP = (
        "Some prompts hold a chat's markup, and perhaps its answers: {}. "
        "The chat template is put around them, unless dataset.template=plain."
    )


Remarks = list[tuple[Remark, str]]


def doubts(prompt: str) -> Iterator[tuple[Remark, str]]:
    if len(prompt) < 16 and prompt.strip().lower() in SPELT_MISSING:
        yield Remark.MISSING, repr(prompt.strip())
    if found := _MARKUP.search(prompt):
        yield Remark.MARKUP, repr(found[0].strip())


def summarise(rows: Sequence[Iterable[tuple[Remark, str]]]) -> list[str]:
    counts: dict[Remark, Counter[str]] = defaultdict(Counter)
    for row in rows:
        for remark, subject in dict.fromkeys(row):
            counts[remark][subject] += 1
    sources = counts.get(Remark.SOURCE, ())
    if len(sources) == 1 and " + " not in next(iter(sources)):
        del counts[Remark.SOURCE]
    if len(counts.get(Remark.MODELS, ())) == 1:
        del counts[Remark.MODELS]
    return [
        remark.value.format(
            listed([f"{name:.80} ({n} of {len(rows)} rows)" for name, n in found.most_common()])
        )
        for remark, found in counts.items()
    ]


def listed(names: Sequence[str], total: int = 0) -> str:
    shown = names[:MOST_NAMED]
    rest = max(total, len(names)) - len(shown)
    return ", ".join(shown) + (f" and {rest:,} more" if rest else "")
