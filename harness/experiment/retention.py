"""Bounds what a cell holds of a large dataset: every round of a random sample, and counts of the rest."""

import hashlib
import heapq
import math
from collections.abc import Sequence

from harness.engine import Completion


class Retention:
    """Keeps whole the conversations whose ids hash lowest, as many as fit in `tokens` of output.

    So the sample does not depend on the order in which they end, and cells with one output share it.
    """

    def __init__(self, tokens: int) -> None:
        self._room = tokens
        self._kept: list[tuple[int, Sequence[Completion]]] = []  # a heap, the highest hash first
        self._cutoff = math.inf

    def add(self, turns: Sequence[Completion]) -> None:
        lot = int.from_bytes(
            hashlib.sha256(turns[0].request.prompt_id.encode(errors="surrogatepass")).digest()
        )
        if lot > self._cutoff:
            for turn in turns:
                turn.condense()
            return
        heapq.heappush(self._kept, (-lot, turns))
        self._room -= sum(turn.output_tokens for turn in turns)
        while self._room < 0:
            lot, turns = heapq.heappop(self._kept)
            self._cutoff = -lot
            for turn in turns:
                self._room += turn.output_tokens
                turn.condense()
