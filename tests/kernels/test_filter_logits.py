import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper


@pytest.mark.parametrize("size", [1, 37, 4101])
@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(0.7, 0, 0.9), (1.0, 5, 1.0), (2.5, 20, 0.5), (1.0, 10**6, 0.95), (0.01, 0, 0.9), (1.0, 0, 1e-6)],
)
def test_keeps_what_transformers_keeps(backend, size, temperature, top_k, top_p, device):
    logits = torch.randn(2, size + 1)[:, 1:] * 4
    logits[1, 1::3] = -torch.inf
    kept = TopKLogitsWarper(top_k or size)(None, logits.double() / temperature)
    kept = TopPLogitsWarper(top_p)(None, kept) if top_p < 1 else kept
    found = backend.filter_logits(logits[None].to(device), temperature, top_k, top_p)
    assert torch.equal(found[0].cpu(), logits.masked_fill(kept.isinf(), -torch.inf))


@pytest.mark.parametrize(
    ("top_k", "top_p", "kept"),
    [(2, 1.0, 4), (0, 0.5, 4), (0, 0.4, 1), (2, 0.7, 1), (2, 0.8, 4), (0, 0.99, 5)],
)
def test_ties_at_the_edge_stay_and_top_p_weighs_only_k_tokens(backend, top_k, top_p, kept, dtype, device):
    logits = torch.tensor([[0.45, 0.15, 0.15, 0.15, 0.1, 0.0]], device=device).log().to(dtype)
    logits[0, -1] = torch.finfo(dtype).min
    found = backend.filter_logits(logits, 1.0, top_k, top_p)
    assert found.dtype == dtype
    assert found.isfinite()[0].tolist() == [True] * kept + [False] * (6 - kept)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 0.9), (3, 0.9)])
def test_a_row_without_a_distribution_stays_without_one(backend, top_k, top_p, device):
    logits = torch.randn(3, 9, device=device)
    logits[0], logits[1, 4], logits[2, 4] = -torch.inf, torch.nan, torch.inf
    assert not backend.filter_logits(logits, 1.0, top_k, top_p).amax(1).isfinite().any()
