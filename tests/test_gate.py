import json

import numpy as np
import pandas as pd
import pytest

from harness import gate
from harness.analysis import reference as references
from harness.analysis import regression
from harness.analysis.store import update_manifest
from tests.analysis.synthetic import plain, store, sweep, turn


def cell(folder, name="eagle3", hits=100, seconds=1.0, **facts):
    """Rounds of depth 2, of which `hits` in 100 accept one token and the others none."""
    steps = [(2, 1, 2)] * hits + [(2, 0, 1)] * (101 - hits)
    return store(folder, name, [turn("private id", steps, seconds=seconds, category="private")], **facts)


def verdict(*args):
    return gate.main([str(arg) for arg in args])


@pytest.fixture
def reference(tmp_path):
    assert verdict(cell(tmp_path / "first"), tmp_path / "reference", "--update") == 0
    return tmp_path / "reference"


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.mark.parametrize(
    ("changes", "code", "word"),
    [
        ({}, 0, "Passed"),
        ({"hits": 98}, 0, "-2.0%"),
        ({"hits": 97}, 1, "regression"),
        ({"seconds": 50}, 0, "Passed"),
        (
            {"drafter": "another/path", "options": {"quantize": "int4"}, "batch_size": 4, "seed": 1},
            0,
            "Passed",
        ),
        ({"name": "eagle3-renamed"}, 0, "Passed"),
        ({"lossless": "tie"}, 0, "Passed"),
        ({"lossless": "fault"}, 1, "not lossless"),
        ({"lossless": "lossy", "verify": "typical"}, 1, "not lossless"),
        ({"draft_length": 5}, 1, "missing"),
        ({"status": "failed", "dtype": None}, 1, "failed"),
        ({"status": "skipped", "dtype": None}, 1, "missing (skipped)"),
        ({"dataset_hash": "other"}, 2, "dataset: builtin (other) in the run, builtin (abc) in the reference"),
        ({"model": "large"}, 2, "target: large in the run, tiny in the reference"),
        ({"dtype": "bfloat16"}, 2, "dtype: bfloat16"),
        ({"temperature": 0.7}, 2, "temperature: 0.7"),
        ({"max_new_tokens": 7}, 2, "max_new_tokens: 7"),
    ],
)
def test_exit_codes(run, reference, capsys, changes, code, word):
    assert verdict(cell(run, **changes), reference) == code
    assert word in capsys.readouterr().out


def test_accepted_length_is_gated_even_where_the_rate_holds(run, reference):
    proposes_half_as_often = [(2, 1, 2), (0, 0, 1)] * 50
    assert verdict(store(run, "eagle3", [turn("a", proposes_half_as_often)]), reference) == 1
    assert verdict(store(run, "eagle3", [plain("a", 50)]), reference) == 1


def test_tolerance(run, reference):
    assert verdict(cell(run, hits=91), reference, "--tolerance", 0.1) == 0
    with pytest.raises(SystemExit, match="2"):
        verdict(run, reference, "--tolerance", 2)


@pytest.mark.parametrize(
    ("facts", "code"),
    [({}, 0), ({"status": "skipped"}, 0), ({"status": "failed"}, 1), ({"lossless": "fault"}, 1)],
)
def test_a_new_cell_passes_unless_it_is_broken(run, reference, facts, code):
    assert verdict(cell(cell(run), "ngram", **facts), reference) == code


def test_cells_of_one_design_are_matched_one_to_one(run, tmp_path):
    old = tmp_path / "old"
    cell(old, "draft-a", hits=50, options={"quantize": "int4"})
    cell(old, "draft-b", hits=100, options={"quantize": "int8"})
    assert verdict(cell(run, "draft-a", hits=100, options={"quantize": "int8"}), old) == 1
    assert verdict(cell(run, "draft-b", hits=50, options={"quantize": "int4"}), old) == 0


def test_a_setting_left_out_is_missing_and_not_incomparable(run, tmp_path):
    assert verdict(cell(run), cell(cell(tmp_path / "old"), "eagle3-hot", temperature=1)) == 1


def test_the_target_is_known_by_its_weights_and_not_its_folder(run, tmp_path):
    update_manifest(old := cell(tmp_path / "old"), {"models": {"tiny": "sha256:1"}})
    update_manifest(cell(run, model="moved"), {"models": {"moved": "sha256:1"}})
    assert verdict(run, old) == 0
    update_manifest(cell(run), {"models": {"tiny": "sha256:2"}})
    assert verdict(run, old) == 2


def test_sampled_runs_pass_under_other_seeds_and_fail_with_a_damaged_drafter(tmp_path):
    def sampled(seed, quality=1.0):
        options = {"prompts": 6, "tokens": 64, "temperature": 1.0, "seed": seed, "quality": quality}
        return sweep(tmp_path / f"{seed}", ["eagle3"], **options)

    assert verdict(sampled(0), tmp_path / "reference", "--update") == 0
    assert [verdict(sampled(seed), tmp_path / "reference") for seed in range(1, 11)] == [0] * 10
    assert verdict(sampled(11, quality=0.5), tmp_path / "reference") == 1


def test_the_noise_estimate_matches_the_spread_between_sampled_runs():
    rng = np.random.default_rng(0)
    prompts = np.repeat(np.arange(12), 30)

    def measure():
        # Each answer is easier or harder as a whole, which treating rounds as independent would miss.
        accepted = rng.binomial(4, rng.uniform(0.2, 0.8, 12)[prompts])
        rounds = {
            "prompt_id": prompts,
            "counted_accepted": accepted,
            "tokens": accepted + 1,
            "counted_depth": 4,
            "rounds": 1,
        }
        return references._measures(pd.DataFrame(rounds), list(range(12)), sampled=True)["acceptance_rate"]

    pairs = [(measure(), measure()) for _ in range(60)]
    spread = np.std([a.value - b.value for a, b in pairs])
    assert np.mean([regression._noise(a, b) for a, b in pairs]) == pytest.approx(spread, rel=0.25)


def test_markdown(run, reference, tmp_path):
    assert verdict(cell(run, hits=50), reference, "--markdown", tmp_path / "new" / "gate.md") == 1
    text = (tmp_path / "new" / "gate.md").read_text()
    assert text.startswith("FAILED in 1 of 1 cells")
    assert "| eagle3 chain K=4 | regression | rate | 0.500 | 0.250 | 0.490 | -50.0% |" in text


def test_a_reference_is_one_small_file_without_the_dataset(reference):
    (file,) = reference.iterdir()
    assert "private" not in file.read_text()
    assert file.stat().st_size < 2000


def test_update_replaces_a_reference_and_touches_nothing_else(run, tmp_path):
    old = cell(tmp_path / "old")
    (old / "thesis.tex").write_text("mine")
    before = {path: path.read_bytes() for path in old.rglob("*") if path.is_file()}
    for hits in (50, 20):
        assert verdict(cell(run, hits=hits), old) == 1
        assert verdict(run, old, "--update") == verdict(run, old) == 0
    assert {path: path.read_bytes() for path in before} == before


@pytest.mark.parametrize(
    "content", ['{"mine": 1}', "not json", '{"kind": "specsweep reference", "format_version": 99}']
)
def test_update_leaves_a_file_that_is_not_its_own(run, tmp_path, content):
    (file := tmp_path / "reference.json").write_text(content)
    assert verdict(cell(run), tmp_path, "--update") == verdict(run, file, "--update") == 2
    assert file.read_text() == content


def test_update_refuses_a_broken_run(run, reference):
    before = json.loads((reference / "reference.json").read_text())
    assert verdict(cell(run, lossless="fault"), reference, "--update") == 1
    assert json.loads((reference / "reference.json").read_text()) == before


def test_nothing_to_compare_is_never_a_pass(run, reference, tmp_path):
    update_manifest(run, {})
    assert verdict(run, reference) == 1
    assert verdict(run, run) == verdict(run, reference, "--update") == 2
    assert verdict(tmp_path / "absent", reference) == verdict(run, tmp_path / "absent") == 2


def test_adaptive_chains_are_matched_by_their_threshold(tmp_path, run):
    def adaptive(folder, *cells):
        for name, threshold, hits in cells:
            cell(folder, name, hits, tree="adaptive", tree_threshold=threshold)
        return folder

    reference = adaptive(tmp_path / "reference", ("eagle3-a", 0.3, 50), ("eagle3-b", 0.7, 90))
    assert verdict(adaptive(run, ("eagle3-a", 0.7, 90), ("eagle3-b", 0.3, 50)), reference) == 0
    assert verdict(adaptive(tmp_path / "other", ("eagle3-a", 0.4, 50), ("eagle3-b", 0.7, 90)), reference) == 1


def head(folder, hits):
    """A conversation for each of `hits`, with that many of its 20 rounds accepting a token."""
    turns = [
        turn(f"p{index}", [(2, 1, 2)] * n + [(2, 0, 1)] * (20 - n), category="code" if index < 2 else "chat")
        for index, n in enumerate(hits)
    ]
    return store(folder, "eagle3", turns)


@pytest.fixture
def trained(tmp_path):
    assert verdict(head(tmp_path / "first", [10] * 12), tmp_path / "trained", "--update") == 0
    return tmp_path / "trained"


def test_a_failure_names_the_categories_and_prompts_that_lost_most(run, trained, tmp_path):
    assert verdict(head(run, [4, 0, 9, *[11] * 9]), trained, "--markdown", tmp_path / "gate.md") == 1
    text = (tmp_path / "gate.md").read_text(encoding="utf-8")
    assert "by category: code, 1.50 to 1.10.\n" in text
    assert "by prompt: p1, 1.50 to 1.00; p0, 1.50 to 1.20; p2, 1.50 to 1.45.\n" in text


@pytest.mark.parametrize(
    ("hits", "margin", "code", "word"),
    [
        ([10] * 12, 0, 0, "Passed"),
        ([8, 9, 10, 11] * 3, 0.15, 0, "Passed"),
        ([8, 9, 10, 11] * 3, 0.05, 1, "inconclusive"),
        ([3, 17] * 6, 0.15, 1, "inconclusive"),
        ([6, 7] * 6, 0.15, 1, "regression"),
        ([0] * 12, 0.15, 1, "regression"),
    ],
)
def test_a_margin_passes_noise_but_neither_a_drop_nor_too_little_evidence(
    run, trained, tmp_path, hits, margin, code, word
):
    assert verdict(head(run, hits), trained, "--margin", margin, "--markdown", tmp_path / "gate.md") == code
    assert word in (tmp_path / "gate.md").read_text(encoding="utf-8")


def test_a_reference_without_counts_still_gates_but_not_against_a_margin(run, trained, capsys):
    content = json.loads((trained / "reference.json").read_text())
    for measure in content["cells"][0]["measures"].values():
        del measure["counts"]
    (trained / "reference.json").write_text(json.dumps(content))
    assert verdict(head(run, [5] * 12), trained) == 1
    assert verdict(run, trained, "--margin", 0.1) == 2
    assert "--update" in capsys.readouterr().err
