"""The target's states over whole texts, shared among the cells that tap them."""

from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

from harness.engine.transcript import tapped_states
from harness.errors import IncompatibleError

RECENT_BYTES = 2**28


class States:
    """Cells take turns, so they want one text at about the same time. A whole dataset's would not fit."""

    def __init__(self, target: Any) -> None:
        self._target = target
        self._alive: WeakValueDictionary[Hashable, Tensor] = WeakValueDictionary()  # in a slot, or recent
        self._recent: deque[Tensor] = deque()

    def __call__(self, ids: Sequence[int], taps: Sequence[int]) -> Tensor:
        if not taps:
            return tapped_states(self._target, ids, taps)
        key = tuple(taps), tuple(ids)
        if (states := self._alive.get(key)) is None:
            states = self._alive[key] = tapped_states(self._target, ids, taps)
            if not states.isfinite().all():
                raise IncompatibleError(
                    f"{self._target.path} gave non-finite states in {self._target.dtype}. "
                    "Set model.dtype=bfloat16 or float32."
                )
            self._recent.append(states)
            while sum(each.nbytes for each in self._recent) > RECENT_BYTES:
                self._recent.popleft()
        return states
