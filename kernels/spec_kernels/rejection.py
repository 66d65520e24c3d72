"""The rejection rule, for children drawn from q without replacement.

Try them in draw order, and accept x with probability min(1, p(x) / q(x)). After a rejection p becomes
norm((p - q)+), and q loses x and is renormalised. If every child fails, the bonus is drawn from p.
"""

import torch
from torch import Tensor

from spec_kernels import host
from spec_kernels.noise import Purpose, gumbel, uniform
from spec_kernels.verdict import Emission, Verdict


def twin(logits: Tensor, tokens: Tensor, parents: Tensor, depth: int, draw: Emission, q: Tensor) -> Verdict:
    temperature, keys, positions = draw
    rows = torch.arange(len(tokens), device=tokens.device)
    levels = torch.arange(depth + 1, device=tokens.device)
    node, accepted, sibling = (torch.zeros_like(rows) for _ in range(3))
    path = tokens.new_zeros(len(tokens), depth + 1)

    def distributions(at: Tensor) -> tuple[Tensor, Tensor]:
        return (logits[rows, at].float() / temperature).softmax(1), q[rows, at]

    target, draft = distributions(node)
    # Parents come first and siblings stand in order, so one sweep meets every candidate in its turn.
    for child in range(1, tokens.shape[1]):
        tried = (parents[:, child] == node) & (tokens[:, child] >= 0) & (accepted < depth)
        if host.known_false(tried):
            continue
        token = tokens[:, child, None].clamp_min(0)
        offered = draft.gather(1, token)[:, 0]
        tried &= offered > 0  # else q's support ran out, and this child was no draw from it
        chance = uniform(keys, positions + accepted, Purpose.ACCEPT, sibling)
        passed = tried & (chance * offered < target.gather(1, token)[:, 0])
        failed = tried & ~passed
        if not host.known_false(failed):
            excess, rest = (target - draft).clamp_min_(0), draft.scatter(1, token, 0.0)
            target = _select(failed, _normalised(excess, target), target)
            draft = _select(failed, _normalised(rest, rest), draft)
            sibling = sibling + failed
        if not host.known_false(passed):
            node, accepted = node.masked_fill(passed, child), accepted + passed
            sibling = sibling.masked_fill(passed, 0)
            path = torch.where(levels >= accepted[:, None], node[:, None], path)
            next_target, next_draft = distributions(node)
            target, draft = _select(passed, next_target, target), _select(passed, next_draft, draft)
    scores = logits[rows, node].float() / temperature  # with nothing rejected, exactly the baseline's draw
    if not host.known_false(sibling > 0):
        # log(0) is slow on a CPU, and the noise is too small to lift a token from this floor.
        scores = _select(sibling > 0, target.clamp_min(1e-37).log_(), scores)
    noise = gumbel(keys, positions + accepted, Purpose.EMIT, logits.shape[2])
    return Verdict(path, accepted, host.argmax(noise.add_(scores)))


def _select(flags: Tensor, new: Tensor, old: Tensor) -> Tensor:
    """[B, V]: the flagged rows of `new`, and the others of `old`."""
    return new if host.known_false(~flags) else torch.where(flags[:, None], new, old)


def _normalised(weights: Tensor, fallback: Tensor) -> Tensor:
    """[B, V]: each row as a distribution, or the fallback's row where it has no mass."""
    mass = weights.sum(1)
    return _select(mass > 0, weights / mass[:, None], fallback)
