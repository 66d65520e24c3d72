"""What a release stored opens whole and gives the same values. A newer format is refused."""

import json
import shutil
from dataclasses import asdict

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import harness
from harness import gate, report
from harness.analysis import store
from harness.engine import checkpoint, shapes
from harness.errors import UserError
from harness.plan.costs import read_costs
from harness.plan.predict import Predictor
from harness.plan.ranks import read_ranks
from harness.plan.replay import Replay
from tests.formats import FORMATS, HEADS, head_values, open_head, run_values
from tests.tiny import EXPECTED

RUNS = [FORMATS / str(version) for version in range(1, store.FORMAT_VERSION + 1)]
UNSEALED = shutil.ignore_patterns(store.CHECKSUMS, ".*.sha256")  # for a copy that is edited
TRAINED = [FORMATS / str(version) for version in range(1, checkpoint.FORMAT_VERSION + 1)]


def versions(folders):
    return pytest.mark.parametrize("release", folders, ids=lambda folder: folder.name)


def read(file):
    return json.loads(file.read_bytes())


def raise_version(file, key):
    content = read(file)
    file.write_text(json.dumps(content | {key: content[key] + 1}))


@versions(RUNS)
def test_a_run_gives_its_stored_summary_and_the_targets_tokens(release):
    assert read(release / "run/manifest.json")["format_version"] == int(release.name)
    assert run_values(release / "run") == [pytest.approx(row) for row in read(release / "run.json")]
    requests = harness.load(release / "run").requests
    assert len(requests) == 9
    for row in requests.itertuples():
        assert row.output_ids == EXPECTED["prompts"][int(row.prompt_id) - 1]["greedy_ids"][:16]


@versions(RUNS)
def test_every_stored_field_of_a_run_is_read(release):
    results = harness.load(release / "run")
    for folder in (release / "run/cells").iterdir():
        facts, record = read(folder / "cell.json"), store.read_cell(release / "run", folder.name)
        assert {key: getattr(record.facts, key) for key in facts} == facts
        assert record.config == (folder / "config.yaml").read_text()
        for file in folder.glob("*.parquet"):
            stored, loaded = pq.read_table(file), getattr(results.select(cell=folder.name), file.stem)
            columns = loaded[stored.column_names].astype(object)
            assert columns.where(columns.notna(), None).to_dict("records") == stored.to_pylist()


@versions(RUNS)
def test_a_stored_run_makes_a_report(release, tmp_path):
    run = shutil.copytree(release / "run", tmp_path / "run")
    report.main([str(run)])
    assert "eagle3" in (run / "report.html").read_text(encoding="utf-8")


def test_a_run_of_format_1_keeps_every_figure_of_the_first_release():
    """`figures.json` holds each numeric column of the summary, as that release computed it."""
    stored = pd.DataFrame(read(FORMATS / "1/figures.json"), dtype=float).reset_index(drop=True)
    found = harness.load(FORMATS / "1/run").summary[list(stored)].astype(float)
    assert (stored["speedup_low"] < stored["speedup_high"]).sum() == 2
    pd.testing.assert_frame_equal(found, stored, rtol=1e-9, atol=1e-12)


def test_an_old_run_that_gains_a_cell_is_closed_to_the_old_reader(tmp_path):
    run = shutil.copytree(RUNS[0] / "run", tmp_path / "run")
    store.write_cell(run, store.CellRecord(store.CellFacts(cell="new", strategy="ngram", runner="replay")))
    assert store.read_manifest(run)["format_version"] == store.FORMAT_VERSION > 1


def test_a_newer_run_is_refused(tmp_path):
    run = shutil.copytree(RUNS[-1] / "run", tmp_path / "run")
    raise_version(run / "manifest.json", "format_version")
    with pytest.raises(UserError, match=rf"results format {store.FORMAT_VERSION + 1}.*Upgrade"):
        harness.load(run)


@versions(RUNS)
def test_a_stored_plan_opens_and_its_ranks_replay_its_cell(release):
    folder = release / "planned"
    results, stored = harness.load(folder), read(folder / "plan/plan.json")
    assert json.loads(json.dumps(asdict(results.plan.stored))).items() >= stored.items()
    ranks, costs = (folder / "plan" / name for name in stored["files"])
    tree = shapes.paths(file=str(folder / "best_tree.json")).paths
    replayed = Replay(read_ranks(ranks)).rounds(tree)
    real = results.rounds[results.rounds["cell"] == results.plan.best.cell]
    assert replayed.to_numpy().tolist() == real[list(replayed)].to_numpy().tolist()
    [again] = Predictor(read_ranks(ranks), read_costs(costs), "eagle3")(tree, [1], trimmed=False)
    assert again.speedup == pytest.approx(read(folder / "best_tree.json")["predicted"])


def test_newer_ranks_and_plans_are_refused(tmp_path):
    folder = shutil.copytree(RUNS[-1] / "planned", tmp_path / "planned", ignore=UNSEALED)
    raise_version(folder / "plan/plan.json", "format_version")
    with pytest.raises(UserError, match="Upgrade"):
        harness.load(folder)
    [path] = folder.glob("plan/ranks-*")
    header = json.dumps({"format_version": store.FORMAT_VERSION + 1})
    pq.write_table(pq.read_table(path).replace_schema_metadata({"specsweep": header}), path)
    with pytest.raises(UserError, match="Upgrade"):
        read_ranks(path)


def test_fields_and_columns_that_a_later_release_adds_are_no_obstacle(tmp_path):
    old, new = (
        RUNS[-1] / "planned",
        shutil.copytree(RUNS[-1] / "planned", tmp_path / "planned", ignore=UNSEALED),
    )
    for file in new.rglob("*.json"):
        file.write_text(json.dumps(read(file) | {"later": 1}))
    for file in new.rglob("*.parquet"):
        table = pq.read_table(file)
        pq.write_table(table.append_column("later", pa.repeat(1, len(table))), file)
    assert run_values(new) == run_values(old)
    assert harness.load(new).plan.stored == harness.load(old).plan.stored
    for cell in store.cell_names(old):
        assert store.read_cell(new, cell) == store.read_cell(old, cell)
    before, after = (read_ranks(next(folder.glob("plan/ranks-*"))) for folder in (old, new))
    assert [turn.ranks.tolist() for turn in after] == [turn.ranks.tolist() for turn in before]


@pytest.mark.parametrize(("accepted_length", "code"), [(1.5, gate.PASSED), (1.6, gate.FAILED)])
def test_a_gates_reference_of_format_1_still_finds_its_cell(tmp_path, capsys, accepted_length, code):
    """Users commit references, so this one is spelled out as the first release writes it."""
    sampling = {"temperature": 0.0, "top_k": 0, "top_p": 1.0, "max_new_tokens": 16, "ignore_eos": False}
    tree = {"tree": "sparse", "draft_length": 3.0, "nodes": 8.0, "tree_width": None, "paths": None}
    machine = {"batch_size": 1, "backend": "auto", "device": "cpu"}
    cell = {
        "name": "ngram sparse K=3 N=8",
        "status": "ok",
        "lossless": "exact",
        "target": "tests/fixtures/conformance/target",
        "dataset": "file",
        "setting": {
            "target": "sha256:e673b0d1e883a6c5",
            "dataset": "ee11eb0a7bf1f545",
            "dtype": "float32",
            **sampling,
        },
        "design": {"strategy": "ngram", **tree},
        "hints": {"options": "{}", "verify": "greedy", "seed": 0, "drafter": "74234e98afe7", **machine},
        "measures": {"accepted_length": {"value": accepted_length, "variance": 0.0, "residuals": []}},
    }
    reference = {"kind": "specsweep reference", "format_version": 1, "cells": [cell]}
    (tmp_path / "reference.json").write_text(json.dumps(reference))
    assert gate.main([str(FORMATS / "1/run"), str(tmp_path)]) == code
    assert "missing" not in capsys.readouterr().out


@versions(TRAINED)
@pytest.mark.parametrize("name", HEADS)
def test_a_head_gives_its_stored_scores(target, release, name, caplog):
    folder, stored = release / "heads" / name, read(release / "heads.json")[name]
    assert read(folder / "config.json")["specsweep_format"] == int(release.name)
    found = head_values(target, folder)
    assert found["scores"] == pytest.approx(stored["scores"], abs=1e-3)
    assert found["accepted"] == stored["accepted"]
    assert any(found["accepted"])
    assert "config keys" not in caplog.text


@pytest.mark.parametrize("name", HEADS)
def test_a_newer_head_is_refused(target, name, tmp_path):
    folder = shutil.copytree(TRAINED[-1] / "heads" / name, tmp_path / name)
    raise_version(folder / "config.json", "specsweep_format")
    with pytest.raises(UserError, match=r"newer specsweep.*Upgrade"):
        open_head(target, folder)
