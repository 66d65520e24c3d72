"""One run by four runners, each of which observes something else of the same rounds."""

import math
import re
from dataclasses import replace

import pandas as pd
import pytest
from pytest import approx

from harness import gate
from harness.analysis import figures, load, publish
from harness.analysis.findings import findings, notes, warnings
from harness.analysis.labels import full_labels
from tests.analysis.synthetic import counted, plain, store, turn, untimed

NAMES = "abcdefgh"
TURNS = [turn(name, [(2, 2, 3), (2, 0, 1), (2, 1, 2)]) for name in NAMES]
# Its prefill emitted three tokens.
EAGER = [(replace(request, output_ids=list(range(9))), rounds) for request, rounds in TURNS]


def add(folder, runner, view=list, turns=TURNS, seconds=1.0, **facts):
    baseline = view([plain(name, len(turns[0][0].output_ids) - 1, seconds=seconds) for name in NAMES])
    facts |= {"runner": runner, "baseline": f"baseline-{runner}"}
    store(folder, f"baseline-{runner}", baseline, **facts)
    return store(folder, f"ngram-{runner}", view(turns), baseline, **facts)


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = add(tmp_path_factory.mktemp("run"), "engine", backend="cpu")
    add(folder, "replay", untimed)
    add(folder, "server", counted, seconds=2)
    return load(add(folder, "transformers", turns=EAGER, seconds=3))


@pytest.mark.parametrize(
    ("column", "engine", "replay", "server", "transformers"),
    [
        ("accepted_length", 2, 2, 2, 2),
        ("acceptance_rate", 2 / 4, 2 / 4, 3 / 6, 2 / 4),
        ("vllm_acceptance_rate", 0.5, 0.5, 0.5, 0.5),
        ("vllm_accepted_length", 2, 2, math.nan, 2),
        ("rounds", 24, 24, 24, 24),
        ("tokens_per_s", 2, math.nan, 2, 2),
        ("speedup", 2, math.nan, 4, 6),
        ("end_to_end_speedup", 6.5 / 3.5, math.nan, 12.5 / 3.5, 24.5 / 3.5),
        ("tpot_median_s", 0.5, math.nan, 0.5, 0.5),
        ("end_to_end_tokens_per_s", 7 / 3.5, math.nan, 7 / 3.5, 9 / 3.5),
        ("round_s", 1, math.nan, 1, 1),
        ("specbench_tokens_per_s", 2, math.nan, 2, 9 / 3.5),
        ("timing_noise", math.nan, math.nan, math.nan, math.nan),
    ],
)
def test_what_a_runner_cannot_observe_is_null(results, column, engine, replay, server, transformers):
    values = results.summary.query("strategy == 'ngram'")[column]
    assert list(values) == approx([engine, replay, server, transformers], nan_ok=True)


def test_runners_share_a_table_and_each_has_its_own_finding(results):
    assert full_labels(results.summary)[:4] == [
        *("baseline", "ngram chain K=4"),
        *("baseline (replay)", "ngram chain K=4 (replay)"),
    ]
    assert len(re.findall("^─", repr(results), re.MULTILINE)) == 2  # and one for the ratios across runners
    assert [re.findall(r"is fastest|accepts most", each.headline) for each in findings(results)] == [
        ["is fastest"],
        ["accepts most"],
        *[["is fastest"]] * 2,
    ]
    assert warnings(results) == notes(results) == []


def test_a_speed_up_never_crosses_runners(tmp_path):
    store(add(tmp_path, "engine"), "ngram-server", TURNS, runner="server", baseline="baseline-engine")
    assert math.isnan(load(tmp_path).summary.set_index("cell").loc["ngram-server", "speedup"])


def test_a_runners_keys_split_its_settings(tmp_path):
    for threads in (1, 2):
        store(
            add(tmp_path, "engine"),
            f"ngram-{threads}",
            TURNS,
            runner="x",
            runner_options={"t": threads, "u": 0},
        )
    assert set(load(tmp_path).summary["setting"]) == {
        "runner=engine",
        "runner=x, runner.t=1",
        "runner=x, runner.t=2",
    }


def test_a_speed_up_that_is_not_the_ratio_of_two_rows_says_so(tmp_path):
    store(add(tmp_path, "engine"), "draft", TURNS, [plain(name, 6, seconds=1.01) for name in NAMES],
          baseline="baseline-engine")  # fmt: skip
    assert notes(load(tmp_path)) == [
        "Speed-up is over a baseline timed alongside, not its row (draft chain K=4)."
    ]


def blind(turns):
    return [(request, []) for request, _ in turns]


@pytest.mark.parametrize(
    ("view", "drawn", "left_out", "gated"),
    [
        (untimed, "acceptance_by_depth", "speedup_by_strategy", gate.PASSED),
        (counted, "acceptance_by_category", "acceptance_by_depth", gate.PASSED),
        (blind, "speedup_by_strategy", "acceptance_by_category", gate.INCOMPARABLE),
    ],
)
def test_the_report_and_the_gate_cope(tmp_path, monkeypatch, view, drawn, left_out, gated):
    monkeypatch.setattr(figures, "DPI", 20)
    publish(add(tmp_path, "other", view))
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert f"plots/{drawn}.pdf" in page and f"plots/{left_out}.pdf" not in page
    assert not re.search(r"\bnan\b", re.sub(r'src="data:[^"]*"', "", page))
    assert not (tmp_path / "specbench").exists()
    assert gate.main([str(tmp_path)] * 2) == gated


def test_the_gate_sees_a_drop_in_counts_and_compares_no_other_runner(tmp_path, capsys):
    reference, worse = add(tmp_path / "old", "server", counted), [turn(n, [(2, 0, 1)] * 6) for n in NAMES]
    assert gate.main([str(add(tmp_path / "new", "server", counted, worse)), str(reference)]) == gate.FAILED
    assert gate.main([str(add(tmp_path / "own", "engine")), str(reference)]) == gate.INCOMPARABLE
    assert "runner: engine in the run, server in the reference" in capsys.readouterr().out


def test_requests_that_are_only_counted_give_what_their_rounds_would(tmp_path):
    sums = {
        "counted_accepted": 2,
        "counted_depth": 4,
        "drafting_rounds": 3,
        "dropped_tokens": 7,
        "output_ids": [],
    }
    sampled = [*TURNS[:2], *((replace(request, **sums), []) for request, _ in counted(TURNS[2:]))]
    whole, part = (
        load(store(tmp_path / str(index), "ngram", untimed(turns), tree="kary")).summary
        for index, turns in enumerate((TURNS, sampled))
    )
    pd.testing.assert_frame_equal(part.drop(columns="run"), whole.drop(columns="run"))


RECORDED = {"runner_options": {"answers": "recorded"}}


def test_recorded_answers_are_named_wherever_the_cell_is(tmp_path):
    results = load(add(tmp_path, "replay", untimed, **RECORDED))
    assert findings(results)[0].headline.startswith("ngram chain K=4 (replay, recorded answers) accepts most")
    assert all(label.endswith("recorded answers)") for label in results.categories["label"])


@pytest.mark.parametrize(
    ("replayed", "engine", "code"),
    [
        ({}, {}, gate.PASSED),
        ({"turns": [turn(name, [(2, 0, 1)] * 6) for name in NAMES]}, {}, gate.FAILED),
        (RECORDED, {}, gate.INCOMPARABLE),
        ({"temperature": 1, "verify": "match"}, {"temperature": 1, "verify": "match"}, gate.PASSED),
        ({"temperature": 1, "verify": "match"}, {"temperature": 1, "verify": "rejection"}, gate.INCOMPARABLE),
    ],
)
def test_the_gate_holds_a_replay_against_the_engine_where_their_rounds_are_equal(
    tmp_path, replayed, engine, code
):
    run = add(tmp_path / "run", "replay", untimed, lossless=None, **replayed)
    assert gate.main([str(run), str(add(tmp_path / "reference", "engine", **engine))]) == code
