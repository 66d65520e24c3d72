"""The Medusa layouts that the conformance set lacks."""

import json

import pytest
import torch
from safetensors.torch import save_file
from torch.nn import functional as F

from harness.engine import Engine, shapes
from harness.errors import IncompatibleError, UserError
from strategies.medusa import Medusa
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode, reference

GENERATOR = torch.Generator().manual_seed(0)
WEIGHTS = 0.2 * torch.randn(3, 2, 64, 64, generator=GENERATOR)
BIASES = torch.randn(3, 2, 64, generator=GENERATOR)
HEADS = 0.2 * torch.randn(3, 260, 64, generator=GENERATOR)
MAP = torch.tensor([101, 7, 32, 200, 97])
PLACES = [(k, j) for k in range(3) for j in range(2)]
ORIGINAL = {
    f"{k}.{j}.linear.{n}": t[k, j] for k, j in PLACES for n, t in (("weight", WEIGHTS), ("bias", BIASES))
}
BLOCKS = {f"medusa_heads.blocks.{k}.layers.{j}.weight": WEIGHTS[k, j] for k, j in PLACES}
OWN = {f"lm_heads.{k}.weight": HEADS[k] for k in range(3)}
TRUNCATED = {"truncated_vocab_size": 5}
LAYOUTS = {
    "two blocks": ({}, ORIGINAL | {f"{k}.2.weight": HEADS[k] for k in range(3)}, True, HEADS, None),
    "version 2": ({"version": "2"}, ORIGINAL, True, None, None),
    "version 2, undeclared": ({}, ORIGINAL, True, None, None),
    "prefixed": (
        {},
        {f"module.base_model.medusa_head.{n}": t for n, t in ORIGINAL.items()},
        True,
        None,
        None,
    ),
    "shared head, undeclared": ({}, BLOCKS | {"model.lm_head.weight": HEADS[0]}, False, HEADS[[0] * 3], None),
    "own heads, called shared": ({"original_lm_head": True}, BLOCKS | OWN, False, HEADS, None),
    "whole heads, called truncated": (TRUNCATED, BLOCKS | OWN, False, HEADS, None),
    "vllm, no bias": ({}, BLOCKS | OWN, False, HEADS, None),
    "shared head": (
        {"original_lm_head": True},
        BLOCKS | {"lm_heads.0.weight": HEADS[0]},
        False,
        HEADS[[0] * 3],
        None,
    ),
    "token map": (
        TRUNCATED,
        BLOCKS | {k: v[MAP] for k, v in OWN.items()} | {"token_map": MAP},
        False,
        HEADS,
        MAP,
    ),
    "token map, whole heads": (TRUNCATED, BLOCKS | OWN | {"token_map": MAP}, False, HEADS, MAP),
}


def write(folder, config, tensors):
    (folder / "config.json").write_text(json.dumps(config))
    name = "medusa_lm_head.safetensors" if "version" in config else "model.safetensors"
    save_file({key: tensor.clone() for key, tensor in tensors.items()}, folder / name)
    return str(folder)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_head_proposes_its_argmax(target, layout, tmp_path, monkeypatch):
    config, tensors, biased, heads, ids = LAYOUTS[layout]
    drafter, drafts = Medusa(target, write(tmp_path, config, tensors)), []
    propose = drafter.propose
    monkeypatch.setattr(drafter, "propose", lambda tree: drafts.append(propose(tree)) or drafts[-1])
    decode(target, drafter, shapes.chain(3), PROMPTS[:1], tokens=2, graphs=False)

    model, ids, expected = reference(TARGET), torch.arange(260) if ids is None else ids, []
    for k in range(3):
        x = model.model(torch.tensor(PROMPTS[:1])).last_hidden_state[0, -1]
        for j in range(2):
            x = x + F.silu(WEIGHTS[k, j] @ x + biased * BIASES[k, j])
        expected.append(int(ids[((model.lm_head.weight if heads is None else heads[k]) @ x)[ids].argmax()]))
    assert drafts[0].tokens[0, 1:].tolist() == expected
    assert bool(drafter.notes) == any(word in layout for word in ("undeclared", "called", "prefixed"))


def test_tied_blocks_that_were_saved_once_are_repeated(target, tmp_path):
    once = {name: tensor for name, tensor in ORIGINAL.items() if name.split(".")[1] == "0"}
    drafter = Medusa(target, write(tmp_path, {}, once | {f"{k}.2.weight": HEADS[k] for k in range(3)}))
    x = expected = BIASES[0]
    for _ in range(2):
        expected = expected + F.silu(F.linear(expected, WEIGHTS[1, 0], BIASES[1, 0]))
    torch.testing.assert_close(
        drafter.checkpoint.network.blocks[1](x.to(target.device)).cpu(), expected, atol=1e-4, rtol=1e-4
    )


def test_three_heads_refuse_a_depth_of_four(target, tmp_path):
    drafter = Medusa(target, write(tmp_path, {"num_heads": 5}, BLOCKS | OWN))
    with pytest.raises(IncompatibleError, match="reaches depth 3"):
        Engine(target, drafter, shapes.chain(4))


@pytest.mark.parametrize(
    ("config", "tensors", "message"),
    [
        ({}, BLOCKS, "lm_heads.0.weight is missing"),
        ({}, BLOCKS | OWN | {"gate": MAP}, "gate is unknown"),
        ({"medusa_fc_bias": True}, BLOCKS | OWN, "bias is missing"),
        ({}, BLOCKS | {k: OWN[k] for k in list(OWN)[:2]}, "lm_heads.2.weight is missing"),
        (TRUNCATED, BLOCKS | {k: v[MAP] for k, v in OWN.items()}, "no token_map"),
        ({}, BLOCKS | {k: v[:200] for k, v in OWN.items()}, "another target"),
        (
            {},
            {k: v[:32, :32] for k, v in BLOCKS.items()} | {k: v[:, :32] for k, v in OWN.items()},
            "another target",
        ),
    ],
)
def test_a_checkpoint_is_read_whole_or_refused(target, tmp_path, config, tensors, message):
    with pytest.raises(UserError, match=message):
        Medusa(target, write(tmp_path, config, tensors))


def test_another_strategys_checkpoint_is_refused(target):
    with pytest.raises(UserError, match="Use strategy=eagle3"):
        Medusa(target, str(CONFORMANCE / "eagle3"))
