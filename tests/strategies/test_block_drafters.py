"""DFlash, DFlash 2 and DSpark against upstream's rounds, their equations, and transformers' own backbone."""

import heapq
import json
import math
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from transformers import MuseGlimmerAssistantConfig, MuseGlimmerAssistantModel, cache_utils

from harness.engine import FINAL, Drafter, Engine, Ranking, Tree, load_model, shapes
from harness.errors import IncompatibleError, UserError
from strategies.dflash import DFlash, DSpark
from tests.hybrids import hybrid_model
from tests.strategies.block_reference import THETA, Equations, random_drafter, write
from tests.strategies.test_conformance import spy, token_paths
from tests.tiny import CONFORMANCE, EXPECTED, PROMPTS, TARGET, decode, random_model, reference

UPSTREAM = json.loads((CONFORMANCE / "expected_block.json").read_text())
METHODS = {
    "dflash_chain7": shapes.chain(7),
    "dflash_chain4": shapes.chain(4),
    "dflash_tree15": shapes.dynamic(7, 15),
    "dflash_tree31": shapes.dynamic(7, 31),
    "dflash2_chain7": shapes.chain(7),
    "dspark_chain7": shapes.chain(7),
    "dspark_confident7": shapes.adaptive(7, 0.5),
}
HEAD_KEYS = ("markov_rank", "markov_head_type", "enable_confidence_head", "confidence_head_with_markov")


def files(name):
    folder = CONFORMANCE / name
    return json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")


def kind_of(name):
    return DSpark if name.startswith("dspark") else DFlash


def upstream(target, method):
    return kind_of(method)(target, str(CONFORMANCE / UPSTREAM["methods"][method]["drafter"]))


def assert_rounds(target, drafter, method, prompts=6, batch_size=4):
    done = decode(target, drafter, METHODS[method], PROMPTS[:prompts], 72, batch_size=batch_size)
    for completion, prompt, plain in zip(done, UPSTREAM["prompts"], EXPECTED["prompts"], strict=False):
        rounds = completion.rounds[: len(prompt["accepted"][method])]
        assert completion.output_ids[:64] == plain["greedy_ids"]
        assert [record.accepted for record in rounds] == prompt["accepted"][method]
        if method in prompt["proposed"]:
            assert [record.drafted for record in rounds] == prompt["proposed"][method]


@pytest.mark.parametrize("method", METHODS)
def test_rounds_equal_upstreams(target, method):
    drafter = upstream(target, method)
    assert (drafter.notes, list(drafter.taps)) == ([], UPSTREAM["tap_boundaries"])
    assert_rounds(target, drafter, method)


@pytest.mark.parametrize("method", METHODS)
def test_the_first_round_equals_upstreams(target, method, monkeypatch):
    drafter, first = upstream(target, method), UPSTREAM["first_round"]
    drafts, rankings = spy(monkeypatch, drafter, "propose"), spy(monkeypatch, drafter, "rank")
    confidence = first["confidence"].get(method)
    shape = shapes.adaptive(7, 1e-9) if confidence else METHODS[method]
    decode(target, drafter, shape, PROMPTS[:1], tokens=2, graphs=False)
    if confidence:
        assert [float(each.confidence) for each in rankings] == pytest.approx(confidence, abs=1e-4)
        return
    found = token_paths(drafts[0].tokens[0].tolist(), drafts[0].parents[0].tolist())
    assert found == token_paths(**first["trees"][method])
    if method in ("dflash_chain7", "dspark_chain7"):
        for (scores, _), expected in zip(rankings, first["top5"][method], strict=True):
            assert scores[0, 0, expected["token_ids"]].tolist() == pytest.approx(
                expected["logprobs"], abs=1e-4
            )


@pytest.mark.slow
@pytest.mark.parametrize("method", ["dflash_tree15", "dflash2_chain7"])
def test_the_triton_kernels_let_rows_see_later_rows(method, monkeypatch):
    pytest.importorskip("triton")
    target = load_model(TARGET, "float32", backend="triton")
    drafter = upstream(target, method)
    drafts, first = spy(monkeypatch, drafter, "propose"), UPSTREAM["first_round"]["trees"][method]
    decode(target, drafter, METHODS[method], PROMPTS[:1], tokens=2, graphs=False)
    assert token_paths(drafts[0].tokens[0].tolist(), drafts[0].parents[0].tolist()) == token_paths(**first)
    assert {"tree_attention", "rope_store"} <= target.backend.ran


def in_layout(name, layout):
    """A conformance drafter as another trainer would have saved it."""
    config, tensors = files(name)
    config |= config.pop("dflash_config", {})
    own = (*HEAD_KEYS, "block_size", "mask_token_id", "target_layer_ids", "num_anchors")
    own = {key: config.pop(key) for key in list(config) if key in own or key.startswith(("conv", "selector"))}
    weights = load_file(CONFORMANCE / "target/model.safetensors")
    copies = {"embed_tokens.weight": weights["model.embed_tokens.weight"]}
    copies["lm_head.weight"] = weights["lm_head.weight"]
    if layout == "specforge":
        nested = own | {"projector_type": "dspark"}
        tensors = {
            f"logit_head.{k}" if "_head." in k and k not in copies else k: v for k, v in tensors.items()
        }
        return config | {"architectures": ["DSparkDraftModel"], "dflash_config": nested}, tensors
    if layout == "muse":
        names = {"fc.weight": "encoder.fc.weight", "hidden_norm.weight": "encoder.output_norm_enc.weight"}
        kind = {"architectures": ["MuseGlimmerAssistantModel"], "model_type": "muse_glimmer_assistant"}
        return config | own | kind, {names.get(k, k): v for k, v in tensors.items()}
    if layout == "deepspec":
        kind = {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0, "sample_from_anchor": False}
        return config | own | kind, tensors | copies
    del config["architectures"], config["num_target_layers"]
    own["aux_hidden_state_layer_ids"] = [index + 1 for index in own.pop("target_layer_ids")]
    own |= {"speculators_model_type": name, "transformer_layer_config": config, "draft_vocab_size": 260}
    tensors, order = tensors | copies, torch.arange(260).flip(0)
    for key in {"lm_head.weight", "markov_head.markov_w2.weight"} & tensors.keys():
        tensors[key] = tensors[key][order]
    vocabulary = {"d2t": order - torch.arange(260), "t2d": torch.ones(260, dtype=torch.bool)}
    return own | ({"sample_from_anchor": True} if name == "dspark" else {}), tensors | vocabulary


@pytest.mark.parametrize(
    ("method", "layout"),
    [
        ("dflash_tree15", "speculators"),
        ("dflash2_chain7", "speculators"),
        ("dspark_confident7", "speculators"),
        ("dspark_confident7", "specforge"),
        ("dflash_chain7", "deepspec"),
        ("dflash_chain7", "muse"),
    ],
)
def test_every_layout_gives_the_same_rounds(target, tmp_path, method, layout):
    drafter = kind_of(method)(target, write(tmp_path, *in_layout(method.split("_")[0], layout)))
    assert drafter.notes == []
    assert_rounds(target, drafter, method, prompts=2)


def windowed(causal, windows):
    return lambda layer, p, t: abs(p - t) < windows[layer] and not (causal[layer] and t > p)


SLIDING = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 3}
GEMMA = {
    "architectures": ["Gemma4DSparkModel"],
    "head_dim": 4,  # of the sliding layers, which a drafter has none of
    "attention_k_eq_v": True,
    "final_logit_softcapping": 2.0,
    "rope_parameters": {
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.5, "rope_theta": THETA},
        "sliding_attention": {"rope_type": "default", "rope_theta": 7.0},
    },
}
SCALED = {"input_embedding_scale": 3.0, "output_multiplier": 0.5, "final_logit_softcapping": 2.0}
FAR = math.inf
VARIANTS = {
    # The drafter's parts, its config, and what the equations make of that.
    "bias": (["bias"], {}, {}),
    "scales": (["vanilla", "alone"], SCALED, {"embedding": 3.0, "output": 0.5, "cap": 2.0, "anchor": True}),
    "window": (["dflash2"], SLIDING, {"sees": windowed((1, 0), (3, FAR))}),
    "two-sided": ([], SLIDING | {"is_causal": False}, {"sees": windowed((0, 0), (3, FAR))}),
    "causal": ([], SLIDING | {"is_causal": True}, {"sees": windowed((1, 1), (3, FAR))}),
    "non-causal": ([], SLIDING | {"sliding_window_non_causal": True}, {"sees": windowed((0, 0), (3, FAR))}),
    "swa": (
        [],
        {"use_swa": True, "swa_window_size": 2, "sliding_window": 9},
        {"sees": windowed((0, 0), (2, 2))},
    ),
    "vllm-causal": ([], {"causal": True}, {"sees": windowed((1, 1), (FAR, FAR))}),
    "gated": (["gated"], {"sample_from_anchor": False}, {}),
    "rnn": (["rnn", "stored", "reduced"], {}, {"anchor": True}),
    "reduced": (["dflash2", "stored", "reduced"], {}, {}),
    "deepspec": (["stored"], {"architectures": ["Qwen3DSparkModel"], "markov_rank": 0}, {"anchor": True}),
    "gemma": (
        ["gemma", "shared", "vanilla", "stored"],
        GEMMA,
        {"embedding": 8.0, "cap": 2.0, "anchor": True, "turned": 2},
    ),
    "full-block": ([], {}, {"rows": 6}),
}


def assert_equations(target, drafter, tensors, table, head, ids, meaning):
    """Every node that a tree expands, in the second round, so that a commit has replaced a block."""
    equations = Equations(tensors, **{key: meaning[key] for key in meaning.keys() & {"sees", "turned"}})
    asked, rank = [], drafter.rank

    def recording(frontier):
        asked.append((frontier, rank(replace(frontier, rated=True))))
        return asked[-1][1]

    drafter.rank = recording
    [done] = decode(target, drafter, shapes.kary(3, 2), [PROMPTS[0][:7]], tokens=6, graphs=False)
    *context, root = [*PROMPTS[0][:7], *done.output_ids[: 1 + done.rounds[0].emitted]]
    with torch.no_grad():
        hidden = reference(target.path)(torch.tensor([context]), output_hidden_states=True).hidden_states
    features = torch.cat([hidden[tap][0] for tap in drafter.taps], -1)
    idle = int(not meaning.get("anchor"))
    z = table[[root] + [1] * (meaning.get("rows", 3 + idle) - 1)] * meaning.get("embedding", 1)
    states = equations.states(features, z)[idle:]
    logits = states @ head.T * meaning.get("output", 1)
    logits = meaning["cap"] * (logits / meaning["cap"]).tanh() if "cap" in meaning else logits
    paths = [[]]
    assert len(asked) >= 6
    for frontier, ranking in asked[3:6]:
        nodes = zip(frontier.parents[0].tolist(), frontier.tokens[0].tolist(), strict=True)
        paths = [[*paths[parent], token] for parent, token in nodes]
        scores = ranking.scores[0].expand(len(paths), -1)
        tokens = (ids if ranking.tokens is None else ranking.tokens).flatten().tolist()
        for node, path in enumerate(paths):
            expected, confidence = equations.step(states, logits, path, ids)
            assert scores[node].tolist() == pytest.approx([expected[token] for token in tokens], abs=2e-3)
            assert confidence is None or float(ranking.confidence[0, node]) == pytest.approx(
                confidence, abs=1e-3
            )


@pytest.mark.parametrize("variant", VARIANTS)
def test_scores_follow_the_equations(target, tmp_path, variant):
    parts, keys, meaning = VARIANTS[variant]
    ids = torch.arange(0, 260, 4 if "reduced" in parts else 1)
    config, tensors = random_drafter(64, 260, [5, 0, 2], *parts, outputs=len(ids))
    path = write(tmp_path, config | keys, tensors | {"d2t": ids - torch.arange(len(ids))})
    kind = DSpark if "markov_rank" in config["dflash_config"] else DFlash
    drafter, plain = kind(target, path, full_block="rows" in meaning), reference(TARGET)
    assert (drafter.taps, drafter.notes) == ((5, 0, 2), [])
    assert drafter.max_depth == (6 if meaning.get("anchor") else 5)
    assert drafter.sees_depth == (variant not in ("causal", "vllm-causal", "full-block"))
    table = tensors.get("embed_tokens.weight", plain.get_input_embeddings().weight.detach())
    head = tensors.get("lm_head.weight", plain.lm_head.weight.detach())
    assert_equations(target, drafter, tensors, table, head, ids, meaning)


def test_an_embedding_keeps_its_targets_scale_and_skips_its_norm(tmp_path):
    path = random_model(tmp_path / "gemma", "gemma3_text")
    target, table = load_model(path, "float32"), reference(path).lm_head.weight.detach()
    tokens, (config, tensors) = torch.arange(5, device=target.device), random_drafter(32, 260, [1])

    def embedded(keys=None, more=None):
        drafter = DFlash(target, write(tmp_path / "drafter", config | (keys or {}), tensors | (more or {})))
        return drafter.checkpoint.embed(tokens).detach().cpu()

    for found in (
        embedded(),
        embedded(more={"embed_tokens.weight": table}),
        embedded({"input_embedding_scale": 5.657}),
    ):
        torch.testing.assert_close(found, table[:5] * 32**0.5)
    torch.testing.assert_close(embedded({"input_embedding_scale": 2}), table[:5] * 2 * 32**0.5)
    normed = torch.nn.Embedding.from_pretrained(table.to(target.device))
    normed.embed_norm = torch.nn.RMSNorm(32)
    normed.register_forward_hook(lambda module, _, output: module.embed_norm(output))
    target.module.set_input_embeddings(normed)
    torch.testing.assert_close(embedded(), table[:5])


def test_a_hybrid_target_is_tapped_as_transformers_runs_it(tmp_path):
    path = hybrid_model(tmp_path / "target")
    target, peer = load_model(path, "float32"), reference(path)
    config, tensors = random_drafter(target.hidden_size, target.vocab_size, [1, 2])
    drafter, ids = (
        DFlash(target, write(tmp_path / "drafter", config, tensors)),
        torch.arange(target.vocab_size),
    )
    table, head = (part.weight.detach() for part in (peer.get_input_embeddings(), peer.lm_head))
    assert_equations(target, drafter, tensors, table, head, ids, {})


def test_a_drafter_that_transformers_saved_gives_its_logits(target, tmp_path, monkeypatch):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
    sizes |= {"num_key_value_heads": 2, "head_dim": 8, "block_size": 4, "mask_token_id": 1}
    config = MuseGlimmerAssistantConfig(
        **sizes, target_layer_ids=[3, 1], pad_token_id=0, initializer_range=0.2, sliding_window=6
    )
    peer, plain = MuseGlimmerAssistantModel(config).eval(), reference(TARGET)
    peer.save_pretrained(tmp_path)
    drafter = DFlash(target, str(tmp_path))
    rankings = spy(monkeypatch, drafter, "rank")
    [done] = decode(target, drafter, shapes.chain(3), PROMPTS[:1], tokens=2, graphs=False)
    with torch.no_grad():
        states = plain(torch.tensor(PROMPTS[:1]), output_hidden_states=True).hidden_states
        block = plain.get_input_embeddings()(torch.tensor([[done.output_ids[0], 1, 1, 1]]))
        cache = cache_utils.DFlashCache(config=config)  # Only a cache tells its mask where the block stands.
        cache.set_previous_accepted_tokens(len(PROMPTS[0]))
        rows = peer(
            block, torch.cat([states[4], states[2]], -1), cache=cache, use_cache=True
        ).last_hidden_state
        expected = plain.lm_head(rows[:, 1:]).log_softmax(-1)
    torch.testing.assert_close(torch.cat([r.scores for r in rankings], 1).cpu(), expected, atol=2e-3, rtol=0)


class Table(Drafter):
    independent = True

    def rank(self, frontier):
        return Ranking(self.scores[:, frontier.depth, None], torch.arange(self.scores.shape[2]) + 10)


@pytest.mark.parametrize(
    ("depth", "nodes", "candidates"), [(5, 200, 40), (3, 1, 9), (2, 20, 3), (15, 64, 99)]
)
def test_a_dynamic_tree_is_the_best_paths_whatever_its_width(target, depth, nodes, candidates):
    drafter, zeros = Table(target), torch.zeros(3, dtype=torch.long)
    logits = torch.randn(3, depth, candidates, generator=torch.Generator().manual_seed(0))
    drafter.scores = (logits * torch.tensor([1, 3, 9])[:, None, None]).log_softmax(-1)
    shape = Engine(target, drafter, shapes.dynamic(depth, nodes, 2), max_length=8, graphs=False).shape
    draft = drafter.propose(Tree(shape, torch.arange(3), zeros, zeros, zeros, 0, 260, None))
    for scores, tokens, parents in zip(drafter.scores.tolist(), draft.tokens, draft.parents, strict=True):
        heap, best = [(0.0, (0,))], []
        while heap and len(best) <= nodes:
            cost, path = heapq.heappop(heap)
            best.append(path)
            for token, score in enumerate(scores[len(path) - 1] if len(path) <= depth else (), 10):
                heapq.heappush(heap, (cost - score, (*path, token)))
        assert [p for p in token_paths(tokens.tolist(), parents.tolist()) if p[-1] >= 0] == sorted(best)


def test_a_small_ddtree_runs_the_whole_block(target, monkeypatch):
    drafter = upstream(target, "dflash_tree15")
    rankings = spy(monkeypatch, drafter, "rank")
    decode(target, drafter, shapes.dynamic(7, 2), PROMPTS[:1], tokens=2, graphs=False)
    for (scores, _), top in zip(rankings, UPSTREAM["first_round"]["top5"]["dflash_chain7"][:2], strict=True):
        assert scores[0, 0, top["token_ids"]].tolist() == pytest.approx(top["logprobs"], abs=1e-4)


def altered(tmp_path, name, keys=None, tensors=None, nested=None):
    """A key or a tensor of None is left out."""
    config, stored = files(name)
    config |= (keys or {}) | ({"dflash_config": config["dflash_config"] | nested} if nested else {})
    return write(tmp_path, config, {k: v for k, v in (stored | (tensors or {})).items() if v is not None})


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("dflash", {"nested": {"attention_sink_bias": True}}, "attention_sink_bias"),
        ("dflash", {"nested": {"attention_value_scale": 0.6}}, "attention_value_scale"),
        ("dflash", {"nested": {"projector_type": "domino"}}, "domino"),
        ("dflash", {"nested": {"attention_scale": 0.5}}, "attention_scale"),
        ("dflash", {"keys": {"hidden_activation": "gelu"}}, "hidden_activation"),
        ("dflash", {"keys": {"per_layer_config": {"0": {"sliding_window": 3}}}}, "per_layer_config"),
        ("dflash", {"keys": {"is_neox_style": False}}, "is_neox_style"),
        ("dflash", {"keys": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ("dflash", {"keys": {"rope_scaling": {"rope_type": "spiral"}}}, "spiral"),
        ("dflash", {"keys": {"architectures": ["JetSpecDraftModel"]}}, "JetSpecDraftModel"),
        ("dflash", {"keys": {"architectures": ["PEagleDraftModel"]}}, "P-EAGLE"),
        ("dflash", {"keys": {"layer_types": ["linear_attention"] * 2}}, "linear_attention"),
        ("dflash", {"keys": {"layer_types": ["sliding_attention"] * 2}}, "sliding_window is None"),
        ("dflash", {"keys": {"block_size": 1}}, "block_size=1"),
        ("dflash", {"keys": {"is_causal": "false"}}, "is_causal"),
        ("dflash", {"keys": {"num_hidden_layers": 10**9}}, "num_hidden_layers"),
        ("dflash", {"keys": {"num_key_value_heads": 0}}, "num_key_value_heads"),
        ("dflash", {"keys": {"output_multiplier": "half"}}, "output_multiplier"),
        ("dflash", {"keys": {"attention_bias": True}}, "k_proj.bias is missing"),
        ("dflash", {"keys": {"draft_vocab_size": 99}}, "no d2t"),
        ("dflash", {"nested": {"mask_token_id": None}}, "mask_token_id"),
        ("dflash", {"nested": {"target_layer_ids": "0,4,6"}}, "not a list of layers"),
        ("dflash", {"tensors": {"layers.0.self_attn.qkv_proj.weight": torch.ones(1)}}, "Laguna"),
        ("dflash", {"tensors": {"mask_embedding": torch.ones(64)}}, "mask_embedding is unknown"),
        ("dflash", {"tensors": {"norm.weight": torch.ones(64) / 0}}, "non-finite"),
        ("dflash", {"tensors": {"fc.weight": None}}, "fc.weight is missing"),
        ("dflash2", {"tensors": {"layers.1.mlp_conv.base_kernel": None}}, "base_kernel is missing"),
        ("dflash2", {"nested": {"conv_group_size": 8}}, "kernel_projection.weight is"),
        ("dspark", {"keys": {"markov_head_type": "gated"}}, "gate_proj.bias is missing"),
        ("dspark", {"keys": {"markov_head_type": "lstm"}}, "markov_head_type=lstm"),
        ("dspark", {"keys": {"markov_rank": 0}}, "markov_w1.weight is unknown"),
        ("dspark", {"keys": {"markov_rank": -1}}, "markov_rank"),
        ("dspark", {"tensors": {"confidence_head.proj.bias": None}}, "proj.bias is missing"),
    ],
)
def test_what_is_not_implemented_or_is_damaged_is_refused_without_a_target(tmp_path, name, change, message):
    with pytest.raises(UserError, match=message):
        kind_of(name).check_checkpoint(altered(tmp_path, name, **change))


def test_a_separate_mask_embedding_is_refused(tmp_path):
    torch.save(torch.ones(64), tmp_path / "mask_embedding.pt")
    with pytest.raises(UserError, match="separate mask embedding"):
        DFlash.check_checkpoint(altered(tmp_path, "dflash"))


@pytest.mark.parametrize(("kind", "name"), [(DFlash, "dspark"), (DSpark, "dflash"), (DSpark, "eagle3")])
def test_another_strategys_checkpoint_is_named(kind, name):
    with pytest.raises(UserError, match=f"Use strategy={name}"):
        kind.check_checkpoint(str(CONFORMANCE / name))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"keys": {"num_target_layers": 36}}, "number of layers"),
        ({"keys": {"vocab_size": 999}}, "vocabulary size"),
        ({"nested": {"mask_token_id": 260}}, "mask_token_id"),
        ({"nested": {"target_layer_ids": [0, 4, 8]}}, "run from 0 to 8"),
        ({"nested": {"target_layer_ids": [0, 4]}}, "reads 3 states"),
        ({"nested": {"target_layer_ids": [0, 4, 7]}}, r"taps=\[1,5,8\] for the first, or \[1,5,-1\]"),
    ],
)
def test_a_drafter_that_does_not_fit_the_target_is_refused(target, tmp_path, change, message):
    with pytest.raises(IncompatibleError, match=message):
        DFlash(target, altered(tmp_path, "dflash", **change))


def test_defaults_overrides_and_notes(target, tmp_path):
    config, tensors = random_drafter(64, 260, [1, 2])
    config["dflash_config"] = {"mask_token_id": 1, "block_size": 4}
    path = write(tmp_path, config | {"novel": 1}, tensors)
    drafter = DFlash(target, path)
    assert (drafter.taps, drafter.max_depth) == ((2, 6), 3)
    assert "novel" in drafter.notes[0]
    drafter = DFlash(target, path, taps=[8, FINAL], sample_from_anchor=True)
    assert (drafter.taps, drafter.max_depth) == ((8, FINAL), 4)
    config, tensors = in_layout("dspark", "speculators")
    del config["sample_from_anchor"]
    drafter = DSpark(target, write(tmp_path, config, tensors))
    assert drafter.max_depth == 6
    assert "sample_from_anchor" in drafter.notes[0]
