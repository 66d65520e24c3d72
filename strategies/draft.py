"""Drafting with a smaller model, which has its own cache."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from harness.engine import Commit, Drafter, Frontier, Model, Ranking
from harness.engine.attention import chain_layout
from harness.engine.checkpoint import WEIGHTS, read_config
from harness.engine.loading import adopt, copy_target, draft_source, read_model
from harness.engine.quantisation import check_scheme
from harness.engine.recurrent import HybridCache
from harness.engine.round import prompt_chunks
from harness.errors import IncompatibleError, UserError
from harness.sources import local_path
from strategies.layout import check_strategy


class DraftModel(Drafter):
    """Its cache holds every committed token and the root, so a tree of depth K costs K passes.

    Recurrent layers fold the committed tokens, and hold the root as a record: entry 0 of the next tree.
    """

    samples = True
    capturable = True
    replayable = True

    def __init__(
        self,
        target: Model,
        path: str,
        quantize: str | None = None,
        trust_remote_code: bool = False,
        with_adapter: bool = True,
    ) -> None:
        super().__init__(target)
        check_scheme(quantize)
        source, self.notes = draft_source(path, target, with_adapter)
        is_copy = bool(source) and source["adapter"] == target.adapter
        model = copy_target(target, quantize) if is_copy else None
        if model and model is not target and target.quantize:
            self.notes.append(
                f"The draft's {quantize} weights are rounded from the target's {target.quantize} ones."
            )
        if model is None:
            module, tokenizer, revision = read_model(
                path,
                target.dtype,
                target.device,
                trust_remote_code=trust_remote_code,
                quantize=quantize,
                **source,
            )
            _check_tokenizers(path, tokenizer.get_vocab(), target.tokenizer.get_vocab())
            model = adopt(
                module, tokenizer, target.dtype, target.device, target.backend, path, revision, quantize
            )
        self.model = model
        self.notes += self.model.notes
        self.context_limit = self.model.context_limit

    @staticmethod
    def check_checkpoint(path: str) -> None:
        read_config(path)
        check_strategy(path, "draft")
        if (folder := local_path(path)).is_dir() and not any(next(folder.glob(p), None) for p in WEIGHTS):
            raise UserError(f"{path} holds no weights. Give the folder or hub id of a whole draft model.")

    def allocate(self, slots: int, capacity: int) -> None:
        self._cache = self.model.new_cache(slots, capacity)
        self._root_scores = torch.zeros(slots, 1, self.target.vocab_size, device=self.target.device)
        if self._cache.recurrent:  # A later turn may make it read some of them again.
            self._texts = torch.zeros(slots, capacity, dtype=torch.long, device=self.target.device)

    def observe(self, commit: Commit) -> None:
        cache, slots = self._cache, commit.slots
        if cache.recurrent:
            places = commit.starts[:, None] + torch.arange(commit.tokens.shape[1], device=slots.device)
            self._texts[slots[:, None], places] = commit.tokens
        if commit.entries is not None:
            # Every accepted node but the last had a child, so it was expanded and is in the cache already.
            accepted = commit.counts - 1
            last = accepted - 1 if cache.recurrent else (accepted - 1).clamp(min=0)
            cache.keep(self.model.backend, slots, commit.starts, commit.entries, last)
            tokens = torch.cat([commit.last(commit.tokens), commit.last(commit.next_tokens)], 1)
            self._read(tokens, slots, commit.starts + accepted, commit.bound + commit.tokens.shape[1])
        elif isinstance(cache, HybridCache):
            for row, (slot, start) in enumerate(zip(slots.tolist(), commit.starts.tolist(), strict=True)):
                self._resume(cache, slot, start, commit.next_tokens[row], commit.resume_at)
        else:
            tokens = torch.cat([commit.tokens[:, :1], commit.next_tokens], 1)
            self._read(tokens, slots, commit.starts, commit.bound)

    def rank(self, frontier: Frontier) -> Ranking:
        if frontier.depth == 0:
            return Ranking(self._root_scores[frontier.layout.slots])
        logits, _ = self.model.score(self._known(frontier.tokens), frontier.layout, self._cache, final=0)
        return Ranking(self._scores(logits))

    def _read(self, tokens: Tensor, slots: Tensor, starts: Tensor, bound: int) -> None:
        """A pass over committed tokens, and the root after them."""
        size = tokens.shape[1]
        layout = chain_layout(slots, starts, size, bound)
        logits, _ = self.model.score(self._known(tokens), layout, self._cache, last_only=True, final=size - 1)
        self._root_scores[slots] = self._scores(logits)

    def _resume(self, cache: HybridCache, slot: int, start: int, following: Tensor, resume_at: int) -> None:
        """Read a chunk of a prompt. Unless the state stands at its start, go back as far as that takes."""
        text = torch.cat([self._texts[slot, : start + 1], following])[None]
        if not start or cache.lengths[slot] != start:
            start = cache.resumable(slot, start)
            cache.rewind(slot, start)
        for begin, end in prompt_chunks(start, text.shape[1] - 1, text.device, resume_at):
            self._read(text[:, begin : end + 1], text.new_tensor([slot]), text.new_tensor([begin]), begin)
            if end == resume_at:
                cache.snapshot(slot, end)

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
