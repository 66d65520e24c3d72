"""The target's distribution: temperature, then top-k, then top-p."""

import hashlib
import json
import math
from dataclasses import dataclass

from torch import Tensor

from harness.errors import UserError
from spec_kernels import Backend, filter_logits


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    seed: int = 0

    def __post_init__(self) -> None:
        if not (0 <= self.temperature < math.inf and self.top_k >= 0 and 0 < self.top_p <= 1):
            raise UserError(f"{self} is out of range. Use temperature >= 0, top_k >= 0 and 0 < top_p <= 1.")

    @property
    def greedy(self) -> bool:
        return self.temperature == 0

    def key(self, prompt_id: str, turn: int) -> int:
        """63 bits that, with a position and a purpose, fix every draw of one request."""
        digest = hashlib.blake2b(json.dumps([self.seed, prompt_id, turn]).encode(), digest_size=8).digest()
        return int.from_bytes(digest) >> 1

    def filter(self, logits: Tensor, backend: Backend | None = None) -> Tensor:
        """Logits [..., V], not yet tempered, with -inf outside top-k and top-p. Ties at the edge stay."""
        if self.greedy or (not self.top_k and self.top_p == 1):
            return logits
        keep = backend.filter_logits if backend else filter_logits.twin
        return keep(logits, self.temperature, self.top_k, self.top_p)
