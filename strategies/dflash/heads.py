"""The small heads by which a depth's scores depend on the token before it, and DSpark's confidence."""

import torch
from torch import Tensor, nn


class Selector(nn.Module):
    """DFlash 2's. It scores a depth's best few tokens again, each as the successor of a node's token."""

    def __init__(self, vocabulary: int, hidden: int, rank: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.predecessor_codebook = nn.Embedding(vocabulary, rank)
        self.successor_codebook = nn.Embedding(vocabulary, rank)
        self.hidden_projection = nn.Linear(hidden, rank, bias=False)

    def forward(self, state: Tensor, previous: Tensor, candidates: Tensor) -> Tensor:
        """state [B, 1, H]; `previous` [B, W] and `candidates` [B, k] -> changes to logits [B, W, k]."""
        query = self.predecessor_codebook(previous) * self.hidden_projection(state)
        return query @ self.successor_codebook(candidates).mT


class MarkovHead(nn.Module):
    """DSpark's `vanilla` head: a low-rank change to the logits, from the token before."""

    def __init__(self, vocabulary: int, outputs: int, hidden: int, rank: int) -> None:
        super().__init__()
        self.markov_w1 = nn.Embedding(vocabulary, rank)
        self.markov_w2 = nn.Linear(rank, outputs, bias=False)

    def forward(self, state: Tensor, embedded: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        """What `markov_w2` reads, and the memory that each node passes to its children. All are [B, W, ·]."""
        return embedded, memory


class GatedMarkovHead(MarkovHead):
    def __init__(self, vocabulary: int, outputs: int, hidden: int, rank: int) -> None:
        super().__init__(vocabulary, outputs, hidden, rank)
        self.gate_proj = nn.Linear(hidden + rank, rank)

    def forward(self, state: Tensor, embedded: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        return self.gate_proj(torch.cat([state, embedded], -1)).sigmoid() * embedded, memory


class RecurrentMarkovHead(MarkovHead):
    def __init__(self, vocabulary: int, outputs: int, hidden: int, rank: int) -> None:
        super().__init__(vocabulary, outputs, hidden, rank)
        self.joint_proj = nn.Linear(2 * rank + hidden, 3 * rank)

    def forward(self, state: Tensor, embedded: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
        gate, candidate, output = self.joint_proj(torch.cat([memory, embedded, state], -1)).chunk(3, -1)
        return output.tanh(), candidate.tanh().lerp(memory, gate.sigmoid())


MARKOV_HEADS = {"vanilla": MarkovHead, "gated": GatedMarkovHead, "rnn": RecurrentMarkovHead}


class ConfidenceHead(nn.Module):
    """The chance that a depth is accepted once it is reached. It never sees that depth's own token."""

    def __init__(self, hidden: int, rank: int) -> None:
        super().__init__()
        self.reads_token = rank > 0
        self.proj = nn.Linear(hidden + rank, 1)

    def forward(self, state: Tensor, embedded: Tensor | None) -> Tensor:
        """state [B, W, H]; the Markov head's embedding of each node's token [B, W, r] -> [B, W]."""
        inputs = torch.cat([state, embedded], -1) if self.reads_token and embedded is not None else state
        return self.proj(inputs)[..., 0].float().sigmoid()
