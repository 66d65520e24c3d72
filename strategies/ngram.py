"""Drafting by lookup in the prompt and the output so far. The example to copy for a new strategy."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Annotated

import torch
from pydantic import Field

from harness.engine import Commit, Drafter, Frontier, Model, Ranking
from harness.errors import UserError

Context = tuple[int, ...]
MAX_CONTINUATIONS = 16
MAX_MATCH = 128  # The index grows with its square.
Size = Annotated[int, Field(ge=1, le=MAX_MATCH)]  # A sweep checks keys against annotations before it loads.


class NGramIndex:
    """For every n-gram of one request, the tokens that have followed it and how often.

    Most n-grams are never looked up, so an n-gram's places are counted only once it is.
    """

    def __init__(self, min_match: int, max_match: int) -> None:
        self.tokens: list[int] = []
        self._min_match, self._max_match = min_match, max_match
        self._uncounted: defaultdict[Context, list[int]] = defaultdict(list)  # the places of its followers
        self._followers: dict[Context, dict[int, int]] = {}

    def extend(self, tokens: Sequence[int]) -> None:
        for token in tokens:
            if self.tokens:
                self._uncounted[self.tokens[-1],].append(len(self.tokens))
            self.tokens.append(token)

    def continuations(self, context: Context, most: int = MAX_CONTINUATIONS) -> dict[int, float]:
        """Next tokens and log-scores: longest match first, then the commonest, then the latest.

        The scores only order a dynamic tree. A match of n tokens claims n / (n + 1) of the probability
        that is left, times the follower's share of that match.
        """
        found: dict[int, float] = {}
        left, ceiling = 1.0, 1.0
        matches = self._matches(context)
        for size in range(len(matches), self._min_match - 1, -1):
            followers = matches[size - 1]
            total = sum(followers.values())
            for token in sorted(followers, key=followers.__getitem__)[::-1]:
                if token not in found:
                    ceiling = min(0.99 * ceiling, left * size / (size + 1) * followers[token] / total)
                    found[token] = math.log(ceiling)
                    left -= ceiling
                    if len(found) == most:
                        return found
        return found

    def _matches(self, context: Context) -> list[dict[int, int]]:
        """The followers of the context's last token, of its last two, and so on while there are any."""
        matches, tokens = [], self.tokens
        for size in range(1, min(len(context), self._max_match) + 1):
            gram = context[-size:]
            if gram in self._uncounted:
                followers = self._followers.setdefault(gram, {})
                for place in self._uncounted.pop(gram):
                    # Reinserting keeps them in order of last use.
                    followers[tokens[place]] = followers.pop(tokens[place], 0) + 1
                    if size < place and size < self._max_match:
                        self._uncounted[tuple(tokens[place - size - 1 : place])].append(place)
            elif gram not in self._followers:
                break
            matches.append(self._followers[gram])
        return matches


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
        self._indexes: dict[int, NGramIndex] = {}
        self._contexts: list[list[Context]] = []  # of the last frontier, by request and node

    def observe(self, commit: Commit) -> None:
        columns = (commit.slots, commit.starts, commit.counts, commit.tokens[:, 0], commit.next_tokens)
        for slot, start, count, first, following in zip(*(c.tolist() for c in columns), strict=True):
            index = self._indexes.get(slot)
            # The index runs one token ahead of the target's cache, because it holds the root.
            if index is None or index.tokens[start:] != [first]:
                kept = index.tokens[:start] if index else []
                index = self._indexes[slot] = NGramIndex(self._min_match, self._max_match)
                index.extend([*kept, first])
            index.extend(following[:count])

    def rank(self, frontier: Frontier) -> Ranking:
        indexes = [self._indexes[slot] for slot in frontier.layout.slots.tolist()]
        if frontier.depth == 0:
            self._contexts = [[tuple(index.tokens[-self._max_match :])] for index in indexes]
        else:
            rows = zip(self._contexts, frontier.parents.tolist(), frontier.tokens.tolist(), strict=True)
            self._contexts = [
                [(*above[parent], token) for parent, token in zip(parents, tokens, strict=True)]
                for above, parents, tokens in rows
            ]
        most = min(frontier.children or MAX_CONTINUATIONS, MAX_CONTINUATIONS)
        found = [
            index.continuations(c, most)
            for index, row in zip(indexes, self._contexts, strict=True)
            for c in row
        ]
        size = max(1, *map(len, found))
        scores = [[*each.values(), *[-math.inf] * (size - len(each))] for each in found]
        tokens = [[*each, *[0] * (size - len(each))] for each in found]
        shape, device = (*frontier.tokens.shape, size), frontier.tokens.device
        return Ranking(
            torch.tensor(scores, device=device).view(shape), torch.tensor(tokens, device=device).view(shape)
        )
