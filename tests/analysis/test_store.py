import json
import multiprocessing
import shutil
from dataclasses import replace

import pytest

from harness.analysis import load, store
from harness.errors import UserError
from tests.analysis import synthetic


def record(name="ngram", **facts):
    request, rounds = synthetic.turn("007", [(2, 1, 2)])
    divergence = store.DivergenceRow(
        prompt_id="007", position=1, baseline_token=None, token=4, logit_gap=None, tie=False
    )
    facts = store.CellFacts(cell=name, strategy="ngram", notes=["é"], overrides=[], tree_paths=[[0]], **facts)
    return store.CellRecord(facts, "a: é\n", [request], rounds, [synthetic.pair(request)], [divergence])


def test_a_cell_reads_back_as_written(tmp_path):
    store.write_cell(tmp_path, record())
    assert store.read_cell(tmp_path, "ngram") == record()


def test_a_cell_replaces_its_namesake_and_leaves_nothing_behind(tmp_path):
    store.write_cell(tmp_path, record(status="failed"))
    store.write_cell(tmp_path, record())
    assert store.read_facts(tmp_path, "ngram").status == "ok"
    assert [path.name for path in (tmp_path / "cells").iterdir()] == ["ngram"]


def test_a_write_that_fails_halfway_keeps_the_old_cell(tmp_path):
    store.write_cell(tmp_path, record())
    broken = replace(record(seed=1), pairs=[replace(record().pairs[0], tokens="many")])
    with pytest.raises(ValueError, match="many"):
        store.write_cell(tmp_path, broken)
    assert store.read_cell(tmp_path, "ngram") == record()


def test_a_killed_sweep_opens_without_its_half_written_cell(tmp_path):
    store.update_manifest(tmp_path, {})
    assert load(tmp_path).summary.empty
    store.write_cell(tmp_path, record())
    (tmp_path / "cells" / ".123-abc").mkdir()
    (tmp_path / "cells" / ".123-abc" / "cell.json").write_text('{"cell": "hal')
    assert list(load(tmp_path).summary["cell"]) == ["ngram"]


def write_many(folder, worker):
    for index in range(8):
        store.update_manifest(folder, {"models": {f"{worker}-{index}": "revision"}})
        store.write_cell(folder, record(f"cell-{worker}-{index}"))


def test_processes_share_a_folder_without_losing_anything(tmp_path):
    other = multiprocessing.get_context("spawn").Process(target=write_many, args=(tmp_path, 0))
    other.start()
    mine = 0
    while other.is_alive():
        mine += 1
        store.update_manifest(tmp_path, {"models": {f"mine-{mine}": "revision"}})
        other.join(0.02)
    assert other.exitcode == 0
    assert len(store.read_manifest(tmp_path)["models"]) == 8 + mine
    assert len(load(tmp_path).summary) == 8


@pytest.mark.parametrize("name", ["../up", "a/b", ".hidden", ""])
def test_a_cell_name_cannot_leave_its_folder(tmp_path, name):
    with pytest.raises(ValueError, match="cannot name"):
        store.write_cell(tmp_path, record(name))


def test_a_newer_format_is_refused_for_reading_and_writing(tmp_path):
    (tmp_path / "manifest.json").write_text(json.dumps({"format_version": store.FORMAT_VERSION + 1}))
    for action in (lambda: load(tmp_path), lambda: store.write_cell(tmp_path, record())):
        with pytest.raises(UserError, match="Upgrade specsweep"):
            action()


@pytest.mark.parametrize("file", ["manifest.json", "cells/ngram/cell.json", "cells/ngram/rounds.parquet"])
def test_a_damaged_file_is_named(tmp_path, file):
    store.write_cell(tmp_path, record())
    (tmp_path / file).write_bytes(b"\xff\x00 damaged")
    with pytest.raises(UserError, match=file):
        load(tmp_path)


@pytest.mark.parametrize(
    "file", ["cell.json", "config.yaml", "SHA256SUMS", *map("{}.parquet".format, store.SCHEMAS)]
)
def test_a_flipped_bit_is_found_anywhere_in_a_cell(tmp_path, file):
    path = store.write_cell(tmp_path, record()) / file
    whole = path.read_bytes()
    assert store.damage(tmp_path, "ngram") is None
    for place in range(0, len(whole), 1 + len(whole) // 15):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
        assert "does not match SHA256SUMS" in store.damage(tmp_path, "ngram")


def test_parquet_checks_its_own_pages_too(tmp_path):
    folder = store.write_cell(tmp_path, record())
    (folder / "SHA256SUMS").unlink()
    assert store.damage(tmp_path, "ngram") is None
    content = (folder / "rounds.parquet").read_bytes()
    (folder / "rounds.parquet").write_bytes(content.replace(b"007", b"006", 1))
    with pytest.raises(UserError, match=r"rounds\.parquet.*checksum"):
        load(tmp_path)


@pytest.mark.parametrize("file", ["cell.json", "pairs.parquet"])
def test_a_cell_that_lacks_a_file_is_damaged(tmp_path, file):
    (store.write_cell(tmp_path, record()) / file).unlink()
    assert file in store.damage(tmp_path, "ngram")
    with pytest.raises(UserError, match=file):
        load(tmp_path)


@pytest.mark.parametrize("action", [shutil.copytree, shutil.move])
def test_a_copied_or_renamed_cell_is_not_another_row(tmp_path, action):
    action(store.write_cell(tmp_path, record()), tmp_path / "cells/other")
    assert "copied or renamed" in store.damage(tmp_path, "other")
    with pytest.raises(UserError, match="other holds the cell ngram"):
        load(tmp_path)


def test_a_folder_that_is_no_run_is_refused(tmp_path):
    with pytest.raises(UserError, match="is not a run"):
        load(tmp_path / "absent")
