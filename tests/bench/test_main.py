import shutil
from itertools import count

import pandas as pd
import pytest
import torch

from harness.bench import decoding, passes, suffix, suite, synthetic
from harness.bench.__main__ import main
from harness.bench.bandwidth import sum_streams
from harness.bench.findings import Findings
from harness.bench.models import BenchModel, Options
from harness.engine import Engine
from tests.tiny import CONFORMANCE, TARGET, random_model

QUICK = ["--device", "cpu", "--prompts", "1", "--tokens", "4", "--repeats", "2"]


def bench(folder, *arguments):
    assert main([*QUICK, "--output-dir", str(folder), *arguments]) == 0
    return pd.read_csv(folder / "measurements.csv"), pd.read_csv(folder / "targets.csv")


def test_decode_sets_each_strategy_against_its_peer(here, tmp_path):
    arguments = ["--models", TARGET, "--draft", TARGET, "--sections", "decode", "--tokens", "12"]
    found, ratios = bench(tmp_path, *arguments)
    rates = found[found["unit"] == "tokens/round"].set_index("case")["median"]
    # The draft model is the target, so rounds emit 5, 5 and the 1 token that is left.
    assert (rates["draft, chain of 4"], rates["baseline"]) == (pytest.approx(11 / 3), 1)
    peers = {
        f"transformers {mode}, {dtype}"
        for mode in decoding.MODES.values()
        for dtype in ("float32", "bfloat16")
    }
    assert peers < set(rates.index) and len(ratios) == 3
    assert found["hardware"][0] in (tmp_path / "bench.md").read_text()
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_a_ratio_pairs_prompts_and_takes_the_faster_dtype_on_each(monkeypatch):
    rates = {
        "baseline": [10, 20, 6],
        "transformers plain, float32": [5, 3, 6],
        "transformers plain, bfloat16": [1, 4, None],
        "ngram, chain of 4": [1, 1, 1],
    }
    monkeypatch.setattr(decoding, "_sweep", lambda *_: Findings({"tokens/s": pd.DataFrame(rates)}))
    [ratio] = decoding.decode(BenchModel("m"), Options("cpu")).record()["ratios"]
    assert (ratio["median"], ratio["low"], ratio["high"]) == (2, 1, 5)


def test_the_bandwidth_share_is_the_time_that_the_weights_need_over_the_steps(monkeypatch):
    seconds = count(1)
    monkeypatch.setattr(passes, "stopwatch", lambda work, _: (work(), next(seconds).__float__)[1])
    monkeypatch.setattr(passes, "read_time", lambda _, size: lambda: 2.0)
    with torch.inference_mode():
        found = passes.passes(model := BenchModel("m", TARGET), Options("cpu", repeats=1))
    # The seven passes that fit take 1 to 7 seconds, and the step 8.
    assert [ratio.item() for ratio in found.ratios.values()] == [25, 8, 4]
    assert found.samples["GB/s"]["baseline"].item() == pytest.approx(model.weight_bytes()[1] / 8e9)


def test_prefill_sets_a_prompt_against_one_a_tenth_as_long(here, monkeypatch):
    lengths, run = [], Engine.prefill
    monkeypatch.setattr(
        Engine, "prefill", lambda *args: lengths.append(len(args[2].prompt_ids)) or run(*args)
    )
    monkeypatch.setattr(passes, "stopwatch", lambda work, _: (work(), float(lengths[-1]).__float__)[1])
    monkeypatch.setitem(passes.LONG_PROMPT, "cpu", 75)
    found = passes.prefill(BenchModel.named("synthetic-tiny-hybrid").on_disk(), Options("cpu", repeats=1))
    assert lengths == [7, 70]
    assert found.ratios["prefill of 70 tokens over 7 tokens, ms"].item() == 10


def test_a_synthetic_drafter_has_a_cost_and_no_rate(here, tmp_path):
    found, ratios = bench(tmp_path, "--models", "synthetic-tiny", "--sections", "trees")
    drafted = found[found["case"].str.startswith("eagle3")]
    assert set(drafted["unit"]) == {"ms/round", "nodes/round", decoding.BOOKKEEPING}
    assert drafted["case"].nunique() == 6
    assert len(ratios) == 6 and ratios["measure"].str.endswith("ms/round").all()
    assert "random weights" in (tmp_path / "bench.md").read_text()


@pytest.mark.parametrize(
    "model", ["synthetic-tiny", pytest.param("synthetic-tiny-hybrid", marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_every_synthetic_drafter_loads_whole_and_is_timed_under_three_trees(here, tmp_path, model):
    found, ratios = bench(tmp_path, "--models", model, "--sections", "drafters")
    nodes = found[found["unit"] == "nodes/round"].set_index("case")["median"]
    for strategy in ("eagle", "eagle3", "mtp", "dflash", "dspark"):
        assert nodes[[f"{strategy}, chain of 4", f"{strategy}, dynamic 8, depth 4"]].tolist() == [4, 8]
        assert nodes[f"{strategy}, adaptive, up to 4"] == 0
    assert len(ratios) == 18


def test_the_suffix_section_drafts_from_what_it_indexed(here, monkeypatch, tmp_path):
    for name, size in {"INDEXED": 800, "PROMPT": 20, "ANSWER": 80, "PHRASES": 500}.items():
        monkeypatch.setattr(suffix, name, size)
    found, ratios = bench(tmp_path, "--models", TARGET, "--sections", "suffix")
    nodes = found[found["unit"] == "nodes/round"].set_index("case")["median"]
    assert nodes["chain of 7, a new answer"] < 3 < nodes["chain of 7, an answer seen before"] <= 7
    assert ratios["median"].item() == found[found["unit"] == "µs/draft"]["median"].max()


def test_an_interrupted_run_keeps_its_sections_and_a_name_stays_text(here, monkeypatch, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setitem(suite.SECTIONS, "kernels", interrupt)
    model = shutil.copytree(TARGET, tmp_path / "=a|$\\x$<b>")
    with pytest.raises(SystemExit, match="130"):
        bench(tmp_path, "--models", str(model), "--sections", "passes", "kernels")
    assert set(pd.read_csv(tmp_path / "measurements.csv")["model"]) == {f"'{model.name}"}
    assert "<b>" not in (tmp_path / "bench.md").read_text()
    found, _ = bench(tmp_path, "--models", TARGET, "--sections", "memory", "growth")
    assert set(found["section"]) == {"passes", "memory", "growth"}
    assert "kernels: synthetic-llama-3.1-8b: FAILED" in (tmp_path / "bench.md").read_text()


def test_a_failed_section_fails_the_command(tmp_path, capsys):
    arguments = ["--models", TARGET, "--sections", "passes", "--time-limit", "0.01"]
    assert main([*QUICK, "--output-dir", str(tmp_path), *arguments]) == 1
    assert "passes: target: FAILED" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--models", f"{TARGET}/config.json"], "is a file"),
        (["--models", TARGET, "--eagle3", str(CONFORMANCE / "expected.json")], "is a file"),
        (["--models", TARGET, TARGET], "same name"),
        (["--models", synthetic.LLAMA_8B, "--eagle3", TARGET], "random weights"),
        (["--device", "tpu"], "not available"),
        (["--time-limit", "nan"], "invalid seconds"),
    ],
)
def test_a_mistake_is_explained(tmp_path, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        bench(tmp_path, *arguments)
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("streams", [2, 8])
def test_the_bandwidth_reader_reads_every_value_once(streams):
    buffer = torch.arange(20_001) % 7
    assert sum_streams(buffer.float(), streams) == buffer.sum()


def test_weight_bytes_count_a_table_only_where_a_pass_reads_it(tmp_path):
    assert BenchModel.named(synthetic.LLAMA_8B).weight_bytes() == (
        2 * 8_030_261_248,
        2 * (8_030_261_248 - 128_256 * 4096),
    )
    assert BenchModel.named("synthetic-qwen3.5-0.8b").weight_bytes() == (2 * 752_393_024,) * 2
    held, read = BenchModel("tied", random_model(tmp_path, tie_word_embeddings=True)).weight_bytes()
    assert held == read
