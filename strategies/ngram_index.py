"""The n-gram drafter's search. It is compiled, because it runs on the host for every node of every round."""

import math

import numpy as np
from numba import njit

BUCKETS = 4096
NOTHING = -1  # a place or a token that is not there


class NGramIndex:
    """A text for each slot, in which each place is linked to the last one whose token shares its bucket."""

    def __init__(self, slots: int, capacity: int, vocab_size: int) -> None:
        self._texts, self._links = (np.zeros((slots, capacity), np.int32) for _ in range(2))
        self._latest = np.full((slots, BUCKETS), NOTHING, np.int32)
        self._lengths, self._counts = np.zeros(slots, np.int64), np.zeros(vocab_size, np.int32)

    def write(self, slots: np.ndarray, starts: np.ndarray, counts: np.ndarray, tokens: np.ndarray) -> None:
        """Replace each slot's text, from its start on, by the first `counts` of its row of `tokens`."""
        # The compiled code checks no bounds.
        if (starts + counts).max() > self._texts.shape[1] or tokens.max() >= len(self._counts):
            raise IndexError("A text is longer than was allocated, or has a token outside the vocabulary.")
        _write(self._texts, self._links, self._latest, self._lengths, *_dense(slots, starts, counts, tokens))

    def endings(self, slots: np.ndarray, size: int) -> np.ndarray:
        """The last tokens of each slot's text, [B, size]."""
        places = self._lengths[slots, None] + np.arange(-size, 0)
        return np.where(places < 0, NOTHING, self._texts[slots[:, None], places.clip(0)])

    def continuations(
        self, slots: np.ndarray, contexts: np.ndarray, min_match: int, most: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Log-scores and tokens [B, W, most] to follow `contexts` [B, W, longest match], padded with -inf.

        The longest match comes first, then the commonest follower, then the latest. The scores only order a
        dynamic tree. A match of n tokens claims n / (n + 1) of the probability that is left, times the
        follower's share of that match.
        """
        shape = (*contexts.shape[:2], most)
        scores, tokens = np.full(shape, -np.inf, np.float32), np.zeros(shape, np.int64)
        index = self._texts, self._links, self._latest, self._lengths, self._counts
        _search(*index, *_dense(slots, contexts), min_match, scores, tokens)
        return scores, tokens


def _dense(*arrays: np.ndarray) -> list[np.ndarray]:
    """Another layout would be compiled anew, in the middle of a timed round."""
    return [np.array(each, np.int64, order="C") for each in arrays]


@njit(cache=True)
def _write(
    texts: np.ndarray,
    links: np.ndarray,
    latest: np.ndarray,
    lengths: np.ndarray,
    slots: np.ndarray,
    starts: np.ndarray,
    counts: np.ndarray,
    tokens: np.ndarray,
) -> None:
    for row, slot in enumerate(slots):
        text, start, end = texts[slot], starts[row], starts[row] + counts[row]
        for place in range(lengths[slot] - 1, start - 1, -1):
            latest[slot, text[place] % BUCKETS] = links[slot, place]
        for place in range(start, end):
            text[place] = tokens[row, place - start]
        for place in range(min(start, lengths[slot]), end):
            links[slot, place] = latest[slot, text[place] % BUCKETS]
            latest[slot, text[place] % BUCKETS] = place
        lengths[slot] = end


@njit(cache=True)
def _search(
    texts: np.ndarray,
    links: np.ndarray,
    latest: np.ndarray,
    lengths: np.ndarray,
    counts: np.ndarray,
    slots: np.ndarray,
    contexts: np.ndarray,
    min_match: int,
    scores: np.ndarray,
    tokens: np.ndarray,
) -> None:
    for row, slot in enumerate(slots):
        text = texts[slot]
        for node, context in enumerate(contexts[row]):
            followers, sizes = [], []  # of each match, the latest first
            place = latest[slot, context[-1] % BUCKETS]
            while place != NOTHING:
                size = 0
                while size < min(len(context), place + 1) and text[place - size] == context[-1 - size]:
                    size += 1
                if size >= min_match and place + 1 < lengths[slot]:
                    followers.append(text[place + 1])
                    sizes.append(size)
                place = links[slot, place]
            if followers:
                _rank(followers, sizes, min_match, counts, scores[row, node], tokens[row, node])


@njit(cache=True)
def _rank(
    followers: list[int],
    sizes: list[int],
    min_match: int,
    counts: np.ndarray,
    scores: np.ndarray,
    tokens: np.ndarray,
) -> None:
    """`counts`, by token, is zero before and after."""
    found, left, ceiling = 0, 1.0, 1.0
    for size in range(max(sizes), min_match - 1, -1):
        matched = [token for match, token in enumerate(followers) if sizes[match] >= size]
        for token in matched:
            counts[token] += 1
        for taken in range(found):
            counts[tokens[taken]] = 0
        while found < len(tokens):
            best = matched[0]
            for token in matched:
                best = token if counts[token] > counts[best] else best
            if not counts[best]:
                break
            ceiling = min(0.99 * ceiling, left * size / (size + 1) * counts[best] / len(matched))
            scores[found], tokens[found], counts[best] = math.log(ceiling), best, 0
            found, left = found + 1, left - ceiling
        for token in matched:
            counts[token] = 0
        if found == len(tokens):
            return
