"""Suffix decoding: drafting from the counts of what followed, in this request and in earlier outputs."""

from strategies.suffix.drafter import Suffix

__all__ = ["Suffix"]
