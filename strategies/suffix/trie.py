"""A compiled trie that counts every string of up to `depth` tokens in some texts.

A string that has occurred once is a leaf, and what follows it is read from its text. So a token adds about
two records, and `depth + 1` at most. A text is a chain of records in the same array, which reads like a
branch whose counts are all 1. Nothing here checks bounds: `SuffixIndex` makes room first. It is all one
file, because numba's cache misses a change to a function in another.
"""

from typing import NamedTuple, cast

import numpy as np
from numba import njit

from harness.engine.tree import ABSENT

RECORD = np.dtype(
    [
        ("token", np.int32),
        ("occurrences", np.int32),
        ("parent", np.int32),
        ("child", np.int32),  # the commonest; in a text, the next token
        ("after", np.int32),  # the next sibling, by falling count
        ("before", np.int32),  # the first sibling's is the last
        ("place", np.int32),  # for a leaf, its last token in the text
        ("collision", np.int32),  # the next node in its hash bucket; an only child is in none
    ]
)
# Plain integers would have each function compiled several times.
NONE, ROOT = cast(int, np.int32(0)), cast(int, np.int32(1))
# Record 0 is no node, and holds the allocator's state: the records in use as `occurrences`, the first that
# was never used as `place`, and the list of freed ones as `collision`.
RESERVED = 2
# A stencil has a row for each node that a shape allows, the root's first. The columns are its first child's
# row and its next sibling's, or 0 for none, and how many ranks it lies beyond its elder sibling.
BELOW, BESIDE, SKIP = range(3)
allocating = njit(cache=True, error_model="numpy")
# With its runtime, numba counts references to the arrays in every call, which doubles the time.
compiled = njit(cache=True, error_model="numpy", _nrt=False)


@compiled
def new_record(nodes: np.ndarray, token: int) -> int:
    state = nodes[NONE]
    if state.collision:
        node, state.collision = state.collision, nodes[state.collision].collision
    else:
        node, state.place = state.place, state.place + 1
    state.occurrences += 1
    record = nodes[node]
    record.token, record.occurrences = token, 1
    record.parent = record.child = record.after = record.before = record.place = record.collision = NONE
    return node


@compiled
def first_child(nodes: np.ndarray, node: int) -> int:
    return nodes[nodes[node].place or node].child


@compiled
def find(nodes: np.ndarray, buckets: np.ndarray, node: int, token: int) -> int:
    """The child for `token`, or NONE."""
    child = first_child(nodes, node)
    if not child or nodes[child].token == token:
        return child
    if not nodes[child].after:
        return NONE
    child = buckets[_bucket(buckets, node, token)]
    while child and not (nodes[child].parent == node and nodes[child].token == token):
        child = nodes[child].collision
    return child


@allocating
def extend(
    nodes: np.ndarray, buckets: np.ndarray, depth: int, text: np.ndarray, start: int, last: int
) -> int:
    """Count the strings that end in `text[start:]`. `last` is the text's last record; returns the new one."""
    endings = np.zeros(depth, np.int32)  # by size, the nodes of the strings before `end`, where known
    for end in range(start, len(text)):
        place, node = new_record(nodes, text[end]), ROOT
        for size in range(min(depth, end + 1)):
            parent, endings[size] = endings[size], node
            if not parent:
                parent = ROOT
                for index in range(end - size, end):
                    if not nodes[parent].place:
                        parent = find(nodes, buckets, parent, text[index])
            if nodes[parent].place:  # This string is unique, and so are the longer ones.
                endings[size + 1 :] = NONE
                break
            node = find(nodes, buckets, parent, text[end])
            if not node:
                _add_leaf(nodes, buckets, parent, place)
                continue
            if nodes[node].place:
                following, nodes[node].place = first_child(nodes, node), NONE
                if following and size + 1 < depth:
                    _add_leaf(nodes, buckets, node, following)
            _raise(nodes, node)
        # Linked only now, or a text that repeats its last token would count it twice.
        nodes[last].child, last = place, place
    return last


@compiled
def remove(nodes: np.ndarray, buckets: np.ndarray, head: int) -> None:
    """Take out the text that follows the record `head`, with all that it added."""
    while head:
        place = nodes[head].child
        node = find(nodes, buckets, ROOT, nodes[place].token) if place else NONE
        while node:
            place, below = nodes[place].child, NONE
            if place and not nodes[node].place:
                below = find(nodes, buckets, node, nodes[place].token)
            _lower(nodes, buckets, node)
            node = below
        following = nodes[head].child
        _free(nodes, head)
        head = following


class _Offer(NamedTuple):
    """A node that the draft may take next."""

    chance: np.float32  # of its whole path
    share: np.float32  # among what follows its parent
    node: int | np.int64
    above: int | np.int64  # its parent in the trie
    parent: int  # and in the draft
    row: int  # of the stencil
    size: int  # of its string


@allocating
def search(
    nodes: np.ndarray,
    buckets: np.ndarray,
    depth: int,
    text: np.ndarray,
    allowed: np.ndarray,
    limits: np.ndarray,
    tokens: np.ndarray,
    parents: np.ndarray,
    confidence: np.ndarray,
    rival: float | np.float32,
) -> float | np.float32:
    """The best draft over all lengths of match. It replaces the one given, unless that scores more: `rival`.

    `limits` are the budget's factor and offset, and the least probability. Returns the better score.
    Probabilities are float32, because ties must fall as upstream's do.
    """
    factor, offset, least = limits
    one = np.float32(1)
    offers, taken = [_Offer(one, one, 0, 0, 0, 0, 0)], [_Offer(one, one, 0, 0, 0, 0, 0)]

    def offer(elder: int | np.int64, above: int | np.int64, parent: int, row: int, size: int) -> None:
        node = np.int64(elder)
        for _ in range(allowed[row, SKIP]):
            node = nodes[node].after
        if node and row and size <= depth:
            share = np.float32(nodes[node].occurrences) / np.float32(nodes[above].occurrences)
            chance = taken[parent].chance * share
            if chance >= least:
                offers.append(_Offer(chance, share, node, np.int64(above), parent, row, size))

    for size in range(1, min(depth, len(text))):
        match = ROOT
        for index in range(len(text) - size, len(text)):
            match = find(nodes, buckets, match, text[index]) if match else NONE
        if not (match and first_child(nodes, match)):  # Nothing follows a longer match either.
            break
        budget = min(len(tokens) - 1, np.float32(size) * factor + offset + 1e-6)
        offers.clear()
        del taken[1:]
        offer(first_child(nodes, match), match, 0, allowed[0, BELOW], size + 1)
        score = np.float32(0)
        while offers and len(taken) <= budget:
            place = 0
            for other in range(1, len(offers)):
                place = other if offers[other].chance > offers[place].chance else place
            best = offers.pop(place)
            taken.append(best)
            score += best.chance
            below, beside, _ = allowed[best.row]
            offer(first_child(nodes, best.node), best.node, len(taken) - 1, below, best.size + 1)
            offer(best.node, best.above, best.parent, beside, best.size)
        if score >= rival:
            rival, tokens[1:], parents[1:], confidence[:] = score, ABSENT, 0, 0
            for place in range(1, len(taken)):
                each = taken[place]
                tokens[place], parents[place] = nodes[each.node].token, each.parent
                confidence[each.parent] = max(confidence[each.parent], each.share)
    return rival


@compiled
def _bucket(buckets: np.ndarray, parent: int, token: int) -> int:
    return ((np.int64(parent) * 0x9E3779B1 + np.int64(token) * 0x7FEB352D) >> 8) % len(buckets)  # type: ignore[return-value]


@compiled
def _hash(nodes: np.ndarray, buckets: np.ndarray, node: int) -> None:
    bucket = _bucket(buckets, nodes[node].parent, nodes[node].token)
    nodes[node].collision, buckets[bucket] = buckets[bucket], node


@compiled
def _unhash(nodes: np.ndarray, buckets: np.ndarray, node: int) -> None:
    bucket = _bucket(buckets, nodes[node].parent, nodes[node].token)
    other = buckets[bucket]
    if other == node:
        buckets[bucket] = nodes[node].collision
    else:
        while nodes[other].collision != node:
            other = nodes[other].collision
        nodes[other].collision = nodes[node].collision


@compiled
def _free(nodes: np.ndarray, node: int) -> None:
    nodes[node].collision, nodes[NONE].collision = nodes[NONE].collision, node
    nodes[NONE].occurrences -= 1


@compiled
def _add_leaf(nodes: np.ndarray, buckets: np.ndarray, parent: int, place: int) -> None:
    node, first = new_record(nodes, nodes[place].token), nodes[parent].child
    nodes[node].parent, nodes[node].place = parent, place
    if first:
        _hash(nodes, buckets, node)
        if not nodes[first].after:
            _hash(nodes, buckets, first)
    _link(nodes, node, NONE)


@compiled
def _raise(nodes: np.ndarray, node: int) -> None:
    """On reaching its predecessor's count, a node goes ahead of all with that count, as upstream's does."""
    record = nodes[node]
    record.occurrences += 1
    first, ahead = nodes[record.parent].child, record.before
    if record.parent == ROOT or node == first or nodes[ahead].occurrences > record.occurrences:
        return  # Nothing is drafted from the root, so its many children stay unsorted.
    while ahead != first and nodes[nodes[ahead].before].occurrences == nodes[ahead].occurrences:
        ahead = nodes[ahead].before
    _unlink(nodes, node)
    _link(nodes, node, ahead)


@compiled
def _lower(nodes: np.ndarray, buckets: np.ndarray, node: int) -> None:
    record = nodes[node]
    record.occurrences -= 1
    if not record.occurrences:
        _unlink(nodes, node)
        first = nodes[record.parent].child
        if first:
            _unhash(nodes, buckets, node)
            if not nodes[first].after:
                _unhash(nodes, buckets, first)
        _free(nodes, node)
    elif record.parent != ROOT:
        behind = record.after
        while behind and nodes[behind].occurrences > record.occurrences:
            behind = nodes[behind].after
        _unlink(nodes, node)
        _link(nodes, node, behind)


@compiled
def _link(nodes: np.ndarray, node: int, behind: int) -> None:
    """Put a node among its siblings, just ahead of `behind`, or last if that is NONE."""
    record, parent = nodes[node], nodes[nodes[node].parent]
    successor = nodes[behind or parent.child or node]
    record.after, record.before = behind, successor.before
    if behind == parent.child:
        parent.child = node
    else:
        nodes[record.before].after = node
    successor.before = node


@compiled
def _unlink(nodes: np.ndarray, node: int) -> None:
    record, parent = nodes[node], nodes[nodes[node].parent]
    nodes[record.after or parent.child].before = record.before
    if parent.child == node:
        parent.child = record.after
    else:
        nodes[record.before].after = record.after
