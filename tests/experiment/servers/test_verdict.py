import numpy as np
import pytest
import torch

from harness.engine import Completion, Request, Sampling
from harness.runners.servers.verdict import Judge

# Much of the probability lies beyond the 20 tokens that a server lists.
LOGS = torch.log_softmax(-1.2 * torch.arange(1, 201).log(), 0)


def verdict(asked, drawn):
    weights = (drawn.filter(LOGS[None])[0].double() / drawn.temperature).softmax(0).numpy()
    ids = np.random.default_rng(0).choice(len(LOGS), 400, p=weights).tolist()
    row = dict(enumerate(LOGS[:20].tolist()))
    judge = Judge(lambda ids, start: [row] * (len(ids) - start), torch.float16, frozenset(), 999, 200, ())
    return judge.sampled(asked, [Completion(Request("a", [1], len(ids)), 0, 0, 0, ids)], 1e-3)


@pytest.mark.parametrize(
    "sampling", [Sampling(1), Sampling(0.6, 0, 0.8), Sampling(1.5, 0, 0.6), Sampling(1, 50, 0.7)]
)
def test_a_correct_sampler_passes_whatever_is_not_listed(sampling):
    found = verdict(sampling, sampling)
    assert found.lossless == "exact"
    assert found.tokens > 150


@pytest.mark.parametrize(
    ("asked", "drawn", "reason"),
    [
        (Sampling(0.7), Sampling(1), "do not follow"),
        (Sampling(1), Sampling(1, 4), "do not follow"),
        (Sampling(1, 5), Sampling(1), "outside top-k"),
        (Sampling(0.8, 0, 0.6), Sampling(0.8), "outside top-k or top-p"),
    ],
)
def test_another_sampler_is_a_fault(asked, drawn, reason):
    found = verdict(asked, drawn)
    assert found.lossless == "fault"
    assert reason in found.reason
