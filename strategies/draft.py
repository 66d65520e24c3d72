"""Drafting with a smaller model, which has its own cache."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.engine import Commit, Drafter, Frontier, Model, Ranking
from harness.engine.attention import chain_layout
from harness.engine.checkpoint import WEIGHTS, read_config
from harness.engine.loading import adopt, read_model
from harness.errors import IncompatibleError, UserError
from harness.sources import local_path
from strategies.quantize import check_scheme, quantize_linears


class DraftModel(Drafter):
    """Its cache holds every committed token and the root, so a tree of depth K costs K passes."""

    samples = True
    capturable = True
    replayable = True

    def __init__(
        self, target: Model, path: str, quantize: str | None = None, trust_remote_code: bool = False
    ) -> None:
        super().__init__(target)
        check_scheme(quantize)
        module, tokenizer, revision = read_model(
            path, target.dtype, target.device, trust_remote_code=trust_remote_code
        )
        _check_tokenizers(path, tokenizer.get_vocab(), target.tokenizer.get_vocab())
        if quantize:
            quantize_linears(module, quantize, target.device)
        self.model = adopt(
            module, tokenizer, target.dtype, target.device, target.backend, path, revision, bool(quantize)
        )
        self.notes += self.model.notes
        self.context_limit = self.model.context_limit

    @staticmethod
    def check_checkpoint(path: str) -> None:
        read_config(path)
        if (folder := local_path(path)).is_dir() and not any(next(folder.glob(p), None) for p in WEIGHTS):
            raise UserError(f"{path} holds no weights. Give the folder or hub id of a whole draft model.")

    def allocate(self, slots: int, capacity: int) -> None:
        self._cache = self.model.new_cache(slots, capacity)
        self._root_scores = torch.zeros(slots, 1, self.target.vocab_size, device=self.target.device)

    def observe(self, commit: Commit) -> None:
        if commit.entries is None:
            tokens = torch.cat([commit.tokens[:, :1], commit.next_tokens], 1)
            starts, bound = commit.starts, commit.bound
        else:
            # Every accepted node but the last had a child, so it was expanded and is in the cache already.
            accepted = commit.counts - 1
            self._cache.keep(
                self.model.backend, commit.slots, commit.starts, commit.entries, (accepted - 1).clamp(min=0)
            )
            tokens = torch.cat([commit.last(commit.tokens), commit.last(commit.next_tokens)], 1)
            starts, bound = commit.starts + accepted, commit.bound + commit.tokens.shape[1]
        layout = chain_layout(commit.slots, starts, tokens.shape[1], bound)
        logits, _ = self.model.score(self._known(tokens), layout, self._cache, last_only=True)
        self._root_scores[commit.slots] = self._scores(logits)

    def rank(self, frontier: Frontier) -> Ranking:
        if frontier.depth == 0:
            return Ranking(self._root_scores[frontier.layout.slots])
        logits, _ = self.model.score(self._known(frontier.tokens), frontier.layout, self._cache)
        return Ranking(self._scores(logits))

    def _known(self, tokens: Tensor) -> Tensor:
        """Two models with one tokenizer may pad their embeddings to different sizes."""
        return tokens.clamp(max=self.model.vocab_size - 1)

    def _scores(self, logits: Tensor) -> Tensor:
        if extra := self.target.vocab_size - self.model.vocab_size:
            logits = F.pad(logits, (0, extra), value=-math.inf)  # Negative padding cuts.
        return logits.log_softmax(-1, dtype=torch.float32)


def _check_tokenizers(path: str, ours: dict[str, int], theirs: dict[str, int]) -> None:
    """One vocabulary may extend the other, as when a fine-tune adds tokens, but no id may change."""
    smaller, larger = sorted((ours, theirs), key=len)
    if differing := [token for token, id_ in smaller.items() if larger.get(token) != id_]:
        token = min(differing, key=smaller.__getitem__)
        raise IncompatibleError(
            f"The tokenizer of {path} is not the target's: {token!r} has id {ours.get(token)} in it and "
            f"{theirs.get(token)} in the target's ({len(differing)} tokens differ). "
            "Choose a draft model from the target's family."
        )
