"""Sampled output has the target's distribution, and depends only on the request and the seed."""

import copy
import itertools
import math
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from harness.engine import Draft, Engine, Request, Sampling, load_model, shapes
from harness.engine.verifier import Verifier, typical_verify
from harness.errors import IncompatibleError, UserError
from strategies.draft import DraftModel
from tests.tiny import PROMPTS, TARGET, decode, outputs, random_model, reference, save

WARM = Sampling(temperature=1.5, top_k=20, top_p=0.95, seed=3)


def warped(logits, sampling):
    warpers = [TemperatureLogitsWarper(float(sampling.temperature))]
    warpers += [TopKLogitsWarper(sampling.top_k)] if sampling.top_k else []
    for warper in [*warpers, TopPLogitsWarper(sampling.top_p)]:
        logits = warper(None, logits)
    return logits.softmax(-1)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1.0), (5, 1.0), (0, 0.6), (7, 0.8), (500, 0.01), (1, 1.0)])
def test_the_distribution_is_that_of_transformers(top_k, top_p):
    logits = 2 * torch.randn(20, 50, generator=torch.Generator().manual_seed(0))
    sampling = Sampling(0.7, top_k, top_p)
    torch.testing.assert_close((sampling.filter(logits) / 0.7).softmax(-1), warped(logits, sampling))


@pytest.mark.parametrize("values", [(-1, 0, 1), (math.nan, 0, 1), (1, -1, 1), (1, 0, 0), (1, 0, 1.1)])
def test_values_out_of_range_are_refused(values):
    with pytest.raises(UserError, match="out of range"):
        Sampling(*values)


class Argmax(DraftModel):
    samples = False


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Two different models of four tokens, so that every output of four can be enumerated."""
    config = {"vocab_size": 4, "num_hidden_layers": 1, "bos_token_id": None, "eos_token_id": None}
    path = random_model(tmp_path_factory.mktemp("small"), **config)
    model = load_model(path, dtype="float32")
    other = random_model(tmp_path_factory.mktemp("other"), intermediate_size=16, **config)
    return path, model, {"draft": DraftModel(model, other), "argmax": Argmax(model, other)}


def fit(small, strategy, shape, verify, sampling, count=1500):
    """The p-value of `count` outputs against an exact enumeration."""
    path, model, drafters = small
    prompt, sequences = [0, 1, 2, 3, 0], list(itertools.product(range(4), repeat=4))
    ids = torch.tensor([[*prompt, *sequence] for sequence in sequences])
    with torch.no_grad():
        steps = warped(reference(path)(ids).logits[:, 4:-1].flatten(0, 1), sampling).view(-1, 4, 4)
    exact = steps.gather(2, ids[:, 5:, None]).double().prod(1)[:, 0]
    done = decode(
        model,
        drafters[strategy],
        shape,
        [prompt] * count,
        4,
        sampling=sampling,
        verify=verify,
        batch_size=250,
    )
    counts = Counter(tuple(output) for output in outputs(done))
    seen = torch.tensor([counts[sequence] for sequence in sequences]).double()
    if seen[exact == 0].any():
        return 0.0
    common, expected = exact * count >= 5, exact / exact.sum() * count
    bins = [
        torch.cat([x[common], x[~common].sum()[None]])[: None if expected[~common].sum() else -1]
        for x in (seen, expected)
    ]
    return chisquare(*bins).pvalue


@pytest.mark.parametrize(
    ("strategy", "shape", "verify", "sampling"),
    [
        ("draft", shapes.paths(paths=[[0], [2], [0, 0], [2, 1], [2, 3]]), "rejection", Sampling(1.3)),
        ("draft", shapes.kary(2, 3), "rejection", Sampling(1.5, top_k=3, top_p=0.8)),
        ("draft", shapes.adaptive(3, 0.5), "rejection", Sampling(1.3)),
        ("draft", shapes.dynamic(2, 4, 2), "match", Sampling(1.3, top_p=0.9)),
    ],
)
def test_output_matches_an_exact_enumeration(small, strategy, shape, verify, sampling):
    assert fit(small, strategy, shape, verify, sampling) > 1e-3


def test_an_argmax_draft_leaves_the_targets_distribution(small):
    assert fit(small, "argmax", shapes.chain(3), "auto", Sampling(1.0)) > 1e-3


@pytest.mark.parametrize("verify", ["match", "rejection"])
def test_the_bonus_comes_from_the_accepted_sibling(small, tmp_path, verify):
    """The target rules out a node's own token, so a bonus drawn at any other node can repeat it."""
    path = small[0]
    toy = copy.deepcopy(reference(path)).requires_grad_(False)
    for layer in toy.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    toy.model.norm.weight.fill_(1)
    toy.model.embed_tokens.weight.copy_(torch.eye(4, 32))
    toy.lm_head.weight.copy_(-8 * torch.eye(4, 32))
    model = load_model(save(toy, tmp_path), dtype="float32")
    drafter, options = DraftModel(model, path), {"sampling": Sampling(1.0), "verify": verify}
    done = decode(model, drafter, shapes.kary(1, 2), [[0]] * 20, batch_size=20, **options)
    assert {record.path for completion in done for record in completion.rounds} == {(), (0,), (1,)}
    pairs = {pair for output in outputs(done) for pair in itertools.pairwise([0, *output])}
    assert pairs == set(itertools.permutations(range(4), 2))


def test_the_enumeration_catches_a_biased_verifier(small, monkeypatch):
    exact = Verifier.__call__

    def lenient(self, logits, draft, *rest):
        return exact(
            self, logits, Draft(draft.tokens, draft.parents, None if draft.q is None else draft.q / 3), *rest
        )

    monkeypatch.setattr(Verifier, "__call__", lenient)
    assert fit(small, "draft", shapes.chain(2), "rejection", Sampling(1.3)) < 1e-6


@pytest.mark.parametrize("strategy", ["draft", "ngram", "medusa", "eagle3"])
def test_match_gives_the_baselines_very_tokens(target, drafters, strategy):
    baseline = outputs(decode(target, sampling=WARM, batch_size=6))
    assert baseline != outputs(decode(target, batch_size=6))
    for shape in (shapes.dynamic(3, 8), shapes.kary(2, 2)):
        found = decode(target, drafters[strategy], shape, sampling=WARM, verify="match", batch_size=4)
        assert outputs(found) == baseline


@pytest.mark.parametrize("strategy", ["draft", "medusa", "eagle3"])
def test_rejection_depends_on_neither_batch_size_nor_order(target, drafters, strategy):
    def run(batch_size, order, sampling=WARM):
        engine = Engine(
            target, drafters[strategy], shapes.sparse(3, 7), sampling, batch_size=batch_size, max_length=64
        )
        assert engine.rule == "rejection"
        done = engine.generate([Request(str(index), PROMPTS[index], 16) for index in order])
        return {completion.request.prompt_id: completion.output_ids for completion in done}

    assert (
        run(1, [0, 1, 2, 3]) == run(3, [3, 1, 0, 2]) != run(3, [0, 1, 2, 3], Sampling(1.5, 20, 0.95, seed=4))
    )


def test_a_draft_that_equals_the_target_is_always_accepted(target):
    for completion in decode(
        target, DraftModel(target, TARGET), shapes.kary(3, 2), sampling=WARM, batch_size=6
    ):
        assert {record.accepted for record in completion.rounds[:-1]} <= {3}


def test_rejection_is_refused_where_it_would_be_biased(target, drafters):
    for strategy, shape in (("ngram", shapes.chain()), ("eagle3", shapes.dynamic())):
        assert Engine(target, drafters[strategy], shape, WARM).rule == "match"
        with pytest.raises(IncompatibleError, match="Use verify=match"):
            Engine(target, drafters[strategy], shape, WARM, verify="rejection")


def test_typical_acceptance_takes_the_longest_plausible_path_then_the_likeliest():
    p = torch.tensor([[0.55, 0.3, 0.14, 0.01]]).repeat(7, 1)
    p[5] = torch.tensor([0.1, 0.1, 0.7, 0.1])
    # Node 3 hangs on an implausible token. Of the two paths of length two, 0.3 * 0.55 beats 0.55 * 0.14.
    draft = Draft(torch.tensor([[0, 0, 1, 3, 2, 0, 0]]), torch.tensor([[-1, 0, 0, 0, 1, 2, 3]]))
    verdict = typical_verify(p.log()[None], draft, 3)
    assert [field.tolist() for field in verdict] == [[[0, 2, 5, 5]], [2], [2]]


def test_typical_acceptance_decodes(target, drafters):
    def accepted(verify):
        done = decode(
            target, drafters["medusa"], shapes.kary(3, 3), sampling=WARM, verify=verify, batch_size=6
        )
        return sum(r.accepted for c in done for r in c.rounds) / sum(len(c.rounds) for c in done)

    assert accepted("typical") > accepted("match")
