"""Texts in a trie of bounded size."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np

from strategies.suffix import trie

RECORDS_PER_BUCKET = 4
RECORD_BYTES = trie.RECORD.itemsize + 4 // RECORDS_PER_BUCKET


@dataclass
class _Text:
    head: int  # the record before its first token
    last: int
    length: int = 0


class SuffixIndex:
    """Counts the strings of up to `depth` tokens. The oldest text leaves when there are too many, or no room.

    Room for all `records` is reserved at once, and the system supplies memory only as they are used. So no
    round ever waits for the index to be copied.
    """

    def __init__(self, depth: int, records: int, most_texts: int = 1) -> None:
        self.depth, self._most_texts = depth, most_texts
        self.nodes = np.zeros(max(records, trie.RESERVED), trie.RECORD)
        self.buckets = np.zeros(max(records // RECORDS_PER_BUCKET, 1), np.int32)
        self.nodes["place"][trie.NONE] = trie.RESERVED
        self._used = self.nodes["occurrences"][:1]
        self._texts: OrderedDict[Hashable, _Text] = OrderedDict()
        self.overflowed = False
        """Whether a text has left for lack of room."""
        trie.remove(self.nodes, self.buckets, 0)  # compiled now, and not in a timed round

    @classmethod
    def for_one_text(cls, depth: int, length: int) -> "SuffixIndex":
        return cls(depth, trie.RESERVED + 1 + length * (depth + 1))

    @property
    def used_bytes(self) -> int:
        return int(self._used[0]) * trie.RECORD.itemsize + self.buckets.nbytes

    def begin(self, key: Hashable) -> None:
        """Add an empty text."""
        while self._texts and len(self._texts) >= self._most_texts:
            self._remove_oldest()
        if self._most_texts and self._make_room(1):
            head = trie.new_record(self.nodes, 0)
            self._texts[key] = _Text(head, head)

    def extend(self, key: Hashable, tokens: np.ndarray) -> None:
        """The text has grown to these int64 `tokens`. One that has left the index stays out."""
        text = self._texts.get(key)
        if text is None or len(tokens) <= text.length:
            return
        if self._make_room((len(tokens) - text.length) * (self.depth + 1)) and key in self._texts:
            text.last = trie.extend(self.nodes, self.buckets, self.depth, tokens, text.length, text.last)
            text.length = len(tokens)

    def _make_room(self, records: int) -> bool:
        while self._used[0] + records > len(self.nodes) - trie.RESERVED:
            self.overflowed = True
            if not self._texts:
                return False
            self._remove_oldest()
        return True

    def _remove_oldest(self) -> None:
        trie.remove(self.nodes, self.buckets, self._texts.popitem(last=False)[1].head)
