import io
import re
import subprocess
import sys
from pathlib import Path

import pytest
from rich.console import Console

from harness.analysis import load, print_summary
from harness.analysis.store import update_manifest
from harness.errors import UserError
from tests.analysis.synthetic import store, sweep, turn

TABLES = "summary requests rounds pairs divergences conversations categories depths contexts seen nodes"
PUBLIC = {
    "summary": "cell strategy tree draft_length dataset batch_size verify kernels status reason "
    "acceptance_rate accepted_length tokens_per_s speedup speedup_low speedup_high lossless",
    "requests": "cell strategy prompt_id turn repeat category prompt_tokens output_ids finish_reason "
    "prefill_s decode_s",
    "rounds": "cell strategy prompt_id turn repeat round drafted depth accepted emitted",
}


@pytest.mark.parametrize("table", PUBLIC)
def test_the_public_columns_come_first(small, table):
    columns = PUBLIC[table].split()
    assert list(getattr(small, table))[: len(columns)] == columns


def test_the_docs_define_each_column_once(small):
    text = (Path(__file__).parents[2] / "docs" / "metrics.md").read_text(encoding="utf-8")
    first_cells = re.findall(r"^\| (`\w[^|]*)\|", text, re.MULTILINE)
    defined = [name for cell in first_cells for name in re.findall(r"`(\w+)`", cell)]
    assert sorted(defined) == sorted({column for table in TABLES.split() for column in getattr(small, table)})


def test_runs_load_together_each_against_its_own_baseline(tmp_path):
    before, after = (sweep(tmp_path / name / "out", ["ngram"], prompts=3) for name in ("a", "b"))
    sweep(after, ["ngram"], prompts=3, quality=3)
    both = load([before, str(after)])
    assert both.summary.equals(load(before, after, before).summary)
    assert list(both.summary["label"][2:]) == ["ngram chain K=4 run=a/out", "ngram chain K=4 run=b/out"]
    speedups = both.summary.set_index("cell")["speedup"]
    assert speedups["b/out/ngram-chain-k4"] == pytest.approx(load(after).summary["speedup"].iloc[1])
    assert both.compare("b/out/ngram-chain-k4", "a/out/ngram-chain-k4").low > 1

    update_manifest(after, {"hardware": {"gpu": "another"}})
    assert set(load(before, after).summary["setting"]) == {"machine=a/out", "machine=b/out"}


def test_labels_tell_apart_cells_of_one_shape(tmp_path):
    for quantize in ("int4", "int8"):
        options = {"quantize": quantize, "trust_remote_code": False}
        store(tmp_path, f"draft-{quantize}", [turn("a", [(4, 1, 2)])], options=options)
    assert list(load(tmp_path).summary["label"]) == [f"draft chain K=4 quantize=int{bits}" for bits in (4, 8)]


def test_a_label_names_a_drafter_that_differs_even_where_an_option_tells_the_cells_apart(tmp_path):
    """Otherwise the gain of a far larger drafter would read as the gain of quantising the same one."""
    for name, drafter, quantize in (("a", "hub/small", None), ("b", "tiny", "int4"), ("c", "tiny", "int8")):
        store(
            tmp_path,
            f"draft-{name}",
            [turn("a", [(4, 1, 2)])],
            drafter=drafter,
            options={"quantize": quantize},
        )
    assert list(load(tmp_path).summary["variant"]) == [
        "drafter=small",
        "quantize=int4 drafter=self",
        "quantize=int8 drafter=self",
    ]


def test_a_label_names_every_option_that_differs_and_as_much_of_a_path_as_it_must(tmp_path):
    for size in (1, 2):
        facts = {"drafter": f"run{size}/heads", "options": {"a": size, "b": size}, "tree_width": size}
        store(tmp_path, f"eagle3-{size}", [turn("a", [(4, 1, 2)])], **facts)
    assert list(load(tmp_path).summary["variant"]) == [
        f"a={size} b={size} tree_width={size} drafter=run{size}/heads" for size in (1, 2)
    ]


def test_a_label_holds_the_cells_name_only_where_nothing_else_tells_it_apart(tmp_path):
    for name, verify in (("auto", "match"), ("match", "match"), ("rejection", "rejection")):
        store(tmp_path, f"draft-{name}", [turn("a", [(4, 1, 2)])], verify=verify)
    assert list(load(tmp_path).summary["variant"]) == [
        "verify=match cell=draft-auto",
        "verify=match cell=draft-match",
        "verify=rejection",
    ]


def test_a_selection_filters_every_table_and_ranks_anew(small):
    chosen = small.select(strategy=["baseline", "ngram"], batch_size=1)
    assert list(chosen.summary["standing"]) == ["slower", "fastest"]
    assert {cell for table in TABLES.split() for cell in getattr(chosen, table)["cell"]} == {
        "baseline",
        "ngram-chain-k4",
    }
    with pytest.raises(UserError, match="no column 'depth'"):
        small.select(depth=4)
    with pytest.raises(UserError, match="No measured cell is named 'x'"):
        small.compare("x", "baseline")


def test_the_terminal_table_fits_80_columns_and_prints_names_as_text(tmp_path):
    sweep(tmp_path, ["eagle3"], ["dynamic"], prompts=2, tokens=8)
    store(tmp_path, "medusa", status="skipped", reason="[bold]No[/oops] \x1b[2Jheads")
    console = Console(file=io.StringIO(), width=80, force_terminal=False)
    print_summary(results := load(tmp_path), console)
    text, cell = console.file.getvalue(), results.summary.iloc[-1]
    (line,) = [line for line in text.splitlines() if line[2:].startswith(cell["label"])]
    assert f"{cell['speedup']:.2f} ({cell['speedup_low']:.2f}, {cell['speedup_high']:.2f})" in line
    assert "[bold]No[/oops]" in text
    assert "\x1b" not in text and "…" not in text


def test_results_display_as_text_and_as_html(small):
    for shown in (repr(small), small._repr_html_()):
        assert "eagle3 chain K=4 is fastest" in shown


def test_analysis_imports_no_torch_and_chooses_no_backend(tmp_path):
    sweep(tmp_path, [], prompts=2, tokens=4)
    code = (
        "import sys, harness, harness.gate, harness.report; harness.load(sys.argv[1])._repr_html_();"
        "harness.report.main(sys.argv[1:]); sys.exit(bool({'torch', 'matplotlib.pyplot'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code, tmp_path], capture_output=True).returncode == 0
