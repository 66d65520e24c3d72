"""Which path of a scored tree is accepted."""

from dataclasses import dataclass

import torch
from torch import Tensor

from harness.engine.drafter import Drafter
from harness.engine.sampling import Sampling
from harness.engine.tree import ABSENT, Draft, Shape, ancestry
from harness.errors import IncompatibleError, UserError
from spec_kernels import Backend, Verdict

RULES = ("auto", "match", "rejection", "typical")
# Medusa's defaults: posterior_threshold and posterior_alpha.
TYPICAL_EPSILON = 0.09
TYPICAL_ALPHA = 0.3


def choose_rule(verify: str, sampling: Sampling, drafter: Drafter | None, shape: Shape) -> str:
    if verify not in RULES:
        raise UserError(f"verify={verify} is unknown. Use one of: {', '.join(RULES)}.")
    if sampling.greedy:
        return "greedy"
    if drafter is None:
        return "match"
    obstacle = None
    if not drafter.samples:
        obstacle = f"{type(drafter).__name__} has no distribution to draw from"
    elif not shape.drawable:
        obstacle = "a dynamic tree keeps nodes after seeing their tokens, which would bias it"
    if verify == "rejection" and obstacle:
        raise IncompatibleError(f"verify=rejection can't be used: {obstacle}. Use verify=match or auto.")
    if verify == "auto":
        return "match" if obstacle else "rejection"
    return verify


@dataclass(frozen=True)
class Verifier:
    backend: Backend
    sampling: Sampling
    rule: str

    def __call__(self, logits: Tensor, draft: Draft, depth: int, keys: Tensor, lengths: Tensor) -> Verdict:
        """Logits [B, N, V] of trees whose roots are at positions `lengths`."""
        if self.rule == "greedy":
            return self.backend.greedy_verify(logits, draft.tokens, draft.parents, depth)
        logits, temperature = self.sampling.filter(logits, self.backend), self.sampling.temperature
        if self.rule == "typical" and depth > 0:
            return typical_verify(logits.float() / temperature, draft, depth)
        q = draft.q if self.rule == "rejection" else None
        return self.backend.sampled_verify(
            logits, draft.tokens, draft.parents, depth, temperature, keys, lengths + 1, q
        )


def typical_verify(logits: Tensor, draft: Draft, depth: int) -> Verdict:
    """Medusa's lossy rule: the longest path of plausible tokens, then the likeliest, then the argmax."""
    p = logits.softmax(-1)
    entropy = -(p * (p + 1e-5).log()).sum(-1)
    threshold = (TYPICAL_ALPHA * (-entropy).exp()).clamp(max=TYPICAL_EPSILON)
    parents, is_root = draft.parents.clamp(min=0), draft.parents < 0
    likelihood = p.flatten(1).gather(1, parents * p.shape[-1] + draft.tokens.clamp(min=0))
    plausible = is_root | ((likelihood > threshold.gather(1, parents)) & (draft.tokens != ABSENT))

    mask, depths = ancestry(draft.parents, depth)
    reached = torch.where((plausible[:, None] | ~mask).all(2), depths, -1)
    accepted = reached.amax(1, keepdim=True)
    path_scores = torch.where(mask & ~is_root[:, None], likelihood.log()[:, None], 0.0).sum(2)
    best = path_scores.masked_fill(reached < accepted, -torch.inf).argmax(1)[:, None, None]
    steps = torch.arange(depth + 1, device=logits.device).minimum(accepted)
    path = (mask.take_along_dim(best, 1) & (depths[:, None] == steps[..., None])).byte().argmax(2)
    return Verdict(path, accepted[:, 0], logits.take_along_dim(best, 1)[:, 0].argmax(-1))
