import copy
import weakref
from collections import Counter

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from harness.engine.attention import chain_layout
from harness.engine.fusion import fuse
from harness.engine.fusion.layers import FusedGatedNorm
from harness.engine.loading import adopt
from harness.engine.model import FINAL, Model
from spec_kernels import Backend, cpu
from tests.hybrids import hybrid_module

CPU = torch.device("cpu")
IDS = [(7 * i + 3) % 64 for i in range(20)]
LAYERS = 2


def build(family, **settings):
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 72, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": 64, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = AutoConfig.for_model(family, num_hidden_layers=LAYERS, **sizes | tokens | settings)
    module = (
        AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval().requires_grad_(False)
    )
    for parameter in module.parameters():
        parameter += torch.randn_like(parameter) * 0.1
    return module


def adopted(module, dtype=torch.float32, backend="auto"):
    return adopt(copy.deepcopy(module), None, dtype, CPU, Backend(backend, CPU))


def fused_parts(module):
    """Which kinds of layer were fused, provided that it happened in every block."""
    counts = Counter(type(layer).__name__ for layer in module.modules())
    assert {counts[f"Fused{kind}"] for kind in ("Block", "Attention", "MLP")} <= {0, LAYERS}
    return " ".join(kind for kind in ("Block", "Attention", "MLP", "Norm") if counts[f"Fused{kind}"])


@pytest.mark.parametrize(
    ("family", "settings", "expected"),
    [
        ("llama", {}, "Block Attention MLP Norm"),
        ("llama", {"attention_bias": True, "mlp_bias": True}, "Block Attention MLP Norm"),
        ("qwen2", {}, "Block Attention MLP Norm"),
        ("qwen3", {"head_dim": 16}, "Block Attention MLP Norm"),
        ("mistral", {"sliding_window": 5}, "Block Attention MLP Norm"),
        ("phi3", {}, "Block Attention MLP Norm"),
        ("llama", {"hidden_act": "gelu"}, "Attention Norm"),
        ("granite", {"residual_multiplier": 0.99, "attention_multiplier": 0.1}, "Attention MLP Norm"),
        ("phi3", {"partial_rotary_factor": 0.5}, "MLP Norm"),
        ("olmo", {"clip_qkv": 8.0}, "MLP"),
        ("olmo2", {}, "MLP Norm"),
        ("cohere", {}, "MLP"),
        ("ministral3", {"head_dim": 12}, "MLP Norm"),
        ("gemma2", {"head_dim": 16, "sliding_window": 5, "attn_logit_softcapping": 0.5}, "Attention Norm"),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(value),
)
def test_fuses_what_matches_and_keeps_the_logits(family, settings, expected):
    module = build(family, **settings)
    model = adopted(module)
    assert fused_parts(model.module) == expected
    assert any("unfused" in note for note in model.notes) == ("Attention" not in expected)
    found = torch.cat(list(model.logits(IDS, 8)))
    torch.testing.assert_close(found, module(torch.tensor([IDS])).logits[0, 7:-1], atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    ("activation", "expected"), [("silu", "Attention MLP Norm"), ("gelu", "Attention Norm")]
)
def test_16_bit_rounding_is_told_from_a_real_difference(dtype, activation, expected):
    block = "Block " * (dtype == torch.bfloat16 and activation == "silu")  # float16 has no fused block
    assert fused_parts(adopted(build("llama", hidden_act=activation), dtype).module) == block + expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("family", "gated"), [("qwen3_5_text", 2), ("kimi_linear", 0), ("bamba", 0)])
def test_a_gated_norm_is_fused_only_if_silu_follows_it(family, gated, dtype):
    """Kimi's gate is a sigmoid, and Bamba's comes before the norm."""
    module = hybrid_module(family)
    model = adopted(module, dtype)
    assert sum(isinstance(layer, FusedGatedNorm) for layer in model.module.modules()) == gated
    assert [note[:11] for note in model.notes if "unfused" in note] in ([], ["1 attention"])
    if dtype == torch.float32:
        expected = module(torch.tensor([IDS])).logits[0, 7:-1]
        torch.testing.assert_close(torch.cat(list(model.logits(IDS, 8))), expected, atol=5e-5, rtol=1e-4)


@pytest.mark.parametrize("weight", [2**-9, 100])
def test_an_offset_weight_is_neither_rounded_away_nor_overlooked(weight):
    module = build("gemma", head_dim=16).bfloat16()
    module.model.norm.weight.fill_(weight)
    fused = adopted(module, torch.bfloat16).module.model.norm
    assert fused.gain.unique().tolist() == [1 + weight]
    x = torch.randn(9, 48).bfloat16()
    assert (fused(x) == module.model.norm(x)).float().mean() > 0.99


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_taps_see_transformers_hidden_states(backend):
    module = build("llama")
    [scores] = adopted(module, backend=backend).passes(IDS, 0, taps=(0, 1, FINAL))
    states = module(torch.tensor([IDS]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(scores.features, torch.cat(states, -1), atol=2e-5, rtol=1e-4)


def test_the_gpu_route_is_right_and_reads_nothing_back():
    """Layers that were never packed are what a GPU runs. On `meta` tensors, any host read would raise."""
    module = build("qwen3", head_dim=16)
    expected = module(torch.tensor([IDS])).logits[0, :-1]
    model = Model(module, None, torch.float32, CPU, Backend("torch", CPU))
    assert fuse(module, model.backend) == []
    assert fused_parts(module) == "Attention MLP Norm"
    torch.testing.assert_close(next(model.logits(IDS, 1)), expected, atol=2e-5, rtol=1e-4)

    module.to("meta")
    model.device = torch.device("meta")
    slots = torch.zeros(2, dtype=torch.long, device="meta")
    scores = model.score(slots.new_zeros(2, 3), chain_layout(slots, slots, 3, 10), model.new_cache(2, 13))
    assert scores.logits.shape == (2, 3, 64)


@pytest.mark.parametrize(("tokens", "single_launches"), [(20, 0), (70, LAYERS)])
def test_a_short_pass_is_one_launch_and_frees_its_cache(monkeypatch, tokens, single_launches):
    module, ids = build("qwen3", head_dim=16), torch.arange(tokens)[None] % 64
    model, slot, launches = adopted(module), torch.zeros(1, dtype=torch.long), []
    launch = cpu.Block.__call__
    monkeypatch.setattr(cpu.Block, "__call__", lambda *args: launches.append(1) or launch(*args))
    cache = model.new_cache(1, tokens)
    logits, _ = model.score(ids, chain_layout(slot, slot, tokens, 0), cache)
    torch.testing.assert_close(logits, module(ids).logits, atol=2e-5, rtol=1e-4)
    assert len(launches) == single_launches
    keys = weakref.ref(cache.layers[0][0])
    del cache
    assert keys() is None


@pytest.mark.parametrize(
    ("family", "settings", "folded"),
    [
        ("llama", {}, True),
        pytest.param("mixtral", {"num_local_experts": 3}, True, marks=pytest.mark.slow),
        ("granite", {"residual_multiplier": 0.99}, False),
    ],
)
def test_tritons_route_folds_the_additions_and_keeps_every_state(family, settings, folded):
    pytest.importorskip("triton")
    module = build(family, **settings)
    model = adopted(module, backend="triton")
    model.backend.ran.clear()
    [scores] = model.passes(IDS[:5], 0, taps=(0, 1, FINAL))
    assert ("add_rms_norm" in model.backend.ran) == folded
    assert ("expert_matmul" in model.backend.ran) == (family == "mixtral")
    states = module(torch.tensor([IDS[:5]]), output_hidden_states=True).hidden_states
    torch.testing.assert_close(scores.features, torch.cat(states, -1), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("backend", ["auto", "triton"])
@pytest.mark.parametrize("edit", [torch.Tensor.mul, torch.Tensor.mul_])
def test_a_state_that_is_edited_between_blocks_is_honoured(edit, backend):
    if backend == "triton":
        pytest.importorskip("triton")
    module = build("llama")

    def loop(self):
        """As a model's own loop might, which no trial of a single block can see."""
        first, second = self._modules.values()
        yield first
        yield lambda hidden, **kwargs: second(edit(hidden, 3), **kwargs)

    layers = module.model.layers
    layers.__class__ = type("Edited", (type(layers),), {"__getitem__": lambda self, _: loop(self)})
    found = torch.cat(list(adopted(module, backend=backend).logits(IDS, 8)))
    torch.testing.assert_close(found, module(torch.tensor([IDS])).logits[0, 7:-1], atol=2e-5, rtol=1e-4)
