"""A sweep over a base model and its fine-tune, with the base model's drafters."""

from harness.config.composer import quote
from tests.engine.test_adapter import tune
from tests.tiny import TARGET


def test_an_adapter_is_part_of_a_cells_identity_by_its_content(plan, tmp_path):
    def fingerprints():
        jobs = plan(f"-m strategy=eagle3 model.adapter=null,{quote(str(tmp_path))}")
        assert len({job.baseline for job in jobs}) == 2
        return [job.fingerprint for job in jobs]

    tune(TARGET, tmp_path)
    before = fingerprints()
    tune(TARGET, tmp_path, r=4)
    assert [a == b for a, b in zip(before, fingerprints(), strict=True)] == [True, True, False, False]


def test_each_target_is_judged_against_its_own_baseline(run, fixtures, tmp_path):
    tune(TARGET, tmp_path / "lora", target_modules="all-linear", lora_alpha=32)
    adapters = f"model.adapter=null,{quote(str(tmp_path / 'lora'))}"
    results = run("strategy=mtp", adapters, f"strategy.path={quote(str(fixtures / 'mtp'))}")
    assert set(results.summary["lossless"]) == {"exact"}
    base, tuned = results.summary.query("strategy == 'mtp'")["accepted_length"]
    assert base > tuned
