"""Gives back the pages of a mapped checkpoint as it is converted, so a model is never resident twice."""

import ctypes
import mmap
import sys

import psutil
from torch import Tensor


class MappedFiles:
    """The files that this process has mapped and not written to. Dropping their pages loses nothing."""

    def __init__(self) -> None:
        self._ranges: list[list[int]] = []
        if sys.platform == "linux":
            for region in psutil.Process().memory_maps(grouped=False):
                if region.path.startswith("/") and region.anonymous == region.swap == 0:
                    self._ranges.append([int(bound, 16) for bound in region.addr.split("-")])

    def release(self, tensor: Tensor) -> None:
        """Drops the tensor's pages if they are a file's. The tensor stays valid: a read maps them again."""
        start, stop = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
        if tensor.is_cpu and any(low <= start < stop <= high for low, high in self._ranges):
            start -= start % mmap.PAGESIZE
            ctypes.CDLL(None).madvise(
                ctypes.c_void_p(start), ctypes.c_size_t(stop - start), mmap.MADV_DONTNEED
            )
