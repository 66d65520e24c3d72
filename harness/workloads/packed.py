"""A logged request or answer as JSON. It can wait on disk, since a day's log is large."""

import hashlib
import json
import os
import weakref
import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from tempfile import TemporaryFile
from typing import IO, Any

from harness.errors import UserError
from harness.workloads.values import as_text


@dataclass(frozen=True, slots=True)
class Packed:
    digest: str
    characters: int
    data: bytes | Callable[[], bytes] = field(compare=False, repr=False)

    @classmethod
    def of(cls, value: Any) -> "Packed":
        text = as_text(json.dumps(value, ensure_ascii=False, default=str))
        data = text.encode()
        return cls(hashlib.sha256(data).hexdigest()[:16], len(text), data)

    def open(self) -> Any:
        return json.loads(self.data() if callable(self.data) else self.data)


class Spool:
    """A temporary file that lasts as long as anything that was moved to it."""

    @cached_property
    def _file(self) -> IO[bytes]:
        file = TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, file.close)
        return file

    def move(self, packed: Packed) -> Packed:
        assert isinstance(packed.data, bytes)
        data = zlib.compress(packed.data, 1)
        try:
            start = self._file.tell()
            self._file.write(data)
            self._file.flush()
        except OSError as error:
            raise UserError(
                f"Cannot write a temporary file: {error}. Set TMPDIR or dataset.limit."
            ) from error
        return replace(packed, data=partial(Spool._read, self, start, len(data)))

    def _read(self, start: int, size: int) -> bytes:
        return zlib.decompress(os.pread(self._file.fileno(), size, start))
