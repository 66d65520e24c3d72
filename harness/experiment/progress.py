"""What the terminal shows while a sweep runs."""

import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta

import rich.progress
from huggingface_hub import try_to_load_from_cache
from huggingface_hub.utils import disable_progress_bars, enable_progress_bars
from rich.console import Console
from rich.text import Text

from harness.analysis.store import CellFacts
from harness.config import Cell
from harness.sources import local_path

REFRESH_S = 0.5
FIRST_LINE_S, LINE_S = 10, 60  # where no bar can be drawn, as in a log

Report = Callable[[float], None]
"""Takes the share of the work that is done."""


def quiet_loading(cells: Sequence[Cell]) -> None:
    """Hide the libraries' progress bars, unless something has yet to be downloaded."""
    disable_progress_bars()
    if imported := sys.modules.get("transformers.utils.logging"):  # If it comes later, it follows the hub.
        imported.disable_progress_bar()
    for path in {path for cell in cells for path in (cell.model.path, cell.drafter_path) if path}:
        with suppress(ValueError):  # no hub id either, which planning reports
            if not local_path(path).exists() and not try_to_load_from_cache(path, "config.json"):
                enable_progress_bars()


@contextmanager
def progress_bar(console: Console, title: str) -> Iterator[Report]:
    """A bar with the time left. It is drawn between rounds, as a thread would disturb the timings."""
    shown = console.is_terminal or console.is_jupyter
    text = (
        rich.progress.TextColumn(f"{{task.{name}}}", markup=False) for name in ("description", "fields[left]")
    )
    columns = next(text), rich.progress.BarColumn(), rich.progress.TaskProgressColumn(), next(text)
    with rich.progress.Progress(
        *columns, console=console, auto_refresh=False, transient=True, disable=not shown
    ) as bar:
        task = bar.add_task(title, total=1.0, left="", visible=False)
        began = first = due = 0.0

        def report(share: float) -> None:
            nonlocal began, first, due
            now = time.monotonic()
            if not began:  # A resumed run starts with some of its work done.
                began, first, due = now, share, now + (REFRESH_S if shown else FIRST_LINE_S)
            if now > due and share > first:
                due = now + (REFRESH_S if shown else LINE_S)
                left = f"about {timedelta(seconds=round((now - began) * (1 - share) / (share - first)))} left"
                bar.update(task, completed=share, left=left, visible=True, refresh=True)
                if not shown:
                    say(console, f"{title}: {share:.0%}, {left}")

        yield report


class Progress:
    """A sweep's steps, and each cell's outcome as it is stored. Silent without a console."""

    def __init__(
        self, console: Console | None = None, cells: int = 1, report: Report = lambda share: None
    ) -> None:
        self._console, self._cells, self._report = console or Console(quiet=True), cells, report
        self._stored = 0

    def doing(self, step: str) -> None:
        say(self._console, step, "dim")

    def timing(self, cells: int) -> Report:
        """For a group of `cells`."""
        if cells:
            self.doing(f"Measuring {cells} cells in turn" if cells > 1 else "Measuring it")
        return lambda share: self._report((self._stored + share * cells) / self._cells)

    def stored(self, facts: CellFacts) -> None:
        self._stored += 1
        title = f"[{self._stored}/{self._cells}] {facts.cell}"
        if facts.status == "skipped":
            say(self._console, f"{title}: warning: skipped. {facts.reason}", "yellow")
        elif facts.status == "failed" or facts.lossless == "fault":
            say(self._console, f"{title}: {facts.lossless or facts.status}. {facts.reason}", "red")
        else:
            say(self._console, f"{title}: {facts.lossless or facts.status}")


def say(console: Console, text: str, style: str = "") -> None:
    """One line, in which a user's brackets are not markup and a path is not wrapped."""
    console.print(Text(text, style), soft_wrap=True)
