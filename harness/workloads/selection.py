"""Categories, and an even sample across them."""

import hashlib
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace

from harness.errors import UserError
from harness.workloads.config import MOST_CONVERSATIONS, DatasetConfig
from harness.workloads.records import Conversation
from harness.workloads.remarks import listed

MOST_CHARACTERS = 1_000_000_000
SPARE_ROWS = 128

# Spec-Bench numbers MT-Bench's questions from 81, ten to a category in this order.
MT_BENCH = ("writing", "roleplay", "reasoning", "math", "coding", "extraction", "stem", "humanities")
MT_BENCH_IDS = {str(81 + number): MT_BENCH[number // 10] for number in range(80)}
OTHER_GROUPS = ("translation", "summarization", "qa", "math_reasoning", "rag")


def select(
    conversations: Iterable[Conversation], config: DatasetConfig, seed: int, notes: list[str]
) -> list[Conversation]:
    """With a limit, only rows that can still enter the sample are held, however many pass by."""

    def sample(rows: list[Conversation], grouped: bool) -> list[Conversation]:
        rows = group_mt_bench(rows) if grouped else rows
        rows = [each for each in rows if config.categories is None or each.category in config.categories]
        return rows if config.limit is None else sample_evenly(rows, config.limit, seed)

    held: list[Conversation] = []
    characters = 0
    kinds: dict[tuple[str, bool], Conversation] = {}  # enough of the rows to tell Spec-Bench by
    for each in _merge_spellings(conversations):
        kind = (each.category, MT_BENCH_IDS.get(each.prompt_id) == each.category)
        if kind not in kinds:
            kinds[kind] = Conversation(each.prompt_id, each.category, ())
        held.append(each)
        characters += each.characters
        if config.limit is not None and len(held) > 3 * config.limit + SPARE_ROWS:
            ids = {row.prompt_id for grouped in (False, True) for row in sample(held, grouped)}
            held = [row for row in held if row.prompt_id in ids]
            characters = sum(row.characters for row in held)
        if characters > MOST_CHARACTERS or (config.limit is None and len(held) > MOST_CONVERSATIONS):
            raise UserError(
                f"The dataset is over the limit of {MOST_CONVERSATIONS:,} conversations or "
                f"{MOST_CHARACTERS:,} characters. Sample it, as with dataset.limit=1000."
            )
    seen = list(kinds.values())
    grouped = is_spec_bench(seen) if config.spec_bench_groups is None else config.spec_bench_groups
    if config.categories is not None and seen:
        notes += _check_categories(group_mt_bench(seen) if grouped else seen, config.categories)
    return sample(held, grouped)


def _merge_spellings(conversations: Iterable[Conversation]) -> Iterator[Conversation]:
    """Give "Chat" and "chat" the first one's spelling; as two categories they would skew a sample."""
    spellings: dict[str, str] = {}
    for each in conversations:
        first = spellings.setdefault(unicodedata.normalize("NFKC", each.category).casefold(), each.category)
        yield each if first == each.category else replace(each, category=first)


def is_spec_bench(conversations: list[Conversation]) -> bool:
    """Anyone may call a category "math" or "writing", so those names alone are no evidence."""
    categories = {each.category for each in conversations}
    if not categories <= {*MT_BENCH, *OTHER_GROUPS}:
        return False
    return "math_reasoning" in categories or all(
        MT_BENCH_IDS.get(each.prompt_id) == each.category
        for each in conversations
        if each.category in MT_BENCH
    )


def group_mt_bench(conversations: list[Conversation]) -> list[Conversation]:
    return [
        replace(each, category="mt_bench") if each.category in MT_BENCH else each for each in conversations
    ]


def _check_categories(conversations: list[Conversation], wanted: tuple[str, ...]) -> list[str]:
    present = {each.category for each in conversations}
    offered = f"[{listed(sorted(map(repr, present)))}]"
    if present.isdisjoint(wanted):
        raise UserError(
            f"No prompt is in the categories {list(wanted)}. Set dataset.categories from {offered}."
        )
    absent = [name for name in wanted if name not in present]
    return [f"No prompt is in the categories {absent}. The dataset has {offered}."] if absent else []


def sample_evenly(conversations: list[Conversation], limit: int, seed: int) -> list[Conversation]:
    """Deal from each shuffled category in turn, and return the hand in the dataset's order.

    Shuffling by a hash gives the same sample on every Python, and a larger limit only adds to it.
    """

    dealt: Counter[str] = Counter()
    places = {}
    for each in sorted(conversations, key=lambda each: _shuffled(each.prompt_id, seed)):
        places[each.prompt_id] = (dealt[each.category], _shuffled(each.category, seed))
        dealt[each.category] += 1
    chosen = set(sorted(places, key=places.__getitem__)[:limit])
    return [each for each in conversations if each.prompt_id in chosen]


def split_evenly(conversations: list[Conversation], seed: int) -> tuple[list[str], list[str]]:
    """The ids of two halves, each with half of every category."""
    order = sorted(conversations, key=lambda each: (each.category, _shuffled(each.prompt_id, seed)))
    return [each.prompt_id for each in order[::2]], [each.prompt_id for each in order[1::2]]


def _shuffled(name: str, seed: int) -> bytes:
    return hashlib.sha256(f"{seed}/{name}".encode()).digest()
