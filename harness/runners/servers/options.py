"""The `runner.*` keys of a server."""

import os
import re
import shlex
from typing import Annotated, Any
from urllib.parse import urlsplit

from pydantic import BeforeValidator, Field
from pydantic.dataclasses import dataclass

from harness.config import Cell
from harness.config.schema import CLOSED, Count, Text, structure
from harness.errors import UserError

SECRET_FLAG = re.compile(
    r"--((admin-)?api-key|hf-token)(?![\w-])|(?<![\w-])(-hft\b|\w[\w-]*(api-key|token)(?==))", re.IGNORECASE
)
STARTING_KEYS = ("args", "converter", "gguf", "draft_gguf")


def _joined(value: Any) -> Any:
    """Hydra reads `true` in a list as a boolean."""
    if not isinstance(value, list):
        return value
    return shlex.join(str(word).lower() if isinstance(word, bool) else str(word) for word in value)


Words = Annotated[str | None, BeforeValidator(_joined)]  # a list, or one string as for a shell
Seconds = Annotated[float, Field(gt=0)]


@dataclass(frozen=True, config=CLOSED)
class ServerOptions:
    executable: Words = None
    args: Words = None
    url: Text | None = None
    baseline_url: Text | None = None
    api_key_env: Text | None = None
    startup_s: Seconds = 1200
    timeout_s: Seconds = 300
    blocks: Count = 4
    converter: Text | None = None
    gguf: Text | None = None
    draft_gguf: Text | None = None

    @property
    def flags(self) -> list[str]:
        return split("args", self.args or "")

    @property
    def api_key(self) -> str:
        key = os.environ.get(self.api_key_env or "", "").strip()
        if not (key.isascii() and key.isprintable()):
            raise UserError(f"${self.api_key_env} holds characters that no API key has. Set it again.")
        return key

    def url_of(self, cell: Cell) -> str | None:
        url = (cell.is_baseline and self.baseline_url) or self.url
        return url and url.rstrip("/").removesuffix("/v1")


def read_options(cell: Cell) -> ServerOptions:
    """No message repeats a value that may be a secret."""
    given = cell.runner.options
    if found := SECRET_FLAG.search(f"{given.get('args')} {given.get('executable')}".replace("_", "-")):
        raise UserError(
            f"{found[0]} would be stored with the results. Remove it, and put the secret in the environment: "
            f"an API key in ${given.get('api_key_env')}, a hub token in $HF_TOKEN."
        )
    options = structure(ServerOptions, dict(given), "runner")
    if not re.fullmatch("[A-Z_][A-Z0-9_]*", options.api_key_env or "_"):
        raise UserError("runner.api_key_env takes the name of an environment variable, in capitals.")
    for key in ("url", "baseline_url"):
        if (url := getattr(options, key)) and not _is_plain_address(url):
            raise UserError(
                f"runner.{key} must look like http://HOST:PORT, with no password or query, as it is stored "
                f"with the results. Put an API key in ${options.api_key_env}."
            )
    if options.baseline_url and not options.url:
        raise UserError(
            "runner.baseline_url needs runner.url. Give both, or neither to have servers started."
        )
    if options.url and (unused := [key for key in STARTING_KEYS if getattr(options, key)]):
        raise UserError(
            f"runner.{unused[0]} has no effect on a server that already runs. Remove it or the url."
        )
    return options


def split(key: str, value: str) -> list[str]:
    try:
        return shlex.split(value)
    except ValueError as error:
        raise UserError(f"Cannot split runner.{key} into words: {error}. Quote as in a shell.") from error


def _is_plain_address(url: str) -> bool:
    try:
        parts = urlsplit(url)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and not re.search(r"[@?#\s]", url)
        )
    except ValueError:
        return False
