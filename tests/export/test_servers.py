"""The arguments that reach each server, against the spellings in its own source."""

import json
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
import yaml
from tokenizers import Tokenizer
from tokenizers.models import WordLevel

from harness.export.servers import SERVERS
from harness.export.sglang import LONGER_CONTEXT
from tests.export.conftest import checkpoint
from tests.tiny import CONFORMANCE

VLLM = ["vllm", "serve", "org/target", "--dtype", "float32", "--port", "8000", "--max-num-seqs", "1"]
SGLANG = (
    "python -m sglang.launch_server --model-path org/target --dtype float32 --port 30000 "
    "--max-running-requests 1"
)
LLAMA = "llama-server --model target-f32.gguf --parallel 1 --port 8080"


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
    [[*words, config]], comments = export("vllm", "--cell", strategy)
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


def test_ready_files_of_one_name_are_quantised_apart(run, export):
    for name in "ab":
        facts = {"runner": "llama_cpp", "runner_options": {"gguf": f"/{name}/model.gguf"}}
        run.chain(f"ngram-{name}", 2, 2, model_options={"quantize": "int8"}, **facts)
    one, other = (export("llama.cpp", "--cell", f"ngram-{name}")[0][0][2] for name in "ab")
    assert one != other and one.endswith("-Q8_0.gguf")


def test_how_the_target_was_loaded_carries_over(run, export):
    config = {"dtype": "float16", "revision": "v2", "trust_remote_code": True, "chat_template": "mine"}
    run.chain("eagle3", 2, 3, config=config, options={"taps": [1, 2, 3], "rope_theta": None})
    for server in ("vllm", "sglang"):
        [words], comments = export(server)
        assert "--revision v2 --dtype float16 --trust-remote-code" in " ".join(words)
        assert "The run set taps=[1, 2, 3]." in comments
        assert "chat template mine" in comments
    assert "target --outtype f16 --outfile target-f16.gguf" in export("llama.cpp")[1]


@pytest.mark.parametrize("server", ["sglang", "llama.cpp", "trtllm"])
def test_a_missing_strategy_is_refused(run, refusal, server):
    run.chain("medusa", 2, 3)
    assert "has no medusa strategy" in refusal(server, "--cell", "medusa")


def test_another_package_s_checkpoint_is_refused(run, refusal):
    run.chain("eagle3", 3, 2, drafter="pkg://mine/heads")
    assert "Give its folder" in refusal("vllm", "--cell", "eagle3")


def test_what_the_run_noted_of_its_drafter_is_repeated(run, export):
    run.chain("eagle3", 2, 2, notes=["The embedding of org/drafter is untrained.", "Two rows were left out."])
    comments = export("vllm")[1]
    assert "org/drafter is untrained" in comments and "rows" not in comments


@pytest.mark.parametrize("server", SERVERS)
def test_a_draft_model_needs_the_targets_vocabulary(run, export, refusal, server):
    target = checkpoint("big", text_config={"vocab_size": 400})
    for name, size, words in (
        ("big", 400, "ab"),
        ("near", 272, "a"),
        ("far", 271, "a"),
        ("swapped", 400, "ba"),
    ):
        if name != target:
            run.chain(f"draft-{name}", 2, 2, model=target, drafter=checkpoint(name, vocab_size=size))
        Tokenizer(WordLevel({word: index for index, word in enumerate(words)})).save(f"{name}/tokenizer.json")
    assert "equal vocabulary sizes" in refusal(server, "--cell", "draft-far")
    assert "token 0 of swapped" in refusal(server, "--cell", "draft-swapped")
    if server == "llama.cpp":  # It allows 128 tokens of padding.
        assert "draft-simple" in export(server, "--cell", "draft-near")[0][0]
    else:
        assert "equal vocabulary sizes" in refusal(server, "--cell", "draft-near")


@pytest.mark.parametrize(("positions", "allowed"), [(2048, True), (8192, False), (None, True)])
def test_sglang_is_let_use_a_drafter_with_a_shorter_context(run, export, tmp_path, positions, allowed):
    (tmp_path / "bin/python").write_text(f"#!/bin/sh\nprintf '%s\\0\\1' \"${LONGER_CONTEXT}\"")
    target = checkpoint("target", max_position_embeddings=8192)
    run.chain("draft", 2, 2, model=target, drafter=checkpoint("small", max_position_embeddings=positions))
    assert export("sglang")[0] == [["1" * allowed]]


def test_the_host_port_and_dtype_may_be_given(run, export):
    run.chain("ngram", 2, 2)
    [words], comments = export("vllm", "--host", "::1", "--port", "81", "--dtype", "bfloat16")
    assert "--dtype bfloat16 --host ::1 --port 81" in " ".join(words) and "float32. On a GPU" not in comments
    assert "float32. On a GPU" in export("vllm")[1]
    with pytest.raises(SystemExit):
        export("vllm", "--port", "65536")


def test_recorded_answers_take_the_checkpoint_s_dtype(run, export):
    replayed = {"runner": "replay", "runner_options": {"answers": "recorded"}}
    run.chain("ngram", 2, 2, model=checkpoint("big", torch_dtype="bfloat16"), **replayed)
    assert export("vllm", "--cell", "ngram")[0][0][3:5] == ["--dtype", "bfloat16"]


def test_with_a_converter_the_script_makes_each_file_once(run, export, tmp_path):
    (tmp_path / "bin/python").write_text('#!/bin/sh\nfor last; do :; done\necho "$2" >> "$last"')
    Path("convert.py").touch()
    run.chain("draft", 2, 2, model=checkpoint("big"), drafter=checkpoint("small"))
    for _ in range(2):
        [words], _ = export("llama_cpp", "--converter", "convert.py", "--files", "my files")
        files = [Path(words[words.index(flag) + 1]) for flag in ("--model", "--spec-draft-model")]
        assert [file.read_text() for file in files] == ["./big\n", "./small\n"]
    assert sorted(Path("my files").absolute().iterdir()) == files


def test_a_server_gets_the_flags_that_it_was_timed_with(run, export):
    options = {"args": ["--tensor-parallel-size", "2"]}
    run.chain("ngram", 2, 2, runner="vllm", runner_options=options)
    assert export("vllm", "--cell", "ngram")[0][0][-2:] == options["args"]
    assert "--tensor-parallel-size" not in export("sglang", "--cell", "ngram")[0][0]


@pytest.mark.parametrize("server", SERVERS)
@pytest.mark.parametrize(("key", "value"), [("adapter", "my/lora"), ("quantize", "int8")])
def test_a_changed_target_is_carried_or_refused(run, export, refusal, server, key, value):
    run.chain("ngram", 2, 2, model_options={key: value})
    for cell in ((), ("--cell", "ngram"), ("--cell", "baseline")):
        if (server, key) == ("llama.cpp", "quantize"):
            [words], comments = export(server, *cell)
            assert words[2] == "target-f32-Q8_0.gguf" and "llama-quantize target-f32.gguf" in comments
        else:
            assert f"model.{key}={value}" in refusal(server, *cell)


MODEL = "--speculative-draft-model-path org/drafter"
STEPS = "--speculative-num-steps 3 --speculative-eagle-topk 1"


@pytest.mark.parametrize(
    ("strategy", "sglang", "llama"),
    [
        ("dflash", f"DFLASH {MODEL}", "draft-dflash"),
        ("dspark", f"DSPARK {MODEL} --speculative-dspark-block-size 3", "draft-dspark"),
        ("mtp", f"NEXTN {STEPS}", "draft-mtp"),
        ("eagle", f"EAGLE {MODEL} {STEPS}", None),
        ("suffix", None, None),
    ],
)
def test_the_other_strategies(run, export, refusal, strategy, sglang, llama):
    drafter = None if strategy in ("mtp", "suffix") else "org/drafter"
    run.chain(strategy, 2, 3, drafter=drafter)
    [words], comments = export("vllm")
    config = json.loads(words[-1])
    assert "must be a checkpoint" not in comments
    assert (config["method"], config["num_speculative_tokens"]) == (strategy, 3)
    assert config.get("model") == drafter
    if sglang:
        expected = f"{SGLANG} --speculative-algorithm {sglang} --speculative-num-draft-tokens 4"
        assert " ".join(export("sglang")[0][0]) == expected
    else:
        assert f"has no {strategy} strategy" in refusal("sglang", "--cell", strategy)
    if llama:
        [words], comments = export("llama.cpp")
        assert " ".join(words).startswith(f"{LLAMA} --spec-type {llama} --spec-draft-n-max 3")
        assert ("--spec-draft-model" in words) == ("--target-model-dir" in comments) == (strategy != "mtp")
    else:
        assert f"has no {strategy} strategy" in refusal("llama.cpp", "--cell", strategy)


def test_a_ddtree_of_width_one_is_no_chain(run, export):
    run.add("dflash", 2, tree="dynamic", draft_length=7, nodes=31, tree_width=1, verify="rejection")
    comments = export("vllm", "--cell", "dflash")[1]
    assert "neither measured nor predicted" in comments and "draft_sample_method" in comments


def test_deepspec_s_dflash_is_served_as_a_dspark(run, export):
    drafter = checkpoint("block", architectures=["Qwen3DSparkModel"], markov_rank=0)
    run.chain("dflash", 2, 3, drafter=drafter, options={"full_block": True, "taps": None})
    [words], comments = export("vllm")
    assert json.loads(words[-1])["method"] == "dspark" and "The run set full_block=True. vLLM" in comments


def test_llama_cpp_refuses_what_its_converter_would(run, refusal):
    run.chain("dspark", 2, 3, drafter=checkpoint("gated", markov_head_type="gated")).chain("mtp", 2, 3)
    run.chain("dflash", 2, 3, drafter=checkpoint("tapless", dflash_config={"mask_token_id": 1}))
    run.chain("dflash-theirs", 2, 3, drafter=checkpoint("theirs", speculators_model_type="dflash"))
    run.chain("dflash-narrow", 2, 3, drafter=str(CONFORMANCE / "dflash2"))
    assert "selector_top_k" in refusal("llama.cpp", "--cell", "dflash-narrow")
    assert "names no taps" in refusal("llama.cpp", "--cell", "dflash")
    assert "layout of speculators" in refusal("llama.cpp", "--cell", "dflash-theirs")
    assert "Markov head of type gated" in refusal("llama.cpp", "--cell", "dspark")
    assert "target's own checkpoint" in refusal("llama.cpp", "--cell", "mtp")


def test_an_adaptive_chain_is_kept_only_where_the_server_has_one(run, export):
    run.adaptive("draft", 2).adaptive("dspark", 2).adaptive("ngram", 2)
    kept = {("llama.cpp", "draft"), ("llama.cpp", "dspark"), ("vllm", "dspark")}
    for server, cell in product(SERVERS, ("draft", "dspark", "ngram")):
        [words], comments = export(server, "--cell", cell)
        assert ("cannot express" not in comments) == ((server, cell) in kept)
        adapts = words[-2:] == ["--spec-draft-p-min", "0.4"] or "adaptive_verification" in words[-1]
        assert adapts == ((server, cell) in kept)


def test_a_plug_in_is_not_taken_for_the_built_in_of_its_name(run, refusal):
    run.chain("suffix", 2, 3, groups={"strategy": {"_target_": "mine.Suffix"}})
    assert "no plug-in suffix strategy" in refusal("vllm", "--cell", "suffix")


@pytest.mark.parametrize("server", SERVERS)
def test_awkward_names_stay_data(run, export, server):
    name = '/models/it\'s a "model" $HOME `echo x`; é\nvllm stray \\'
    run.chain("draft", 2, 2, model=name, drafter=f"{name}2", config={"chat_template": "a\nvllm b\r\\"})
    run.chain("mine", 3, 2, model=name, strategy="mine\nvllm stray")
    [words], _ = export(server)
    assert server == "llama.cpp" or name in words
    assert server != "vllm" or json.loads(words[-1])["model"] == f"{name}2"
    if server == "trtllm":
        assert (
            yaml.safe_load(Path(words[-1]).read_text())["speculative_config"]["speculative_model"]
            == f"{name}2"
        )


def test_a_terminal_control_character_is_refused(run, refusal):
    run.chain("ngram", 2, 2, model="/models/a\x03b")
    assert "control character" in refusal("vllm")


def test_home_is_expanded_since_quotes_would_stop_the_shell(run, export, monkeypatch):
    monkeypatch.setenv("HOME", "/home/ada")
    run.chain("ngram", 2, 2, model="~/target")
    assert export("vllm")[0][0][2] == "/home/ada/target"


def test_the_command_imports_no_torch(run):
    head = checkpoint(str(Path.cwd() / "head"), ["lm_head.weight"], draft_vocab_size=8)
    run.chain("eagle3", 2, 2, drafter=head)
    command = [sys.executable, "-X", "importtime", "-m", "harness.export", run.folder, "--to", "vllm"]
    done = subprocess.run(command, capture_output=True, text=True, check=True, cwd=Path(__file__).parents[2])
    assert "vllm serve" in done.stdout
    assert "torch" not in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
