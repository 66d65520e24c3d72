"""How long a context may be: the model's own limit, or the length within which we reproduce it exactly."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from transformers import DynamicCache

from harness.engine.attention import DryRun
from harness.errors import IncompatibleError

UNLIMITED = 2**31
CUT = "The context of {} is limited to"
POSITIONS = ("max_position_embeddings", "max_target_positions")
# Arguments by which a layer selects keys. While there are no more keys than it may select, it takes them all.
# Each has the spellings of that number in a config, as factors.
SELECTIONS: dict[str, Sequence[Sequence[str]]] = {
    "indices": [("index_topk",), ("indexer_budget",)],
    "block_indices": [("index_topk_blocks", "index_block_size")],
}
# A mask that a layer builds for itself can't be examined, so any of these is taken to bound it.
WINDOWS = ("sliding_window", "attention_chunk_size", "keep_window_size", "index_topk")


def declared_limit(config: Any) -> int:
    """The positions of a transformers config, with those that its RoPE scaling adds."""
    given = (getattr(config, key, None) or 0 for key in POSITIONS)
    limit = stated = next((length for length in given if length > 0), UNLIMITED)  # -1 also says "no limit"
    ropes = _ropes(config)
    for rope in ropes:
        kind, trained = rope.get("rope_type"), rope.get("original_max_position_embeddings") or stated
        # Llama 3's factor is no ratio of lengths, and Gemma 3 states the length that its scaled layers reach.
        counted = (kind == "llama3" and stated > trained) or (kind == "linear" and len(ropes) > 1)
        if kind in ("yarn", "linear", "dynamic", "llama3") and not counted:
            limit = max(limit, int(trained * (rope.get("factor") or 1)))
    return min(limit, UNLIMITED)


def exact_limit(config: Any, run: DryRun | None, path: str) -> tuple[int, list[str]]:
    """The context limit, and a note if it is below the model's own. No `run` stands for its own attention."""
    limit = declared_limit(config)
    found = [*_rope_cuts(config), *(_cuts(config, run, path) if run else ())]
    cuts = [(length, cause) for length, cause in found if length and length < limit]
    if not cuts:
        return limit, []
    length, cause = min(cuts)
    return length, [f"{CUT.format(path)} {length} tokens by {cause}."]


def is_cut_of(path: str, note: str) -> bool:
    return note.startswith(CUT.format(path))


def _rope_cuts(config: Any) -> Iterator[tuple[int | None, str]]:
    """Beyond these, a token's logits depend on how many are scored with it, under any attention."""
    changing = "RoPE frequencies that change with the length"
    for rope in _ropes(config):
        if rope.get("rope_type") == "longrope":
            yield rope.get("original_max_position_embeddings"), changing
        elif rope.get("rope_type") == "dynamic":
            yield config.max_position_embeddings, changing


def _cuts(config: Any, run: DryRun, path: str) -> Iterator[tuple[int | None, str]]:
    for name in sorted(run.ignored):
        given = [keys for keys in SELECTIONS.get(name, ()) if all(getattr(config, key, 0) for key in keys)]
        if not given:
            raise _unsupported(path, f"an argument, {name}")
        budget = math.prod(getattr(config, key) for key in given[0])
        yield budget, f"its sparse attention ({' times '.join(given[0])})"
    for layer, window in run.mask_windows.items():
        if window != run.windows[layer]:
            cause = "attention chunks or a sliding window that only its masks express"
            yield min(window or UNLIMITED, run.windows[layer] or UNLIMITED), cause
    for layer, mask in run.own_masks.items():
        if mask.is_floating_point() and mask.tril().any():
            raise _unsupported(path, "a bias in its mask")
        if not run.ignored and run.windows[layer] is None:
            yield from ((getattr(config, key, None), f"a mask of its own ({key})") for key in WINDOWS)
    for layer, cache in enumerate(DynamicCache(config=config).layers):
        if layer in run.windows and not (run.windows[layer] or run.mask_windows.get(layer)):
            yield getattr(cache, "sliding_window", None), "a sliding window that only its own cache applies"
    if getattr(config, "attn_temperature_tuning", False):
        yield config.floor_scale - 1, "an attention temperature that follows the length of its own cache"


def _unsupported(path: str, cause: str) -> IncompatibleError:
    return IncompatibleError(
        f"The attention of {path} depends on {cause}, which ours can't honour under a tree. "
        "Choose a model with plain or sliding-window attention."
    )


def _ropes(config: Any) -> list[dict[str, Any]]:
    """One set of RoPE parameters, or one for each type of layer."""
    rope = getattr(config, "rope_parameters", None) or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]
