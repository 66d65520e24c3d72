import pytest

from harness.analysis import load
from harness.analysis.findings import findings, notes, warnings
from harness.analysis.store import DivergenceRow
from tests.analysis.synthetic import plain, sliced, store, turn

WOBBLE = [0.95, 1.05, 1.0, 0.9, 1.1, 1.02, 0.98, 1.0]
BASELINE = [plain(str(index), 6) for index in range(8)]


def cell(folder, name, speedup, wobble=WOBBLE, paired=BASELINE, prefill_s=None, **facts):
    """By default its prefill is as much faster as its decoding, so both of its speed-ups are `speedup`."""
    options = {"prefill_s": prefill_s or 0.5 / speedup}
    turns = [turn(str(i), [(4, 2, 3)] * 2, seconds=3 * w / speedup, **options) for i, w in enumerate(wobble)]
    return store(folder, name, turns, paired, **facts)


@pytest.fixture
def run(tmp_path):
    return store(tmp_path, "baseline", BASELINE)


def standings(results):
    return dict(zip(results.summary["cell"], results.summary["standing"], strict=True))


def test_a_clear_winner_is_named_with_its_margin_and_nothing_is_warned_of(run):
    cell(run, "ngram", 1.5)
    results = load(cell(run, "eagle3", 3, WOBBLE[::-1]))
    (finding,) = findings(results)
    assert finding.headline.startswith("eagle3 chain K=4 is fastest: 3.00x")
    assert "2.00x that of the next, ngram" in finding.detail
    assert standings(results) == {"baseline": "slower", "ngram": "slower", "eagle3": "fastest"}
    assert warnings(results) == []


def test_cells_within_noise_cannot_be_told_apart(run):
    cell(run, "ngram", 2)
    results = load(cell(run, "eagle3", 2.02, WOBBLE[::-1]))
    assert "cannot be told apart from ngram" in findings(results)[0].detail
    assert standings(results)["ngram"] == "tied"


def test_pairing_tells_cells_apart_although_their_intervals_overlap(run):
    cell(run, "ngram", 2)
    results = load(cell(run, "eagle3", 2.05))
    summary = results.summary.set_index("cell")
    assert summary.loc["eagle3", "speedup_low"] < summary.loc["ngram", "speedup"]
    assert results.compare("eagle3", "ngram").low > 1


@pytest.mark.parametrize(
    ("speedup", "wobble", "headline"),
    [
        (0.5, WOBBLE, "Plain decoding is fastest."),
        (1.01, WOBBLE, "No cell is clearly"),
        (2, [1], "(no interval)"),
    ],
)
def test_no_win_is_claimed_without_evidence(run, speedup, wobble, headline):
    assert headline in findings(load(cell(run, "ngram", speedup, wobble)))[0].headline


def test_plain_decoding_wins_only_if_it_beats_every_cell(run):
    cell(run, "ngram", 0.8)
    results = load(cell(run, "draft", 0.75, [0.2, 1.8] * 4))
    assert findings(results)[0].headline.startswith("No cell is clearly faster")


def test_faulty_and_lossy_cells_never_win_and_say_what_they_are(run):
    slip = DivergenceRow(prompt_id="3", position=17, baseline_token=1, token=2, logit_gap=2.5, tie=False)
    cell(run, "draft", 9, lossless="fault", divergences=[slip])
    cell(run, "medusa", 8, lossless="lossy", verify="typical")
    results = load(cell(run, "ngram", 2))
    assert standings(results) == {"baseline": "slower", "draft": "", "ngram": "fastest", "medusa": ""}
    assert list(results.best().summary["cell"]) == ["baseline", "ngram"]
    assert findings(results)[0].headline.startswith("ngram")
    fault, lossy = warnings(results)
    assert "draft chain K=4 (fault)" in fault and "position 17, at a logit gap of 2.5" in fault
    assert "medusa chain K=4 (lossy)" in lossy


def test_a_sampled_fault_is_shown_with_its_own_cause(run):
    cell(run, "ngram", 2, lossless="fault", lossless_p=0.4, reason="Prompt 1 is cut short.")
    assert warnings(load(run))[0].endswith("is not ranked. Prompt 1 is cut short.")


@pytest.mark.parametrize(("own", "baseline"), [(0.0, 0.5), (0.5, 0.0)])
def test_a_batch_in_lockstep_claims_no_win_within_its_shared_noise(run, own, baseline):
    paired = [plain(str(i), 6, live=8, variance=baseline) for i in range(8)]
    for name, seconds in (("ngram", 2.9), ("draft", 2.95)):
        turns = [turn(str(i), [(4, 2, 3)] * 2, seconds=seconds, live=8, variance=own) for i in range(8)]
        store(run, name, turns, paired)
    results = load(run)
    assert findings(results)[0].headline.startswith("No cell is clearly faster")
    assert results.compare("ngram", "draft").low < 1


@pytest.mark.parametrize(("rounds", "known"), [(4, False), (12, True)])
def test_one_batch_has_an_interval_from_its_rounds_or_is_told_what_to_raise(tmp_path, rounds, known):
    def batch(seconds):
        return [sliced(plain(str(i), rounds, live=8), range(rounds), seconds) for i in range(8)]

    paired = batch([1.0] * rounds)
    results = load(store(tmp_path, "ngram", batch([0.7] * (rounds // 2) + [1.2] * (rounds // 2)), paired))
    (row,) = results.summary.itertuples()
    assert row.speedup == pytest.approx(1 / 0.95)
    assert (row.speedup_low < 1 < row.speedup_high) == known
    assert (
        any("No interval for the speed-up" in line and "max_new" in line for line in warnings(results))
        != known
    )


def test_a_cell_that_only_decodes_faster_does_not_win_and_is_named(run):
    results = load(cell(run, "draft", 1.5, prefill_s=4))
    (finding,) = findings(results)
    assert standings(results) == {"baseline": "fastest", "draft": "slower"}
    assert finding.headline == "Plain decoding is fastest."
    assert (
        "disagree, because of prefill, for draft chain K=4 (1.50x decoding, 0.81x end to end)"
        in finding.detail
    )
    assert (
        results.compare("draft", "baseline", "end_to_end_speedup").high
        < 1
        < results.compare("draft", "baseline").low
    )


def test_the_winner_is_the_cell_that_finishes_first(run):
    (finding,) = findings(load(cell(run, "ngram", 2)))
    assert "disagree" not in finding.detail
    results = load(cell(run, "draft", 3, prefill_s=3))
    (finding,) = findings(results)
    assert finding.headline.startswith("ngram chain K=4 is fastest: 2.00x")
    assert "draft chain K=4 (3.00x decoding, 1.30x end to end)" in finding.detail


@pytest.mark.parametrize("prefills", [[1], [1, 1.4, 0.8]])
def test_prefills_that_a_batch_took_at_once_are_one_sample(tmp_path, prefills):
    def waves(prefills):
        return [
            sliced(
                plain(f"{wave}-{i}", 6, live=8, prefill_s=seconds), range(6 * wave, 6 * wave + 6), [0.1] * 6
            )
            for wave, seconds in enumerate(prefills)
            for i in range(8)
        ]

    results = load(
        store(tmp_path, "ngram", waves([1.2 * each for each in prefills]), waves([1] * len(prefills)))
    )
    (row,) = results.summary.itertuples()
    assert row.speedup_low == pytest.approx(1) and row.end_to_end_speedup < 0.9
    assert (row.end_to_end_speedup_high > 1) == (len(prefills) > 1)
    assert any("No end-to-end interval" in line for line in warnings(results)) == (len(prefills) == 1)


def test_each_setting_has_its_own_winner(run):
    cell(run, "ngram", 2)
    store(run, "baseline-b4", BASELINE, batch_size=4, baseline="baseline-b4")
    results = load(cell(run, "ngram-b4", 0.5, batch_size=4, baseline="baseline-b4"))
    assert [(finding.setting, finding.headline[:5]) for finding in findings(results)] == [
        ("batch_size=1", "ngram"),
        ("batch_size=4", "Plain"),
    ]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"paired": [plain(str(i), 6, seconds=1.3) for i in range(8)]}, "machine was noisy"),
        ({"paired": [plain(str(i), 6, seconds=1.3) for i in range(8)]}, "root mean square of 30%"),
        ({"batch_size": 2}, "50% of batch_size"),
        ({"wobble": WOBBLE[:3]}, "Few conversations (3)"),
        ({"paired": []}, "not timed alongside"),
        ({"paired": [], "baseline": "absent"}, "No speed-up"),
        ({"skipped_prompts": 2}, "2 prompts were too long"),
        ({"status": "failed", "reason": "Out of memory."}, "Failed ngram chain K=4: Out of memory."),
    ],
)
def test_warnings(run, options, words):
    (warning,) = warnings(load(cell(run, "ngram", 2, **options)))
    assert words in warning


def test_a_looping_model_is_warned_of(tmp_path):
    store(tmp_path, "baseline", [plain("a", 12, ids=[5] * 13), plain("b", 12)])
    (warning,) = warnings(load(tmp_path))
    assert "High repetition: up to 45%" in warning


def test_skips_and_fallbacks_are_noted_once(run):
    for name in ("medusa", "eagle3"):
        store(run, name, status="skipped", reason="No heads.")
    assert notes(load(cell(run, "ngram", 2, notes=["Ran eagerly."] * 2))) == [
        "Skipped medusa chain K=4 and eagle3 chain K=4: No heads.",
        "Ran eagerly. (ngram chain K=4)",
    ]
