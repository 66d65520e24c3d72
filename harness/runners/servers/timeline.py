"""From when a server's tokens arrived to each request's rounds and times. docs/servers.md has the method."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from harness.engine import Completion, Request, RoundRecord
from harness.engine.requests import Counts, Times
from harness.experiment.records import SLICES
from harness.runners.servers.client import Reply


@dataclass(frozen=True)
class Exchange:
    request: Request
    sent: float
    reply: Reply

    @property
    def is_estimated(self) -> bool:
        """Whether its first token came with others, from a server that does not say when it made it."""
        return self.reply.decode_s is None and self.reply.arrivals[0][0] > 1

    def curve(self) -> tuple[np.ndarray, np.ndarray]:
        """Counts of tokens, from 1 to all, and when each was reached."""
        counts, times = np.array(self.reply.arrivals).T
        if counts[-1] == 1:
            return counts, times
        if self.reply.decode_s is not None:
            first = max(self.sent, times[-1] - self.reply.decode_s)
        elif len(counts) > 1:
            pace = (times[-1] - times[0]) / (counts[-1] - counts[0])
            first = max(self.sent, times[0] - pace * (counts[0] - 1))
        else:
            first = self.sent + (times[0] - self.sent) / counts[0]
        later = counts > 1
        return np.r_[1, counts[later]], np.r_[first, times[later].clip(min=first)]


class Timeline:
    """Requests that were in flight together. Each moment is counted once, however many shared it.

    While any request decodes, time is divided among those that do. Otherwise it is prefill, and is divided
    among those that wait for a first token.
    """

    def __init__(self, exchanges: Sequence[Exchange], wall: float) -> None:
        """`wall` turns the exchanges' times into those of the wall clock."""
        self._exchanges, self._wall = exchanges, wall
        self._curves = [each.curve() for each in exchanges]
        spans = [(e.sent, times[0], times[-1]) for e, (_, times) in zip(exchanges, self._curves, strict=True)]
        self._edges = np.unique(spans)
        sent, first, last = (
            np.sort(each).searchsorted(self._edges[:-1], "right") for each in np.array(spans).T
        )
        self._live, waiting, widths = first - last, sent - first, np.diff(self._edges)
        self._decoding = np.r_[0, np.cumsum(widths * (self._live > 0) / self._live.clip(min=1))]
        self._prefill = np.r_[0, np.cumsum(widths * (self._live == 0) / waiting.clip(min=1))]

    def completions(self, chain: bool) -> list[Completion]:
        built = [self._completion(*each, chain) for each in zip(self._exchanges, self._curves, strict=True)]
        moments = _moments([span for _, spans in built for span in spans])
        for completion, spans in built:
            assert completion.times
            began = [self._wall + moments[start] for start, _ in spans]
            completion.times = replace(completion.times, slice_began=began)
        return [completion for completion, _ in built]

    def _completion(
        self, exchange: Exchange, curve: tuple[np.ndarray, np.ndarray], chain: bool
    ) -> tuple[Completion, list[tuple[float, float]]]:
        """With the start and the end of each of its slices."""
        reply, (counts, times) = exchange.reply, curve
        finish = "stop" if reply.stopped else "length"
        done = Completion(exchange.request, 0, 0, float(times[0] - exchange.sent), reply.ids, finish)
        ends = _round_ends(reply)
        if (steps := _steps(reply)) is not None:
            done.rounds = self._rounds(done, steps, ends, np.interp(ends, counts, times))
        else:
            rounds = len(ends) - 1
            whole: tuple[int | None, int | None] = (reply.accepted, reply.drafted) if chain else (None, None)
            reached = min(reply.accepted, len(reply.ids) - rounds)
            done.counts = Counts(0, rounds, reply.drafted, reached, *whole, reply.drafting_rounds)
        # Slices end only where something arrived, so tokens that came together are one sample of time.
        cuts = np.unique(np.r_[np.arange(0, len(counts), 1 + len(counts) // SLICES), len(counts) - 1])
        shares = np.interp(times[cuts], self._edges, self._decoding)
        prefill = np.interp([exchange.sent, times[0]], self._edges, self._prefill)
        done.times = Times(
            prefill_share_s=float(prefill[1] - prefill[0]),
            decode_s=float(times[-1] - times[0]),
            share_s=float(shares[-1] - shares[0]),
            slice_began=[],
            slice_s=np.diff(shares).tolist(),
            slice_rounds=np.diff(ends.searchsorted(counts[cuts], "right")).tolist(),
        )
        return done, list(zip(times[cuts[:-1]].tolist(), times[cuts[1:]].tolist(), strict=True))

    def _rounds(
        self, done: Completion, steps: Sequence[tuple[int, int]], ends: np.ndarray, times: np.ndarray
    ) -> list[RoundRecord]:
        records = []
        for index, (drafted, accepted) in enumerate(steps):
            before, after = ends[index : index + 2].tolist()
            start, end = times[index : index + 2].tolist()
            place = self._edges[:-1].searchsorted((start + end) / 2, "right") - 1
            kept, live = min(accepted, after - before), max(1, int(self._live[place]))
            counts = drafted, drafted, kept, after - before, done.prompt_tokens + before
            records.append(RoundRecord(*counts, (0,) * kept, None, end - start, live, self._wall + start))
        return records


def count_rounds(reply: Reply) -> int:
    """Each of these is a lower bound. Drafts that the output's end cut off lower the first, and chunks that
    merged the second. The third is exact where every round drafts.
    """
    return max(len(reply.ids) - 1 - reply.accepted, len(reply.arrivals) - 1, reply.drafting_rounds or 0)


def _steps(reply: Reply) -> list[tuple[int, int]] | None:
    return reply.steps if reply.drafted else [(0, 0)] * (len(reply.ids) - 1)


def _round_ends(reply: Reply) -> np.ndarray:
    """The output's length after the prefill and after each round. Counted rounds may be evenly spread."""
    if (steps := _steps(reply)) is not None:
        return np.cumsum([1, *(accepted + 1 for _, accepted in steps)]).clip(max=len(reply.ids))
    if (rounds := count_rounds(reply)) == len(reply.arrivals) - 1 and reply.arrivals[0][0] == 1:
        return np.array([count for count, _ in reply.arrivals])
    return np.linspace(1, len(reply.ids), rounds + 1)


def _moments(spans: Sequence[tuple[float, float]]) -> dict[float, float]:
    """For the start of each slice, that of the slice during which it began.

    Intervals count the different starts, and slices that overlap are not independent samples.
    """
    moments, opened, until = {}, 0.0, -np.inf
    for start, end in sorted(spans):
        if start >= until:
            opened, until = start, end
        moments[start] = opened
    return moments
