"""In float32, greedy output is that of transformers' `generate`, and ends where it ends."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from harness.engine import Draft, Drafter, Engine, Ranking, Request, Scheduler, load_model, shapes
from harness.errors import IncompatibleError, UserError
from strategies.draft import DraftModel
from strategies.eagle3 import Eagle3
from strategies.ngram import NGram
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode, outputs, plain, random_model, traces

SHAPES = {
    "chain": shapes.chain(3),
    "kary": shapes.kary(3, 2),
    "sparse": shapes.sparse(4, 11),
    "paths": shapes.paths(paths=[[0], [2], [0, 1], [2, 0], [2, 0, 3]]),
    "dynamic": shapes.dynamic(4, 9, 3),
}
STRATEGIES = ["draft", "ngram", "medusa", "eagle3", "eagle", "mtp", "dflash", "dspark"]


@pytest.fixture(scope="module")
def expected():
    return [plain(TARGET, prompt, 24) for prompt in PROMPTS]


@pytest.fixture(scope="module")
def twin(target):
    return DraftModel(target, TARGET)


@pytest.mark.parametrize("batch_size", [1, 4])
def test_baseline(target, expected, batch_size):
    completions = decode(target, batch_size=batch_size)
    assert outputs(completions) == expected
    assert traces(completions) == [[(0, 0, 1)] * 23] * len(PROMPTS)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_every_strategy_and_tree_at_batch_sizes_1_and_4(target, drafters, expected, strategy, shape):
    alone, batched = (decode(target, drafters[strategy], SHAPES[shape], batch_size=size) for size in (1, 4))
    assert outputs(alone) == outputs(batched) == expected
    assert traces(alone) == traces(batched)
    assert sum(accepted for trace in traces(alone) for _, accepted, _ in trace) > 0


def test_the_triton_kernels_decode_alike(target, drafters, expected):
    pytest.importorskip("triton")
    model = load_model(TARGET, dtype="float32", backend="triton")
    wanted = decode(target, drafters["eagle3"], SHAPES["dynamic"], PROMPTS[:1], tokens=8)
    found = decode(
        model, Eagle3(model, str(CONFORMANCE / "eagle3")), SHAPES["dynamic"], PROMPTS[:1], tokens=8
    )
    assert (outputs(found), traces(found)) == ([expected[0][:8]], traces(wanted))
    assert {"tree_attention", "greedy_verify", "compact_kv"} <= model.backend.ran


WITHOUT_TRITON = """
import json, sys
sys.modules["triton"] = None
from harness.engine import Sampling, load_model, shapes
from strategies.eagle3 import Eagle3
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode, outputs
found = []
for backend in ("auto", "torch"):
    model = load_model(TARGET, dtype="float32", backend=backend)
    drafter = Eagle3(model, str(CONFORMANCE / "eagle3"))
    for sampling in (Sampling(), Sampling(1.0, top_k=1)):
        found += outputs(decode(model, drafter, shapes.kary(2, 2), PROMPTS[:1], sampling=sampling))
print(json.dumps(found))
"""


def test_decoding_needs_no_triton(expected):
    root = Path(__file__).parents[2]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TRITON], cwd=root, text=True)
    assert json.loads(printed) == [expected[0]] * 4


@pytest.mark.parametrize("shape", ["chain", "kary", "sparse"])
def test_a_draft_that_equals_the_target_fills_every_round(target, twin, shape):
    for completion in decode(target, twin, SHAPES[shape], batch_size=2):
        assert {record.emitted for record in completion.rounds[:-1]} == {SHAPES[shape].depth + 1}


def test_a_chain_of_four_emits_five(target, twin):
    (completion,) = decode(target, twin, shapes.chain(4), PROMPTS[:1], tokens=21)
    assert traces([completion]) == [[(4, 4, 5)] * 4]


def test_an_eos_inside_the_accepted_path_ends_the_request(target, twin, expected, monkeypatch):
    prompt, output = next((p, o) for p, o in zip(PROMPTS, expected, strict=True) if o[2] not in o[:2])
    monkeypatch.setattr(target, "eos_ids", frozenset({output[2]}))
    (completion,) = decode(target, twin, shapes.chain(5), [prompt])
    assert (completion.output_ids, completion.finish_reason) == (output[:3], "stop")
    assert traces([completion]) == [[(5, 2, 2)]]
    (ignoring,) = Engine(target, twin, max_length=64).generate([Request("0", prompt, 24, ignore_eos=True)])
    assert (ignoring.output_ids, ignoring.finish_reason) == (output, "length")


@pytest.mark.parametrize("tokens", [1, 2])
def test_max_new_tokens_cuts_a_round(target, tokens):
    prompt = PROMPTS[0] + plain(TARGET, PROMPTS[0], 12) + PROMPTS[0]
    (completion,) = decode(target, NGram(target), shapes.chain(3), [prompt], tokens)
    assert (completion.output_ids, completion.finish_reason) == (plain(TARGET, prompt, tokens), "length")


@pytest.mark.parametrize("kind", ["gpt2", "llama"])
def test_the_context_limit_ends_a_request(tmp_path, kind):
    path = random_model(tmp_path, kind, max_position_embeddings=64)
    model, prompt = load_model(path, dtype="float32"), list(range(60))
    for drafter in (None, DraftModel(model, path)):
        (completion,) = decode(model, drafter, shapes.sparse(6, 16), [prompt])
        assert (completion.output_ids, completion.finish_reason) == (plain(path, prompt, 4), "length")
    with pytest.raises(UserError, match="from 1 to 63 tokens"):
        decode(model, prompts=[list(range(64))])


def test_a_prompt_of_several_chunks(target, drafters, monkeypatch):
    whole = {name: decode(target, drafter, prompts=PROMPTS[:2]) for name, drafter in drafters.items()}
    monkeypatch.setattr("harness.engine.round.PREFILL_CHUNK", {target.device.type: 9})
    for name, drafter in drafters.items():
        chunked = decode(target, drafter, prompts=PROMPTS[:2])
        assert (outputs(chunked), traces(chunked)) == (outputs(whole[name]), traces(whole[name]))


def test_a_finished_slot_is_refilled_at_once(target):
    requests = [
        Request(str(index), prompt, 40 if index == 0 else 5) for index, prompt in enumerate(PROMPTS[:4])
    ]
    scheduler = Scheduler(Engine(target, batch_size=2, max_length=80), requests)
    finished = []
    while not scheduler.done:
        finished += scheduler.step()
    assert [completion.request.prompt_id for completion in finished] == ["1", "2", "3", "0"]
    assert [record.live for record in finished[-1].rounds] == [2] * 12 + [1] * 27
    assert scheduler.emitted == 55


@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("kept", [10, 4])
def test_a_second_turn_reuses_the_caches_and_equals_a_cold_run(target, drafters, strategy, kept):
    def follow_up(done):
        if done.request.turn == 0:
            prompt = [*done.request.prompt_ids, *done.output_ids[:kept], 257, *PROMPTS[2][1:]]
            return Request(done.request.prompt_id, prompt, 16, turn=1)
        return None

    engine = Engine(target, drafters[strategy], SHAPES["dynamic"], batch_size=2, max_length=128)
    requests = [Request(str(index), prompt, 10) for index, prompt in enumerate(PROMPTS[:3])]
    second = [done for done in engine.generate(requests, follow_up) if done.request.turn == 1]
    cold = decode(target, drafters[strategy], SHAPES["dynamic"], [c.request.prompt_ids for c in second], 16)
    assert (outputs(second), traces(second)) == (outputs(cold), traces(cold))
    assert [c.reused_tokens for c in second] == [
        len(PROMPTS[int(c.request.prompt_id)]) + kept - 1 for c in second
    ]


class AlwaysWrong(Drafter):
    def rank(self, frontier):
        zero = torch.zeros(*frontier.tokens.shape, 1, device=frontier.tokens.device)
        return Ranking(zero, zero.long())


def test_an_always_wrong_drafter_accepts_nothing(target, expected):
    completions = decode(target, AlwaysWrong(target), shapes.chain(4), PROMPTS[:1])
    assert outputs(completions) == expected[:1]
    assert {(r.depth, r.accepted, r.emitted, r.rejected) for r in completions[0].rounds} == {(4, 0, 1, 0)}


class Block(Drafter):
    def __init__(self, target, make):
        super().__init__(target)
        self.propose = make


@pytest.mark.parametrize(
    "make",
    [
        lambda tree: Draft.chain(tree.roots, tree.roots[:, None].repeat(1, 7)),
        lambda tree: Draft.chain(tree.roots, tree.roots[:, None].repeat(1, 3)),
        lambda tree: Draft(tree.roots[:, None].repeat(1, 3), tree.roots.new_tensor([[-1, 2, 0]])),
        lambda tree: Draft.chain(tree.roots + 1, tree.roots[:, None]),
    ],
    ids=["too many nodes", "too deep", "child before parent", "another root"],
)
def test_a_malformed_proposal_is_refused(target, make):
    with pytest.raises(UserError, match=r"tree\.(depth|shape|roots)"):
        decode(target, Block(target, make), shapes.kary(2, 2), PROMPTS[:1])


def test_a_tree_deeper_than_the_drafter_is_refused_before_decoding(target, drafters):
    with pytest.raises(IncompatibleError, match="draft_length=4 or less"):
        Engine(target, drafters["medusa"], shapes.chain(5))


def test_a_drafter_serves_one_engine_at_a_time(target, drafters):
    first, _ = (Engine(target, drafters["eagle3"], max_length=64) for _ in range(2))
    with pytest.raises(UserError, match="its own drafter"):
        first.warm_up(Request("0", PROMPTS[0], 4))


def test_records_give_the_accepted_ranks(target, drafters):
    shape = SHAPES["paths"]
    rounds = [record for done in decode(target, drafters["draft"], shape) for record in done.rounds]
    assert {record.path for record in rounds} <= {(), *shape.paths}
    assert (2,) in {record.path[:1] for record in rounds}
    assert all(len(record.path) == record.accepted for record in rounds)


@pytest.mark.pretrained
@pytest.mark.slow
def test_smollm2_360m():
    path = "HuggingFaceTB/SmolLM2-360M-Instruct"
    model = load_model(path, dtype="float32")
    texts = ["Repeat twice: the cat sat on the mat.", "What is 12 + 30?"]
    chats = [[{"role": "user", "content": text}] for text in texts]
    prompts = [
        model.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in chats
    ]
    expected = [plain(path, prompt, 20) for prompt in prompts]
    for drafter in (DraftModel(model, "HuggingFaceTB/SmolLM2-135M-Instruct"), NGram(model)):
        for shape, size in ((shapes.chain(4), 1), (shapes.dynamic(3, 7), 4)):
            assert outputs(decode(model, drafter, shape, prompts, 20, batch_size=size)) == expected
