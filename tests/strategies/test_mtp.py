"""Each family's MTP layer, against its equations and against transformers' own MTP code."""

import copy
import json
import shutil
from functools import cache
from unittest.mock import patch

import pytest
import torch
import transformers
from packaging.version import Version
from safetensors.torch import save_file
from transformers.modeling_layers import MtpModel

from harness.engine import Engine, Request, Sampling, load_model, shapes
from harness.errors import IncompatibleError, UserError
from strategies.mtp import Mtp
from tests.engine.test_graphs import ON_GPU, record
from tests.mtp_models import LAYOUTS, Bundle, edit_config, edit_tensors
from tests.tiny import CONFORMANCE, PROMPTS, decode, outputs, plain, reference, traces

HOT = Sampling(4.0)  # under which random layers are often accepted
PROMPT = PROMPTS[0][-9:]
FORKED = shapes.paths(paths=[*([0] * n for n in range(1, 6)), [1], [1, 0], [1, 0, 0]])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    @cache
    def built(name, count=1):
        bundle = Bundle(tmp_path_factory.mktemp("mtp"), name, count)
        return bundle, Mtp(load_model(bundle.path, "float32"))

    return built


def scored_nodes(drafter, shape, tokens=8, sampling=HOT):
    """A completion, and for each node that was ranked: the text to the root, the drafts, and the scores."""
    rank, rounds, paths = drafter.rank, [], []

    def watch(frontier):
        ranking = rank(frontier)
        if frontier.depth == 0:
            rounds.append([])
            paths[:] = [[]]
        else:
            nodes = zip(frontier.parents[0].tolist(), frontier.tokens[0].tolist(), strict=True)
            paths[:] = [[*paths[parent], token] for parent, token in nodes]
        rounds[-1] += zip(paths, ranking.scores[0].cpu(), strict=True)
        return ranking

    with patch.object(drafter, "rank", watch):
        engine = Engine(drafter.target, drafter, shape, sampling, max_length=32, graphs=False)
        (done,) = engine.generate([Request("0", PROMPT, tokens, ignore_eos=True)])
    ids = [*PROMPT, *done.output_ids]
    pairs = zip(done.rounds, rounds, strict=True)
    return done, [(ids[: each.context], *node) for each, nodes in pairs for node in nodes]


@pytest.mark.parametrize(
    ("name", "count"),
    [
        *((name, 1) for name in ("qwen3.5", "mimo-7b")),
        ("mimo-v2", 3),
        *(slow(name, 1) for name in LAYOUTS if name not in ("qwen3.5", "mimo-7b")),
        slow("qwen3.5", 2),
    ],
)
def test_every_node_of_every_round_follows_the_equations(built, name, count):
    if name == "glm-5" and Version(transformers.__version__) < Version("5.27"):
        pytest.skip("this release's sparse attention is refused")
    bundle, drafter = built(name, count)
    assert not [note for note in drafter.notes if "unfused" not in note]
    done, nodes = scored_nodes(drafter, FORKED)
    assert any(each.accepted for each in done.rounds[:-1])
    for ids, drafts, scores in nodes:
        torch.testing.assert_close(scores, bundle.scores(ids, drafts), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "count"), [("deepseek-v3", 1), ("glm-4.5", 2), slow("deepseek-v3", 2), slow("glm-4.5", 1)]
)
@torch.no_grad()
def test_logits_equal_transformers_own(built, name, count):
    bundle, drafter = built(name, count)
    model = copy.deepcopy(reference(bundle.path))
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{3 + k}\." for k in range(count)]
    theirs = MtpModel.from_pretrained(model)
    _, nodes = scored_nodes(drafter, shapes.chain(count), 6, Sampling())
    for ids, drafts, scores in nodes:
        states = model.model(torch.tensor([ids[:-1]])).last_hidden_state
        tokens, logits, _ = theirs(
            torch.tensor([ids[1:]]), states, None, torch.arange(1, len(ids))[None], None
        )
        assert tokens[0, : len(drafts)].tolist() == drafts
        torch.testing.assert_close(scores, logits[0, len(drafts)].log_softmax(0), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "count"), [("qwen3.5", 1), ("mimo-v2", 3)])
def test_batches_chunks_and_a_second_turn_equal_a_fresh_request(built, name, count, monkeypatch):
    bundle, drafter = built(name, count)
    target, shape = drafter.target, shapes.sparse(4, 7)

    def follow_up(done):
        prompt = [*done.request.prompt_ids, *done.output_ids[:4], *PROMPT[:3]]
        return None if done.request.turn else Request(done.request.prompt_id, prompt, 8, 1, ignore_eos=True)

    prompts = [PROMPTS[n][-7 - n :] for n in range(3)]
    greedy = decode(target, drafter, shape, prompts, 6, batch_size=2)
    assert outputs(greedy) == [plain(bundle.path, prompt, 6) for prompt in prompts]
    with monkeypatch.context() as patched:
        patched.setattr("harness.engine.round.PREFILL_CHUNK", {target.device.type: 2})
        engine = Engine(target, drafter, shape, HOT, batch_size=2, max_length=32)
        requests = [Request(str(n), prompt, 8, ignore_eos=True) for n, prompt in enumerate(prompts)]
        second = [done for done in engine.generate(requests, follow_up) if done.request.turn]
    fresh = list(Engine(target, drafter, shape, HOT, max_length=32).generate(c.request for c in second))
    assert (outputs(second), traces(second)) == (outputs(fresh), traces(fresh))
    assert any(each.accepted for done in second for each in done.rounds)


@pytest.mark.parametrize(("name", "count"), [("qwen3.5", 1), slow("deepseek-v3", 2), slow("qwen3-next", 1)])
def test_a_round_is_captured_whole(built, name, count, monkeypatch):
    if not ON_GPU:  # What native kernels and NumPy do would escape the trace.
        monkeypatch.setattr("harness.engine.linear.pack", lambda *_: None)
        monkeypatch.setattr("spec_kernels.host.readable", lambda tensor: False)
    target = load_model(built(name, count)[0].path, "float32", backend="auto" if ON_GPU else "torch")
    drafter, requests = Mtp(target), [Request("0", PROMPT, 8, ignore_eos=True)]
    eager = list(
        Engine(target, drafter, shapes.chain(3), HOT, max_length=20, graphs=False).generate(requests)
    )
    engine = Engine(target, drafter, shapes.chain(3), HOT, max_length=20, graphs=ON_GPU or record)
    graphed = list(engine.generate(requests))
    assert (engine.graphs, outputs(graphed), traces(graphed)) == ("round", outputs(eager), traces(eager))


def first_scores(drafter):
    return torch.stack([node[-1] for node in scored_nodes(drafter, shapes.chain(3), 2, Sampling())[1]])


def test_fewer_layers_can_be_asked_for(built):
    target = built("mimo-v2", 3)[1].target
    only_first = copy.copy(built("mimo-v2", 3)[0])
    only_first.layers = only_first.layers[:1]
    for ids, drafts, scores in scored_nodes(Mtp(target, layers=1), shapes.chain(3), 2)[1]:
        torch.testing.assert_close(scores, only_first.scores(ids, drafts), atol=2e-4, rtol=1e-4)
    with pytest.raises(IncompatibleError, match="has 3 MTP layers"):
        Mtp(target, layers=4)


def test_a_vision_language_checkpoint_gives_its_layer(built, tmp_path):
    """As Qwen3.5 is published: a nested config, and the language model under a prefix."""
    bundle, drafter = built("qwen3.5")
    folder = shutil.copytree(bundle.path, tmp_path / "whole")
    text = json.loads((folder / "config.json").read_text())
    whole = {"model_type": "qwen3_5", "text_config": text, "vision_config": {"depth": 1}}
    (folder / "config.json").write_text(json.dumps(whole))

    def nest(name):
        name = name.replace("language_model.", "")
        return name.replace("model.", "model.language_model.", name.startswith("model."))

    edit_tensors(folder, lambda ts: {nest(n): t for n, t in ts.items()} | {"model.visual.x": torch.ones(1)})
    torch.testing.assert_close(first_scores(Mtp(load_model(str(folder), "float32"))), first_scores(drafter))


def test_a_layer_in_16_bits_is_widened_without_further_rounding(built, tmp_path):
    found = []
    for dtype in (torch.bfloat16, torch.float32):
        folder = shutil.copytree(built("qwen3.5")[0].path, tmp_path / str(dtype))
        edit_tensors(folder, lambda ts, dtype=dtype: {n: t.bfloat16().to(dtype) for n, t in ts.items()})
        found.append(first_scores(Mtp(load_model(str(folder), "float32"))))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)


def test_a_quantised_target_shares_its_head_with_the_unquantised_layer(target):
    drafter = Mtp(load_model(target.path, "float32", quantize="int8"), str(CONFORMANCE / "mtp"))
    assert ["model.quantize is not applied" in note for note in drafter.notes] == [True]
    ours, exact = first_scores(drafter), first_scores(Mtp(target, str(CONFORMANCE / "mtp")))
    assert 0 < (ours.exp() - exact.exp()).abs().max() < 0.05


def test_a_copy_without_the_layer_says_so_and_takes_the_originals(built, tmp_path):
    bundle, drafter = built("mimo-7b")
    folder = shutil.copytree(bundle.path, tmp_path / "resaved")
    edit_tensors(folder, lambda tensors: tensors | dict.fromkeys(bundle.tensors))
    target = load_model(str(folder), "float32")
    with pytest.raises(IncompatibleError, match=r"has no MTP layer.*strategy\.path"):
        Mtp(target)
    torch.testing.assert_close(first_scores(Mtp(target, bundle.path)), first_scores(drafter))
    save_file(bundle.tensors, folder / "model_mtp.safetensors")  # as quantising tools leave it
    torch.testing.assert_close(first_scores(Mtp(target)), first_scores(drafter))


def test_speculators_export_is_read_apart_from_its_target(built, tmp_path):
    bundle, drafter = built("speculators")
    layer = drafter.target.config.to_dict()
    config = {"speculators_model_type": "mtp", "transformer_layer_config": layer}
    (tmp_path / "config.json").write_text(json.dumps(config))
    copies = {f"{name}.weight": torch.ones(260, 32) for name in ("embed_tokens", "lm_head")}
    save_file(bundle.tensors | copies, tmp_path / "model.safetensors")
    apart = Mtp(drafter.target, str(tmp_path))
    torch.testing.assert_close(first_scores(apart), first_scores(drafter))
    assert apart.notes == drafter.notes


def test_a_layer_for_another_target_is_refused(built, target):
    with pytest.raises(IncompatibleError, match="MTP layer of a qwen2"):
        Mtp(target, built("mimo-7b")[0].path)


P = "model.layers.8."


def changed(folder, config=(), change=lambda tensors: {}):
    """The conformance layer, which is stored apart from its target."""
    shutil.copytree(CONFORMANCE / "mtp", folder, dirs_exist_ok=True)
    edit_config(folder, **dict(config))
    edit_tensors(folder, lambda tensors: tensors | change(tensors))
    return str(folder)


def test_fp8_blocks_are_scaled_and_copies_ignored(target, tmp_path):
    name, scales = f"{P}mlp.up_proj.weight", torch.arange(1.0, 7.0).view(3, 2)
    spread = torch.kron(scales, torch.ones(48, 32))[:128]

    def small(tensors):
        return (tensors[name] / spread).to(torch.float8_e4m3fn)

    copies = {f"{P}{part}.weight": torch.ones(260, 64) for part in ("embed_tokens", "shared_head.head")}
    config = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [48, 32]}}
    fp8 = changed(tmp_path / "a", config, lambda t: {name: small(t), f"{name}_scale_inv": scales} | copies)
    wide = changed(tmp_path / "b", {}, lambda t: {name: small(t).float() * spread})
    drafter = Mtp(target, fp8)
    torch.testing.assert_close(first_scores(drafter), first_scores(Mtp(target, wide)))
    assert ["FP8" in note for note in drafter.notes] == [True]


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, {f"{P}self_attn.gate.weight": torch.ones(4)}, "self_attn.gate.weight is unknown"),
        ({}, {f"{P}mlp.up_proj.weight": None}, "mlp.up_proj.weight is missing"),
        ({}, {f"{P}hnorm.weight": None}, "state_norm.weight is missing"),
        ({}, {f"{P}shared_head.norm.weight": None}, "norm.weight is missing"),
        ({}, {f"{P}mlp.up_proj.weight": torch.ones(9, 64)}, r"is \[9, 64\], not \[128, 64\]"),
        ({}, {f"{P}enorm.weight": torch.ones(64) / 0}, "non-finite"),
        ({}, {f"{P}eh_proj.weight": torch.ones(64, 128, dtype=torch.int8)}, "is quantised"),
        ({}, {"extra.weight": torch.ones(1)}, "belong to no MTP layer"),
        ({"mtp_use_dedicated_embeddings": True}, {}, "doesn't implement"),
        ({"hidden_size": 128}, {}, "another target"),
        ({"num_hidden_layers": 61}, {}, "another target"),
        ({"rms_norm_eps": "small"}, {}, "malformed"),
    ],
)
def test_a_layer_is_read_whole_or_refused(target, tmp_path, config, tensors, message):
    with pytest.raises(UserError, match=message):
        Mtp(target, changed(tmp_path, config, lambda _: tensors))


@pytest.mark.parametrize("key", ["mtp_novelty", "num_nextn_predict_layers"])
def test_a_key_that_is_not_followed_is_named(target, tmp_path, key):
    assert [key in note for note in Mtp(target, changed(tmp_path, {key: 3})).notes] == [True]


@pytest.mark.parametrize(
    "names",
    [
        ["mtp.layers.0.eh_proj.weight", "mtp.layers.0.mixer.q_proj.weight"],  # Nemotron's
        ["model.mtp_linear_proj.0.weight"],  # ERNIE's
    ],
)
def test_another_familys_layout_is_named(target, tmp_path, names):
    shutil.copytree(target.path, tmp_path, dirs_exist_ok=True)
    edit_tensors(tmp_path, lambda tensors: tensors | {name: torch.ones(2) for name in names})
    with pytest.raises(IncompatibleError, match="layout that specsweep doesn't implement"):
        Mtp(target, str(tmp_path))
