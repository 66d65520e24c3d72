"""The committed results, and the script that strips a run of its text."""

import runpy
from pathlib import Path

import pandas as pd
import pytest

import harness
from harness.errors import UserError
from tests.formats import FORMATS

ROOT = Path(__file__).parents[1]
RESULTS = ROOT / "results"
share = runpy.run_path(str(RESULTS / "share.py"))["share"]


def assert_holds_no_text(results):
    assert results.requests[["prompt_text", "output_text", "output_pieces"]].isna().all(axis=None)
    assert results.rounds[["rejected", "rejected_text"]].isna().all(axis=None)
    for ids in results.requests["output_ids"]:
        assert list(dict.fromkeys(ids)) == list(range(max(ids) + 1))


def test_a_shared_run_has_the_same_metrics_and_no_text(tmp_path):
    share(FORMATS / "1/run", tmp_path / "run")
    original, copy = harness.load(FORMATS / "1/run"), harness.load(tmp_path / "run")
    pd.testing.assert_frame_equal(copy.summary, original.summary)
    assert_holds_no_text(copy)
    with pytest.raises(AssertionError):
        assert_holds_no_text(original)
    with pytest.raises(UserError, match="exists"):
        share(FORMATS / "1/run", tmp_path / "run")


@pytest.fixture(scope="module")
def study():
    return harness.load(RESULTS / "reference/study", RESULTS / "reference/study_dflash")


def test_the_study_is_whole_and_holds_no_text(study):
    assert len(study.summary) == 45
    assert set(study.summary["lossless"]) == {"exact"}
    assert_holds_no_text(study)


@pytest.mark.parametrize("page", ["README.md", "results/README.md"])
@pytest.mark.parametrize("strategy", ["draft", "ngram", "suffix", "medusa", "eagle3", "dflash"])
def test_the_headline_table_is_what_the_study_measured(study, page, strategy):
    cells = study.select(strategy=strategy, draft_length=2).summary.set_index("dataset")
    figures = [
        f"{cell.speedup:.2f} ({cell.speedup_low:.2f}, {cell.speedup_high:.2f})"
        for cell in cells.loc[["spec_bench", "gsm8k", "humaneval"]].itertuples()
    ]
    rows = (ROOT / page).read_text(encoding="utf-8").splitlines()
    assert any(row.startswith(f"| `{strategy}`") and " | ".join(figures) in row for row in rows)
