"""Everything that a plug-in depends on, found by reading its source and never by running it."""

# ruff: noqa: PTH111, PTH112, PTH113  (any string is tried as a path, and pathlib raises for some)

import ast
import logging
import os
import re
import sys
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache
from importlib import metadata
from importlib.machinery import PathFinder, all_suffixes
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

from harness.experiment.hashes import digest, files_under

log = logging.getLogger(__name__)

OURS = ("harness", "spec_kernels")  # hashed whole, for every cell
IMPORTERS = ("import_module", "__import__", "spec_from_file_location", "run_path", "run_module")
MODULE_NAME = re.compile(r"([A-Za-z_]\w*)([.:]\w+)*")
MAX_FILES = 10_000  # in a folder that an option names

_loaded: dict[Path, tuple[object, bytes]] = {}  # a file's module spec, and its bytes' hash at that time
_unsaved: dict[int, tuple[object, str]] = {}  # objects without a file, kept alive so that no id is reused


class Dependencies:
    """Its own package, what that imports at any depth, and the files that its code and options name.

    A package counts whole. An installed one counts by its version, unless the plug-in is part of it.
    """

    def __init__(self, target: str, options: Mapping[str, Any]) -> None:
        self._target = target
        self.parts: set[bytes] = set()
        self._seen: set[object] = set()
        self._folders: list[Path] = []  # in which a name may be meant
        module, _, name = target.rpartition(".")
        if not self._add_module(module.partition(".")[0], own=True) and module in sys.modules:
            found = getattr(sys.modules[module], name, None)  # as in a notebook: only this object is the same
            self._add("object", _unsaved.setdefault(id(found), (found, uuid.uuid4().hex))[1].encode())
        for text in _strings(options):
            self._add_option(text)

    def _add(self, name: str, value: bytes) -> None:
        self.parts.add(name.encode(errors="replace") + value)

    def _is_new(self, key: object) -> bool:
        new = key not in self._seen
        self._seen.add(key)
        return new

    def _add_module(self, name: str, own: bool = False) -> bool:
        """False if it cannot be found."""
        if name in OURS or (name in sys.stdlib_module_names and not own):
            return True
        places = _locate(name)
        if not places:
            return False
        if not own and all(map(_is_installed, places)) and (release := _release(name)):
            self._add(name, release.encode())
        else:
            self._add_code(places)
        return True

    def _add_code(self, places: list[Path]) -> None:
        for place in filter(self._is_new, places):
            for file in files_under(place, tuple(all_suffixes())) if place.is_dir() else [place]:
                name = file.relative_to(place.parent).with_suffix("").as_posix()
                self._add(name, _running_code(name.removesuffix("/__init__").replace("/", "."), file))
                if file.suffix == ".py":
                    self._follow(file)

    def _follow(self, file: Path) -> None:
        imports, texts, edits_path, computes = _scan(file.read_bytes())
        self._folders.append(file.parent)
        folders = [file.parent, file.parent.parent]
        for named in (file.parent / text for text in texts if not Path(text).is_absolute()):
            if os.path.isfile(named) and named.suffix != ".py":
                self._add(named.name, digest(named))
        if computes:
            self._add_code(sorted(file.parent.glob("*.py")))
        if edits_path or computes:
            candidates = [folder / text for folder in (*folders, Path.cwd()) for text in texts]
            self._add_code([path for path in candidates if path.suffix == ".py" and os.path.isfile(path)])
            folders += filter(os.path.isdir, candidates)
        for name in imports:
            if not self._add_module(name) and edits_path:
                if places := _places(PathFinder.find_spec(name, list(map(str, folders)))):
                    self._add_code(places)
                else:
                    self._give_up(f"{file.name} changes sys.path, and its import of {name} can't be followed")

    def _add_option(self, text: str) -> None:
        if (name := MODULE_NAME.fullmatch(text)) and any(_has_code(place) for place in _locate(name[1])):
            self._add_module(name[1])
        for path in {folder / os.path.expanduser(text) for folder in (Path.cwd(), *self._folders)}:
            if os.path.isfile(path) and path.suffix == ".py":
                self._add_code([path])
            elif os.path.isfile(path):
                self._add(text, digest(path))
            elif os.path.isdir(path) and text.strip("./"):
                files = list(islice(files_under(path), MAX_FILES + 1))
                if len(files) > MAX_FILES:
                    self._give_up(f"its option {text} is a folder of more than {MAX_FILES:,} files")
                    continue
                for file in files:
                    self._add(f"{text}/{file.relative_to(path)}", digest(file))

    def _give_up(self, reason: str) -> None:
        log.warning("Cells of %s are measured again on every run: %s.", self._target, reason)
        self._add("unknown", uuid.uuid4().bytes)


@cache
def _scan(source: bytes) -> tuple[set[str], set[str], bool, bool]:
    """The top-level names that it imports, its strings, and whether it edits sys.path or computes imports."""
    imports, texts, edits_path, computes = set(), set(), False, False
    with suppress(SyntaxError, ValueError, RecursionError):  # importing it will say what is wrong
        for node in ast.walk(ast.parse(source)):
            match node:
                case ast.Import(names=names):
                    imports |= {alias.name for alias in names}
                case ast.ImportFrom(module=str(module), level=0):
                    imports.add(module)
                case ast.Constant(value=str(text)) if text and "\n" not in text:
                    texts.add(text)
                case ast.Attribute(value=ast.Name(id="sys"), attr="path") | ast.Attribute(attr="addsitedir"):
                    edits_path = True
                case ast.Call(func=ast.Name(id=called) | ast.Attribute(attr=called)) if called in IMPORTERS:
                    match node.args:
                        case [ast.Constant(value=str(module))] if MODULE_NAME.fullmatch(module):
                            imports.add(module)
                        case _:
                            computes = True
    return {name.partition(".")[0] for name in imports}, texts, edits_path, computes


def _running_code(name: str, file: Path) -> bytes:
    """A file's hash. If it was edited since this process imported it, the old code's hash is added."""
    now, spec = digest(file), getattr(sys.modules.get(name), "__spec__", None)
    known, then = _loaded.get(file, (spec, now))
    if spec is None or (known is not None and known is not spec):  # a reload makes a new spec
        then = now
    _loaded[file] = spec, then
    if then == now:
        return now
    log.warning("%s was edited after this process imported it. Reload it, or the old code runs.", file.name)
    return now + then


def _locate(name: str) -> list[Path]:
    """The file or the folders of a top-level module."""
    if name == "__main__":
        return [Path(file)] if os.path.isfile(file := getattr(sys.modules[name], "__file__", "")) else []
    try:
        return _places(find_spec(name))
    except (ImportError, ValueError):
        return []


def _places(spec: Any) -> list[Path]:
    found = [] if spec is None else spec.submodule_search_locations or [spec.origin] * spec.has_location
    return [Path(place).absolute() for place in found if Path(place).exists()]


def _has_code(place: Path) -> bool:
    return place.is_file() or any(place.glob("*.py"))


def _is_installed(place: Path) -> bool:
    return place.parent.name in ("site-packages", "dist-packages")


@cache
def _release(name: str) -> str:
    """What is installed under an import name. One built from a folder may change and keep its version."""
    found = list(metadata.distributions(name=name))
    found = found or [metadata.distribution(each) for each in _distributions().get(name, [])]
    built = [each.read_text("RECORD") for each in found if each.read_text("direct_url.json")]
    return " ".join(sorted({each.version for each in found}) + list(map(str, built)))


_distributions = cache(metadata.packages_distributions)


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(each)
