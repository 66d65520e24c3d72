import json
import sys

import pandas as pd
import pytest
import torch
import yaml

import harness
from harness.__main__ import main
from harness.analysis import store
from harness.config.composer import quote
from harness.engine import Engine
from harness.errors import IncompatibleError
from harness.runners import engine

BLOCK_DRAFTER = """
from harness.engine import Draft, Drafter


class Constant(Drafter):
    def __init__(self, target, token: int):
        super().__init__(target)
        self.token = token

    def propose(self, tree):
        return Draft.chain(tree.roots, tree.roots.new_full((len(tree.roots), tree.depth), self.token))
"""


def by_cell(results):
    return results.summary.set_index("cell")


def test_a_sweep_loads_its_target_once_and_gives_the_reference_tokens(run, fixtures, monkeypatch):
    loads, load = [], engine.load_model
    monkeypatch.setattr(engine, "load_model", lambda **keys: loads.append(keys) or load(**keys))
    results = run("draft_length=2,3 strategy=draft,ngram,medusa,eagle3")
    assert len(loads) == 1

    summary = by_cell(results)
    assert len(summary) == 9
    assert set(summary["status"]) == {"ok"} and set(summary["lossless"]) == {"exact"}
    assert summary.loc["draft-chain-k3", "acceptance_rate"] == 1  # the draft is the target
    assert summary.loc["baseline", "speedup"] == 1
    assert (summary["peak_memory_bytes"] > 0).all() and (summary["target_s"] > 0).all()
    expected = json.loads((fixtures / "expected.json").read_text())["prompts"]
    assert len(results.requests) == 9 * 2
    for row in results.requests.itertuples():
        assert row.output_ids == expected[int(row.prompt_id) - 1]["greedy_ids"][:12]
        assert "".join(row.output_pieces) == row.output_text
    assert set(results.pairs["cell"]) == set(summary.index) - {"baseline"}
    assert set(results.pairs["tokens"]) == {11}


def test_the_manifest_and_configs_say_what_ran_and_hold_no_path_that_was_not_typed(
    run, out, fixtures, monkeypatch
):
    monkeypatch.chdir(fixtures)
    results = run(
        "model.path=target dataset.path=prompts.jsonl strategy=medusa model.drafters.medusa=medusa",
        "model.drafters.draft=null",
        "model.drafters.eagle3=null",
    )
    manifest = json.loads((out / "manifest.json").read_text())
    assert manifest["format_version"] == store.FORMAT_VERSION and "commit" in manifest
    assert manifest["packages"]["torch"] == torch.__version__
    assert manifest["hardware"]["threads"] == torch.get_num_threads()
    assert {path: revision[:7] for path, revision in manifest["models"].items()} == dict.fromkeys(
        ["target", "medusa"], "sha256:"
    )
    assert set(manifest["datasets"]) == set(results.summary["dataset_hash"])
    config = yaml.safe_load((out / "cells/medusa-chain-k4/config.yaml").read_text())
    assert (config["strategy"]["path"], config["draft_length"]) == ("medusa", 4)
    for file in [*out.rglob("*.json"), *out.rglob("*.yaml")]:
        assert str(fixtures) not in file.read_text() and str(out) not in file.read_text()


def test_no_text_is_stored_on_request(run):
    results = run("keep_text=false")
    assert results.requests[["prompt_text", "output_text", "output_pieces"]].isna().all().all()
    assert results.rounds["rejected"].notna().any() and results.rounds["rejected_text"].isna().all()


def test_repeats_and_batches_keep_their_tokens_and_each_has_its_pair(run):
    results = run("repeats=2 batch_size=3 dataset.limit=4 strategy=eagle3 tree=dynamic")
    key = ["prompt_id", "turn", "repeat"]
    own = results.requests[results.requests["strategy"] == "eagle3"]
    assert len(own) == 8 and own[key].values.tolist() == results.pairs[key].values.tolist()
    assert set(results.summary["lossless"]) == {"exact"}
    assert results.rounds["live"].max() == 3


def test_without_interleaving_the_baseline_cell_is_the_reference(run):
    results = run("interleave=false")
    assert results.pairs.empty
    cell = by_cell(results).loc["ngram-chain-k4"]
    assert (cell["lossless"], cell["lossless_tokens"]) == ("exact", 24) and cell["speedup"] > 0


def test_what_cannot_work_is_an_error_alone_and_a_skipped_row_in_a_sweep(run, argv, out):
    with pytest.raises(IncompatibleError, match="reaches depth 4"):
        run("strategy=medusa draft_length=5")
    assert not out.exists()  # not even the baseline was timed
    assert main(argv("-m strategy=medusa,eagle3 draft_length=4,5 model.drafters.eagle3=null")) == 0
    summary = by_cell(harness.load(out))
    assert set(summary.index[summary["status"] == "ok"]) == {"baseline", "medusa-chain-k4"}
    assert "reaches depth 4" in summary.loc["medusa-chain-k5", "reason"]
    assert "model.drafters.eagle3=" in summary.loc["eagle3-chain-k4", "reason"]


@pytest.mark.parametrize(
    ("crash", "reason"),
    [(lambda: torch.empty(2**60, dtype=torch.uint8), "Out of memory"), (lambda: 1 / 0, "ZeroDivisionError")],
)
def test_a_crash_fails_one_cell_and_the_exit_and_is_tried_again(argv, out, monkeypatch, crash, reason):
    advance, command = Engine.advance, argv("-m draft_length=2,3")
    with monkeypatch.context() as patch:
        patch.setattr(
            Engine, "advance", lambda self, *a: crash() if self.shape.depth == 2 else advance(self, *a)
        )
        assert main(command) == 1
    summary = by_cell(harness.load(out))
    assert summary["status"].tolist() == ["ok", "failed", "ok"]
    assert reason in summary.loc["ngram-chain-k2", "reason"]
    assert main(command) == 0


def test_a_users_block_drafter_needs_one_class_and_one_file(run, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "mine/strategy").mkdir(parents=True)
    (tmp_path / "mine/block_drafter.py").write_text(BLOCK_DRAFTER)
    (tmp_path / "mine/strategy/constant.yaml").write_text("_target_: block_drafter.Constant\ntoken: 0\n")
    results = run("strategy=constant,ngram", "--config-dir", str(tmp_path / "mine"))
    cell = by_cell(results).loc["constant-chain-k4"]
    assert cell[["lossless", "acceptance_rate", "accepted_length"]].tolist() == ["exact", 0, 1]
    assert set(results.rounds.query("strategy == 'constant'")["drafted"]) == {4}


@pytest.mark.slow
def test_a_launcher_gives_the_same_cells_each_with_a_baseline_from_its_own_job(run, tmp_path):
    pytest.importorskip("hydra_plugins.hydra_submitit_launcher")
    line = "strategy=medusa,eagle3 model.drafters.eagle3=null interleave=false"
    launched = run(f"{line} hydra/launcher=submitit_local")
    local = run(line, f"output_dir={quote(str(tmp_path / 'local'))}")
    columns = ["cell", "status", "lossless", "accepted_length"]
    pd.testing.assert_frame_equal(launched.summary[columns], local.summary[columns])
    assert set(launched.pairs["cell"]) == {"medusa-chain-k4"}
    assert set(next(iter(launched.manifests.values()))["hardware_by_cell"]) == {"baseline", "medusa-chain-k4"}


def test_a_batch_has_an_interval_with_a_width_and_a_shallow_tree_says_so(run):
    results = run("strategy=draft tree=sparse tree.nodes=2 draft_length=4 batch_size=2 dataset.limit=4")
    cell = results.summary.iloc[1]
    for timings in (results.requests, results.pairs):
        assert list(timings["slice_s"].map(sum)) == pytest.approx(list(timings["share_s"]))
    assert cell["speedup_low"] < cell["speedup"] < cell["speedup_high"]
    assert "The tree ends at depth 2" in cell["notes"]
