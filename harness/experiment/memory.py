"""The memory of one cell, in a process that runs many."""

import ctypes
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch

OUT_OF_MEMORY = "Out of memory. Lower batch_size, max_new_tokens, the tree's size or the context."
# In the logs of vLLM, SGLang and llama.cpp.
SERVER_PHRASES = ("less than desired", "No available memory", "Not enough memory", "failed to allocate")


def release_memory() -> None:
    """Give back what earlier cells left behind, so that it does not count against the next."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if sys.platform == "linux":
        with suppress(AttributeError):  # glibc alone has it, and alone needs it
            ctypes.CDLL(None).malloc_trim(0)


@contextmanager
def sparing_what_exists() -> Iterator[None]:
    """Every cell collects garbage, which takes a good part of a second if it walks all that was imported."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def available(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    free = psutil.virtual_memory().available
    with suppress(
        OSError, IndexError
    ):  # A container or a Slurm job has its own limit, at some level of its cgroup.
        own = Path(Path("/proc/self/cgroup").read_text().split("0::/")[1].strip())
        for file in (Path("/sys/fs/cgroup", group, "memory.max") for group in (own, *own.parents)):
            with suppress(OSError, ValueError):
                free = min(free, int(file.read_text()) - psutil.Process().memory_info().rss)
    return free


def fits(size: int, device: torch.device) -> bool:
    """A CPU has to be asked first: the system may kill a process that takes too much. CUDA just raises."""
    return device.type != "cpu" or size < available(device)


def is_out_of_memory(error: BaseException) -> bool:
    # PyTorch's CPU allocator raises a plain RuntimeError, and so does CUDA itself.
    phrases = ("can't allocate memory", "out of memory", *SERVER_PHRASES)
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(p in str(error) for p in phrases)


class Meter:
    """The peak that a cell would reach alone: without the `others` bytes that other cells hold.

    On CUDA, what a cell holds is what the allocator has reserved for it, which includes its graphs' pool.
    On a CPU it is resident memory, read between rounds.
    """

    def __init__(self, device: torch.device, others: int = 0) -> None:
        self._device, self._on_cuda = device, device.type == "cuda"
        self._process = psutil.Process()
        self._before, self._others = self._used(), others
        self.held = self._most = 0

    @contextmanager
    def building(self) -> Iterator[None]:
        """What the block leaves allocated is the cell's."""
        with self.working():
            yield
        release_memory()
        self.held = max(0, self._used() - self._before)

    @contextmanager
    def working(self) -> Iterator[None]:
        if self._on_cuda:
            torch.cuda.reset_peak_memory_stats(self._device)
        before = torch.cuda.memory_allocated(self._device) if self._on_cuda else self._used()
        yield
        most = torch.cuda.max_memory_allocated(self._device) if self._on_cuda else self._used()
        self._most = max(self._most, self.held + most - before)

    @property
    def peak(self) -> int:
        return self._before - self._others + max(self._most, self.held)

    def _used(self) -> int:
        return torch.cuda.memory_reserved(self._device) if self._on_cuda else self._process.memory_info().rss
