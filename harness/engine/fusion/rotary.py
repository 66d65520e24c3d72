"""RoPE's angles from a table: one launch, and none of the host reads that some kinds of RoPE make."""

from bisect import bisect
from collections.abc import Callable
from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch import Tensor, nn

from harness.engine.cache import KVCache
from harness.engine.fusion.layers import Angles


class RotaryTable(nn.Module):
    """Called as the rotary embedding that fills it.

    Each cache has a table as long as itself, which therefore lasts as long as any graph that reads it.
    A pass without a cache gets the original's angles.
    """

    def __init__(self, original: nn.Module) -> None:
        super().__init__()
        self.original = original
        self._tables: WeakKeyDictionary[KVCache, dict[tuple, Tensor]] = WeakKeyDictionary()
        self._cache: ref[KVCache] | None = None

    def serve(self, cache: KVCache | None) -> None:
        """Names the cache of the coming pass."""
        self._cache = ref(cache) if cache else None

    def before_pass(self, _parent: nn.Module, _args: Any, kwargs: dict[str, Any]) -> None:
        """A hook for the module that calls this one, since only that is given the step."""
        self.serve(getattr(kwargs.get("step"), "cache", None))

    def forward(self, x: Tensor, position_ids: Tensor, *args: Any, **kwargs: Any) -> Angles:
        """Further arguments name a kind of layer, where kinds differ in their frequencies."""
        cache = self._cache() if self._cache else None
        if cache is None:
            return self.original(x, position_ids, *args, **kwargs)
        tables, kind = self._tables.setdefault(cache, {}), (*args, *kwargs.values())
        if kind not in tables:
            # From a copy, because some kinds remember their longest pass.
            tables[kind] = _tabulate(
                lambda rows: torch.cat(deepcopy(self.original)(x.float(), rows[None], *args, **kwargs)),
                torch.arange(cache.capacity, device=x.device),
            ).to(x.dtype)
        cos, sin = tables[kind].index_select(1, position_ids.flatten()).unflatten(1, position_ids.shape)
        return cos, sin


def _tabulate(angles: Callable[[Tensor], Tensor], positions: Tensor) -> Tensor:
    """[2, positions, D].

    Once a pass reaches a certain position, LongRoPE and dynamic RoPE change the angles of all the others.
    The context stops short of it, but a cache has room beyond, which must not alter the earlier rows.
    """

    def changes(last: int) -> bool:
        return not torch.equal(angles(positions[[1, 1]])[:, 0], angles(positions[[1, last]])[:, 0])

    steady = len(positions)
    if steady > 1 and not positions.is_meta and changes(steady - 1):
        steady = bisect(range(steady), False, key=changes)
    return torch.cat([angles(part) for part in positions.split(steady)], 1)
