"""Against the real llama.cpp, which `.ci/run` installs."""

import json
import shutil

import pytest
from safetensors.numpy import load_file, save_file

from harness.config.composer import quote
from tests.tiny import TARGET

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp's llama-server is not on PATH"),
]
ONE_THREAD = "runner.args=[--threads,1]"


@pytest.fixture(scope="module")
def write_gguf():
    pytest.importorskip("gguf")
    from tests.experiment.servers.gguf_file import write_gguf

    return write_gguf


@pytest.fixture(scope="module")
def target_gguf(write_gguf, tmp_path_factory):
    return write_gguf(TARGET, tmp_path_factory.mktemp("gguf") / "target.gguf")


@pytest.fixture
def weaker(write_gguf, tmp_path):
    """The folder and the GGUF file of a target that mistakes some letters for others."""
    folder = shutil.copytree(TARGET, tmp_path / "weaker")
    tensors = load_file(folder / "model.safetensors")
    tensors["lm_head.weight"][[*b"eas."]] = tensors["lm_head.weight"][[*b"ae.s"]]
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return quote(str(folder)), quote(write_gguf(folder, tmp_path / "weaker.gguf"))


@pytest.fixture
def respelt(write_gguf, tmp_path):
    """The target's GGUF file, in which pairs of tokens have each other's text."""

    def make(*pairs):
        folder = shutil.copytree(TARGET, tmp_path / "respelt")
        tokenizer = json.loads((folder / "tokenizer.json").read_text())
        ids = tokenizer["model"]["vocab"]
        for first, second in pairs:
            ids[first], ids[second] = ids[second], ids[first]
        (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
        return quote(write_gguf(folder, tmp_path / "respelt.gguf"))

    return make


def by_runner(table, column):
    return [list(table[table["cell"].str.contains(name)][column]) for name in ("engine", "llama_cpp")]


def test_its_tokens_and_a_drafts_rounds_are_the_engines(run, target_gguf, weaker):
    folder, file = weaker
    results = run(
        f"-m runner=engine,llama_cpp strategy=draft,ngram dataset.limit=6 max_new_tokens=48 {ONE_THREAD}",
        *(f"model.drafters.draft={folder}", f"runner.gguf={quote(target_gguf)}", f"runner.draft_gguf={file}"),
    )
    summary = results.summary.set_index(["runner", "strategy"])
    assert list(summary["lossless"]) == ["exact"] * 6
    assert summary.loc["llama_cpp", ["speedup_low", "speedup_high", "server_version"]].notna().all(axis=None)
    ours, theirs = by_runner(results.requests, "output_ids")
    assert ours == theirs
    ours, theirs = by_runner(results.rounds.query("strategy == 'draft'"), "emitted")
    assert ours == theirs
    assert set(ours) == {1, 2, 3, 4, 5}
    lengths = summary["accepted_length"]
    assert lengths["llama_cpp", "draft"] == lengths["engine", "draft"]
    assert lengths["llama_cpp", "ngram"] > 1


@pytest.mark.parametrize("length", [13, 16])
def test_tokens_that_its_stream_leaves_out_are_found(run, respelt, prompts_file, length):
    """The answer begins "Hello! I am Gus", and this file spells its Gu as the two bytes of an é."""
    file = respelt(("G", "\xc3"), ("u", "\xa9"))
    line = f"-m runner=engine,llama_cpp strategy=draft max_new_tokens={length} {ONE_THREAD}"
    results = run(line, f"runner.gguf={file}", *prompts_file(["Be Gus, who sells apples."]))
    ours, theirs = by_runner(results.requests, "output_ids")
    assert ours == theirs
    assert ours[0][12] == ord("G")
    ours, theirs = by_runner(results.summary, "accepted_length")
    assert ours == theirs


def test_sampling_in_a_batch(run, target_gguf):
    line = "runner=llama_cpp strategy=draft sampling.temperature=1.5 sampling.top_k=3 batch_size=2"
    summary = run(f"{line} dataset.limit=6 {ONE_THREAD}", f"runner.gguf={quote(target_gguf)}").summary
    assert list(summary["lossless"]) == ["exact"] * 2, list(summary["reason"])
    assert summary["lossless_tokens"].min() > 40
    assert summary["accepted_length"][1] > 2


def test_a_drafter_with_another_vocabulary_fails_its_cell(run, target_gguf, respelt):
    keys = f"runner.gguf={quote(target_gguf)}", f"runner.draft_gguf={respelt(('x', 'y'))}"
    summary = run(f"runner=llama_cpp strategy=draft {ONE_THREAD}", *keys).summary
    assert list(summary["status"]) == ["ok", "failed"]
    assert "fell back to plain decoding" in summary["reason"][1]


def test_a_running_server_is_checked_against_the_cell(run, stand_ins, target_gguf):
    flags = "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 4 --threads 1"
    url = stand_ins.url("--model", target_gguf, *flags.split(), program=["llama-server"])
    right, wrong = (
        run(f"runner=llama_cpp strategy={s} runner.url={url}").summary for s in ("ngram", "draft")
    )
    assert list(right["status"]) == ["skipped", "ok"], list(right["reason"])
    assert right["lossless"][1] == "exact"
    assert "runs with --spec-type ngram-simple, and not draft-simple" in wrong["reason"][1]
