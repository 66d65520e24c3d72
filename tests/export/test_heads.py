"""A server gets a head that it reads as we did, or a warning."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from harness.engine import shapes
from harness.taps import TAPS
from strategies import plain
from strategies.eagle3 import Eagle3
from strategies.eagle3.training import Eagle3Trainee
from strategies.medusa import Medusa
from strategies.medusa.training import MedusaTrainee
from tests.export.conftest import checkpoint
from tests.strategies.test_trainees import batch_of
from tests.tiny import CONFORMANCE, PROMPTS, TARGET, decode, traces

SHIPPED = "pkg://strategies/heads/smollm2-360m/eagle3"


@pytest.fixture
def head(run, export, monkeypatch):
    """Exports one cell, with the copy made in this process. Returns the server's drafter and the comments."""

    def make(step):
        assert Path(step.output).exists() or plain.main(step.command[3:]) == 0

    def head(server, strategy, drafter, **options):
        run.chain(strategy, 2, 3, model=TARGET, drafter=str(drafter), options=options)
        [words], comments = export(server, "--cell", strategy)
        if server == "llama.cpp":
            return Path(comments.split(" --target-model-dir")[0].split()[-1]), comments
        if server == "trtllm":
            config = yaml.safe_load(Path(words[-1]).read_text())["speculative_config"]
            return Path(config["speculative_model"]), comments
        path = json.loads(words[-1])["model"] if server == "vllm" else words[words.index("EAGLE3") + 2]
        return Path(path), comments

    monkeypatch.setattr("harness.export.__main__.make", make)
    return head


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def changed(name, **config):
    folder = Path(shutil.copytree(CONFORMANCE / name, "changed")).absolute()
    (folder / "config.json").write_text(json.dumps(config_of(folder) | config))
    return folder


def rounds(drafter):
    return traces(decode(drafter.target, drafter, shapes.chain(3), PROMPTS[:2], tokens=16))


def trained(kind, target, **recipe):
    torch.manual_seed(0)
    trainee = kind(target, **recipe).to(target.device)
    ids = PROMPTS[0] + decode(target, prompts=PROMPTS[:1], tokens=24)[0].output_ids
    trainee.initialise(torch.rand(260, device=target.device), [batch_of(target, ids, 3, trainee.taps)])
    folders = Path("drafter").absolute(), Path("compact").absolute()
    for folder, compact in zip(folders, (False, True), strict=True):
        config, tensors = trainee.export(compact)
        plain.write(folder, config | {"specsweep_format": 1}, {k: v.cpu() for k, v in tensors.items()})
    return folders


@pytest.mark.parametrize(("strategy", "kind"), [("eagle3", Eagle3Trainee), ("medusa", MedusaTrainee)])
def test_a_compact_head_gets_its_output_heads_back(head, target, strategy, kind):
    whole, compact = trained(kind, target, vocabulary=56)
    assert head("vllm", strategy, whole)[0] == whole
    copy, comments = head("vllm", strategy, compact)
    assert "plain copy" in comments and copy.parent == Path("run/export").absolute()
    ours, wanted = (load_file(folder / "model.safetensors") for folder in (copy, whole))
    assert ours.keys() == wanted.keys()
    for name, tensor in wanted.items():  # Compact Medusa heads are in 8 bits.
        assert (ours[name].float() - tensor.float()).norm() <= 0.03 * tensor.float().norm()


def test_medusa_s_original_layout_is_converted(head, target):
    copy, _ = head("vllm", "medusa", CONFORMANCE / "medusa")
    assert config_of(copy)["model_type"] == "medusa"
    assert rounds(Medusa(target, str(copy))) == rounds(Medusa(target, str(CONFORMANCE / "medusa")))


def test_a_head_of_every_token_has_no_d2t(head, target):
    whole, _ = trained(Eagle3Trainee, target)
    tensors = load_file(whole / "model.safetensors")
    assert not {"d2t", "t2d"} & tensors.keys()
    order = torch.randperm(260)
    mapped = {"d2t": order - torch.arange(260), "lm_head.weight": tensors["lm_head.weight"][order]}
    save_file(tensors | mapped, Path(shutil.copytree(whole, "mapped"), "model.safetensors"))
    ours = load_file(head("vllm", "eagle3", Path("mapped").absolute())[0] / "model.safetensors")
    assert ours.keys() == tensors.keys() and ours["lm_head.weight"].equal(tensors["lm_head.weight"])


@pytest.mark.parametrize("server", ["vllm", "sglang", "llama.cpp", "trtllm"])
def test_a_new_head_with_its_own_taps_needs_no_copy(head, target, server, caplog):
    whole, _ = trained(Eagle3Trainee, target, vocabulary=56, taps=[3, 4, 7])
    path, comments = head(server, "eagle3", whole)
    assert path == whole and "Warning" not in comments and "cannot read" not in caplog.text
    assert not any("different taps" in note for note in Eagle3(target, str(whole)).notes)


@pytest.mark.parametrize("server", ["vllm", "llama.cpp"])
def test_nested_keys_move_to_the_top(head, target, server):
    source = changed("eagle3-specforge", eagle_config={TAPS: [0, 3, 6], "return_hidden_post_norm": True})
    copy, comments = head(server, "eagle3", source)
    assert (config_of(copy)[TAPS], config_of(copy)["norm_output"]) == ([1, 4, 7], True)
    assert ("ignores the norm_output" in comments) == (server == "llama.cpp")
    assert rounds(Eagle3(target, str(copy))) == rounds(Eagle3(target, str(source)))


def test_sglang_gets_its_architecture_and_its_numbering(head, target):
    source = changed("eagle3-speculators", **{TAPS: [2, 3, 7]})
    copy, _ = head("sglang", "eagle3", source)
    assert config_of(copy)["architectures"] == ["LlamaForCausalLMEagle3"]
    assert config_of(copy)["eagle_config"][TAPS] == [1, 2, 6]
    assert rounds(Eagle3(target, str(copy))) == rounds(Eagle3(target, str(source)))


def test_overrides_are_written_into_the_copy(head, target):
    source, options = CONFORMANCE / "eagle3", {"taps": [1, 4, 5], "rope_theta": 50.0, "norm_output": True}
    assert head("vllm", "eagle3", source)[0] == source
    copy, _ = head("trtllm", "eagle3", source, **options)
    ours = rounds(Eagle3(target, str(copy)))
    assert ours == rounds(Eagle3(target, str(source), **options)) != rounds(Eagle3(target, str(source)))
    assert config_of(copy)["eagle_config"]["return_hidden_post_norm"]


def test_taps_that_a_server_cannot_read(head, run, refusal, target, caplog):
    run.chain("eagle3-five", 2, 3, model=TARGET, drafter=checkpoint("five", target_layer_ids=[0, 1, 2, 3, 4]))
    for server, warned in (("llama.cpp", True), ("sglang", True), ("vllm", False)):
        comments = head(server, "eagle3", CONFORMANCE / "eagle3", taps=[2, 4, 8])[1]
        assert ("is after the last block" in comments) == warned
    assert "exactly three" in refusal("llama.cpp", "--cell", "eagle3-five")
    Eagle3Trainee(target, taps=[2, 4, 8])
    assert "from 1 to 7" in caplog.text


def test_sglang_gets_an_eagle_by_its_own_name(head, run, export):
    run.chain("eagle", 2, 3, model=TARGET, drafter=str(CONFORMANCE / "eagle"))
    [words], _ = export("sglang")
    assert config_of(Path(words[words.index("EAGLE") + 2]))["architectures"] == ["LlamaForCausalLMEagle"]


@pytest.mark.slow
def test_a_copy_that_cannot_be_made_here_is_left_to_the_script(run, export):
    run.chain("eagle3", 2, 3, drafter=SHIPPED)
    (copying, serving), comments = export("vllm")
    assert "could not be written" in comments and "org/target" in comments
    assert copying[:5] == ["python", "-m", "strategies.plain", "eagle3", SHIPPED]
    assert copying[-1] == json.loads(serving[-1])["model"]
