import itertools

import pytest
import torch
from scipy.stats import chisquare

from spec_kernels import choose_children
from spec_kernels.choose_children import Draw
from spec_kernels.verdict import ABSENT
from tests.kernels.cases import assert_close

VOCABULARY = 4500
# Candidates, whether they have ids (one list, or a list for each node), rows of scores, and children.
CASES = [
    (VOCABULARY, None, 3, 1),
    (VOCABULARY, None, 1, 3),
    (4099, "shared", 3, 2),
    (5, "own", 3, 7),
    (1, "shared", 1, 1),
]


def frontier(size, ids, rows, device):
    """Some candidates and one parent are absent."""
    scores = torch.randn(2, rows, size + 1)[..., 1:] * 3
    scores[1, :, ::2] = -torch.inf
    if ids:
        ids = torch.rand(*(scores.shape[:2] if ids == "own" else ()), VOCABULARY).argsort()[..., :size]
    parents = torch.tensor([[4, ABSENT, 0], [1, 2, 3]])
    return tuple(part if part is None else part.to(device) for part in (scores, ids, parents))


def draw_for(keys, temperature=0.7, vocabulary=VOCABULARY):
    return Draw(temperature, keys, keys % 7, 2, vocabulary)


@pytest.mark.parametrize(("size", "ids", "rows", "count"), CASES)
def test_ranked_children_are_the_best_in_order(backend, size, ids, rows, count, device):
    scores, ids, parents = frontier(size, ids, rows, device)
    found = backend.choose_children(scores, ids, parents, count)
    names = (torch.arange(size) if ids is None else ids).expand(2, 3, size)
    for node in itertools.product(range(2), range(3)):
        candidates = zip(scores.expand(2, 3, size)[node].tolist(), names[node].tolist(), strict=True)
        best = sorted(each for each in candidates if each[0] > -torch.inf and parents[node] != ABSENT)[::-1]
        expected = (best + [(-torch.inf, ABSENT)] * count)[:count]
        assert list(zip(found.scores[node].tolist(), found.tokens[node].tolist(), strict=True)) == expected
    assert found.q is None


def test_the_first_of_equal_scores_is_the_best(backend, dtype, device):
    scores = torch.zeros(1, 1, 8300, dtype=dtype, device=device)
    scores[..., [4097, 8193, 4500]] = 1
    assert backend.choose_children(scores, None, scores.new_zeros(1, 1).long(), 1).tokens.item() == 4097


@pytest.mark.parametrize(("size", "ids", "rows", "count"), CASES)
def test_the_kernel_draws_the_twins_tokens(kernels, twins, size, ids, rows, count, device):
    args = (*frontier(size, ids, rows, device), count, draw_for(torch.tensor([3, 2**62], device=device)))
    found, expected = kernels.choose_children(*args), twins.choose_children(*args)
    assert torch.equal(found.tokens, expected.tokens)
    assert_close(found.scores, expected.scores)
    torch.testing.assert_close(found.q, expected.q, atol=1e-12, rtol=1e-4)


def test_draws_follow_q_without_replacement(backend, device):
    """Token 3 is listed twice, and counts once. The slow interpreter must repeat the twin."""
    q, ids = torch.tensor([0.0, 0.2, 0.0, 0.5, 0.3]), torch.tensor([3, 1, 4, 3, 0])
    scores = 0.7 * torch.tensor([0.1, 0.2, 0.3, 0.5, 0.0]).log()

    def drawn(choose, samples):
        keys = torch.arange(samples, device=device)
        draw = draw_for(keys, vocabulary=5)
        return choose(scores.to(device).expand(samples, 1, 5), ids.to(device), keys[:, None], 4, draw)

    interpreted = backend.uses_triton and device.type == "cpu"
    children = drawn(choose_children.twin if interpreted else backend.choose_children, 20_000)
    first = drawn(backend.choose_children, 6)
    assert torch.equal(first.tokens, children.tokens[:6])
    assert_close(first.q.cpu(), q.expand(6, 1, 5))
    orders = list(itertools.permutations([1, 3, 4]))
    observed = [int((children.tokens.cpu() == torch.tensor([*o, ABSENT])).all(2).sum()) for o in orders]
    expected = torch.stack([q[a] * q[b] / (1 - q[a]) for a, b, _ in orders]).double()
    assert sum(observed) == 20_000
    assert chisquare(observed, expected / expected.sum() * 20_000).pvalue > 1e-4


@pytest.mark.parametrize("drawn", [False, True])
@pytest.mark.parametrize("listed", [False, True])
def test_scores_that_are_no_distribution_give_no_child(backend, drawn, listed, device):
    scores, keys = torch.randn(2, 1, 6, device=device), torch.arange(2, device=device)
    scores[0], scores[1, 0, 2] = -torch.inf, torch.nan
    ids = torch.arange(6, device=device).flip(0) if listed else None
    found = backend.choose_children(scores, ids, keys[:, None], 2, draw_for(keys, 1.0, 6) if drawn else None)
    assert found.tokens.eq(ABSENT).all()
    assert found.scores.tolist() == [[[-torch.inf] * 2], [[torch.inf] * 2]]
    assert not drawn or found.q.eq(0).all()
