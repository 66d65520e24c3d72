"""Hybrid targets and draft models against transformers, on models that depend on their state."""

import ast
import inspect
import sys
from functools import cache

import pytest
import torch
import transformers

from harness.engine import FINAL, Engine, Request, Sampling, Scheduler, load_model, mixers, shapes
from harness.engine.attention import chain_layout
from harness.engine.loading import adopt
from harness.engine.recurrent import Convolutions, Scans
from harness.errors import IncompatibleError
from harness.experiment.lossless import judge_greedy, witness
from spec_kernels import Backend
from strategies.dflash import DFlash, DSpark
from strategies.draft import DraftModel
from strategies.eagle import Eagle
from strategies.eagle3 import Eagle3
from strategies.medusa import Medusa
from strategies.ngram import NGram
from strategies.suffix import Suffix
from tests.engine.test_graphs import ON_GPU, record
from tests.engine.test_sampling import fit
from tests.hybrids import FAMILIES, hybrid_model, hybrid_module
from tests.tiny import CONFORMANCE, PROMPTS, decode, outputs, plain, reference, traces

DELTA, MAMBA = "qwen3_5_text", "nemotron_h"
WIDE = shapes.sparse(3, 14)
SHORT = [prompt[:size] for prompt, size in zip(PROMPTS, (1, 2, 9, 20, 14, 5), strict=False)]
TOKENS = 12
HEADS = {"medusa": Medusa, "eagle": Eagle, "eagle3": Eagle3, "dflash": DFlash, "dspark": DSpark}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


class Family:
    def __init__(self, folders, kind):
        self.path = hybrid_model(folders.mktemp(kind), kind)
        self.target = load_model(self.path, "float32")
        self.draft = DraftModel(self.target, hybrid_model(folders.mktemp(kind), kind, noise=0.2))
        self.expected = [plain(self.path, prompt, TOKENS) for prompt in SHORT]

    def decode(self, drafter=None, shape=WIDE, **options):
        """Six requests in four slots, so that two of them are reused."""
        return decode(self.target, drafter, shape, SHORT, TOKENS, **{"batch_size": 4} | options)


@pytest.fixture(scope="module")
def family(tmp_path_factory):
    return cache(lambda kind: Family(tmp_path_factory, kind))


@pytest.mark.parametrize("kind", [slow(kind) if "_moe" in kind else kind for kind in FAMILIES])
def test_greedy_tokens_are_generates_under_a_wide_tree(family, kind):
    each = family(kind)
    assert outputs(each.decode(NGram(each.target))) == each.expected
    done = each.decode(each.draft)
    assert outputs(done) == each.expected
    paths = {record.path for completion in done for record in completion.rounds}
    assert any(map(any, paths)) and len({len(path) for path in paths}) > 2
    assert witness(each.target, Sampling(), done) is None


@pytest.mark.parametrize("kind", [kind if kind in (DELTA, MAMBA) else slow(kind) for kind in FAMILIES])
def test_a_draft_equal_to_the_target_is_always_accepted(family, kind):
    each = family(kind)
    assert outputs(each.decode()) == each.expected
    done = each.decode(DraftModel(each.target, each.path), shapes.kary(3, 2))
    assert outputs(done) == each.expected
    assert {record.path for completion in done for record in completion.rounds[:-1]} == {(0, 0, 0)}


@pytest.mark.parametrize("step", ["keep", "rewind"])
@pytest.mark.parametrize("kind", [kind if kind == DELTA else slow(kind) for kind in FAMILIES])
def test_without_keeping_or_with_a_slots_old_state_the_tokens_are_wrong(family, monkeypatch, kind, step):
    each = family(kind)
    states = {state for _, state in each.target.footprints}
    assert states == ({Convolutions} if "lfm2" in kind else {Convolutions, Scans})
    for state in states:
        with monkeypatch.context() as patch:
            patch.setattr(state, step, lambda *_: None)
            assert outputs(each.decode(each.draft, shapes.chain(1))) != each.expected


@pytest.mark.parametrize(
    "shape",
    [shapes.chain(1), shapes.dynamic(4, 9, 3), shapes.adaptive(4, 0.04)],
    ids=["one node", "dynamic", "adaptive"],
)
@pytest.mark.parametrize("kind", [DELTA, slow(MAMBA), slow("kimi_linear")])
def test_a_draft_models_scores_are_its_plain_ones_after_any_path(family, monkeypatch, kind, shape):
    each, roots = family(kind), []
    rank = each.draft.rank

    def noting(frontier):
        ranking = rank(frontier)
        if not frontier.depth:
            roots.append((int(frontier.layout.lengths), ranking.scores[0, 0].cpu()))
        return ranking

    monkeypatch.setattr(each.draft, "rank", noting)
    [done] = decode(each.target, each.draft, shape, SHORT[3:4], 24, graphs=False)
    assert done.output_ids[:TOKENS] == each.expected[3]
    assert {0} < {record.accepted for record in done.rounds}
    with torch.no_grad():
        logits = reference(each.draft.model.path)(torch.tensor([SHORT[3] + done.output_ids])).logits[0]
    for position, scores in roots:
        torch.testing.assert_close(scores, logits[position].log_softmax(0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("resume_at", "kept", "reused"),
    [(None, 6, 20), (15, 0, 15), (15, -4, 15), (15, -5, 0), (0, 6, 0)],
    ids=["answer kept", "answer dropped", "suffix dropped", "more dropped", "unforeseen"],
)
@pytest.mark.parametrize("pair", ["both", slow("target"), slow("draft")])
def test_later_turns_equal_fresh_requests(family, target, drafters, pair, resume_at, kept, reused):
    """`kept` counts from the end of the last prompt. Either model of the pair may be the hybrid."""
    each = family(DELTA)
    model = target if pair == "draft" else each.target
    drafter = drafters["draft"] if pair == "target" else each.draft

    def follow_up(done):
        request = done.request
        text = [*request.prompt_ids, *done.output_ids][: len(request.prompt_ids) + kept]
        later = None if resume_at is None else resume_at and len(text) + 4
        return Request("0", [*text, *PROMPTS[2][-9:]], 8, request.turn + 1, True, later)

    engine = Engine(model, drafter, shapes.sparse(3, 7), max_length=64)
    first = Request("0", SHORT[3], 8, 0, True, resume_at)
    _, *later = engine.generate([first], lambda done: follow_up(done) if done.request.turn < 2 else None)
    fresh = list(engine.generate(done.request for done in later))
    assert (outputs(later), traces(later)) == (outputs(fresh), traces(fresh))
    assert [done.reused_tokens for done in fresh] == [0, 0]
    assert later[0].reused_tokens == (20 + kept - 1 if pair == "draft" else reused)
    assert later[1].reused_tokens > later[0].reused_tokens or not reused


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    """A hybrid with the sizes of the conformance target, so that its drafters fit."""
    kinds = (["linear_attention"] * 3 + ["full_attention"]) * 2
    sizes = {"hidden_size": 64, "num_hidden_layers": 8, "layer_types": kinds}
    return load_model(hybrid_model(tmp_path_factory.mktemp("deep"), **sizes), "float32")


@pytest.mark.slow
@pytest.mark.parametrize("name", [*HEADS, "suffix"])
def test_every_other_strategy_is_exact_and_drafts_a_later_turn_as_a_fresh_one(deep, name):
    """The state goes back to its snapshot, which is further than these drafters' caches need."""
    drafter = (
        HEADS[name](deep, str(CONFORMANCE / name)) if name in HEADS else Suffix(deep, max_cached_requests=0)
    )

    def follow_up(done):
        request = done.request
        text = [*request.prompt_ids, *done.output_ids, *request.prompt_ids[:9]]
        return None if request.turn else Request(request.prompt_id, text, 8, 1, True)

    def drafts(completions):
        return {
            c.request.prompt_id: [(r.drafted, r.accepted, r.rejected) for r in c.rounds] for c in completions
        }

    engine = Engine(deep, drafter, shapes.dynamic(3, 7, 3), batch_size=2, max_length=48)
    requests = [Request(str(len(ids)), ids, 8, 0, True, len(ids) - 4) for ids in SHORT[2:5]]
    later = [done for done in engine.generate(requests, follow_up) if done.request.turn]
    assert sorted(done.reused_tokens for done in later) == [5, 10, 16]
    assert drafts(later) == drafts(engine.generate(done.request for done in later))
    assert any(record.drafted for done in later for record in done.rounds)
    assert outputs(later) == [plain(deep.path, c.request.prompt_ids, 8, eos_token_id=None) for c in later]


def test_a_snapshot_does_not_outlast_its_request(family):
    each = family(DELTA)
    prompts = [PROMPTS[0][:8], PROMPTS[1][-12:], PROMPTS[1][-12:] + PROMPTS[2][-3:]]
    requests = [Request("0", prompt, 6, resume_at=at) for prompt, at in zip(prompts, (8, 0, 0), strict=True)]
    scheduler = Scheduler(Engine(each.target, each.draft, max_length=32), requests, share_prefixes=True)
    done = []
    while not scheduler.done:
        done += scheduler.step()
    assert outputs(done) == [plain(each.path, prompt, 6) for prompt in prompts]


@pytest.mark.parametrize("kind", [DELTA, slow(MAMBA), slow("kimi_linear")])
def test_a_long_prompt_is_folded_as_it_is_read(tmp_path, monkeypatch, kind):
    monkeypatch.setattr("harness.engine.round.PREFILL_CHUNK", {"cpu": 150, "cuda": 150})
    path = hybrid_model(tmp_path, kind, max_position_embeddings=512)
    model, prompt = load_model(path, "float32"), torch.randint(256, (333,)).tolist()
    engine = Engine(model, DraftModel(model, path), shapes.chain(2), max_length=345)
    [done] = engine.generate([Request("0", prompt, 10, ignore_eos=True)])
    assert done.output_ids == plain(path, prompt, 10, eos_token_id=None)
    assert [record.accepted for record in done.rounds] == [2] * 3
    assert {stack.records.shape[2] for stack in engine.round.cache.stacks} == {3}

    features = torch.cat([part.features[0] for part in model.passes(prompt, 300, taps=(1, 2, FINAL))])
    with torch.no_grad():
        states = reference(path)(torch.tensor([prompt]), output_hidden_states=True).hidden_states
    expected = torch.cat([states[1], states[2], states[-1]], 2)[0]
    torch.testing.assert_close(features.cpu(), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", [DELTA, MAMBA])
def test_only_the_records_grow_with_the_tree_and_the_estimate_counts_all(family, kind):
    model = family(kind).target

    def held(nodes):
        made = Engine(model, NGram(model), shapes.sparse(3, nodes), batch_size=3, max_length=40).round.cache
        sizes = {
            name: sum(getattr(stack, name).nbytes for stack in made.stacks)
            for name in ("states", "snapshots", "records")
        }
        keys = sum(tensor.nbytes for pair in made.layers.values() for tensor in pair)
        assert keys + sum(sizes.values()) == model.cache_bytes(3, 40 + nodes + 1, nodes)
        return sizes

    small = held(3)
    assert held(31) == small | {"records": 8 * small["records"]}


@pytest.mark.parametrize("shape", [shapes.dynamic(3, 7, 3), shapes.adaptive(3, 0.04)], ids=["tree", "chain"])
def test_sampling_under_match_gives_the_baselines_tokens(family, shape):
    each, sampling = family(MAMBA), Sampling(0.4)
    done = each.decode(each.draft, shape, sampling=sampling, verify="match")
    assert outputs(done) == outputs(each.decode(sampling=sampling, batch_size=1)) != each.expected
    assert any(record.accepted for completion in done for record in completion.rounds)


@pytest.mark.slow
def test_sampled_output_matches_an_exact_enumeration(tmp_path):
    config = {"vocab_size": 4, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    path, other = (hybrid_model(tmp_path / str(noise), noise=noise, **config) for noise in (0, 0.5))
    model = load_model(path, "float32")
    small = path, model, {"draft": DraftModel(model, other)}
    assert fit(small, "draft", shapes.kary(2, 3), "rejection", Sampling(1.3), count=500) > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize("kind", [DELTA, MAMBA])
def test_2000_tokens_in_bfloat16_get_no_fault(tmp_path, kind):
    """A verdict stops at the first tie, so the witness also follows the drafted output to its end."""
    model = load_model(hybrid_model(tmp_path, kind, torch.bfloat16, max_position_embeddings=2048), "bfloat16")
    request = Request("0", SHORT[3], 2000, ignore_eos=True)
    baseline, drafted = (
        list(Engine(model, drafter, shapes.sparse(4, 6)).generate([request]))
        for drafter in (None, DraftModel(model, model.path))
    )
    assert len(drafted[0].output_ids) == 2000
    assert judge_greedy(model, [drafted], [baseline]).lossless in ("exact", "tie")
    assert witness(model, Sampling(), baseline) is witness(model, Sampling(), drafted) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "strategy"), [(DELTA, "draft"), (DELTA, "baseline"), *((kind, "ngram") for kind in FAMILIES)]
)
def test_graphs_equal_eager_while_free_slots_pad_the_batch(family, monkeypatch, kind, strategy):
    each = family(kind)
    if not ON_GPU:  # What native kernels and NumPy do would escape the trace.
        monkeypatch.setattr("harness.engine.linear.pack", lambda *_: None)
        monkeypatch.setattr("spec_kernels.host.readable", lambda tensor: False)
    model = load_model(each.path, "float32", backend="auto" if ON_GPU else "torch")
    drafter = DraftModel(model, each.draft.model.path) if strategy == "draft" else NGram(model)
    drafter, shape = drafter if strategy != "baseline" else None, shapes.sparse(2, 3)
    eager = decode(model, drafter, shape, SHORT[2:5], TOKENS, graphs=False)
    engine = Engine(model, drafter, shape, batch_size=4, max_length=32, graphs=ON_GPU or record)
    assert (engine.graphs, engine.notes[len(engine.drafter.notes) :]) == (
        "target" if strategy == "ngram" else "round",
        [],
    )
    for _ in range(2):  # The second time, in slots that have padded.
        done = engine.generate([Request(str(index), ids, TOKENS) for index, ids in enumerate(SHORT[2:5])])
        graphed = sorted(done, key=lambda completion: completion.request.prompt_id)
        assert (outputs(graphed), traces(graphed)) == (each.expected[2:5], traces(eager))


def test_a_pass_that_counts_on_lengths_alone_is_told_what_is_missing(family):
    model = family(DELTA).target
    ids = torch.tensor([PROMPTS[0][:8]], device=model.device)
    slot, made = ids.new_zeros(1), model.new_cache(1, 8)
    with torch.inference_mode():
        first = model.score(ids[:, :5], chain_layout(slot, slot, 5, 0), made).logits
        with pytest.raises(IncompatibleError, match="does not start where their state stands"):
            model.score(ids[:, 5:], chain_layout(slot, slot + 5, 3, 5), made)
        made.keep(model.backend, slot, slot, torch.arange(5, device=model.device)[None], slot + 4)
        second = model.score(ids[:, 5:], chain_layout(slot, slot + 5, 3, 5), made).logits
        expected = reference(model.path)(ids.cpu()).logits
    torch.testing.assert_close(torch.cat([first, second], 1).cpu(), expected, atol=1e-4, rtol=1e-4)


def test_mamba_2s_time_step_is_clamped_as_in_a_plain_pass(tmp_path):
    path = hybrid_model(tmp_path, "bamba", time_step_limit=(0.3, 0.6))
    [done] = decode(load_model(path, "float32"), prompts=SHORT[3:4], tokens=TOKENS)
    logits = reference(path)(torch.tensor([SHORT[3] + done.output_ids[:-1]]), use_cache=False).logits
    assert done.output_ids == logits[0, len(SHORT[3]) - 1 :].argmax(1).tolist()


WRAPPED = {
    "causal_conv1d_fn": FAMILIES,
    "torch_chunk_gated_delta_rule": ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "olmo_hybrid"],
    "chunk_kimi_delta_attention": ["kimi_linear"],
    "mamba2_chunk_scan": ["nemotron_h", "granitemoehybrid", "bamba", "falcon_h1"],
    "mamba_selective_scan": ["jamba", "zamba", "falcon_mamba", "mamba"],
}


def source_of(kind):
    return sys.modules[transformers.MODEL_FOR_CAUSAL_LM_MAPPING[transformers.CONFIG_MAPPING[kind]].__module__]


@cache
def functions_of(kind):
    tree = ast.parse(inspect.getsource(source_of(kind)))
    return {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}


@pytest.mark.parametrize("name", mixers.REPLACEMENTS)
def test_what_we_wrap_keeps_its_name_and_its_arguments(name):
    _, *ours = inspect.signature(mixers.REPLACEMENTS[name]).parameters.values()
    ordered = [each.name for each in ours if each.kind == each.POSITIONAL_OR_KEYWORD]
    named = {each.name for each in ours if each.kind == each.KEYWORD_ONLY}
    # These reach only the compiled kernels, or are new since the oldest version.
    optional = {"z", "dilation"}
    for kind in WRAPPED[name]:
        # From the source, since the decorator that picks a kernel hides the signature.
        theirs = [argument.arg for argument in functions_of(kind)[name].args.args]
        required = [each for each in ordered if each not in optional]
        assert theirs[: len(required)] == required and named - optional <= {*theirs}, kind


def adopted(module):
    return adopt(module, None, torch.float32, torch.device("cpu"), Backend("torch", "cpu"), "tiny")


def test_a_layer_that_is_left_unwrapped_is_refused(monkeypatch):
    source = source_of(DELTA)
    monkeypatch.setattr(mixers, "REPLACEMENTS", {"causal_conv1d_fn": mixers.REPLACEMENTS["causal_conv1d_fn"]})
    monkeypatch.setattr(
        source, "torch_chunk_gated_delta_rule", inspect.unwrap(source.torch_chunk_gated_delta_rule)
    )
    with pytest.raises(IncompatibleError, match="layer 0 has a scan that we don't know"):
        adopted(hybrid_module())


def test_several_convolutions_in_a_layer_are_refused():
    module = hybrid_module("lfm2")
    mixer = module.model.layers[0].conv
    mixer.register_forward_hook(lambda _mixer, _args, output: mixer.forward(output))
    with pytest.raises(IncompatibleError, match="several convolutions in a layer"):
        adopted(module)


def test_a_dilated_convolution_is_refused(monkeypatch):
    def dilated(x, *args, **options):
        return convolve(x, *args, **options | {"dilation": 2})

    module, source = hybrid_module("lfm2"), source_of("lfm2")
    mixers.attach(module)
    convolve = source.causal_conv1d_fn
    dilated.replacement = convolve.replacement  # so that it is not wrapped again
    monkeypatch.setattr(source, "causal_conv1d_fn", dilated)
    with pytest.raises(IncompatibleError, match="it has a dilated convolution"):
        adopted(module)


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 2}),
        ("falcon_mamba", {"intermediate_size": ...}),
    ],
)
def test_mamba_1_is_refused_by_name(kind, config):
    with pytest.raises(IncompatibleError, match="it has Mamba-1 layers"):
        adopted(hybrid_module(kind, **config))


def test_falcon_h1s_norm_is_refused_where_it_mixes_rows(tmp_path):
    path = hybrid_model(tmp_path, "falcon_h1", mamba_rms_norm=True)
    if transformers.__version__.startswith("5.17."):
        with pytest.raises(IncompatibleError, match=r"mixes the rows of a one-token batch.*mamba_rms_norm"):
            load_model(path, "float32")
    else:
        done = decode(load_model(path, "float32"), prompts=SHORT[:2], tokens=4, batch_size=2)
        assert outputs(done) == [plain(path, prompt, 4) for prompt in SHORT[:2]]
