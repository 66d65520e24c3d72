"""What a verifier decides.

Every verifier takes a tree as `tokens` and `parents`, both [B, N] int64. Node 0 is the root, with parent
-1. A parent precedes its children, and siblings stand in draw order. An absent node has token -1. Of equal
siblings the first wins.
"""

from typing import NamedTuple

from torch import Tensor

ABSENT = -1
"""The token of a node that the drafter had nothing for."""

Emission = tuple[float, Tensor, Tensor]
"""What fixes a sampling verifier's draws: the temperature, and each request's key and next position."""


class Verdict(NamedTuple):
    path: Tensor  # [B, depth + 1] int64: node indices, root first, padded with the last accepted node
    accepted: Tensor  # [B] int64: accepted nodes, the root left out
    bonus: Tensor  # [B] int64: the target's token after the last accepted node

    @classmethod
    def along(cls, path: Tensor, bonus: Tensor) -> "Verdict":
        return cls(path, path.diff().count_nonzero(1), bonus)

    @classmethod
    def empty(cls, tokens: Tensor, depth: int) -> "Verdict":
        batch = len(tokens)
        return cls(tokens.new_empty(batch, depth + 1), tokens.new_empty(batch), tokens.new_empty(batch))
