"""Hashes of files' bytes. Those of large files are remembered, so that a rerun need not read the weights."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

LARGE = 2**24
SETTLED_S = 2.0  # a file's times can be this coarse, so a younger file may change again without a trace


def cache_folder(name: str) -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "specsweep" / name


def hash_files(files: Iterable[Path]) -> str:
    """Of their names and bytes, but not of where they lie."""
    return hash_parts(file.name.encode(errors="replace") + digest(file) for file in sorted(files))


def hash_parts(parts: Iterable[bytes]) -> str:
    return f"sha256:{hashlib.sha256(b''.join(parts)).hexdigest()[:16]}"


def digest(file: Path) -> bytes:
    status = file.stat()
    if status.st_size < LARGE or time.time() - status.st_ctime < SETTLED_S:
        return _read(file)
    # Any write moves the change time, which, unlike the modification time, no tool can set back.
    state = repr((file.resolve(), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    folder = cache_folder("hashes")
    memo = folder / hashlib.sha256(state.encode()).hexdigest()
    with suppress(OSError):
        if len(known := memo.read_bytes()) == hashlib.sha256().digest_size:
            return known
    found = _read(file)
    with suppress(OSError):  # without a cache, the file is read each time
        folder.mkdir(parents=True, exist_ok=True)
        memo.write_bytes(found)
    return found


def files_under(folder: Path, suffixes: tuple[str, ...] = ("",)) -> Iterator[Path]:
    """Through links too, and without hidden files or Python's caches."""
    visited = set()
    for root, folders, names in os.walk(folder, followlinks=True):
        again = os.path.realpath(root) in visited
        visited.add(os.path.realpath(root))
        folders[:] = [] if again else sorted(f for f in folders if f[0] != "." and f != "__pycache__")
        files = (Path(root, name) for name in names if name[0] != "." and name.endswith(suffixes))
        yield from (file for file in files if file.is_file() and os.access(file, os.R_OK))


def _read(file: Path) -> bytes:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").digest()
