from dataclasses import replace

import pytest

from harness import report
from harness.analysis import load
from harness.analysis.metrics import ESTIMATES
from harness.analysis.store import update_manifest
from harness.errors import UserError
from tests.analysis.synthetic import plain, store, sweep, turn


def run(folder, prompts, ids=None, **facts):
    """Prompt n is n tokens long, and has n % 4 tokens accepted in each round."""

    def sized(turn, n):
        return replace(turn[0], prompt_tokens=n), turn[1]

    named = list(zip(map(str, ids or prompts), prompts, strict=True))
    facts = {"dataset_hash": str(prompts)} | facts
    store(folder, "baseline", [sized(plain(name, 12, seconds=1 + n / 10), n) for name, n in named], **facts)
    return store(
        folder, "ngram", [sized(turn(name, [(4, n % 4, n % 4 + 1)] * 4), n) for name, n in named], **facts
    )


def figures(results):
    return results.summary.set_index("strategy").loc["ngram", ["conversations", *ESTIMATES]].astype(float)


def test_two_halves_pool_to_the_whole_even_where_their_ids_collide(tmp_path):
    whole = load(run(tmp_path / "whole", [1, 2, 3, 4, 5, 7], ["0", "1", "2", "0#2", "1#2", "2#2"]))
    halves = [run(tmp_path / "a", [1, 2, 3], range(3)), run(tmp_path / "b", [4, 5, 7], range(3))]
    pooled = load(halves, pool=True)
    assert list(pooled.summary["label"]) == ["baseline", "ngram chain K=4"]
    assert figures(pooled).to_dict() == pytest.approx(figures(whole).to_dict())
    assert list(pooled.tokens("a/ngram", "1#2")["drafted"][:3]) == [False, True, False]


def test_the_same_answers_under_another_seed_do_not_narrow_the_interval(tmp_path):
    runs = [run(tmp_path / str(seed), [1, 2, 3, 4, 5, 7], seed=seed) for seed in range(3)]
    pooled = load(runs, pool=True)
    assert figures(pooled).to_dict() == pytest.approx(figures(load(runs[0])).to_dict())
    assert list(pooled.summary["repeats"]) == [3, 3] and pooled.summary["seed"].isna().all()


def test_interleaved_timings_stay_paired_and_one_fault_marks_the_pool(tmp_path):
    runs = [sweep(tmp_path / str(seed), ["ngram"], prompts=3, seed=seed) for seed in (0, 1)]
    sweep(runs[1], ["ngram"], prompts=3, seed=1, lossless="fault")
    apart, cell = load(runs).select(strategy="ngram"), load(runs, pool=True).summary.iloc[1]
    assert cell["speedup"] == pytest.approx(apart.pairs["share_s"].sum() / apart.requests["share_s"].sum())
    assert cell["lossless"] == "fault"


def test_datasets_that_a_run_compares_stay_apart(tmp_path):
    for seed in (0, 1):
        for name in "ab":
            sweep(
                tmp_path / str(seed),
                [],
                prompts=2,
                seed=seed,
                dataset=name,
                dataset_hash=name,
                suffix=f"-{name}",
            )
    assert list(load(tmp_path / "0", tmp_path / "1", pool=True).summary["setting"]) == [
        "dataset=a",
        "dataset=b",
    ]


@pytest.mark.parametrize(
    ("facts", "manifest", "cause"),
    [
        ({"max_new_tokens": 7}, {}, "max_new_tokens"),
        ({"config": {"dataset": {"system": "Be brief."}}}, {}, "dataset.system"),
        ({}, {"hardware": {"gpu": "another"}}, "machine"),
        ({}, {"models": {"tiny": "retrained"}}, "weights"),
        ({}, {"commit": "later"}, "commit"),
    ],
)
def test_runs_that_differ_in_more_are_refused(tmp_path, facts, manifest, cause):
    runs = [run(tmp_path / "a", [1, 2]), run(tmp_path / "b", [1, 2], seed=1, **facts)]
    update_manifest(runs[1], manifest)
    with pytest.raises(UserError, match=f"the most alike differ in {cause}\\."):
        load(runs, pool=True)


def test_the_report_pools(tmp_path):
    runs = [str(sweep(tmp_path / str(seed), [], prompts=2, seed=seed)) for seed in (0, 1)]
    assert report.main([*runs, "--pool"]) == 0
    assert "Pooled from 2 cells" in (tmp_path / "0/comparison/report.html").read_text(encoding="utf-8")


def test_cells_of_one_run_and_seed_are_not_counted_into_each_other(tmp_path):
    for repeats in (1, 2):
        sweep(tmp_path, ["ngram"], prompts=3, repeats=repeats, suffix=f"-{repeats}")
    apart, pooled = load(tmp_path).select(strategy="ngram"), load(tmp_path, pool=True).summary
    assert pooled["speedup"][1] == pytest.approx(
        apart.pairs["share_s"].sum() / apart.requests["share_s"].sum()
    )
