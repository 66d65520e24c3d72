"""Features computed in batches, against transformers' own states for each conversation alone."""

import pytest
import torch

from harness.engine import FINAL
from harness.train.features import compute_features
from harness.train.store import Example
from tests.tiny import TARGET, reference


@pytest.mark.parametrize("rows", [24, 100], ids=["in chunks", "together"])
def test_each_conversation_gets_its_own_states(target, monkeypatch, rows):
    monkeypatch.setattr("harness.train.features.ROWS", rows)
    generator = torch.Generator().manual_seed(0)
    texts = [torch.randint(256, (size,), generator=generator).tolist() for size in (9, 41, 2, 33, 17, 9)]
    found = compute_features(target, [Example("", "", [], ids, []) for ids in texts], (3, FINAL))
    for ids, features in zip(texts, found, strict=True):
        with torch.no_grad():
            states = reference(TARGET)(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
        for tap in (3, FINAL):
            torch.testing.assert_close(features[tap], states[tap][0].bfloat16(), atol=1e-3, rtol=2e-2)
