"""The vLLM and SGLang runners, and all that servers share, against stand-ins."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from harness.analysis import store
from harness.config.composer import Composer, quote
from harness.config.sweep import expand
from harness.errors import CellError, UserError
from harness.experiment.dry_run import dry_run
from harness.experiment.inputs import Inputs
from harness.export.__main__ import main as export
from harness.runners.servers.client import Reply
from harness.runners.servers.drafting import Drafting
from tests.experiment.servers.stand_in import EOS, TIE_AT, decode

BOTH = pytest.mark.parametrize("runner", ["vllm", "sglang"])
LONGER = "dataset.limit=4 max_new_tokens=24"
DRAFTING = ("--speculative-config", json.dumps({"method": "draft_model", "num_speculative_tokens": 4}))
COUNTING = ("--per-request-spec-decode-metrics", "detailed")
BOS = 256
slow = pytest.mark.slow


def cells(results):
    return results.summary.set_index("strategy")


def prompts_sent(stand_ins):
    bodies = [entry["request"] for entry in stand_ins.entries("request") if not entry["method"]]
    return [body.get("prompt") or body["input_ids"] for body in bodies if body["stream"]][1:]


@BOTH
@pytest.mark.parametrize("merge", [pytest.param(1, marks=slow), 3])
def test_tokens_and_rounds_are_the_servers_own(run, stand_ins, runner, merge):
    results = run(
        f"-m runner={runner} strategy=draft,ngram {LONGER}", *stand_ins.keys(f"--test-merge {merge}")
    )
    summary, prompts = cells(results), prompts_sent(stand_ins)
    assert list(summary["lossless"]) == ["exact"] * 3
    assert set(results.requests["finish_reason"]) == {"stop", "length"}
    for strategy, depth in (("baseline", 0), ("draft", 4), ("ngram", 4)):
        lookup = (runner, strategy) == ("vllm", "ngram")
        passes = [list(decode(prompt, 24, [EOS], depth, lookup)) for prompt in prompts]
        outputs = results.requests.query("strategy == @strategy")["output_ids"]
        assert list(outputs) == [[token for tokens, *_ in each for token in tokens] for each in passes]
        if merge == 1 or not lookup:  # Its rounds without a draft are then only bounded.
            assert summary.loc[strategy, "rounds"] == sum(len(each) - 1 for each in passes)
    assert summary[["speedup_low", "end_to_end_speedup_high", "round_s"]].notna().all(axis=None)
    assert set(results.rounds["strategy"]) == {"baseline", *["draft"] * (runner == "vllm")}
    others = [paused for entry in stand_ins.entries("request") for paused in entry["paused"]]
    assert all(others)
    assert others or sys.platform != "linux"


@pytest.mark.parametrize(("runner", "flag"), [("vllm", "--tensor-parallel-size"), ("sglang", "--tp-size")])
def test_the_server_starts_with_the_exported_command(run, stand_ins, out, capsys, runner, flag):
    cell = cells(run(f"runner={runner} strategy=draft", *stand_ins.keys(f"{flag} 2"))).loc["draft"]
    capsys.readouterr()
    assert export([str(out), "--to", runner, "--cell", cell["cell"]]) == 0
    (started,) = (entry["argv"] for entry in stand_ins.entries("argv") if entry["method"])
    lines = [line.removesuffix("\\") for line in capsys.readouterr().out.splitlines() if line.startswith(" ")]
    exported = [words for words in map(shlex.split, lines) if words[0] != "--port"]
    assert len(exported) > 3
    assert all(started[started.index(words[0]) :][: len(words)] == words for words in exported)
    assert started[-2:] == [flag, "2"]
    assert {"--no-enable-prefix-caching", "--disable-radix-cache"} & set(started)
    assert shlex.split(cell["server_command"])[3:] == started


def test_concurrent_requests_and_later_turns(run, stand_ins, prompts_file):
    talks = prompts_file(*([f"Say {index}.", "More."] for index in range(7)))
    began = time.perf_counter()
    results = run(
        "runner=vllm strategy=draft batch_size=3 repeats=2", *talks, *stand_ins.keys("--test-pass-s 0.01")
    )
    summary = cells(results)
    assert max(e["live"] for e in stand_ins.entries("request") if e["request"]["prompt"][0] == BOS) == 3
    assert list(summary["lossless"]) == ["exact"] * 2
    assert list(results.requests.groupby("cell").size()) == [28, 28]
    assert results.conversations["total_s"].sum() < time.perf_counter() - began
    assert results.requests["share_s"].sum() < results.requests["decode_s"].sum()
    assert summary["mean_live"].between(1, 3, "right").all()


@pytest.mark.parametrize(
    ("runner", "fault", "reason"),
    [
        ("vllm", "death", "exited with code 3. The end of its log:\nRuntimeError: the engine's last words"),
        ("vllm", "plain", "fell back to plain decoding"),
        ("sglang", "error", "The engine failed on this request"),
        ("sglang", "rewritten", "runs with --speculative-num-steps 1, and not 4"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("sglang", "death", "the engine's last words"),
                ("sglang", "plain", "fell back to plain decoding"),
                ("vllm", "error", "The engine failed on this request"),
                ("vllm", "cut", "broke off an answer"),
                ("sglang", "cut", "broke off an answer"),
                ("vllm", "refusal", "400: .*out of vocabulary"),
                ("sglang", "refusal", "400: .*out of vocabulary"),
                ("vllm", "no_start", "did not start.*\n.*unknown architecture"),
                ("vllm", "hang", "sent nothing for 3 s.*\n.*last words"),
                ("sglang", "never_ready", "not ready after 6 s.*\nLoading the weights"),
            ]
        ),
    ],
)
def test_a_failure_costs_only_its_own_cell(run, stand_ins, caplog, runner, fault, reason):
    waits = {"hang": "runner.timeout_s=3", "never_ready": "runner.startup_s=6"}.get(fault, "")
    keys = stand_ins.keys(f"--test-fault {fault}")
    summary = cells(run(f"-m runner={runner} strategy=draft,ngram {waits}", *keys))
    assert dict(summary["status"]) == {"baseline": "ok", "draft": "failed", "ngram": "ok"}
    assert summary["reason"].str.contains(reason)["draft"], summary["reason"]["draft"]
    assert "Traceback" not in caplog.text
    assert not summary["notes"].str.contains("alternated").any()


def test_a_drafter_with_memory_starts_each_repeat_afresh(run, stand_ins):
    run("runner=sglang strategy=ngram repeats=2", *stand_ins.keys())
    sent = [(e["pid"], *e["request"]["input_ids"]) for e in stand_ins.entries("request") if e["method"]]
    assert len(set(sent)) == len(sent) == 6  # a warm-up and two prompts, on each of two servers


@pytest.mark.parametrize(("drafted", "fails"), [(4, False), (0, True)])
def test_a_layer_in_the_targets_own_files_must_draft_as_a_model_does(drafted, fails):
    cell = SimpleNamespace(
        is_baseline=False, strategy=SimpleNamespace(name="mtp"), tree=None, drafter_path=None
    )
    drafting = Drafting("vllm", cell, SimpleNamespace(nodes=4), fixed=True)
    reply = Reply([7] * 3, False, [(3, 1.0)], drafted=drafted, accepted=drafted // 4, longest=4)
    drafting.see(replace(reply, drafting_rounds=drafted // 4))
    with pytest.raises(CellError, match="plain decoding") if fails else nullcontext():
        drafting.end()


@pytest.mark.parametrize(
    ("runner", "fault", "verdict", "gap"), [("vllm", "tie", "tie", 0.01), ("sglang", "wrong", "fault", 3.2)]
)
def test_a_divergence_is_weighed_by_the_plain_server(run, stand_ins, runner, fault, verdict, gap):
    results = run(
        f"runner={runner} strategy=draft interleave=false", *stand_ins.keys(f"--test-fault {fault}")
    )
    assert cells(results).loc["draft", "lossless"] == verdict
    assert results.divergences[["position", "logit_gap"]].to_numpy().tolist() == [
        [TIE_AT, pytest.approx(gap)]
    ]
    assert [e["method"] for e in stand_ins.entries("request") if not e["request"]["stream"]] == [None]


@slow
@pytest.mark.parametrize(("runner", "fault"), [("vllm", "hot"), ("sglang", "unfiltered")])
def test_sampled_output_is_tested_against_the_servers_scores(run, stand_ins, runner, fault):
    line = f"runner={runner} strategy=draft sampling.temperature=0.9 sampling.top_k=5 ignore_eos=true"
    summary = cells(
        run(f"{line} dataset.limit=6 max_new_tokens=80", *stand_ins.keys(f"--test-fault {fault}"))
    )
    assert list(summary["lossless"]) == ["exact", "fault"]
    assert summary.loc["baseline", "lossless_tokens"] > 400


@pytest.mark.parametrize("cause", ["memory_share", pytest.param("lock", marks=slow)])
def test_servers_that_do_not_fit_together_alternate(run, stand_ins, tmp_path, cause):
    line = f"runner=vllm strategy=draft {LONGER} runner.blocks=2" + " memory_share=0" * (cause != "lock")
    summary = cells(run(line, *stand_ins.keys(f"--test-lock {tmp_path}/device" * (cause == "lock"))))
    measured = [e for e in stand_ins.entries("request") if e["request"]["max_tokens"] == 24]
    order = [bool(entry["method"]) for entry in measured]
    assert order[::2] == order[1::2]
    assert sum(order[:4]) == sum(order[4:]) == 2
    assert not any(entry["paused"] for entry in measured)
    assert summary["notes"].str.contains("alternated in blocks").all()
    assert summary.loc["draft", ["speedup_low", "lossless"]].notna().all()


def test_a_running_server_that_speculates_is_no_baseline(run, stand_ins):
    summary = cells(
        run(f"runner=vllm strategy=draft runner.url={stand_ins.url('serve', 'm', *DRAFTING, *COUNTING)}/v1")
    )
    assert dict(summary["status"]) == {"baseline": "skipped", "draft": "ok"}
    assert summary.loc["draft", "lossless"] == "exact"
    assert summary.loc["draft", "accepted_length"] > 2
    assert summary[["speedup", "dtype", "server_command"]].isna().all(axis=None)


def test_two_running_servers_give_a_speed_up(run, stand_ins):
    """They have SGLang's defaults: no times, and chunks that hold every token so far."""
    tree = "--speculative-algorithm STANDALONE --speculative-num-steps 4 --speculative-num-draft-tokens 5"
    plain, drafting = (stand_ins.url("--test-merge", "2", *flags) for flags in ([], tree.split()))
    summary = cells(run(f"runner=sglang strategy=draft runner.url={drafting} runner.baseline_url={plain}"))
    assert list(summary["lossless"]) == ["exact"] * 2
    assert summary["speedup"].notna().all()
    assert summary["notes"].str.contains("is estimated").all()


@slow
@pytest.mark.parametrize(
    ("flags", "line", "reason"),
    [
        ((), "strategy=ngram", "fell back"),
        (DRAFTING, "strategy=draft", "so that it drafts and counts"),
        ((*DRAFTING, *COUNTING), "strategy=draft draft_length=2", "drafts 4 tokens a round, and not 2"),
        ((*DRAFTING, *COUNTING), "strategy=draft draft_length=6", "at most 4 tokens a round, and not 6"),
        ((*DRAFTING, *COUNTING), "strategy=ngram", "drafts in every round"),
        ((*DRAFTING, *COUNTING), "strategy=baseline", "speculates"),
    ],
)
def test_a_running_server_is_not_labelled_with_other_settings(run, stand_ins, flags, line, reason):
    cell = run(f"runner=vllm {line} runner.url={stand_ins.url('serve', 'm', *flags)}").summary.iloc[-1]
    assert cell["status"] == "failed"
    assert reason in cell["reason"]


def test_the_api_key_is_sent_and_never_stored(run, stand_ins, out, monkeypatch, capsys):
    monkeypatch.setenv("VLLM_API_KEY", "open-sesame")
    summary = cells(run("runner=vllm strategy=draft", *stand_ins.keys("--test-fault death")))
    assert summary.loc["baseline", "status"] == "ok"
    assert "last words [API key]" in summary.loc["draft", "reason"]
    assert not any(b"open-sesame" in file.read_bytes() for file in out.rglob("*") if file.is_file())
    assert "open-sesame" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("runner.args=[--api_key,hush]", "would be stored"),
        ("runner.args=[-hft,hush]", "would be stored"),
        ("runner.executable=[env,'HF_TOKEN=hush',vllm]", "would be stored"),
        ("runner.args=[--max-num-seqs,1]", "would overrule"),
        ("runner=sglang runner.url=http://127.0.0.1:1 repeats=2", "the last one's answers"),
        ("runner=llama_cpp runner.gguf=a.gguf model.quantize=int8", "used as it is"),
        ("runner.url=http://me:hush@127.0.0.1:1", "no password"),
        ("runner.api_key_env=hush", "name of an environment variable"),
        ("runner.args=[--speculative-config.method,ngram]", "would overrule"),
        ("runner.url=http://127.0.0.1:1 runner.args=[-tp,2]", "no effect"),
        ("-m runner.url=http://127.0.0.1:1 draft_length=2,4", "asks it for several"),
        ("runner.timeout_s=0", "runner.timeout_s"),
        ("runner.executable=no-such-program", "Cannot find the program"),
        ("sampling.temperature=1 verify=typical", "its own rule"),
        ("tree=kary", "only chains"),
    ],
)
def test_a_mistake_is_refused_before_a_server_starts(run, out, line, message):
    with pytest.raises(UserError, match=message) as error:
        run(line if line.startswith("runner=") else f"runner=vllm {line}")
    assert "hush" not in str(error.value)
    assert not out.exists()


@slow
def test_a_dry_run_starts_each_server_and_stops_it(argv, stand_ins):
    line = argv("-m runner=vllm strategy=draft,ngram", *stand_ins.keys("--test-fault no_start"))
    assert [each.outcome for each in dry_run(expand(Composer(line)))] == ["runs", "fails", "runs"]


@slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_sweep(argv, stand_ins, out, number):
    line = argv("-m runner=vllm strategy=ngram,draft memory_share=0 report=false runner.blocks=1")
    command = [sys.executable, "-m", "harness", *line, *stand_ins.keys("--test-fault hang")]
    heed = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # A shell's background job ignores it.
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, text=True, preexec_fn=heed, **pipes) as sweep:
        while not stand_ins.entries("stuck") and sweep.poll() is None:
            time.sleep(0.1)
        sweep.send_signal(number)
        errors = sweep.stderr.read()
    assert stand_ins.entries("stuck"), errors
    assert not stand_ins.survivors(patience=30)
    assert store.cell_names(out) == ["baseline", "ngram-chain-k4"]
    if number == signal.SIGINT:
        assert sweep.returncode == 130
        assert "the engine's last words" in errors
        assert "Traceback" not in errors


def test_files_are_converted_once(run, stand_ins, tmp_path):
    """The converter is a stand-in, as the real one refuses the tiny tokenizer."""
    converter = tmp_path / "convert_hf_to_gguf.py"
    converter.write_text("import sys\nopen(sys.argv[-1], 'w').write('half')\nsys.exit('no such tokenizer')")
    line, key = (
        "runner=llama_cpp strategy=baseline runner.executable=[false]",
        f"runner.converter={quote(str(tmp_path))}",
    )
    with pytest.raises(UserError, match=r"runner\.converter"):
        run(line)
    assert "no such tokenizer" in run(line, key).summary["reason"][0]
    assert not list(tmp_path.rglob("*.gguf"))
    (lock,) = tmp_path.rglob("*.gguf.lock")
    (left := lock.with_name(f"{lock.stem}-killed")).mkdir()
    (left / "half.gguf").touch()
    converter.write_text("import sys\nopen(sys.argv[-1], 'w').write('whole')")
    assert "did not start" in run(line, key).summary["reason"][0]
    assert "did not start" in run(line).summary["reason"][0]
    assert [file.read_text() for file in tmp_path.rglob("*.gguf")] == ["whole"]


def test_a_resumed_sweep_notices_a_new_program_or_file_but_not_the_converter(argv, tmp_path):
    """As llama.cpp's does, this converter has imports that cannot be followed."""
    program, file, converter = (tmp_path / name for name in ("server", "model.gguf", "convert.py"))
    converter.write_text("import sys\nsys.path.append('elsewhere')\nimport not_installed")
    program.touch(0o755)
    file.write_text("old")
    keys = {"executable": program, "gguf": file, "converter": converter}
    sweep = expand(
        Composer(argv("runner=llama_cpp", *(f"runner.{k}={quote(str(v))}" for k, v in keys.items())))
    )

    def fingerprint():
        return Inputs(sweep).fingerprint(sweep.cells[0])

    first = fingerprint()
    assert fingerprint() == first
    os.utime(program, (0, 0))
    upgraded = fingerprint()
    file.write_text("new")
    assert len({first, upgraded, fingerprint()}) == 3
