"""Every strategy's sampled output has the target's distribution, as a chain, a tree and adaptive.

Before each token, name a set of tokens where a bias would show: those that the drafter favours more than the
target does, or the drafter's favourite, or the target's. If sampling is exact, the token falls in the set as
often as transformers' own probabilities add up to. Unlike an enumeration, this suits any vocabulary.
"""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch
from scipy.stats import norm

from harness.engine import Draft, Engine, Request, Sampling, Tree, shapes
from harness.engine.tree import ABSENT
from harness.engine.verifier import Verifier
from strategies.dflash import DFlash, DSpark
from strategies.draft import DraftModel
from strategies.eagle import Eagle
from strategies.eagle3 import Eagle3
from strategies.medusa import Medusa
from strategies.mtp import Mtp
from strategies.ngram import NGram
from strategies.suffix import Suffix
from tests.engine.test_sampling import warped
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, reference

SAMPLING = Sampling(1.5, top_k=12)
REQUESTS, TOKENS = 64, 32

# From the conformance target and an empty folder to a drafter, which may bring a target of its own. Then a
# threshold at which some of its chains are empty and others are not.
STRATEGIES = {
    "draft": (lambda target, _: DraftModel(target, TARGET, quantize="int8"), 0.5),
    "ngram": (lambda target, _: NGram(target), 0.5),
    "suffix": (lambda target, _: Suffix(target), 0.5),
    "dflash": (lambda target, _: DFlash(target, str(CONFORMANCE / "dflash")), 0.5),
    "dflash2": (lambda target, _: DFlash(target, str(CONFORMANCE / "dflash2")), 0.5),
    "dspark": (lambda target, _: DSpark(target, str(CONFORMANCE / "dspark")), 0.5),
    "medusa": (lambda target, _: Medusa(target, str(CONFORMANCE / "medusa")), 0.5),
    "eagle3": (lambda target, _: Eagle3(target, str(CONFORMANCE / "eagle3")), 0.5),
    "eagle": (lambda target, _: Eagle(target, str(CONFORMANCE / "eagle")), 0.5),
    "mtp": (lambda target, _: Mtp(target, str(CONFORMANCE / "mtp")), 0.5),
}
TREES = {
    "chain": lambda threshold: shapes.chain(3),
    "sparse": lambda threshold: shapes.sparse(3, 6),
    "dynamic": lambda threshold: shapes.dynamic(3, 6, 2),
    "adaptive": lambda threshold: shapes.adaptive(3, threshold),
}


def fit(drafter, shape):
    """The p-value of the outputs, and their rounds."""
    prompt, verify = PROMPTS[0][-8:], Verifier.__call__
    rows = {SAMPLING.key(str(row), 0): row for row in range(REQUESTS)}
    offered = torch.zeros(REQUESTS, TOKENS + shape.depth + 1, drafter.target.vocab_size)

    def watch(self, logits, draft, depth, keys, lengths):
        """Note what the drafter offered for each token: its q, or else the children themselves."""
        verdict, q = verify(self, logits, draft, depth, keys, lengths), draft.q
        if q is None:
            q = torch.zeros_like(logits)
            request, node = ((draft.tokens != ABSENT) & (draft.parents >= 0)).nonzero(as_tuple=True)
            q[request, draft.parents[request, node], draft.tokens[request, node]] = 1
        along = q.take_along_dim(verdict.path[..., None], 1).cpu()
        for key, length, values in zip(keys.tolist(), lengths.tolist(), along, strict=True):
            offered[rows[key], length + 1 - len(prompt) :][: depth + 1] = values
        return verdict

    engine = Engine(drafter.target, drafter, shape, SAMPLING, "auto", REQUESTS, 8 + TOKENS, graphs=False)
    with patch.object(Verifier, "__call__", watch):
        done = list(engine.generate(Request(str(n), prompt, TOKENS, ignore_eos=True) for n in rows.values()))
    done.sort(key=lambda each: int(each.request.prompt_id))
    ids = torch.tensor([[*prompt, *each.output_ids] for each in done])
    with torch.no_grad():
        p = warped(reference(drafter.target.path)(ids).logits[:, 7:-1].flatten(0, 1), SAMPLING)
    output, q, z = ids[:, 8:].reshape(-1, 1), offered[:, :TOKENS].flatten(0, 1), []
    for tokens in (q > p, q > 0.5, p == p.amax(1, keepdim=True)):
        chances = (p * tokens).sum(1).double()
        z.append((tokens.gather(1, output).sum() - chances.sum()) / (chances * (1 - chances)).sum().sqrt())
    p_value = 6 * norm.sf(torch.stack(z).nan_to_num().abs().max()) if p.gather(1, output).all() else 0.0
    return p_value, [record for each in done for record in each.rounds]


@pytest.fixture(scope="module", params=STRATEGIES)
def row(request, target, tmp_path_factory):
    build, threshold = STRATEGIES[request.param]
    return build(target, tmp_path_factory.mktemp("exactness")), threshold


@pytest.mark.parametrize("tree", TREES)
def test_sampled_output_has_the_targets_distribution(row, tree):
    drafter, threshold = row
    p_value, rounds = fit(drafter, TREES[tree](threshold))
    assert p_value > 1e-3
    assert any(record.accepted for record in rounds)
    assert any(record.rejected is not None for record in rounds)
    if tree == "adaptive":
        assert {0, 1} <= {record.drafted for record in rounds}


def test_a_lenient_verifier_is_caught(drafters, monkeypatch):
    exact = Verifier.__call__

    def lenient(self, logits, draft, *rest):
        q = None if draft.q is None else draft.q / 3
        return exact(self, logits, Draft(draft.tokens, draft.parents, q), *rest)

    monkeypatch.setattr(Verifier, "__call__", lenient)
    assert fit(drafters["medusa"], shapes.chain(3))[0] < 1e-6


def test_a_stop_that_looks_at_its_own_token_is_caught(target, monkeypatch):
    expand = Tree.expand

    def peeking(self, *args):
        children = expand(replace(self, threshold=0.0), *args)
        chance = children.q.gather(2, children.tokens.clamp(min=0))
        return children._replace(tokens=children.tokens.masked_fill(chance < self.threshold, ABSENT))

    monkeypatch.setattr(Tree, "expand", peeking)
    assert fit(DraftModel(target, TARGET), shapes.adaptive(3, 0.5))[0] < 1e-6
