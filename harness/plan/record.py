"""Scores a drafter along the true continuation, from every position. See docs/planning.md for why."""

import math
from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from harness.engine import Commit, Completion, Drafter, Frontier, Model, Ranking
from harness.engine.transcript import commit_prompt, tapped_states
from harness.engine.tree import Level
from harness.errors import UserError
from harness.plan.ranks import UNRANKED, RankedTurn
from spec_kernels import Layout


@torch.inference_mode()
def record(
    target: Model,
    drafter: Drafter,
    completions: Sequence[Completion],
    depth: int,
    slots: int,
    report: Callable[[float], None] = lambda share: None,
) -> list[RankedTurn]:
    """Rank `depth` tokens ahead of each position, for `slots` completions at a time."""
    order = sorted(completions, key=lambda each: -len(each.output_ids))
    found = {}
    drafter.allocate(slots, max(each.length for each in completions) + 2 * depth + 2)
    for first in range(0, len(order), slots):
        for turn in _record_batch(target, drafter, order[first : first + slots], depth):
            found[turn.prompt_id, turn.turn] = turn
        report(len(found) / len(order))
    return [found[each.request.prompt_id, each.request.turn] for each in completions]


def _record_batch(
    target: Model, drafter: Drafter, batch: Sequence[Completion], depth: int
) -> list[RankedTurn]:
    """The longest output comes first, so the slots still at work are always the first ones."""
    steps = [len(each.output_ids) - 1 for each in batch]
    padded = [each.output_ids + [0] * (steps[0] + depth - len(each.output_ids)) for each in batch]
    outputs = torch.tensor(padded, device=target.device)
    prompts = outputs.new_tensor([len(each.request.prompt_ids) for each in batch])
    features = [_observe_prompt(target, drafter, slot, each) for slot, each in enumerate(batch)]
    ranks, offered = torch.zeros(2, len(batch), steps[0], depth, dtype=torch.int32, device=target.device)
    for step in range(steps[0]):
        live = sum(step < count for count in steps)
        slots, lengths = torch.arange(live, device=target.device), prompts[:live] + step
        truth, bound = outputs[:live, step : step + depth + 1], int(lengths.max())
        ranks[:live, step], offered[:live, step] = _roll_out(drafter, slots, lengths, truth, bound)
        # As after a round that accepted nothing: the root alone is committed.
        states = torch.stack([each[step : step + 1] for each in features[:live]])
        one, entry = torch.ones_like(slots), torch.zeros_like(truth[:, :1])
        drafter.observe(Commit(slots, lengths, one, truth[:, :1], truth[:, 1:2], states, entry, bound))
    return [
        _ranked(each, ranks[slot, :count].cpu().numpy(), offered[slot, :count].cpu().numpy())
        for slot, (each, count) in enumerate(zip(batch, steps, strict=True))
    ]


def _observe_prompt(target: Model, drafter: Drafter, slot: int, completion: Completion) -> Tensor:
    """Commit the prompt to the drafter, and return the target's features [S, F] along the output."""
    ids, size = [*completion.request.prompt_ids, *completion.output_ids], len(completion.request.prompt_ids)
    features = tapped_states(target, ids[:-1], drafter.taps)
    commit_prompt(drafter, slot, ids[: size + 1], features[:size])
    return features[size:].clone()


def _roll_out(
    drafter: Drafter, slots: Tensor, lengths: Tensor, truth: Tensor, bound: int
) -> tuple[Tensor, Tensor]:
    """Lead the drafter down the chain `truth` [B, D + 1], which starts at the root."""
    size, level = len(slots), Level.root(slots.device)
    parents = torch.zeros_like(truth[:, :1])
    places, deepest = [], truth.shape[1] - 1
    for depth in range(deepest):
        layout = Layout(slots, lengths, level.mask.expand(size, -1, -1), level.depths.expand(size, -1), bound)
        ranking = drafter.rank(Frontier(depth, truth[:, depth : depth + 1], parents, layout, deepest=deepest))
        places.append(_place(ranking, truth[:, depth + 1]))
        level = level.below(parents[:1])
    ranks, offered = (torch.stack(column, 1) for column in zip(*places, strict=True))
    return ranks, offered


def _place(ranking: Ranking, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """The rank of each row's `wanted` token, and the number of candidates. The earlier of two equals wins."""
    scores = ranking.scores[:, 0]
    if scores.isnan().any():
        raise UserError(
            "The drafter gave non-finite scores. Check that its weights are intact; if they are, set "
            "model.dtype=bfloat16 or float32."
        )
    index = torch.arange(scores.shape[1], device=scores.device)
    tokens = index if ranking.tokens is None else ranking.tokens.expand_as(ranking.scores)[:, 0]
    score, place = scores.masked_fill(tokens != wanted[:, None], -math.inf).max(1, keepdim=True)
    ahead = ((scores > score) | ((scores == score) & (index < place))).sum(1)
    return torch.where(score[:, 0] > -math.inf, ahead, UNRANKED), (scores > -math.inf).sum(1)


def _ranked(completion: Completion, ranks: np.ndarray, offered: np.ndarray) -> RankedTurn:
    request, (steps, depth) = completion.request, ranks.shape
    ended = np.arange(steps)[:, None] + np.arange(depth) >= steps
    ranks[np.logical_or.accumulate(ended | (ranks == UNRANKED), axis=1)] = UNRANKED
    size = len(request.prompt_ids)
    return RankedTurn(request.prompt_id, request.turn, size, completion.output_ids, ranks, offered)
