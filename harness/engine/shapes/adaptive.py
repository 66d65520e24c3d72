"""A chain that stops where the drafter is unsure."""

from collections.abc import Callable
from dataclasses import replace

from harness.engine.shapes.fixed import FixedShape
from harness.engine.tree import ABSENT, Draft, Rank, Shape, Tree, ancestry

UNRATED = (
    "This drafter's propose gives no confidence, so tree=adaptive keeps all that it drafts, as tree=chain "
    "does. Return it as Draft.confidence."
)


class AdaptiveShape(Shape):
    """Stops before the first depth whose own confidence is below the threshold.

    The confidence is known before that depth's token is drawn, so the rejection rule stays exact. To the
    drafter it is an ordinary chain, with `Tree.threshold` set.
    """

    width = 1
    drawable = True

    def __init__(self, depth: int, threshold: float) -> None:
        self.depth = self.nodes = depth
        self.threshold = threshold
        self._chain = FixedShape((0,) * size for size in range(1, depth + 1))

    def grow(self, tree: Tree, rank: Rank) -> Draft:
        return self.fill(tree, lambda chain: chain.grow(rank))

    def fill(self, tree: Tree, propose: Callable[[Tree], Draft]) -> Draft:
        draft = propose(replace(tree, shape=self._chain, threshold=self.threshold))
        confidence = draft.confidence
        if not self.threshold or (confidence is None and tree.scores):  # `Tree.expand` has cut it
            return draft
        if confidence is None:
            if draft.q is None:
                tree.notes.add(UNRATED)
                return draft
            confidence = draft.q.amax(2)
        unsure = (confidence.gather(1, draft.parents.clamp(min=0)) < self.threshold) & (draft.parents >= 0)
        mask, _ = draft.sight or ancestry(draft.parents, self.depth)
        draft = replace(draft, tokens=draft.tokens.masked_fill((mask & unsure[:, None]).any(2), ABSENT))
        return draft.first(int((draft.tokens != ABSENT).nonzero()[:, 1].max()) + 1) if tree.eager else draft
