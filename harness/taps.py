"""Which of a target's states an EAGLE-3 config names. Needs no torch, so export reads it as decoding does."""

from collections.abc import Mapping, Sequence
from typing import Any

from harness.errors import UserError

TAPS = "eagle_aux_hidden_state_layer_ids"


def default_taps(layers: int) -> list[int]:
    return sorted([2, layers // 2, layers - 3])


def named_taps(path: str, config: Mapping[str, Any], layers: int | None) -> dict[str, list[int]]:
    """Block boundaries under each key that has some, the deciding one first."""
    given = {
        TAPS: (config.get(TAPS), 0),
        f"eagle_config.{TAPS}": (nested := (config.get("eagle_config") or {}).get(TAPS), 1),
        "target_layer_ids": (config.get("target_layer_ids"), 1),
        "layer_ids": (config.get("layer_ids"), 0),
    }
    found: dict[str, list[int]] = {}
    for key, (ids, shift) in given.items():
        if not ids:
            continue
        if not (isinstance(ids, list) and all(type(index) is int for index in ids)):
            raise UserError(f"The {key} of {path} is {ids!r}, not a list of layers. Set strategy.taps.")
        taps = sorted(index + shift for index in ids)  # Ids that count blocks' outputs are one less.
        # Nested ids are written both ways, so we go by what they can only be.
        unshifted = taps != found.get(TAPS) and (ids[0] == 2 or layers in ids) and ids is nested
        found[key] = sorted(ids) if unshifted else taps
    return found


def tap_keys(taps: Sequence[int], layers: int | None) -> dict[str, Any]:
    """The taps where vLLM and llama.cpp look for them, and where SGLang does.

    SGLang's models differ in whether they add 1 to its ids, and agree on the default. So that has none.
    """
    is_default = layers is not None and list(taps) == default_taps(layers)
    return {TAPS: list(taps)} | ({} if is_default else {"eagle_config": {TAPS: [tap - 1 for tap in taps]}})


def is_portable(taps: Sequence[int], layers: int) -> bool:
    """Whether every server reads them: three different inputs of blocks after the first."""
    return len(taps) == len(set(taps)) == 3 and all(0 < tap < layers for tap in taps)
