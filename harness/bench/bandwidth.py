"""How fast memory can be read. Too low a figure would flatter the engine, so the best reader counts."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from harness.timing import stopwatch
from spec_kernels.cpu.launch import Task, arguments, claim
from spec_kernels.cpu.vectors import floats, load, splat, total

BUFFER_BYTES = {"cpu": 2**30, "cuda": 2**32}  # far beyond any cache
_LINE = 16  # floats


@Task
def _sum_streams(words: Any) -> None:
    source, sums, parts, streams, length = arguments(words, 0, 5)
    while True:
        part = claim(words)
        if part >= parts:
            return
        x, running = floats(source + 4 * part * streams * length), splat(0, _LINE)
        for i in range(0, length, _LINE):
            line = load(x, i, _LINE)
            for stream in range(1, streams):
                line = line + load(x, stream * length + i, _LINE)
            running = running + line
        floats(sums)[part] = total(running)


def sum_streams(buffer: Tensor, streams: int) -> Tensor:
    """Each thread reads several places at once, which keeps more requests in flight than one sweep does."""
    parts = torch.get_num_threads()
    # An odd number of lines, so that the streams do not contend for the same cache sets.
    length = ((len(buffer) // (parts * streams * _LINE) - 1) | 1) * _LINE
    sums = torch.empty(parts)
    _sum_streams(len(buffer), buffer.data_ptr(), sums.data_ptr(), parts, streams, length)
    return sums.sum() + buffer[parts * streams * length :].sum()


def read_time(device: torch.device, size: int) -> Callable[[], float]:
    """A function that measures the bandwidth, and returns the seconds that `size` bytes would take."""
    count = BUFFER_BYTES[device.type] // 4
    readers: list[Callable[[], Tensor]]
    if device.type == "cpu":
        buffer = torch.from_numpy(np.ones(count, np.float32))  # NumPy asks for huge pages, as our weights do.
        readers = [buffer.sum, *(partial(sum_streams, buffer, streams) for streams in (2, 4, 8))]
    else:
        buffer = torch.ones(count, device=device)
        readers = [buffer.sum, partial(torch.mv, buffer.view(-1, 4096), buffer[:4096])]
    watches = [stopwatch(reader, device) for reader in readers]
    return lambda: size / buffer.nbytes * min(float(np.median([w() for _ in range(5)])) for w in watches)
