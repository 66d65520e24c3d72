"""Where a server is to run, and the command that starts it there."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Site:
    """All that a command needs besides the cell."""

    host: str | None = None  # None leaves the server's default
    port: int | None = None  # None sets the server's usual one
    dtype: str | None = None  # None takes the cell's
    context: int | None = None  # the most tokens of one request; None takes the target's limit
    folder: Path = Path()  # for the files that are made beforehand
    copies: Path | None = None  # for plain copies of drafters, in place of `folder`
    program: Sequence[str] = ()  # in place of the server's usual one
    python: str = "python"
    converter: str | None = None  # llama.cpp's convert_hf_to_gguf.py on this machine
    target_gguf: str | None = None  # ready files, in place of conversions
    drafter_gguf: str | None = None


@dataclass(frozen=True)
class Prerequisite:
    """A command to run once, before the server. It is done when `output` exists."""

    command: Sequence[str]
    output: str  # a file or a folder, and one of the command's words
    own: bool = False  # it needs nothing but specsweep

    def writing(self, path: str) -> list[str]:
        """The command with another output, to be renamed once it is whole."""
        return [path if word == self.output else word for word in self.command]


@dataclass
class Launch:
    lines: list[list[str]]  # the command's words, grouped as they are printed
    environment: dict[str, str] = field(default_factory=dict)
    preparation: list[Prerequisite] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # the text of each that the command reads
    notes: list[str] = field(default_factory=list)

    @property
    def argv(self) -> list[str]:
        return [word for line in self.lines for word in line]

    def add(self, *words: object) -> None:
        self.lines.append([str(word) for word in words])

    def add_set(self, flag: str, value: object) -> None:
        if value is not None:
            self.add(flag, value)

    def prepare(self, output: str, *command: str, own: bool = False) -> str:
        if (step := Prerequisite(command, output, own)) not in self.preparation:
            self.preparation.append(step)
        return output
