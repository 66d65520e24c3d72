import errno
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness.__main__ import main
from harness.analysis import store
from harness.config.composer import quote
from harness.errors import UserError
from harness.experiment import folder, provenance
from harness.experiment.worker import Worker


@pytest.fixture
def ran(monkeypatch):
    """The names of the cells that were measured."""
    names, run = [], Worker.run
    monkeypatch.setattr(
        Worker,
        "run",
        lambda self, jobs, *rest: names.extend(job.name for job in jobs) or run(self, jobs, *rest),
    )
    return names


def test_the_same_command_runs_nothing_and_a_longer_sweep_only_its_new_cells(run, ran):
    first = run("draft_length=2,3")
    pd.testing.assert_frame_equal(run("draft_length=2,3").requests, first.requests)
    assert len(run("draft_length=2,3,4").summary) == 4
    assert ran == ["baseline", "ngram-chain-k2", "ngram-chain-k3", "ngram-chain-k4"]


def test_other_settings_never_mix_in_and_destroy_nothing(run, out):
    first = run("draft_length=2,3")
    (out / "notes.txt").write_text("mine")
    (out / "summary.csv").write_text("of the first")
    second = run("-m draft_length=2 max_new_tokens=5")
    assert len(second.summary) == 2 and set(second.requests["output_tokens"]) == {5}
    (aside,) = (out / "superseded").iterdir()
    pd.testing.assert_frame_equal(harness.load(aside).requests, first.requests)
    assert (out / "notes.txt").read_text() == "mine"
    assert (aside / "summary.csv").read_text() == "of the first"
    pd.testing.assert_frame_equal(
        run("draft_length=2,3").requests, first.requests
    )  # brought back, timings and all


def test_other_weights_prompts_or_code_are_measured_again(
    run, ran, tmp_path, fixtures, prompts_file, monkeypatch
):
    heads = shutil.copytree(fixtures / "medusa-vllm", tmp_path / "heads", copy_function=shutil.copyfile)

    def measured(prompt):
        ran.clear()
        run("-m strategy=medusa", f"strategy.path={quote(str(heads))}", *prompts_file([prompt]))
        return len(ran)

    assert [measured("Who?"), measured("Who?"), measured("Why?")] == [2, 0, 2]
    weights = bytearray((heads / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (heads / "model.safetensors").write_bytes(weights)
    assert measured("Why?") == 1
    monkeypatch.setattr(provenance, "harness_code", lambda: "edited")
    assert measured("Why?") == 2


def test_someone_elses_files_are_not_overwritten(run, out):
    out.mkdir()
    for name in ("summary.csv", "manifest.json"):
        (out / name).write_text("{}")
        with pytest.raises(UserError, match="another"):
            run("")
        assert (out / name).read_text() == "{}"
    with pytest.raises(UserError, match="Cannot use output_dir"):
        run("", f"output_dir={quote(str(out / 'summary.csv'))}")


def test_two_sweeps_cannot_share_a_folder(run, out):
    with folder.claim(out), pytest.raises(UserError, match="Another sweep"):
        run("")


@pytest.mark.parametrize(
    ("error", "code"), [(KeyboardInterrupt(), 130), (OSError(errno.ENOSPC, "No space"), 2)]
)
def test_ctrl_c_and_a_full_disk_leave_the_finished_cells(argv, out, monkeypatch, error, code):
    write = store.pq.write_table

    def failing(table, path, **options):
        if len(store.cell_names(out)) == 2 and path.name == "rounds.parquet":
            raise error
        write(table, path, **options)

    monkeypatch.setattr(store.pq, "write_table", failing)
    with pytest.raises(SystemExit) as ended:
        main(argv("-m draft_length=2,3"))
    assert ended.value.code == code
    assert harness.load(out).summary["cell"].tolist() == ["baseline", "ngram-chain-k2"]


@pytest.mark.skipif(sys.platform != "linux", reason="forks, to spare each victim the imports")
@pytest.mark.slow
def test_a_sweep_killed_ten_times_ends_like_an_unbroken_one(tiny, tmp_path):
    line = "-m strategy=medusa tree=sparse tree.nodes=4,5,6 draft_length=2,3,4 sampling.temperature=3"
    command = [
        sys.executable,
        Path(__file__).with_name("killed_sweep.py"),
        tmp_path,
        *tiny,
        *line.split(),
        "dataset.limit=1",
    ]
    subprocess.run(command, check=True, env=os.environ | {"OMP_NUM_THREADS": "1"})
    resumed, unbroken = harness.load(tmp_path / "killed"), harness.load(tmp_path / "unbroken")
    assert len(resumed.summary) == 10
    for table, columns in (
        ("requests", ["output_ids"]),
        ("rounds", ["accepted"]),
        ("summary", ["acceptance_rate"]),
    ):
        ours, theirs = (getattr(results, table)[["cell", *columns]] for results in (resumed, unbroken))
        pd.testing.assert_frame_equal(ours, theirs)


def test_a_damaged_cell_runs_again_and_a_copied_one_is_no_row(run, ran, out):
    run("draft_length=2,3")
    file = out / "cells/ngram-chain-k2/rounds.parquet"
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)
    shutil.copytree(out / "cells/ngram-chain-k3", out / "cells/ngram-chain-k3-copy")
    ran.clear()
    assert len(run("draft_length=2,3").summary) == 3 and ran == ["ngram-chain-k2"]
    assert {path.name for path in out.glob("damaged/*/*")} == {"ngram-chain-k2", "ngram-chain-k3-copy"}


def test_an_edit_of_what_a_plug_in_imports_is_measured(run, ran, tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    (tmp_path / "mine/strategy").mkdir(parents=True)
    (tmp_path / "mine/strategy/tuned.yaml").write_text("_target_: tuned_drafter.build\n")
    (tmp_path / "mine/tuned_drafter.py").write_text(
        "import tuned_settings\nfrom strategies.ngram import NGram\n\n"
        "def build(target):\n    return NGram(target, max_match=tuned_settings.LONGEST)\n"
    )
    for longest in (3, 3, 10):
        (tmp_path / "mine/tuned_settings.py").write_text(f"LONGEST = {longest}\n")
        run("strategy=tuned", "--config-dir", str(tmp_path / "mine"))
    assert ran == ["baseline", "tuned-chain-k4", "tuned-chain-k4"]
