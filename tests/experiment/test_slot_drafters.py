"""`mtp` and `eagle` in whole sweeps."""

import pytest

from harness.config.composer import quote
from tests.experiment.test_replay_runner import assert_replay_equals_engine
from tests.mtp_models import Bundle
from tests.tiny import TARGET


@pytest.mark.parametrize("strategy", ["eagle", "mtp"])
def test_a_replay_gives_the_engines_rounds(run, fixtures, strategy):
    line = f"runner=engine,replay strategy={strategy} tree=chain,dynamic,adaptive draft_length=3"
    assert_replay_equals_engine(run(line, f"strategy.path={quote(str(fixtures / strategy))}"), 4)


def test_a_hybrid_runs_with_its_own_mtp_layer_and_a_target_without_one_is_skipped(run, tmp_path):
    paths = ",".join(map(quote, (Bundle(tmp_path, "qwen3.5").path, TARGET)))
    cells = run("strategy=mtp", f"model.path={paths}").summary.query("strategy == 'mtp'")
    assert sorted(zip(cells["status"], cells["model"] == TARGET, strict=True)) == [
        ("ok", False),
        ("skipped", True),
    ]
    assert cells["lossless"].dropna().tolist() == ["exact"]
