"""The arguments that reach each server, against the spellings in its own source."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

VLLM = ["vllm", "serve", "org/target", "--dtype", "float32", "--port", "8000", "--max-num-seqs", "1"]
SGLANG = (
    "python -m sglang.launch_server --model-path org/target --dtype float32 --port 30000 "
    "--max-running-requests 1"
)
LLAMA = "llama-server --model target-f32.gguf --parallel 1 --port 8080"


def checkpoint(name, tensors=(), **config):
    Path(name).mkdir()
    Path(name, "config.json").write_text(json.dumps(config))
    save_file({tensor: np.zeros(1) for tensor in tensors}, f"{name}/model.safetensors")
    return name


@pytest.mark.parametrize(
    ("strategy", "options", "expected"),
    [
        ("draft", {}, {"method": "draft_model", "model": "org/drafter"}),
        ("eagle3", {}, {"method": "eagle3", "model": "org/drafter"}),
        ("medusa", {}, {"method": "medusa", "model": "org/drafter"}),
        (
            "ngram",
            {"min_match": 2, "max_match": 5},
            {"method": "ngram", "prompt_lookup_min": 2, "prompt_lookup_max": 5},
        ),
    ],
)
def test_vllm(run, export, strategy, options, expected):
    run.chain(strategy, 1.5, 3, options=options)
    [[*words, config]], comments = export("vllm")
    assert words == [*VLLM, "--speculative-config"]
    assert json.loads(config) == {"num_speculative_tokens": 3, **expected}
    for part in ("measured 1.50x", "commit 001cd45", "not run on it", "specsweep's engine"):
        assert part in comments


def test_sglang_counts_the_root(run, export):
    run.dynamic("eagle3", 2).chain("draft", 1.5, 3).chain("ngram", 1.2, 4)
    model = "--speculative-draft-model-path org/drafter"
    expected = {
        "eagle3": f"EAGLE3 {model} --speculative-num-steps 5 --speculative-eagle-topk 3",
        "draft": f"STANDALONE {model} --speculative-num-steps 3 --speculative-eagle-topk 1",
        "ngram": "NGRAM --speculative-ngram-max-bfs-breadth 1",
    }
    for (cell, flags), count in zip(expected.items(), (16, 4, 5), strict=True):
        [words], _ = export("sglang", "--cell", cell)
        assert (
            " ".join(words)
            == f"{SGLANG} --speculative-algorithm {flags} --speculative-num-draft-tokens {count}"
        )


def test_llama_cpp_names_the_files_that_its_comments_make(run, export):
    run.chain("eagle3", 2, 3)
    [words], comments = export("llama.cpp")
    assert " ".join(words) == (
        f"{LLAMA} --spec-type draft-eagle3 --spec-draft-n-max 3 "
        "--spec-draft-model drafter-eagle3-f32.gguf --spec-draft-p-min 0"
    )
    assert "hf download org/target --local-dir target" in comments
    assert "convert_hf_to_gguf.py target --outtype f32 --outfile target-f32.gguf" in comments
    assert (
        "drafter-eagle3 --target-model-dir target --outtype f32 --outfile drafter-eagle3-f32.gguf" in comments
    )


def test_llama_cpp_matches_no_more_tokens_than_it_drafts(run, export):
    run.chain("ngram", 2, 3, options={"min_match": 1, "max_match": 6})
    [words], _ = export("llama.cpp")
    assert " ".join(words) == (
        f"{LLAMA} --spec-type ngram-simple --spec-draft-n-max 3 "
        "--spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3"
    )


def test_only_llama_cpp_quantises_a_self_drafter(run, export, refusal):
    run.chain("draft", 2, 3, drafter="org/target", options={"quantize": "int8"})
    [words], comments = export("llama.cpp")
    assert words[words.index("--spec-draft-model") + 1] == "target-f32-Q8_0.gguf"
    assert "llama-quantize target-f32.gguf target-f32-Q8_0.gguf Q8_0" in comments
    for server in ("vllm", "sglang"):
        assert "strategy.quantize=int8" in refusal(server, "--cell", "draft")


def test_how_the_target_was_loaded_carries_over(run, export):
    config = {"dtype": "float16", "revision": "v2", "trust_remote_code": True, "chat_template": "mine"}
    run.chain("eagle3", 2, 3, config=config, options={"taps": [1, 2, 3], "rope_theta": None})
    for server in ("vllm", "sglang"):
        [words], comments = export(server)
        assert "--revision v2 --dtype float16 --trust-remote-code" in " ".join(words)
        assert "The run set taps=[1, 2, 3]." in comments
        assert "chat template mine" in comments
    assert "target --outtype f16 --outfile target-f16.gguf" in export("llama.cpp")[1]


@pytest.mark.parametrize("server", ["sglang", "llama.cpp"])
def test_a_missing_strategy_is_refused(run, refusal, server):
    run.chain("medusa", 2, 3)
    assert "has no medusa strategy" in refusal(server, "--cell", "medusa")


def test_checkpoints_that_no_server_loads(run, export, refusal):
    ours = {"specsweep_format": 1, "model_type": "medusa"}
    drafters = {
        "eagle3-shipped": ("pkg://strategies/heads/smollm2-360m/eagle3", "compact copy"),
        "eagle3-packaged": ("pkg://mine/heads", "Give its folder"),
        "medusa-compact": (checkpoint("compact", ["mixes.0.weight"], **ours), "compact copy"),
        "medusa-original": (checkpoint("original", medusa_num_heads=2), "its own layout"),
    }
    for cell, (drafter, _) in drafters.items():
        run.chain(cell, 3, 2, drafter=drafter)
    run.chain("medusa-whole", 2, 2, drafter=checkpoint("whole.v2", ["lm_heads.0.weight"], **ours))
    for cell, (_, reason) in drafters.items():
        assert reason in refusal("vllm", "--cell", cell)
    [words], _ = export("vllm")
    assert json.loads(words[-1])["model"] == "./whole.v2"


def test_what_the_run_noted_of_its_drafter_is_repeated(run, export):
    run.chain("eagle3", 2, 2, notes=["The embedding of org/drafter is untrained.", "Two rows were left out."])
    comments = export("vllm")[1]
    assert "org/drafter is untrained" in comments and "rows" not in comments


def test_vllm_needs_equal_vocabularies(run, refusal):
    run.chain(
        "draft", 2, 2, model=checkpoint("big", vocab_size=64), drafter=checkpoint("small", vocab_size=60)
    )
    assert "equal vocabulary sizes" in refusal("vllm", "--cell", "draft")


def test_sglang_is_told_of_taps_that_it_would_miss(run, export):
    run.chain("eagle3", 2, 2, drafter=checkpoint("heads", eagle_aux_hidden_state_layer_ids=[2, 24, 32]))
    assert "taps are [2, 24, 32]" in export("sglang")[1]


@pytest.mark.parametrize("server", ["vllm", "sglang", "llama.cpp"])
def test_awkward_names_stay_data(run, export, server):
    name = '/models/it\'s a "model" $HOME `echo x`; é\nvllm stray \\'
    run.chain("draft", 2, 2, model=name, drafter=f"{name}2", config={"chat_template": "a\nvllm b\r\\"})
    run.chain("mine", 3, 2, model=name, strategy="mine\nvllm stray")
    [words], _ = export(server)
    assert server == "llama.cpp" or name in words
    assert server != "vllm" or json.loads(words[-1])["model"] == f"{name}2"


def test_a_terminal_control_character_is_refused(run, refusal):
    run.chain("ngram", 2, 2, model="/models/a\x03b")
    assert "control character" in refusal("vllm")


def test_home_is_expanded_since_quotes_would_stop_the_shell(run, export, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    run.chain("ngram", 2, 2, model="~/target")
    assert export("vllm")[0][0][2] == "/home/ada/target"


def test_the_command_imports_no_torch(run):
    heads = checkpoint(str(Path.cwd() / "heads"), ["mixes.0.weight"], specsweep_format=1)
    run.chain("medusa", 2, 2, drafter=heads)
    command = [sys.executable, "-X", "importtime", "-m", "harness.export", run.folder, "--to", "vllm"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert "vllm serve" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
