"""Block drafters, which fill a whole draft in one pass: DFlash, DFlash 2 and DSpark."""

from strategies.dflash.drafter import DFlash, DSpark

__all__ = ["DFlash", "DSpark"]
