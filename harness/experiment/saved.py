"""The conversations that all cells of a running group have finished, kept so that a kill loses little.

A file holds the same conversations for every cell, so none is paired with a baseline from another time.
"""

import gzip
import time
import zlib
from collections.abc import Mapping, Set
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from pydantic import TypeAdapter

from harness.analysis import store
from harness.engine import Completion, Request
from harness.experiment.prompts import Prompts

SAVE_EVERY_S = 30.0

Key = tuple[int, str]  # a repeat and a prompt's id
Conversations = dict[Key, list[Completion]]
Content = dict[str, list[tuple[Key, list[Completion]]]]  # by the cells' fingerprints
_CONTENT = TypeAdapter(Content)


class SavedProgress:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._files = {path: set(_read(path)) for path in sorted(folder.glob("[0-9]*.json.gz"))}
        self._keys: set[Key] = set()
        self._last = time.monotonic()

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._last >= SAVE_EVERY_S

    def companions(self, fingerprint: str) -> set[str]:
        """The cells that this one last ran with."""
        return next((cells for cells in reversed(self._files.values()) if fingerprint in cells), set())

    def restore(self, prompts: Mapping[str, Prompts], cells: Mapping[str, Conversations]) -> None:
        """Add to `cells` what was saved for all of them together. Those in `prompts` get their ids back."""
        self._keys, self._last = set(), time.monotonic()
        for content in (_read(path) for path, held in self._files.items() if cells and held >= set(cells)):
            for name, ended in cells.items():
                for key, turns in content.get(name, ()):
                    ended[key] = _with_prompts(turns, prompts[name]) if name in prompts else turns
                    self._keys.add(key)

    def save(self, cells: Mapping[str, Conversations]) -> None:
        self._last = time.monotonic()
        if cells and (new := set.intersection(*map(set, cells.values())) - self._keys):
            content = {
                name: [(key, [_without_prompt(turn) for turn in ended[key]]) for key in new]
                for name, ended in cells.items()
            }
            path = self._folder / f"{time.time_ns()}.json.gz"
            with store.replacing(path) as staging:
                staging.write_bytes(gzip.compress(_CONTENT.dump_json(content), compresslevel=1))
            self._keys |= new
            self._files[path] = set(cells)

    def discard(self, stored: Set[str]) -> None:
        """Remove the files that only `stored` cells need. The rest may belong to another command."""
        for path in [path for path, cells in self._files.items() if cells <= stored]:
            path.unlink(missing_ok=True)
            del self._files[path]


def _read(path: Path) -> Content:
    """Empty for a damaged file, whose conversations run again."""
    with suppress(OSError, EOFError, ValueError, zlib.error):
        return _CONTENT.validate_json(gzip.decompress(path.read_bytes()))
    return {}


def _without_prompt(turn: Completion) -> Completion:
    """Prompts would be most of the file, and `keep_text=false` promises that none is stored."""
    return replace(turn, request=replace(turn.request, prompt_ids=[]))


def _with_prompts(turns: list[Completion], prompts: Prompts) -> list[Completion]:
    request: Request | None = prompts.request(turns[0].request.prompt_id)
    follow_up = prompts.follow_up()
    for turn in turns:
        turn.request = request or turn.request
        request = follow_up(turn)
    return turns
