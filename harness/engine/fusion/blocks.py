"""Decoder blocks on a CPU, where Python between the kernels would take much of a small model's pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from harness.engine.attention import Step
from harness.engine.cache import KVCache
from harness.engine.fusion.layers import Angles
from spec_kernels.cpu import Block, Stack

# Beyond this, arithmetic dwarfs the launches, and holding every block's output would only cost memory.
MAX_ROWS = 64


class FusedBlock(nn.ModuleDict):
    """A decoder block as one launch. It holds the layers whose weights it runs."""

    def __init__(self, block: Block, layer: int, children: dict[str, nn.Module]) -> None:
        super().__init__(children)
        self.block, self.layer = block, layer
        self.lookahead: Lookahead | None = None

    def forward(
        self, hidden_states: Tensor, *_: Any, position_embeddings: Angles, step: Step, **__: Any
    ) -> Tensor:
        if self.lookahead:
            known = self.lookahead.output(self.layer, hidden_states, position_embeddings, step)
            if known is not None:
                return known
        return self.block(hidden_states, *position_embeddings, *step.cache.layers[self.layer], step.layout)


class _Pass(NamedTuple):
    angles: Angles
    step: Step
    states: Sequence[Tensor]  # each block's input, and then the last one's output


class Lookahead:
    """The first block runs them all in one launch, guessing that each will be given the last one's output.

    The model's own loop still calls every block, so hooks see every state. A block given anything else
    computes its output after all, and overwrites the cache entries of the guess.
    """

    def __init__(self, blocks: Sequence[Block]) -> None:
        self._blocks = blocks
        self._stacks: WeakKeyDictionary[KVCache, Stack] = WeakKeyDictionary()
        self._pass: _Pass | None = None

    def output(self, layer: int, x: Tensor, angles: Angles, step: Step) -> Tensor | None:
        if layer == 0 and x.shape[0] * x.shape[1] <= MAX_ROWS:
            outputs = self._stack(step.cache)(x, *angles, step.layout)
            self._pass = _Pass(angles, step, (x, *outputs.unbind()))
        guess = self._pass
        right = guess and guess.states[layer] is x and guess.angles is angles and guess.step is step
        if not right or layer == len(self._blocks) - 1:
            self._pass = None  # It would keep the cache alive.
        return guess.states[layer + 1] if guess and right else None

    def _stack(self, cache: KVCache) -> Stack:
        if cache not in self._stacks:
            self._stacks[cache] = Stack(self._blocks, [cache.layers[i] for i in range(len(self._blocks))])
        return self._stacks[cache]
