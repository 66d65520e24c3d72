"""The one timer. Alternatives take turns, so that a machine's drift falls on all alike and their ratios hold.

The ratio of a memory-bound step to a compute-bound round moves with the machine over minutes. So whatever is
compared is spread over the same minutes, however much work each has to do.
"""

import random
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from harness.engine.clock import now
from harness.engine.graphs import CudaCapture

K = TypeVar("K", bound=Hashable)
T = TypeVar("T")
GRAPH_REPLAYS = 10  # in one timing, so that waiting for the device is a small part of it


def take_turns(workers: Mapping[K, Iterator[float]]) -> Iterator[tuple[K, float]]:
    """Step the worker that is behind, until all have ended. Each yields its progress, from 0 to 1.

    Ties are drawn by lot, so that no worker always follows the same one. Yields each step's key and progress.
    """
    chance = random.Random(0)
    places = {key: (0.0, chance.random()) for key in workers}
    while places:
        key = min(places, key=places.__getitem__)
        progress = next(workers[key], None)
        if progress is None:
            del places[key]
        else:
            places[key] = progress, chance.random()
            yield key, progress


def sample(cases: Mapping[K, Callable[[int], T]], repeats: int | Mapping[K, int]) -> dict[K, list[T]]:
    """Call each case with the number of each repeat. A repeat falls in the middle of its share of the run."""
    samples: dict[K, list[T]] = {key: [] for key in cases}

    def worker(key: K, count: int) -> Iterator[float]:
        for repeat in range(count):
            yield (repeat + 0.5) / count
            samples[key].append(cases[key](repeat))

    counts = dict.fromkeys(cases, repeats) if isinstance(repeats, int) else repeats
    for _ in take_turns({key: worker(key, counts[key]) for key in cases}):
        pass
    return samples


def stopwatch(work: Callable[[], Any], device: torch.device) -> Callable[[], float]:
    """Warms `work` up, and returns a function that times it in seconds.

    On CUDA it is replayed as a graph, as the engine replays a round, so launches cost no host time.
    """
    with torch.inference_mode():
        run, calls = (CudaCapture()(work), GRAPH_REPLAYS) if device.type == "cuda" else (work, 1)
        run()

    @torch.inference_mode()
    def seconds(_inputs: object = work) -> float:  # A graph reads tensors that only `work` keeps alive.
        began = now(device)
        for _ in range(calls):
            run()
        return (now(device) - began) / calls

    return seconds
