"""EAGLE-1 and EAGLE-2 checkpoints against their equations, and the drafters that no strategy reads."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.nn import functional as F
from transformers import LlamaConfig
from transformers.models.llama.modeling_llama import LlamaDecoderLayer, LlamaRotaryEmbedding

from harness.engine import shapes
from harness.errors import IncompatibleError, UserError
from strategies.dflash import DFlash, DSpark
from strategies.draft import DraftModel
from strategies.eagle import Eagle
from strategies.eagle3 import Eagle3
from strategies.medusa import Medusa
from strategies.mtp import Mtp
from tests.strategies.test_eagle3 import noise
from tests.strategies.test_mtp import scored_nodes
from tests.tiny import CONFORMANCE, TARGET, reference

CONFIG = json.loads((CONFORMANCE / "eagle/config.json").read_text())
TENSORS = load_file(CONFORMANCE / "eagle/model.safetensors")
SECOND = {n.replace("layers.0", "layers.1"): t.flip(0) for n, t in TENSORS.items() if "layers.0" in n}
FREQUENCIES = "layers.0.self_attn.rotary_emb.inv_freq"


def write(folder, config=(), tensors=(), pickled=False):
    """The conformance drafter with changes. A tensor of None is left out."""
    tensors = {name: t.clone() for name, t in (TENSORS | dict(tensors)).items() if t is not None}
    (folder / "config.json").write_text(json.dumps(CONFIG | dict(config)))
    if pickled:
        torch.save(tensors, folder / "pytorch_model.bin")
    else:
        save_file(tensors, folder / "model.safetensors")
    return str(folder), tensors


@torch.no_grad()
def by_hand(w, ids, drafts):
    """With transformers' Llama blocks, and no cache."""
    target, config = reference(TARGET), LlamaConfig(**CONFIG)
    config.attention_bias, config._attn_implementation = True, "eager"
    blocks = []
    for index in range(1 + ("layers.1.mlp.up_proj.weight" in w)):
        block = LlamaDecoderLayer(config, index)
        if index == 0:
            block.input_layernorm = torch.nn.Identity()
        for name, parameter in block.named_parameters():
            parameter.copy_(w.get(f"layers.{index}.{name}", torch.zeros(())))
        blocks.append(block)
    states = target.model(torch.tensor([ids[:-1]])).last_hidden_state
    for depth in range(len(drafts) + 1):
        embedded = w.get("embed_tokens.weight", target.model.embed_tokens.weight)[[*ids[1:], *drafts[:depth]]]
        y = F.linear(torch.cat([embedded[None], states], -1), w["fc.weight"], w.get("fc.bias"))
        angles = LlamaRotaryEmbedding(config)(y, torch.arange(y.shape[1])[None])
        mask = torch.full((1, 1, y.shape[1], y.shape[1]), -torch.inf).triu(1)
        for block in blocks:
            y = block(y, attention_mask=mask, position_embeddings=angles)
        states = torch.cat([states, y[:, -1:]], 1)
    return target.lm_head(y[0, -1]).log_softmax(0)


VARIANTS = {
    "no fc bias": ({"bias": False}, {"fc.bias": None}),
    "qwen2": (
        {"model_type": "qwen2", "attention_bias": None, "qkv_bias": True}
        | {"sliding_window": 4, "use_sliding_window": False},
        {f"layers.0.self_attn.{n}_proj.bias": noise(s) for n, s in {"q": 64, "k": 32, "v": 32}.items()},
    ),
    "two blocks": (
        {"num_hidden_layers": 2},
        SECOND | {"layers.1.input_layernorm.weight": noise(64, around=1)},
    ),
    "no embedding": ({}, {"embed_tokens.weight": None}),
    "stored frequencies": ({}, {FREQUENCIES: 200.0 ** (-torch.arange(8) / 8)}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_trees_scores_follow_the_published_equations(target, tmp_path, variant):
    path, tensors = write(tmp_path, *VARIANTS[variant], pickled=variant == "stored frequencies")
    drafter = Eagle(target, path)
    assert drafter.notes == []
    for ids, drafts, scores in scored_nodes(drafter, shapes.kary(3, 2), 3)[1]:
        torch.testing.assert_close(scores, by_hand(tensors, ids, drafts), atol=3e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("config", "tensors", "note"),
    [
        ({"bias": False}, {}, "bias=False"),
        ({"qkv_bias": True}, {}, "qkv_bias=True"),
        ({}, {FREQUENCIES: 1e4 ** (-torch.arange(8) / 8)}, "not its config's RoPE"),
    ],
)
def test_a_config_that_its_tensors_contradict_is_named(target, tmp_path, config, tensors, note):
    assert [note in each for each in Eagle(target, write(tmp_path, config, tensors)[0]).notes] == [True]


@pytest.mark.parametrize(
    ("config", "tensors", "error", "message"),
    [
        ({}, {"layers.0.input_layernorm.weight": noise(64)}, UserError, "input_layernorm.weight is unknown"),
        ({}, {"norm.weight": noise(64)}, UserError, "norm.weight is unknown"),
        ({}, {"fc.weight": noise(64, 192)}, UserError, r"not \[64, 128\]"),
        ({"layernorms": True}, {}, UserError, "doesn't implement"),
        ({"vocab_size": 300}, {"embed_tokens.weight": None}, IncompatibleError, "another target"),
    ],
)
def test_a_checkpoint_is_read_whole_or_refused(target, tmp_path, config, tensors, error, message):
    with pytest.raises(error, match=message):
        Eagle(target, write(tmp_path, config, tensors)[0])


READERS = {"draft": DraftModel, "medusa": Medusa, "eagle3": Eagle3, "eagle": Eagle, "mtp": Mtp}
BLOCK_READERS = (DFlash, DSpark)


@pytest.mark.parametrize(
    ("config", "tensors", "name"),
    [
        ({"model_type": "gemma4_assistant"}, {}, "a Gemma 4 assistant"),
        ({"model_type": "gemma4_unified_assistant"}, {}, "a Gemma 4 assistant"),
        ({"speculators_model_type": "peagle"}, {}, "a P-EAGLE"),
        ({"architectures": ["PEagleDraftModel"]}, {}, "a P-EAGLE"),
        ({}, {"mask_hidden": noise(1, 1, 192)}, "a P-EAGLE"),
        ({"architectures": ["Gemma4Eagle3Model"]}, {}, "an EAGLE-3 drafter of Gemma 4"),
    ],
)
def test_every_strategy_names_a_layout_that_is_not_built(tmp_path, config, tensors, name):
    path, _ = write(tmp_path, config, tensors)
    for reader in (*READERS.values(), *BLOCK_READERS):
        with pytest.raises(UserError, match=f"is {name}.*doesn't implement"):
            reader.check_checkpoint(path)


def test_eagle3_with_latent_attention_is_named(tmp_path):
    latent = {
        f"layers.0.{name}.weight": noise(64) for name in ("hidden_norm", "self_attn.kv_a_proj_with_mqa")
    }
    with pytest.raises(UserError, match="latent attention"):
        Eagle3.check_checkpoint(write(tmp_path, {}, latent)[0])


@pytest.mark.parametrize("folder", ["medusa", "eagle3", "eagle", "mtp", "dflash", "dspark"])
def test_another_strategys_checkpoint_gets_that_strategys_name(folder):
    for reader in (reader for name, reader in READERS.items() if name != folder):
        with pytest.raises(UserError, match=f"Use strategy={folder}\\."):
            reader.check_checkpoint(str(CONFORMANCE / folder))
