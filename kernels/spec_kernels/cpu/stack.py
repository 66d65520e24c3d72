"""All of a model's blocks in one launch."""

from array import array
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from spec_kernels.cpu.block import Block, Operands
from spec_kernels.cpu.launch import HEADER
from spec_kernels.cpu.operands import require
from spec_kernels.cpu.sequence import in_sequence
from spec_kernels.layout import Layout


class Stack:
    """Blocks of one size, each with its key and value caches.

    A block's stages differ from the first's by amounts that no pass changes: where its weights and caches
    lie, and its options. So a pass writes out only the first's stages, and NumPy adds the differences.
    """

    def __init__(self, blocks: Sequence[Block], caches: Sequence[tuple[Tensor, Tensor]]) -> None:
        require(len({block.sizes for block in blocks}) == 1, "blocks of one size")
        self._blocks, self._caches = list(blocks), list(caches)  # kept alive
        self._places = [block.cache(*cache) for block, cache in zip(blocks, caches, strict=True)]
        self._differences: tuple[np.ndarray, np.ndarray] | None = None

    def __call__(self, x: Tensor, cos: Tensor, sin: Tensor, layout: Layout) -> Tensor:
        """x [B, N, hidden size] -> every block's output, [blocks, B, N, hidden size]."""
        first = self._blocks[0]
        operands = first.operands(x, cos, sin, layout)
        states = x.new_empty((len(self._blocks) + 1, *x.shape), dtype=torch.float32)
        states[0] = x
        start, size = states.data_ptr(), 4 * x.numel()
        if self._differences is None:
            self._differences = self._compare(operands)
        fixed, per_byte = self._differences
        stages = (
            np.array(first.stages(start, start + size, operands, self._places[0])) + fixed + size * per_byte
        )
        in_sequence.run(first.work(x), array("q", bytes(8 * HEADER) + stages.tobytes() + bytes(8)))
        return states[1:].to(x.dtype)

    def _compare(self, operands: Operands) -> tuple[np.ndarray, np.ndarray]:
        """Both [blocks, words]: the fixed differences, and those for each byte of one block's state."""
        pairs = zip(self._blocks, self._places, strict=True)
        stages = np.array([block.stages(0, 0, operands, places) for block, places in pairs])
        is_state = np.array(self._blocks[0].stages(1, 1, operands, self._places[0])) - stages[0]
        return stages - stages[0], np.outer(np.arange(len(stages)), is_state)
