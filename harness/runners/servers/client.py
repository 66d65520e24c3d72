"""HTTP, and what each server's class must answer."""

import json
import queue
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar
from urllib.parse import urlsplit

import httpx2

from harness.config import Cell
from harness.engine import Request, Sampling
from harness.errors import CellError

LIKELIEST = 20  # vLLM's default bound on log-probabilities
LOOPBACK = ("127.0.0.1", "localhost", "::1")
Row = dict[int, float]  # the log-probabilities of the likeliest tokens at one position, before any sampler
Events = Sequence[tuple[float, Any]]  # what a server sent, and when each part arrived


@dataclass
class Reply:
    """What a server told of one request."""

    ids: list[int]
    stopped: bool  # by a stop token
    arrivals: list[tuple[int, float]]  # the tokens so far, and when; no two are of one round
    decode_s: float | None = None  # by its own clock, from the first token to the last
    drafted: int = 0
    accepted: int = 0  # with any that the output's end cut off
    drafting_rounds: int | None = None
    steps: list[tuple[int, int]] | None = None  # drafted and accepted, if every round's are known
    longest: int = 0  # the most tokens that it is seen or says to draft in a round


@dataclass(frozen=True)
class Description:
    """What a server says of itself. It may leave anything out."""

    version: str | None = None
    model: str | None = None
    speculates: bool | None = None
    flags: Mapping[str, Any] = field(default_factory=dict)  # the values that it really runs with


class Client(ABC):
    name: ClassVar[str]  # its name in `harness.export`
    ready_path: ClassVar[str]
    path: ClassVar[str]  # of a request for tokens
    decided: ClassVar[tuple[str, ...]]  # flags that only a cell's own settings may set
    reserve: ClassVar[int] = 0  # positions of the context that no request can use
    remembering: ClassVar[tuple[str, ...]] = ("suffix",)  # the strategies that draft from earlier requests
    bans_eos: ClassVar[bool] = False  # under `ignore_eos`, instead of running past it

    def __init__(self, url: str, key: str, timeout: float, stops: Sequence[int], letter: int) -> None:
        """`letter` is any token that is a whole character."""
        self.timeout, self.stops, self.letter = timeout, stops, letter
        self._http = httpx2.Client(
            base_url=url,
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=timeout,
            # A server closes idle connections, and one that was paused does so just as it is asked again.
            limits=httpx2.Limits(max_connections=None, max_keepalive_connections=0),
            trust_env=urlsplit(url).hostname not in LOOPBACK,  # A proxy is for other machines.
        )

    @classmethod
    def program(cls, words: list[str]) -> list[str]:
        """The start of the command, from `runner.executable`."""
        return words

    @classmethod
    @abstractmethod
    def measuring_flags(cls, cell: Cell, argv: Sequence[str]) -> list[str]:
        """Added to the exported command: caches and default samplers off, and counts on."""

    @abstractmethod
    def body(self, request: Request, sampling: Sampling) -> dict[str, Any]:
        """It sets every sampler and defeats the prompt cache, for a server that we did not start."""

    @abstractmethod
    def read(self, request: Request, events: Events) -> Reply:
        """Called off the clock."""

    @abstractmethod
    def score(self, ids: Sequence[int], start: int) -> list[Row]:
        """The rows that predict `ids[start:]`, from a pass without drafts."""

    @abstractmethod
    def describe(self) -> Description:
        """Called after `warm_up`."""

    def warm_up(self, request: Request) -> Reply:
        return self.read(request, self.events(self.body(request, Sampling())))

    def is_ready(self, patience: float) -> bool:
        try:
            status = self._http.get(self.ready_path, timeout=patience).status_code
        except httpx2.TransportError:
            return False
        return status < 500  # Asking for tokens will say what is wrong with a key or a path.

    def get(self, path: str) -> httpx2.Response | None:
        """None if the server has no such page."""
        with self._asking("GET", path, None, optional=True) as response:
            response.read()
            return response if response.is_success else None

    def post(self, body: Mapping[str, Any]) -> Any:
        return self.events(body)[-1][1]

    def events(self, body: Mapping[str, Any]) -> Events:
        return self.parse(self.receive(body))

    def send(self, bodies: Sequence[dict[str, Any]], width: int) -> list[tuple[float, Any]]:
        """When each was sent, and its answer. `width` are in flight until none is left to send."""
        waiting, answers = deque(enumerate(bodies)), queue.SimpleQueue[tuple[int, float, Any]]()

        def lane() -> None:
            while True:
                try:
                    index, body = waiting.popleft()
                except IndexError:
                    return
                sent = time.perf_counter()
                try:
                    answers.put((index, sent, self.receive(body)))
                except Exception as error:
                    answers.put((index, sent, error))

        try:
            # An executor's threads would keep Python from exiting while a server that is not ours hangs.
            for _ in range(min(width, len(bodies))):
                threading.Thread(target=lane, daemon=True).start()
            received: dict[int, tuple[float, Any]] = {}
            while len(received) < len(bodies):
                index, sent, answer = answers.get()
                if isinstance(answer, Exception):
                    raise answer
                received[index] = sent, answer
            return [received[index] for index in range(len(bodies))]
        finally:
            waiting.clear()

    def receive(self, body: Mapping[str, Any]) -> list[tuple[float, str]]:
        """Parsing waits until the clock has stopped, so that it takes nothing from the server."""
        with self._asking("POST", self.path, body) as response:
            if not body.get("stream"):
                text = response.read().decode(errors="replace")
                return [(time.perf_counter(), text)]
            parts, last = [], time.perf_counter()
            # `iter_lines` would also break at Unicode's line separators, which JSON may hold unescaped.
            rest = b""
            for chunk in response.iter_bytes():
                now = time.perf_counter()
                *lines, rest = (rest + chunk).split(b"\n")
                if data := [line[5:].decode(errors="replace") for line in lines if line.startswith(b"data:")]:
                    parts += [(now, text) for text in data]
                    last = now
                elif now - last > self.timeout:  # A server that hangs may still send pings.
                    raise httpx2.ReadTimeout("only pings")
            return parts

    def parse(self, parts: Sequence[tuple[float, str]]) -> Events:
        events = [(at, json.loads(text)) for at, text in parts if text.strip() != "[DONE]"]
        for _, event in events:
            if error := event.get("error"):
                raise CellError(f"{self.name} gave an error in its answer: {_message(error)}")
        if not events:
            raise self.broken_off()
        return events

    def broken_off(self) -> CellError:
        return CellError(f"{self.name} broke off an answer.")

    @contextmanager
    def _asking(self, method: str, path: str, body: Any, optional: bool = False) -> Iterator[httpx2.Response]:
        try:
            with self._http.stream(method, path, json=body) as response:
                if response.status_code in (401, 403):
                    raise CellError(
                        f"{self.name} refused access ({response.status_code}). Put its API key in the "
                        "environment variable that runner.api_key_env names."
                    )
                if not (response.is_success or optional):
                    text = _message(response.read().decode(errors="replace"))
                    raise CellError(f"{self.name} answered {path} with {response.status_code}: {text}")
                yield response
        except httpx2.TimeoutException as error:
            raise CellError(
                f"{self.name} sent nothing for {self.timeout:g} s. If it is slow, raise runner.timeout_s."
            ) from error
        except httpx2.HTTPError as error:
            raise CellError(f"The connection to {self.name} failed ({error!r}).") from error


def likeliest(row: Mapping[int, float]) -> Row:
    """Without the scored token itself, which a server adds wherever it ranks."""
    return dict(sorted(row.items(), key=lambda item: -item[1])[:LIKELIEST])


def _message(error: Any) -> str:
    return " ".join(str(error).split())[:500]
