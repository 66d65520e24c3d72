"""`tree=adaptive`, and the difference between an empty tree and a drafter that has failed."""

import math

import pytest
import torch

from harness.engine import Draft, Drafter, Engine, Ranking, Request, Sampling, shapes
from harness.errors import UserError
from strategies.draft import DraftModel
from strategies.medusa import Medusa
from strategies.suffix import Suffix
from tests.engine.test_greedy import STRATEGIES
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode, outputs, reference, traces

WARM = Sampling(1.3)


def lengths(completions):
    return {record.drafted for each in completions for record in each.rounds}


class Rated(Drafter):
    """Its confidence is given by depth, and it counts its steps."""

    samples = capturable = True

    def __init__(self, target, confidences):
        super().__init__(target)
        self.confidences, self.steps = confidences, 0

    def rank(self, frontier):
        self.steps += 1
        own = torch.full_like(frontier.tokens, self.confidences[frontier.depth], dtype=torch.float32)
        scores = own.new_zeros(*own.shape, self.target.vocab_size).log_softmax(-1)
        return Ranking(scores, confidence=own)


class Whole(Drafter):
    """Proposes a chain in one pass."""

    def __init__(self, target, confidences=None):
        super().__init__(target)
        self.confidences = confidences

    def propose(self, tree):
        assert tree.shape.paths == shapes.chain(tree.depth).paths
        draft = Draft.chain(tree.roots, tree.roots[:, None].repeat(1, tree.depth))
        if self.confidences is None:
            return draft
        own = torch.tensor([*self.confidences, 0.0], device=tree.roots.device).expand(len(tree.roots), -1)
        return Draft(draft.tokens, draft.parents, confidence=own)


def test_the_chain_stops_where_the_greatest_probability_is_too_low(target):
    done = decode(target, DraftModel(target, TARGET), shapes.adaptive(4, 0.7), tokens=32, batch_size=3)
    for each in done:
        with torch.no_grad():
            logits = reference(TARGET)(torch.tensor([[*each.request.prompt_ids, *each.output_ids]])).logits[0]
        sure = (logits.softmax(-1).amax(-1) >= 0.7).tolist()
        for record in each.rounds[:-1]:
            if len(ahead := sure[record.context - 1 :][:4]) == 4:
                assert record.drafted == record.depth == record.accepted == [*ahead, False].index(False)
    assert {0, 1, 4} <= lengths(done)


@pytest.mark.parametrize("strategy", [*STRATEGIES, "suffix"])
def test_output_is_the_targets_and_a_threshold_of_zero_is_a_chain(target, drafters, strategy):
    """Alone, a request stops its drafter early. In the test of exactness, a batch only masks it."""
    drafter = Suffix(target, max_cached_requests=0) if strategy == "suffix" else drafters[strategy]
    cut = shapes.adaptive(3, 0.5 if strategy == "suffix" else 0.6)  # A match seen once has a share of 1/2.

    def run(shape, batch_size=6, **options):
        return decode(target, drafter, shape, tokens=16, batch_size=batch_size, **options)

    assert traces(run(shapes.adaptive(3, 0), sampling=WARM)) == traces(run(shapes.chain(3), sampling=WARM))
    together, apart = run(cut), run(cut, 1)
    assert outputs(together) == outputs(decode(target, tokens=16, batch_size=6))
    assert traces(together) == traces(apart)
    assert len(lengths(together)) > 1
    together, apart = (run(cut, size, sampling=WARM) for size in (6, 1))
    assert (outputs(together), traces(together)) == (outputs(apart), traces(apart))
    assert 0 in lengths(apart)


@pytest.mark.parametrize("kind", [Rated, Whole])
@pytest.mark.parametrize(
    ("confidences", "kept"), [([0.6, 0.5, 0.6], 3), ([0.9, 0.4, 0.9], 1), ([0.1, 0.9, 0.9], 0)]
)
def test_each_depths_own_confidence_decides(target, kind, confidences, kept):
    done = decode(target, kind(target, confidences), shapes.adaptive(3), PROMPTS[:2], 6, batch_size=2)
    assert lengths(done) == {kept}


def test_an_early_stop_saves_the_later_steps_and_shortens_the_targets_pass(target):
    drafter = Rated(target, [0.9, 0.4, 0.9, 0.9])
    engine = Engine(target, drafter, shapes.adaptive(4), WARM, max_length=64, graphs=False)
    engine.warm_up(Request("warm", [1, 2], 2))
    assert (engine.rule, drafter.steps) == ("rejection", 4)  # The warm-up meets every depth.
    with torch.inference_mode():
        engine.prefill(0, Request("0", PROMPTS[0], 8), 0)
        [outcome] = engine.advance([0], len(PROMPTS[0]))
    assert (drafter.steps, len(outcome.tokens)) == (4 + 2, 2)


def test_empty_chains_draw_the_baselines_very_tokens(target):
    done = decode(target, Rated(target, [0.0] * 3), shapes.adaptive(3), sampling=WARM, batch_size=6)
    assert outputs(done) == outputs(decode(target, sampling=WARM, batch_size=6))


def test_a_drafter_without_any_confidence_is_a_chain_with_a_note(target):
    engine = Engine(target, Whole(target), shapes.adaptive(3), max_length=64)
    assert lengths(engine.generate([Request("0", PROMPTS[0], 6)])) == {3}
    assert "gives no confidence" in engine.notes[0]


@pytest.mark.parametrize(("threshold", "kept"), [(0.2, 2), (0.3, 0)])
def test_a_proposed_q_or_a_pair_of_logits_gives_the_greatest_probability(target, threshold, kept):
    class Drawn(Whole):
        samples = True

        def propose(self, tree):
            draft = super().propose(tree)
            q = torch.zeros(*draft.tokens.shape, tree.vocab_size, device=tree.roots.device)
            q[..., :4] = 0.25
            return Draft(draft.tokens, draft.parents, q)

    class Logits(Drafter):
        def rank(self, frontier):
            device = frontier.tokens.device
            return torch.full((1, 1, 4), 3.0, device=device), torch.arange(4, device=device)

    for drafter in (Drawn(target), Logits(target)):
        done = decode(target, drafter, shapes.adaptive(2, threshold), PROMPTS[:1], 4, sampling=WARM)
        assert lengths(done) == {kept}


@pytest.mark.parametrize("sampling", [None, Sampling(1.0, top_p=0.9)], ids=["greedy", "sampled"])
@pytest.mark.parametrize("samples", [False, True])
@pytest.mark.parametrize(
    "shape", [shapes.adaptive(2, 1e-6), shapes.paths(paths=[[1], [1, 1]]), shapes.dynamic(2, 2, 2)]
)
def test_a_nan_is_reported_and_no_candidate_is_not(target, shape, samples, sampling):
    class Spoiled(Medusa):
        def rank(self, frontier):
            scores, tokens = super().rank(frontier)
            if frontier.depth == 1:
                scores[-1, :, spoiled] = value
            return Ranking(scores, tokens)

    drafter = Spoiled(target, str(CONFORMANCE / "medusa"))
    drafter.samples = samples
    spoiled, value = slice(None), -math.inf
    done = decode(target, drafter, shape, PROMPTS[:1], 4, sampling=sampling)
    assert {record.depth for record in done[0].rounds} == {1}
    spoiled, value = 7, math.nan
    with pytest.raises(UserError, match="drafter gave non-finite"):
        decode(target, drafter, shape, PROMPTS[:2], 4, sampling=sampling, batch_size=2)


@pytest.mark.parametrize("kind", [Rated, Whole])
@pytest.mark.parametrize(("value", "message"), [(math.nan, "non-finite"), (1.5, "malformed confidence")])
def test_a_confidence_that_is_no_probability_is_reported(target, kind, value, message):
    engine = Engine(target, kind(target, [0.9, value]), shapes.adaptive(2), max_length=32, graphs=False)
    with pytest.raises(UserError, match=message):
        engine.warm_up(Request("warm", [1, 2], 4))


@pytest.mark.parametrize("threshold", [-0.1, 1.1, math.nan, "0.5", True])
def test_a_threshold_is_a_probability(threshold):
    with pytest.raises(UserError, match="from 0 to 1"):
        shapes.adaptive(4, threshold)
