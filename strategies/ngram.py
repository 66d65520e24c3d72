"""Drafting by lookup in the prompt and the output so far. The example to copy for a new strategy."""

from typing import Annotated

import numpy as np
import torch
from pydantic import Field

from harness.engine import Commit, Drafter, Frontier, Model, Ranking
from harness.errors import UserError
from strategies.ngram_index import NGramIndex

MAX_CONTINUATIONS = 16
MAX_MATCH = 128  # A search of a text that repeats itself grows with it.
Size = Annotated[int, Field(ge=1, le=MAX_MATCH)]  # A sweep checks keys against annotations before it loads.


class NGram(Drafter):
    replayable = True

    def __init__(self, target: Model, min_match: Size = 1, max_match: Size = 6) -> None:
        super().__init__(target)
        if not (type(min_match) is type(max_match) is int and 1 <= min_match <= max_match <= MAX_MATCH):
            raise UserError(
                f"strategy.min_match={min_match} and max_match={max_match} don't make a range. "
                f"Use whole numbers with 1 <= min_match <= max_match <= {MAX_MATCH}."
            )
        self._min_match, self._max_match = min_match, max_match

    def allocate(self, slots: int, capacity: int) -> None:
        self._index = NGramIndex(slots, capacity, self.target.vocab_size)

    def observe(self, commit: Commit) -> None:
        # The index runs one token ahead of the target's cache, because it holds the root.
        tokens = torch.cat([commit.tokens[:, :1], commit.next_tokens], 1)
        self._index.write(*map(_on_host, (commit.slots, commit.starts, commit.counts + 1, tokens)))

    def rank(self, frontier: Frontier) -> Ranking:
        slots, tokens, parents = map(_on_host, (frontier.layout.slots, frontier.tokens, frontier.parents))
        if frontier.depth == 0:
            self._contexts = self._index.endings(slots, self._max_match)[:, None]  # [B, W, max_match]
        else:
            above = self._contexts[np.arange(len(slots))[:, None], parents]
            self._contexts = np.concatenate([above[..., 1:], tokens[..., None]], 2)
        most = min(frontier.children or MAX_CONTINUATIONS, MAX_CONTINUATIONS)
        found = self._index.continuations(slots, self._contexts, self._min_match, most)
        return Ranking(*(torch.from_numpy(each).to(frontier.tokens.device) for each in found))


def _on_host(tensor: torch.Tensor) -> np.ndarray:
    return tensor.cpu().numpy()
