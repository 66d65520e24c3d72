"""Checks of a drafter's answers that would cost too much in every round, so the warm-up makes them."""

import math

import torch
from torch import Tensor

from harness.engine.drafter import Commit, Drafter
from harness.engine.round import check_draft
from harness.engine.tree import ABSENT, Draft, Frontier, Rank, Ranking, Tree
from harness.errors import UserError


class CheckedDrafter(Drafter):
    """Stands in for a drafter, and inspects each of its rankings and trees before they are used."""

    def __init__(self, drafter: Drafter) -> None:
        super().__init__(drafter.target)
        self._drafter, self.taps, self.capturable = drafter, drafter.taps, drafter.capturable

    def observe(self, commit: Commit) -> None:
        self._drafter.observe(commit)

    def end_request(self, slot: int, length: int) -> None:
        self._drafter.end_request(slot, length)

    def propose(self, tree: Tree) -> Draft:
        checked, name = self._checked, f"{type(self._drafter).__name__}.propose"

        class CheckedTree(Tree):
            def grow(self, rank: Rank) -> Draft:
                return super().grow(lambda frontier: checked(frontier, rank(frontier)))

        draft = self._drafter.propose(CheckedTree(**vars(tree)))
        if (
            not isinstance(draft, Draft)
            or not (isinstance(draft.tokens, Tensor) and isinstance(draft.parents, Tensor))
            or draft.tokens.shape[:-1] != tree.roots.shape
            or draft.parents.shape != draft.tokens.shape
        ):
            raise UserError(
                f"{name} must return a Draft whose tokens and parents are tensors [requests, nodes + 1]."
            )
        _check_ids(name, draft.tokens, tree.vocab_size)
        _check_confidence(name, draft.confidence, draft.tokens.shape)
        if (draft.parents >= torch.arange(draft.parents.shape[1], device=tree.roots.device))[:, 1:].any():
            raise UserError(
                f"{name} returned a malformed tree, with parents {draft.parents.tolist()}. "
                "Each parent must precede its children."
            )
        return check_draft(self._drafter, tree, draft)

    def _checked(self, frontier: Frontier, ranking: Ranking) -> Ranking:
        target, name = self._drafter.target, f"{type(self._drafter).__name__}.rank"
        if not (isinstance(ranking, tuple) and len(ranking) == 2 and isinstance(ranking[0], Tensor)):
            raise UserError(f"{name} returned a {type(ranking).__name__}. Return Ranking(scores, tokens).")
        (size, width), (scores, tokens) = frontier.tokens.shape, ranking
        if tokens is None:  # A drafter may leave out the padding at the end of the target's embedding.
            most = target.vocab_size
            counts = range(min(len(target.tokenizer or ()) or most, most), most + 1)
            wanted, fits = f"{target.vocab_size}], the target's vocabulary", scores.shape[-1] in counts
        elif not isinstance(tokens, Tensor):
            raise UserError(f"{name} returned its tokens as a {type(tokens).__name__}. Return a tensor.")
        else:
            wanted = "C > 0], with tokens of [C] or of the same shape"
            sizes = list(zip(tokens.shape[::-1], scores.shape[::-1], strict=False))
            fits = (
                tokens.ndim in (1, 3)
                and sizes[0][0] == sizes[0][1] > 0
                and all(a in (1, b) for a, b in sizes)
            )
        if scores.shape[:-1] not in ((size, width), (size, 1)) or not fits or not scores.is_floating_point():
            given = "" if tokens is None else f" and tokens of shape {list(tokens.shape)}"
            raise UserError(
                f"{name} returned {scores.dtype} scores of shape {list(scores.shape)}{given}, for {size} "
                f"requests of {width} nodes. Return log-probabilities [{size}, {width} or 1, {wanted}."
            )
        if tokens is not None:
            _check_ids(name, tokens.expand_as(scores)[scores > -math.inf], target.vocab_size)
        _check_confidence(name, getattr(ranking, "confidence", None), (size, width), (size, 1))
        return ranking


def _check_confidence(name: str, confidence: Tensor | None, *shapes: tuple[int, ...]) -> None:
    if confidence is not None and (
        not (isinstance(confidence, Tensor) and confidence.is_floating_point() and confidence.shape in shapes)
        or ((confidence < 0) | (confidence > 1)).any()
    ):
        raise UserError(
            f"{name} returned a malformed confidence. Return a probability for each node, as a "
            f"floating-point tensor of shape {list(shapes[0])}."
        )


def _check_ids(name: str, tokens: Tensor, vocab_size: int) -> None:
    wrong = tokens[(tokens < ABSENT) | (tokens >= vocab_size) | tokens.is_floating_point()]
    if wrong.numel():
        raise UserError(
            f"{name} returned the token id {wrong[0].item()}. Ids are integers from 0 to {vocab_size - 1}, "
            "in the target's vocabulary."
        )
