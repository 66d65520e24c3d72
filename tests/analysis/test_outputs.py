"""One published run, whose names and texts are all markup of some kind."""

import csv
import html
import json
import shutil
import subprocess
import sys
from pathlib import Path

import matplotlib
import pandas as pd
import pytest
from matplotlib.figure import Figure

from harness import report
from harness.analysis import load, plots, publish, specbench
from harness.analysis import store as stored
from harness.analysis.tables import Table
from tests.analysis.synthetic import plain, store, sweep, turn

FORMULA = '=HYPERLINK("x")'
MARKUP = "<img src=x onerror=alert(1)></pre><script>document.title='x'</script>"
DOLLARS = r"$5 & \bad{ 50%_| $6"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = sweep(tmp_path_factory.mktemp("run"), prompts=6, categories=(FORMULA, MARKUP, DOLLARS))
    request, rounds = turn("0", [(4, 2, 3)] * 2, seconds=0.008)
    texts = {"prompt_text": MARKUP, "output_pieces": [MARKUP] * 7}
    typical = [(stored.RequestRow(**vars(request) | texts), rounds)]
    store(folder, "medusa", typical, verify="typical", lossless="lossy")
    store(folder, "draft", status="skipped", reason=FORMULA + MARKUP)
    # Settings that would break or restyle our figures, and that must survive.
    with matplotlib.rc_context({"text.usetex": True, "font.size": 31}):
        before = dict(dict.items(matplotlib.rcParams))
        publish(folder)
        assert dict(dict.items(matplotlib.rcParams)) == before
    return folder


def test_the_tables_hold_what_load_gives(run):
    results = load(run)
    for written in (pd.read_csv(run / "summary.csv"), pd.read_parquet(run / "summary.parquet")):
        assert list(written) == list(results.summary)
        assert list(written["speedup"]) == pytest.approx(list(results.summary["speedup"]), nan_ok=True)
    assert len(pd.read_parquet(run / "rounds.parquet")) == len(results.rounds)


def test_figures_come_as_png_and_as_pdf_with_real_fonts(run):
    for name in ("speedup_by_strategy", "acceptance_by_depth", "accepted_length_by_draft_length"):
        assert (run / "plots" / f"{name}.png").read_bytes().startswith(b"\x89PNG")
        pdf = (run / "plots" / f"{name}.pdf").read_bytes()
        assert b"/FontFile2" in pdf and b"/Type3" not in pdf


def test_a_formula_stays_text_in_csv_and_exact_in_parquet(run):
    with (run / "tables" / "categories.csv").open(newline="", encoding="utf-8") as file:
        assert {row["category"] for row in csv.DictReader(file)} == {f"'{FORMULA}", MARKUP, DOLLARS, "chat"}
    assert f"'{FORMULA}{MARKUP}" in list(pd.read_csv(run / "summary.csv")["reason"])
    assert FORMULA in list(pd.read_parquet(run / "requests.parquet")["category"])


def test_markup_stays_text_in_latex_and_markdown(run):
    assert r"\$5 \& \textbackslash{}bad\{ 50\%\_\textbar{} \$6" in (run / "tables/categories.tex").read_text()
    assert r"\$5 \& \\bad{ 50%\_\| \$6" in (run / "tables/categories.md").read_text()
    table = Table(["a_b", "n"], [["[x]\n<b>", "1"]])
    assert table.markdown() == "| a_b | n |\n| --- | ---: |\n| \\[x\\] \\<b\\> | 1 |\n"
    assert r"{[}x] \textless{}b\textgreater{} & 1 \\" in table.latex()


def test_markup_stays_text_in_html(run):
    for page in ((run / "report.html").read_text(encoding="utf-8"), load(run)._repr_html_()):
        assert "<img src=x" not in page
        assert MARKUP in html.unescape(page)


def test_dollar_signs_stay_text_in_plots(run):
    figure = Figure()
    ax = plots.acceptance_by_category(load(run), figure.subplots())
    figure.draw_without_rendering()  # as mathematics, \bad would raise
    assert r"\$5 & \bad{ 50%_| \$6 (n=2)" in [label.get_text() for label in ax.get_yticklabels()]


def test_typical_acceptance_is_called_lossy_everywhere(run):
    for name in (
        "summary.csv",
        "tables/summary.md",
        "tables/summary.tex",
        "tables/depths.csv",
        "report.html",
    ):
        text = (run / name).read_text(encoding="utf-8")
        assert text.count("medusa chain K=4") == text.count("medusa chain K=4 (lossy)") > 0
    assert (run / "specbench" / "medusa-lossy.jsonl").exists()
    for plot in (plots.against, plots.acceptance_by_depth):
        names = plot(load(run), Figure().subplots()).get_legend_handles_labels()[1]
        assert [name.endswith("(lossy)") for name in names] == [False, True, False]


def test_the_report_sorts_its_table_offline_in_a_browser(run, browse):
    page = browse(run / "report.html")

    def order_after_click():
        page.locator("#summary").get_by_role("button", name="Speed-up").click()
        return [name.split()[0] for name in page.locator("#summary td.name").all_inner_texts()]

    # Medusa's speed-up is above 10, so sorting as text would misplace it. The skipped cell has none.
    assert order_after_click() == ["medusa", "eagle3", "ngram", "baseline", "draft"]
    assert order_after_click() == ["baseline", "ngram", "eagle3", "medusa", "draft"]
    assert page.title().startswith("specsweep")
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    page.evaluate("document.querySelectorAll('details').forEach(details => details.open = true)")
    for width in (1280, 420):
        page.set_viewport_size({"width": width, "height": 800})
        assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_spec_bench_answers(tmp_path):
    first = turn("95", [(2, 2, 3), (2, 0, 1)], category="mt_bench")
    second = turn("95", [(2, 1, 2)], category="mt_bench", turn=1)
    results = load(store(tmp_path, "ngram", [second, first, plain("007", 0)]))
    lines = specbench.answers("ngram", results.requests, results.rounds, 0.0).splitlines()
    answer, other = map(json.loads, lines)
    assert (answer["question_id"], answer["category"], answer["model_id"]) == (95, "roleplay", "ngram")
    assert answer["choices"] == [
        {
            "index": 0,
            "turns": ["answer 95"] * 2,
            "decoding_steps": [2, 1],
            "new_tokens": [5, 3],
            "wall_time": [2.5, 1.5],
            "accept_lengths": [3, 1, 2],
        }
    ]
    assert (other["question_id"], other["choices"][0]["accept_lengths"]) == ("007", [])


def test_republishing_removes_stale_figures_but_not_the_users(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    (copy / "plots" / "mine.png").write_bytes(b"mine")
    shutil.rmtree(copy / "cells")
    assert report.main([str(copy)]) == 0
    assert [path.name for path in (*copy.glob("plots/*"), *copy.glob("specbench/*"))] == ["mine.png"]
    assert "No cell has been timed" in (copy / "report.html").read_text(encoding="utf-8")


def test_the_command_compares_runs_without_touching_their_reports(tmp_path, capsys):
    first, second = (str(sweep(tmp_path / name, [], prompts=2)) for name in ("before", "after"))
    assert report.main([first, second]) == 0
    assert "baseline run=after" in (tmp_path / "before/comparison/report.html").read_text(encoding="utf-8")
    assert not (tmp_path / "before/report.html").exists()
    assert report.main([first, second, "-o", second]) == 2
    assert report.main([str(tmp_path / "absent")]) == 2
    errors = capsys.readouterr().err
    assert "own report would be lost" in errors and "absent is not a run" in errors


def test_publishing_does_only_what_is_asked_and_out_of_date(tmp_path):
    def said(**options):
        lines = []
        publish(tmp_path, say=lines.append, **options)
        return lines

    store(tmp_path, "ngram", status="skipped")
    assert said(report=False) == ["Writing the tables"]
    assert not (tmp_path / "report.html").exists()
    assert said(report=False) == []
    assert said() == ["Writing the tables, plots and report"]
    stored.update_manifest(tmp_path, {"created": "later"})
    assert said() == said(report=False) == []
    (tmp_path / "summary.csv").unlink()
    assert said()
    assert said(force=True)
    store(tmp_path, "ngram", status="failed")
    assert said(report=False)
    assert "failed" in (tmp_path / "summary.csv").read_text()
    assert not (tmp_path / "report.html").exists()


def test_loading_and_printing_import_nothing_slow():
    script = (
        "import sys, harness; print(harness.load('results/reference/quickstart'));"
        "sys.exit(' '.join({'matplotlib', 'scipy.stats', 'torch'} & set(sys.modules)) or 0)"
    )
    subprocess.run(
        [sys.executable, "-c", script], check=True, capture_output=True, cwd=Path(__file__).parents[2]
    )
