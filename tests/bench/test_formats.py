import json
import math

import pytest
import torch

from harness.bench import decoding, formats, llama_bench, memory, steps
from harness.bench.__main__ import main
from harness.bench.models import BenchModel, Options
from harness.engine import Engine, Request, load_model
from harness.engine.shapes import chain
from harness.errors import UserError
from strategies.draft import DraftModel
from tests.tiny import PROMPTS, TARGET, random_model

MODEL = BenchModel("m", TARGET)


def program(folder, body):
    path = folder / "llama-bench"
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return str(path)


def test_each_format_is_set_against_its_own_file(monkeypatch, tmp_path):
    # A stand-in that takes as many seconds as its file's name says, and ten times that for a prompt.
    facts = json.dumps({"build_commit": "abc", "model_type": "tiny", "backends": "CPU"})[1:-1]
    peer = program(tmp_path, f"[ \"$4\" = 0 ] || more=0; echo '[{{{facts}, \"avg_ns\": '$2$more'e9}}]'")
    requests = []
    monkeypatch.setattr(formats, "_seconds", lambda _, request: requests.append(request) or 2.0)
    found = formats.speed(MODEL, Options("cpu", tokens=3, repeats=1, llama_bench=peer, gguf=("8", "4", "1")))
    for unit, scale in (("decoding", 1), ("prefill", 10)):
        ratios = [ratio.item() / scale for name, ratio in found.ratios.items() if unit in name]
        assert ratios == pytest.approx([4, 4, 2, 0.5])
    assert {(len(each.prompt_ids), each.max_new_tokens) for each in requests} == {(1, 3), (48, 1)}
    assert "llama.cpp abc ran tiny on CPU." in found.notes


def test_a_peer_that_cannot_be_timed_is_explained(tmp_path, capsys):
    peer = program(tmp_path, "echo failed to load >&2; exit 1")
    with pytest.raises(UserError, match=r"no timing.*failed to load"):
        llama_bench.seconds(peer, "a.gguf", 0, 3, [])
    for arguments, message in (
        (["--llama-bench", peer], "together with --gguf"),
        (["--llama-bench", str(tmp_path / "none"), "--gguf", peer], "is no program"),
        (["--llama-bench", peer, "--gguf", str(tmp_path)], "must be a file"),
    ):
        with pytest.raises(SystemExit, match="2"):
            main(arguments)
        assert message in capsys.readouterr().err


def test_the_divergence_is_from_the_full_model():
    full, ours = torch.tensor([[0.9, 0.1], [1, 0]]).log(), torch.tensor([[0.4, 0.6], [1, 0]]).log()
    found = formats.compare([ours], [full])
    assert found["KL divergence, nats"] == pytest.approx((0.9 * math.log(9 / 4) + 0.1 * math.log(1 / 6)) / 2)
    assert found["% with the same best token"] == 50


def test_the_rounds_are_those_that_the_engine_takes(tmp_path):
    target = load_model(random_model(tmp_path), "float32", "cpu")
    drafter = DraftModel(target, target.path, "int4")
    engine = Engine(target, drafter, chain(formats.DRAFT_LENGTH), max_length=128)
    [done] = engine.generate([Request("0", PROMPTS[0], 61, ignore_eos=True)])
    text = [*PROMPTS[0], *done.output_ids], len(PROMPTS[0]) + 1  # The first token is the prompt's.
    ours, full = (formats._log_probabilities(model, [text]) for model in (drafter.model, target))
    assert formats.compare(ours, full)["tokens/round"] == 60 / len(done.rounds) < 4


@pytest.mark.parametrize("tied", [False, True])
def test_a_quantised_targets_weights_are_its_matrices_its_table_and_its_norms(monkeypatch, tmp_path, tied):
    sizes = {"hidden_size": 64, "head_dim": 16, "intermediate_size": 64, "tie_word_embeddings": tied}
    model = BenchModel("m", random_model(tmp_path, **sizes))
    monkeypatch.setattr(steps, "call", lambda work: work())
    held = memory.memory(model, Options("cpu", tokens=3)).samples["weights and cache, GB"]
    target = model.load(Options("cpu"), quantize="int4")
    matrices = sum(layer.matrix.nbytes for layer in target.module.modules() if hasattr(layer, "matrix"))
    rest = 2 * 64 * (target.vocab_size + 2 * target.layer_count + 1)
    assert round(1e9 * held["int4"].item()) == matrices + rest + target.cache_bytes(1, 67)


@pytest.mark.slow
def test_each_target_has_its_own_baseline(here):
    found = decoding.quantised(MODEL, Options("cpu", prompts=1, tokens=8))
    rates = found.samples["tokens/s"]
    assert len(found.ratios) == 5 and len(rates.columns) == 8
    ratio = found.ratios["int8: int4 self-draft, chain of 3 over the baseline, tokens/s"]
    assert ratio.equals(rates["int8: int4 self-draft, chain of 3"] / rates["int8: baseline"])
