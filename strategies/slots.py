"""What EAGLE, EAGLE-3 and MTP share: a decoder whose input pairs a state with the token after it."""

from abc import ABC, abstractmethod
from dataclasses import replace

import torch
from torch import Tensor

from harness.engine import Commit, Drafter, Frontier, Ranking
from harness.engine.attention import chain_layout
from harness.engine.cache import KVCache
from spec_kernels import Layout


class SlotDrafter(Drafter, ABC):
    """Cache entry i pairs the target's state at position i with token i + 1, and predicts token i + 2.

    A draft token enters with the state that its parent's step gave. There may be a stage for each depth, with
    a cache of its own: entry i of stage k pairs the state of stage k - 1 there with token i + k + 1, so it
    lags k entries behind. The last stage serves every depth beyond.
    """

    state_size: int

    @abstractmethod
    def new_caches(self, slots: int, capacity: int) -> list[KVCache]:
        """One for each stage."""

    @abstractmethod
    def step(self, stage: int, tokens: Tensor, states: Tensor, layout: Layout) -> tuple[Tensor, Tensor]:
        """For tokens [B, N]: what the output head reads, and the states for the next step, both [B, N, H]."""

    @abstractmethod
    def ranking(self, outputs: Tensor) -> Ranking: ...

    def combine(self, features: Tensor) -> Tensor:
        """The target's taps as states."""
        return features

    def allocate(self, slots: int, capacity: int) -> None:
        def zeros(length: int) -> Tensor:
            target = self.target
            return torch.zeros(slots, length, self.state_size, dtype=target.dtype, device=target.device)

        self.caches = self.new_caches(slots, capacity)
        self._root_outputs, self._root_states = zeros(1), [zeros(1) for _ in self.caches]
        # What a later stage reads, at every entry, because a next turn may resume at any.
        self._histories = [zeros(capacity) for _ in self.caches[1:]]

    def observe(self, commit: Commit) -> None:
        """The target's states replace every speculative entry, the accepted ones too."""
        size, slots = commit.tokens.shape[1], commit.slots
        layout = chain_layout(slots, commit.starts, size, commit.bound)
        outputs, states = self.step(0, commit.next_tokens, self.combine(commit.features), layout)
        self._root_outputs[slots] = commit.last(outputs)
        self._root_states[0][slots] = commit.last(states)
        for stage, history in enumerate(self._histories, 1):
            history[slots[:, None], layout.positions] = states
            skipped = (stage - commit.starts).clamp(min=0)  # A request's first tokens have no entry here.
            layout = chain_layout(slots, commit.starts - stage + skipped, size, commit.bound)
            tokens = commit.next_tokens.gather(1, (layout.depths + skipped[:, None]).clamp(max=size - 1))
            _, states = self.step(stage, tokens, history[slots[:, None], layout.positions], layout)
            shorter = replace(commit, counts=(commit.counts - skipped).clamp(min=1))
            self._root_states[stage][slots] = shorter.last(states)

    def rank(self, frontier: Frontier) -> Ranking:
        layout, last = frontier.layout, len(self.caches) - 1
        if frontier.depth == 0:
            self._states = {stage: states[layout.slots] for stage, states in enumerate(self._root_states)}
            return self.ranking(self._root_outputs[layout.slots])
        # The stages of deeper levels run too: their nodes will attend to these.
        steps = {}
        for stage in range(min(frontier.depth, last), last + 1):
            parents = self._states[stage - 1 if frontier.depth <= last else last]
            # The root's entry is before its position: it is the last that `observe` wrote.
            lengths = (layout.lengths - 1 - stage).clamp(min=0) if stage else layout.lengths - 1
            states = parents.take_along_dim(frontier.parents[..., None], 1)
            steps[stage] = self.step(stage, frontier.tokens, states, replace(layout, lengths=lengths))
        self._states = {stage: states for stage, (_, states) in steps.items()}
        return self.ranking(steps[min(steps)][0])
