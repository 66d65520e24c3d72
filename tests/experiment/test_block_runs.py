"""`strategy=dflash` and `strategy=dspark` in a sweep."""

import pytest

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
