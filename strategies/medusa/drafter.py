"""Decoding with Medusa heads."""

import torch

from harness.engine import FINAL, Commit, Drafter, Frontier, Model, Ranking
from strategies.layout import announce, well_formed
from strategies.medusa.reader import read, read_network


class Medusa(Drafter):
    """Head k ranks the tokens at depth k + 1, whatever their parents are."""

    taps = (FINAL,)
    samples = True
    capturable = True
    replayable = True

    def __init__(self, target: Model, path: str) -> None:
        super().__init__(target)
        self.checkpoint = read(path, target)
        self.max_depth = len(self.checkpoint.heads)
        self.notes += announce(self.checkpoint.notes)

    @staticmethod
    def check_checkpoint(path: str) -> None:
        with well_formed(path):
            read_network(path)

    def allocate(self, slots: int, capacity: int) -> None:
        target = self.target
        self._states = torch.zeros(slots, 1, target.hidden_size, dtype=target.dtype, device=target.device)

    def observe(self, commit: Commit) -> None:
        self._states[commit.slots] = commit.last(commit.features)

    def rank(self, frontier: Frontier) -> Ranking:
        state = self.checkpoint.network.blocks[frontier.depth](self._states[frontier.layout.slots])
        logits = self.checkpoint.heads[frontier.depth](state)
        return Ranking(logits.log_softmax(-1, dtype=torch.float32), self.checkpoint.token_ids)
