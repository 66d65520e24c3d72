"""`strategy=dflash` and `strategy=dspark` in a sweep."""

import shutil

import pytest
from safetensors.torch import load_file, save_file

from harness import gate
from harness.config.composer import quote
from tests.experiment.conftest import path_to
from tests.experiment.test_replay_runner import TALKS, assert_replay_equals_engine

DRAFTERS = [f"model.drafters.{name}={path_to(name)}" for name in ("dflash", "dspark")]


@pytest.mark.parametrize("trees", ["dynamic", pytest.param("sparse,adaptive", marks=pytest.mark.slow)])
def test_replay_gives_the_engines_rounds(run, prompts_file, trees):
    line = f"runner=engine,replay strategy=dflash,dspark tree={trees} batch_size=2"
    results = run(line, *DRAFTERS, *prompts_file(*TALKS))
    assert_replay_equals_engine(results, 1 + 2 * len(trees.split(",")))
    cells = results.summary.query("strategy != 'baseline' and runner == 'engine'")
    assert set(cells["lossless"]) == {"exact"} and not cells["remembers"].any()


def test_ddtree_is_stored_with_its_size_and_says_that_it_has_no_width(run):
    results = run("strategy=dflash tree=dynamic tree.nodes=9 tree.width=1 draft_length=3", *DRAFTERS)
    [cell] = results.summary.query("strategy == 'dflash'").itertuples()
    assert set(results.rounds.query("cell == @cell.cell")["drafted"]) == {cell.nodes} == {9}
    assert "tree.width" in str(cell.notes)


@pytest.mark.slow
def test_the_gate_fails_a_drafter_whose_taps_are_swapped(run, tmp_path, fixtures):
    def measured(name, drafter):
        line = "strategy=dspark tree=adaptive dataset.limit=4 max_new_tokens=32 batch_size=4"
        run(line, f"output_dir={quote(str(tmp_path / name))}", f"strategy.path={quote(str(drafter))}")
        return str(tmp_path / name)

    damaged = shutil.copytree(fixtures / "dspark", tmp_path / "drafter")
    tensors = load_file(fixtures / "dspark/model.safetensors")
    save_file(tensors | {"fc.weight": tensors["fc.weight"].roll(64, 1)}, tmp_path / "new")
    (tmp_path / "new").replace(damaged / "model.safetensors")
    reference = measured("reference", fixtures / "dspark")
    assert gate.main([measured("again", fixtures / "dspark"), reference]) == 0
    assert gate.main([measured("damaged", damaged), reference]) == 1
