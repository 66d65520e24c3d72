"""A trainee's guesses are the very ones that its export makes when decoding."""

import json

import pytest
import torch
from safetensors.torch import save_file

from harness.engine import FINAL, shapes
from harness.engine.trainee import Batch
from strategies.dflash import DFlash
from strategies.dflash.training import DFlashTrainee
from strategies.eagle3 import Eagle3
from strategies.eagle3.training import Eagle3Trainee
from strategies.medusa import Medusa
from strategies.medusa.training import MedusaTrainee
from tests.strategies.block_reference import write
from tests.strategies.test_conformance import spy
from tests.tiny import PROMPTS, decode


def batch_of(target, ids, start, taps):
    features = torch.cat([part.features[0] for part in target.passes(ids[:-1], 0, (*taps, FINAL))]).clone()
    tokens, positions = (
        torch.tensor(ids, device=target.device),
        torch.arange(len(ids) - 1, device=target.device),
    )
    reach = torch.where(positions >= start - 1, len(ids) - 2 - positions, 0)
    return Batch(tokens[:-1], tokens[1:], features[:, :-64], features[:, -64:], reach)


@pytest.mark.parametrize(
    ("trainee_class", "drafter_class"), [(Eagle3Trainee, Eagle3), (MedusaTrainee, Medusa)]
)
def test_training_and_decoding_score_alike(target, trainee_class, drafter_class, tmp_path, monkeypatch):
    torch.manual_seed(0)
    prompt, trainee = PROMPTS[0], trainee_class(target, depth=4, vocabulary=260).to(target.device)
    ids = prompt + decode(target, prompts=[prompt])[0].output_ids
    trainee.initialise(torch.ones(260), [batch_of(target, ids, len(prompt), trainee.taps)])
    with torch.no_grad():
        for parameter in trainee.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor)  # An export without rounding.
    config, tensors = trainee.export(compact=False)
    monkeypatch.undo()
    (tmp_path / "config.json").write_text(json.dumps(config))
    save_file({name: tensor.cpu() for name, tensor in tensors.items()}, tmp_path / "model.safetensors")

    drafter, scores, path = drafter_class(target, str(tmp_path)), [], []
    rank = drafter.rank

    def recording(frontier):
        ranking = rank(frontier)
        scores.append(ranking.scores[0, 0])
        path.append(int(frontier.tokens))
        return ranking

    monkeypatch.setattr(drafter, "rank", recording)
    decode(target, drafter, shapes.chain(4), [prompt], tokens=2, graphs=False)
    batch = batch_of(target, [*prompt, *path, 0], len(prompt), trainee.taps)
    states = trainee.states(batch, batch.reach.nonzero().flatten(), [4, 3, 1, 1])
    trained = torch.stack([(trainee.head @ state[0]).log_softmax(0) for state in states])
    torch.testing.assert_close(torch.stack(scores), trained.detach(), atol=1e-3, rtol=1e-4)


def test_the_loss_is_discounted_cross_entropy_against_the_target(target):
    ids = PROMPTS[0] + decode(target, prompts=PROMPTS[:1], tokens=6)[0].output_ids
    batch, trainee = (
        batch_of(target, ids, len(PROMPTS[0]), [FINAL]),
        MedusaTrainee(target, 2, 0.5, 260, state_weight=0.0).to(target.device).eval(),
    )
    trainee.initialise(torch.ones(260), [batch])
    log_p = next(target.logits(ids, len(PROMPTS[0]))).log_softmax(-1)
    with torch.no_grad():
        for mix in trainee.mixes:
            mix.parametrizations.weight.original.copy_(torch.diag(1 / mix.parametrizations.weight[0].scale))
    # With an identity for its mix, an untrained head repeats the target's own prediction.
    expected = sum(0.5 ** (ahead - 1) * -(log_p[ahead:].exp() * log_p[:-ahead]).sum() for ahead in (1, 2))
    assert float(trainee.loss(batch).detach()) == pytest.approx(float(expected), rel=1e-4)


@pytest.mark.parametrize("layers", [1, 2])
def test_a_block_is_trained_as_it_is_decoded(target, layers, tmp_path, monkeypatch):
    torch.manual_seed(0)
    prompt, trainee = PROMPTS[0], DFlashTrainee(target, depth=4, layers=layers).to(target.device)
    ids = prompt + decode(target, prompts=[prompt])[0].output_ids
    batch = batch_of(target, ids, len(prompt), trainee.taps)
    trainee.initialise(torch.bincount(torch.tensor(ids), minlength=260), [batch])
    assert trainee.mask not in ids
    with torch.no_grad():
        for parameter in trainee.parameters():
            parameter += 0.05 * torch.randn_like(parameter)
    monkeypatch.setattr(torch.Tensor, "bfloat16", lambda tensor: tensor)
    config, tensors = trainee.export(compact=False)
    monkeypatch.undo()
    drafter = DFlash(target, write(tmp_path, config, {name: t.cpu() for name, t in tensors.items()}))
    assert (drafter.taps, drafter.max_depth, drafter.notes) == (trainee.taps, 4, [])
    rankings = spy(monkeypatch, drafter, "rank")
    decode(target, drafter, shapes.chain(4), [ids[: len(prompt) + 2]], tokens=2, graphs=False)
    # The third root's block, among others, and with the rest of the answer after it.
    states = trainee.states(batch, batch.reach.nonzero().flatten(), [9, 5, 3, 3])
    trained = torch.stack([(trainee.head @ state[2]).log_softmax(0) for state in states])
    found = torch.stack([ranking.scores[0, 0] for ranking in rankings])
    torch.testing.assert_close(found, trained.detach(), atol=5e-3, rtol=1e-3)
