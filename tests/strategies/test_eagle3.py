"""Every flag and layout of an EAGLE-3 checkpoint is honoured or refused."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F

from harness.engine import FINAL, shapes
from harness.errors import IncompatibleError, UserError
from harness.experiment.provenance import weights_revision
from strategies.eagle3 import Eagle3
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode, reference, traces

CONFIG = json.loads((CONFORMANCE / "eagle3/config.json").read_text())
TENSORS = load_file(CONFORMANCE / "eagle3/model.safetensors")
TAPS = "eagle_aux_hidden_state_layer_ids"
P = "midlayer."


def noise(*shape, around=0.0):
    return around + 0.2 * torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape)))


def write(folder, config=(), tensors=(), file="model.safetensors"):
    """The conformance drafter with changes. A tensor of None is left out."""
    config = CONFIG | dict(config)
    tensors = {name: t.clone() for name, t in (TENSORS | dict(tensors)).items() if t is not None}
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file.endswith("safetensors") else torch.save)(tensors, folder / file)
    return str(folder), config, tensors


def by_hand(config, w, ids, taps, steps):
    """The log-probabilities of a chain, from the published equations and with no cache."""
    config = config | config.get("eagle_config", {})
    target = reference(TARGET)
    hidden = target(torch.tensor([ids[:-1]]), output_hidden_states=True).hidden_states
    size = config.get("head_dim", 16)

    def norm(name, x):
        return x * (x.square().mean(-1, keepdim=True) + 1e-5).rsqrt() * w[f"{name}.weight"]

    def linear(name, x):
        return F.linear(x, w[f"{name}.weight"], w.get(f"{name}.bias"))

    def block(p, x, residual):
        q, k, v = (linear(f"{p}self_attn.{n}_proj", x).view(len(x), -1, size).transpose(0, 1) for n in "qkv")
        if f"{p}self_attn.q_norm.weight" in w:
            q, k = norm(f"{p}self_attn.q_norm", q), norm(f"{p}self_attn.k_norm", k)
        at = torch.arange(len(x))
        frequencies = config["rope_theta"] ** (-torch.arange(0, size, 2) / size)
        turn = torch.polar(
            torch.ones(()), at[:, None] * frequencies / config.get("rope_scaling", {}).get("factor", 1)
        )
        q, k = (torch.view_as_real(torch.complex(*t.chunk(2, -1)) * turn).flatten(-2) for t in (q, k))
        back = at[:, None] - at
        scores = q @ k.repeat_interleave(2, 0).mT / size**0.5
        scores = scores.masked_fill((back < 0) | (back >= config.get("sliding_window", 999)), -torch.inf)
        r = residual + linear(
            f"{p}self_attn.o_proj",
            (scores.softmax(-1) @ v.repeat_interleave(2, 0)).transpose(0, 1).flatten(1),
        )
        u = norm(f"{p}post_attention_layernorm", r)
        return r + linear(
            f"{p}mlp.down_proj", F.silu(linear(f"{p}mlp.gate_proj", u)) * linear(f"{p}mlp.up_proj", u)
        )

    parts = [
        norm(f"fc_norm.{i}", hidden[t][0]) if config.get("fc_norm") else hidden[t][0]
        for i, t in enumerate(taps)
    ]
    h = torch.cat(parts, -1)
    h = norm("input_norm", h) if config.get("norm_before_fc") else h
    h = linear("fc", h) if "fc.weight" in w else h
    ids, found = list(ids), []
    vocabulary = torch.arange(56) + w["d2t"] if "d2t" in w else torch.arange(260)
    for _ in range(steps):
        embedded = w.get("embed_tokens.weight", target.model.embed_tokens.weight)[ids[1:]]
        normed = norm(f"{P}hidden_norm", h)
        x = torch.cat([norm(f"{P}input_layernorm", embedded), normed], -1)
        y = block(P, x, normed if config.get("norm_before_residual") else h)
        if config["num_hidden_layers"] == 2:
            y = block("layers.1.", norm("layers.1.input_layernorm", y), y)
        found.append(
            (w.get("lm_head.weight", target.lm_head.weight[vocabulary]) @ norm("norm", y)[-1]).log_softmax(0)
        )
        ids.append(int(vocabulary[found[-1].argmax()]))
        post = config.get("norm_output") or config.get("return_hidden_post_norm")
        h = torch.cat([h, (norm("norm", y) if post else y)[-1:]])
    return torch.stack(found).detach()


ATTENTION = {"q": 64, "k": 32, "v": 32, "o": 64}
SECOND_LAYER = {
    name.replace(P, "layers.1."): t[:, :64]
    if name.endswith(("q_proj.weight", "k_proj.weight", "v_proj.weight"))
    else t
    for name, t in TENSORS.items()
    if name.startswith(P) and "hidden_norm" not in name
}
NARROW = {name: t[tuple(slice({64: 32, 128: 64}.get(n, n)) for n in t.shape)] for name, t in TENSORS.items()}
NARROW |= {f"{P}self_attn.q_proj.weight": noise(64, 64), f"{P}self_attn.o_proj.weight": noise(32, 64)}
QK_NORMS = {f"{P}self_attn.{n}_norm.weight": noise(16, around=1) for n in "qk"}
VARIANTS = {
    "plain": ({}, {}),
    "norm_before_residual": ({"norm_before_residual": True}, {}),
    "norm_output": ({"norm_output": True}, {}),
    "post_norm": ({"eagle_config": {"return_hidden_post_norm": True}}, {}),
    "norm_before_fc": (
        {"eagle_config": {"norm_before_fc": True}},
        {"input_norm.weight": noise(192, around=1)},
    ),
    "fc_norm": ({"fc_norm": True}, {f"fc_norm.{i}.weight": noise(64, around=1 + i) for i in range(3)}),
    "attention_bias": (
        {"attention_bias": True},
        {f"{P}self_attn.{n}_proj.bias": noise(s) for n, s in ATTENTION.items()},
    ),
    "mlp_bias": (
        {"mlp_bias": True},
        {f"{P}mlp.{n}_proj.bias": noise(s) for n, s in {"gate": 160, "up": 160, "down": 64}.items()},
    ),
    "fc_bias": ({"bias": True}, {"fc.bias": noise(64)}),
    "qwen3": ({"model_type": "qwen3"}, QK_NORMS),
    "qwen3_without_norms": ({"model_type": "qwen3"}, {}),
    "undeclared_qk_norms": ({}, QK_NORMS),
    "undeclared_biases": ({}, {f"{P}self_attn.{n}_proj.bias": noise(ATTENTION[n]) for n in "qkv"}),
    "deepspec": (
        {"model_type": "qwen3", "target_layer_ids": [0, 1, 3, 4, 6], "num_target_layers": 8}
        | {"draft_vocab_size": None, "layer_types": ["full_attention"]},
        QK_NORMS | {"fc.weight": noise(64, 320), "lm_head.weight": noise(260, 64), "d2t": None, "t2d": None},
    ),
    "window": ({"sliding_window": 5, "layer_types": ["sliding_attention"]}, {}),
    "rope_scaling": ({"rope_scaling": {"type": "linear", "factor": 4.0}}, {}),
    "uneven_heads": (
        {"num_attention_heads": 6, "num_key_value_heads": 3, "head_dim": 16},
        {f"{P}self_attn.{n}_proj.weight": noise(s, 128) for n, s in {"q": 96, "k": 48, "v": 48}.items()}
        | {f"{P}self_attn.o_proj.weight": noise(64, 96)},
    ),
    "two_layers": ({"num_hidden_layers": 2}, SECOND_LAYER),
    "own_embedding": ({}, {"embed_tokens.weight": noise(260, 64)}),
    "borrowed_rows": ({}, {"lm_head.weight": None}),
    "borrowed_head": ({"draft_vocab_size": None}, dict.fromkeys(["lm_head.weight", "d2t", "t2d"])),
    "final_state": ({"eagle_config": {"use_aux_hidden_state": False}}, {"fc.weight": None}),
    "two_taps": ({TAPS: [1, 6]}, {"fc.weight": TENSORS["fc.weight"][:, :128]}),
    "narrow": (
        {"hidden_size": 32, "head_dim": 16, "target_hidden_size": 64},
        NARROW | {"embed_tokens.weight": noise(260, 32)},
    ),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_scores_follow_the_published_equations(target, variant, tmp_path, monkeypatch):
    path, config, tensors = write(tmp_path, *VARIANTS[variant])
    drafter, rankings = Eagle3(target, path, keep_untrained=True), []
    rank = drafter.rank
    monkeypatch.setattr(drafter, "rank", lambda frontier: rankings.append(rank(frontier)) or rankings[-1])
    (done,) = decode(target, drafter, shapes.chain(3), PROMPTS[:1], tokens=2, graphs=False)
    taps = {"final_state": [FINAL], "two_taps": [1, 6], "deepspec": [1, 2, 4, 5, 7]}.get(variant, [2, 4, 5])
    expected = by_hand(config, tensors, PROMPTS[0] + done.output_ids[:1], taps, 3)
    found = torch.cat([ranking.scores[0] for ranking in rankings]).cpu()
    torch.testing.assert_close(found, expected, atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "override", "taps"),
    [
        ({}, None, (2, 4, 5)),
        ({TAPS: [1, 3, 6]}, None, (1, 3, 6)),
        ({"eagle_config": {TAPS: [1, 3, 6]}}, None, (2, 4, 7)),
        ({"eagle_config": {TAPS: [2, 3, 6]}}, None, (2, 3, 6)),
        ({"eagle_config": {TAPS: [4, 6, 8]}}, None, (4, 6, 8)),
        ({"target_layer_ids": [2, 3, 6]}, None, (3, 4, 7)),
        ({"target_layer_ids": [-1, 3, 6]}, None, (0, 4, 7)),
        ({"eagle_config": {"layer_ids": [1, 3, 6]}}, None, (1, 3, 6)),
        ({TAPS: [1, 3, 6]}, [0, 1, 2], (0, 1, 2)),
    ],
)
def test_tap_ids(target, tmp_path, config, override, taps):
    assert Eagle3(target, write(tmp_path, config)[0], taps=override).taps == taps


def test_a_pickled_checkpoint_and_a_rope_override(target, drafters, tmp_path):
    path, _, _ = write(tmp_path, {"rope_theta": 5.0}, file="pytorch_model.bin")
    wrong, mended, right = (
        [record.accepted for done in decode(target, drafter, batch_size=6) for record in done.rounds]
        for drafter in (Eagle3(target, path), Eagle3(target, path, rope_theta=1000.0), drafters["eagle3"])
    )
    assert wrong != mended == right


@pytest.mark.parametrize(
    ("config", "tensors", "error", "message"),
    [
        ({}, {"mask_hidden": noise(1, 1, 192)}, UserError, "is a P-EAGLE drafter"),
        ({}, {"target_model.lm_head.weight": noise(260, 64)}, UserError, "holds both"),
        ({}, {f"{P}hidden_norm.weight": None}, UserError, "hidden_norm.weight is missing"),
        ({}, {"fc.weight": None}, UserError, "fc.weight is missing"),
        ({}, {"fc.weight": noise(64, 320)}, IncompatibleError, "reads 5 states.*strategy.taps"),
        ({"target_layer_ids": "1,2,3"}, {}, UserError, "not a list of layers"),
        ({"num_target_layers": 36}, {}, IncompatibleError, "another target"),
        ({"fc_norm": True}, {}, UserError, "fc_norm.0.weight is missing"),
        ({}, {"norm.weight": noise(64) / 0}, UserError, "non-finite"),
        ({}, {f"{P}mlp.down_proj.weight": noise(64, 100)}, UserError, r"is \[64, 100\], not \[64, 160\]"),
        ({"eagle_config": {"use_mtp_layernorm": True}}, {}, UserError, "doesn't implement"),
        ({"rope_scaling": {"type": "xdrope"}}, {}, UserError, "doesn't implement"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, {}, UserError, "doesn't implement"),
        ({}, {"t2d": ~TENSORS["t2d"]}, UserError, "different tokens"),
        ({}, {"d2t": None, "t2d": None}, UserError, "no d2t"),
        ({"specsweep_format": 2}, {}, UserError, "newer specsweep"),
        ({"specsweep_format": "2"}, {}, UserError, "specsweep_format '2'"),
        ({"vocab_size": 32000}, {}, IncompatibleError, "another target"),
        ({"target_hidden_size": 128}, {}, IncompatibleError, "another target"),
        ({TAPS: [2, 16, 29]}, {}, IncompatibleError, "run from 0 to 8"),
    ],
)
def test_a_checkpoint_is_read_whole_or_refused(target, tmp_path, config, tensors, error, message):
    with pytest.raises(error, match=message):
        Eagle3(target, write(tmp_path, config, tensors)[0])


def rounds(target, drafter):
    return traces(decode(target, drafter, shapes.chain(4), PROMPTS[:3], batch_size=3))


@pytest.fixture(scope="module")
def expected(target):
    return rounds(target, Eagle3(target, str(CONFORMANCE / "eagle3")))


@pytest.mark.parametrize(
    ("config", "note"),
    [
        ({"rope_scaling": {"type": "mrope", "mrope_section": [2, 3, 3]}}, None),
        ({"rope_parameters": {"rope_type": "mrope", "mrope_interleaved": True}}, None),
        ({"layer_types": ["full_attention"] * 8, "vocab_size": 56}, None),
        ({"intermediate_size": 100}, "intermediate_size=100"),
        ({"num_hidden_layers": 8}, "num_hidden_layers=8"),
        ({"num_key_value_heads": 4}, "num_key_value_heads=4"),
        ({"draft_vocab_size": 32000}, "draft_vocab_size=32000"),
        ({"attention_bias": True}, "attention_bias=True"),
        ({"eagle_config": {"use_aux_hidden_state": False}}, "use_aux_hidden_state=False"),
        ({TAPS: [2, 4, 5], "target_layer_ids": [2, 4, 5]}, "different taps"),
        ({"novelty": 1}, "novelty"),
    ],
)
def test_a_config_that_misdescribes_its_tensors_changes_nothing(target, expected, tmp_path, config, note):
    drafter = Eagle3(target, write(tmp_path, config)[0])
    assert rounds(target, drafter) == expected
    assert [note in each for each in drafter.notes] == [True] * bool(note)


def test_a_norm_that_the_config_omits_is_applied(target, tmp_path):
    config, tensors = VARIANTS["norm_before_fc"]
    declared = rounds(target, Eagle3(target, write(tmp_path, config, tensors)[0]))
    assert rounds(target, Eagle3(target, write(tmp_path, {}, tensors)[0])) == declared


@pytest.mark.parametrize(
    "name",
    [
        lambda n: n if n.startswith(("lm_head", "d2t", "t2d")) else "model." + n.replace(P, "layers.0."),
        lambda n: f"module.draft_model.{n}",
        lambda n: "_orig_mod.eagle_module." + n.replace(P, "layers.0._checkpoint_wrapped_module."),
        lambda n: n.replace("d2t", "draft_id_to_target_id"),
    ],
)
def test_a_trainers_prefixes_change_nothing(target, expected, tmp_path, name):
    path, _, _ = write(tmp_path, {}, dict.fromkeys(TENSORS) | {name(n): t for n, t in TENSORS.items()})
    assert rounds(target, Eagle3(target, path)) == expected


@pytest.mark.parametrize("embedding", [0.1 * noise(260, 64), torch.zeros(260, 64)])
def test_an_untrained_embedding_gives_way_to_the_targets(target, expected, tmp_path, caplog, embedding):
    path, _, _ = write(tmp_path, {}, {"embed_tokens.weight": embedding})
    drafter = Eagle3(target, path)
    assert rounds(target, drafter) == expected != rounds(target, Eagle3(target, path, keep_untrained=True))
    assert "untrained or foreign embedding" in drafter.notes[0]
    assert drafter.notes[0] in caplog.text


def test_an_embedding_that_the_drafter_was_trained_on_stays(target, expected, tmp_path):
    """Its channels are the target's in reverse, and so are the weights that read them."""
    tensors = {"embed_tokens.weight": reference(TARGET).model.embed_tokens.weight.detach().flip(1)}
    tensors[f"{P}input_layernorm.weight"] = TENSORS[f"{P}input_layernorm.weight"].flip(0)
    for name in (f"{P}self_attn.{n}_proj.weight" for n in "qkv"):
        tensors[name] = torch.cat([TENSORS[name][:, :64].flip(1), TENSORS[name][:, 64:]], 1)
    drafter = Eagle3(target, write(tmp_path, {}, tensors)[0])
    assert (rounds(target, drafter), drafter.notes) == (expected, [])


@pytest.mark.parametrize(("config", "tensors"), [({}, {"lm_head.weight": noise(56, 64)}), VARIANTS["narrow"]])
def test_an_untrained_part_is_named_where_the_target_has_none_better(target, tmp_path, config, tensors):
    assert any("untrained" in note for note in Eagle3(target, write(tmp_path, config, tensors)[0]).notes)


def test_theta_and_scaling_may_stand_in_different_keys(target, tmp_path):
    config = {"rope_theta": None, "rope_parameters": {"rope_theta": 77.0, "rope_type": "default"}}
    path, _, _ = write(tmp_path, config | {"rope_scaling": {"type": "linear", "factor": 2.0}})
    frequencies = Eagle3(target, path).checkpoint.network.rotary.original.inv_freq.cpu()
    torch.testing.assert_close(frequencies, 77.0 ** (-torch.arange(8) / 8) / 2)


def test_a_drafter_that_overflows_is_an_error_and_not_a_poor_result(target, tmp_path):
    path, _, _ = write(tmp_path, {}, {"fc.weight": torch.full_like(TENSORS["fc.weight"], 3e38)})
    with pytest.raises(UserError, match="drafter gave non-finite"):
        decode(target, Eagle3(target, path), prompts=PROMPTS[:1])


def test_an_unknown_key_is_a_warning(target, tmp_path, caplog):
    Eagle3(target, write(tmp_path, {"novelty": 1})[0])
    assert "novelty" in caplog.text


def test_a_pickle_that_holds_code_is_refused(target, tmp_path):
    path, _, _ = write(tmp_path, file="pytorch_model.bin")
    torch.save({"fc.weight": tmp_path}, tmp_path / "pytorch_model.bin")
    with pytest.raises(UserError, match="more than plain tensors"):
        Eagle3(target, path)


def test_a_hub_id_fetches_only_what_it_needs(target, tmp_path, monkeypatch):
    snapshot = tmp_path / "models--owner--head" / "snapshots" / "abc123"
    snapshot.mkdir(parents=True)
    write(snapshot)
    patterns = []

    def download(name, revision, allow_patterns):
        patterns.extend(allow_patterns)
        return str(snapshot)

    monkeypatch.setattr("harness.sources.snapshot_download", download)
    monkeypatch.setattr("harness.sources.hf_hub_download", lambda *_, **__: snapshot / "config.json")
    Eagle3(target, "someone/drafter")
    assert weights_revision("someone/drafter") == "abc123"
    assert "model.safetensors" in patterns
    assert "pytorch_model.bin" not in patterns
