"""One sweep compares all the strategies, and the gate watches each."""

import json
import shutil

import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import harness
from harness import gate
from harness.config.composer import Composer, quote
from harness.experiment.provenance import ROOT
from tests.experiment.test_replay_runner import TALKS, assert_replay_equals_engine
from tests.tiny import CONFORMANCE

STRATEGIES = sorted(set(Composer([]).options("strategy")) - {"baseline"})
UPSTREAM = json.loads((CONFORMANCE / "expected_block.json").read_text())["prompts"]


def sweep(folder, *overrides):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(ROOT)
        fixed = ["+experiment=conformance", "dataset.limit=3", "max_new_tokens=24", "report=false"]
        return harness.run([*fixed, f"output_dir={quote(str(folder))}", *overrides])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sweep(folder := tmp_path_factory.mktemp("nine"))
    return folder


def test_one_sweep_gives_a_table_of_all_nine(folder):
    results = harness.load(folder)
    cells = results.summary.set_index("strategy").drop("baseline")
    assert sorted(cells.index) == STRATEGIES and len(cells) == 9
    assert set(cells["lossless"]) == {"exact"} and (cells["accepted_length"] > 1).all()
    assert cells.index[cells["remembers"]].tolist() == ["suffix"]
    rows = (folder / "tables/summary.md").read_text(encoding="utf-8").splitlines()
    for name, cell in cells.iterrows():
        assert any(row.startswith(f"| {name} ") and f"{cell.accepted_length:.2f}" in row for row in rows)
    for (name, prompt), rounds in results.rounds.query("not final").groupby(["strategy", "prompt_id"]):
        if name in ("eagle", "mtp", "dflash"):
            expected = UPSTREAM[int(prompt) - 1]["accepted"][f"{name}_chain4"]
            assert rounds["accepted"].tolist() == expected[: len(rounds)]


def test_the_gate_passes_a_replay_of_each_and_fails_each_that_accepts_less(folder, tmp_path):
    reference, worse, verdict = (str(tmp_path / name) for name in ("reference", "worse", "verdict.md"))
    assert gate.main([str(folder), reference, "--update"]) == 0
    sweep(tmp_path / "replay", "runner=replay")
    assert gate.main([str(tmp_path / "replay"), reference, "--tolerance", "0"]) == 0

    for file in shutil.copytree(folder, tmp_path / "worse").glob("cells/*/rounds.parquet"):
        table = pq.read_table(file)
        halved = pc.divide(table["accepted"], 2)
        pq.write_table(table.set_column(table.column_names.index("accepted"), "accepted", halved), file)
        file.with_name("SHA256SUMS").unlink()
    assert gate.main([worse, reference, "--markdown", verdict]) == 1
    assert "FAILED in 9 of 10 cells" in (tmp_path / "verdict.md").read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("settings", ["batch_size=1", "batch_size=2 sampling.temperature=1 verify=match"])
def test_each_replays_trees_adaptive_chains_and_later_turns(tmp_path, prompts_file, settings):
    line = f"runner=engine,replay tree=dynamic,adaptive max_new_tokens=12 {settings}"
    results = sweep(tmp_path / "out", *line.split(), *prompts_file(*TALKS))
    assert_replay_equals_engine(results, 2 * len(STRATEGIES) + 1)
    assert set(results.summary["lossless"].dropna()) == {"exact"}
