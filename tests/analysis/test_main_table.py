import shutil
import subprocess

import pytest

from harness.analysis import load, publish
from harness.errors import UserError
from tests.analysis import synthetic
from tests.analysis.synthetic import plain, store, turn, untimed

HOSTILE = r"$5 & \bad{ 50%_#"


def run(folder, dataset, accepted, **facts):
    """Rounds take as long as a plain step, so a speed-up equals the accepted length."""
    facts |= {"dataset": dataset, "dataset_hash": dataset, "baseline": f"baseline-{len(dataset)}"}
    store(folder, facts["baseline"], [plain("a", 12)], **facts)
    for strategy, tokens in accepted.items():
        own = {"lossless": "lossy"} if strategy == "medusa" else {}
        store(folder, f"{strategy}-{len(dataset)}", [turn("a", [(4, tokens - 1, tokens)] * 3)], **facts | own)
    return folder


@pytest.fixture
def two(tmp_path):
    run(tmp_path, "gsm8k", {"ngram": 2, "eagle3": 3, "medusa": 5, "mine": 1})
    return run(tmp_path, HOSTILE, {"ngram": 4, "eagle3": 3, "medusa": 5})


def test_methods_by_datasets_with_a_mean_of_all_or_none(two):
    table = load(two).table("speedup")
    assert list(table) == [HOSTILE, "GSM8K", "Mean"]
    assert table.fillna(-1).T.to_dict("list") == {
        "Plain decoding": [1, 1, 1],
        "N-gram": [4, 2, 3],
        "Medusa (lossy)": [5, 5, 5],
        "EAGLE-3": [3, 3, 3],
        "mine": [-1, 1, -1],
    }
    with pytest.raises(UserError, match="no metric 'label'"):
        load(two).table("label")


def test_the_best_lossless_values_are_bold_and_the_caption_says_what_they_are(two):
    publish(two, report=False)
    markdown, latex = ((two / f"tables/main.{kind}").read_text(encoding="utf-8") for kind in ("md", "tex"))
    assert "| N-gram | **4.00** | **4.00** | 2.00 | 2.00 | **3.00** | **3.00** |" in markdown
    assert "| Medusa (lossy) | 5.00 | 5.00 | 5.00 | 5.00 | 5.00 | 5.00 |" in markdown
    assert r"EAGLE-3 & 3.00 & 3.00 & \textbf{3.00} & \textbf{3.00} &" in latex
    for text in (markdown, latex):
        assert "is paired" in text and "counting the bonus token" in text and "chain K=4" in text
    assert "includes prefill" in (two / "tables/main_end_to_end.md").read_text(encoding="utf-8")


def test_settings_are_ranked_apart(tmp_path):
    run(tmp_path, "a", {"ngram": 2}, batch_size=1)
    for name, turns in (("baseline", [plain("a", 12)]), ("ngram", [turn("a", [(4, 2, 3)] * 3)])):
        store(tmp_path, name, turns, batch_size=4, dataset="a", dataset_hash="a")
    table = publish(tmp_path, report=False).table()
    assert table["a"].filter(like="N-gram").to_dict() == {
        "N-gram [batch_size=1]": 2,
        "N-gram [batch_size=4]": 3,
    }
    assert (tmp_path / "tables/main.tex").read_text(encoding="utf-8").count(r"\textbf") == 4


def test_of_too_many_methods_one_that_ran_on_every_dataset_is_kept(tmp_path):
    for dataset, lengths in {"a": range(1, 14), "bb": [1, 2]}.items():
        run(tmp_path, dataset, {})
        facts = {"dataset": dataset, "dataset_hash": dataset, "baseline": f"baseline-{len(dataset)}"}
        for k in lengths:
            store(tmp_path, f"ngram-{k}-{dataset}", [turn("a", [(k, k, k + 1)] * 3)], draft_length=k, **facts)
    publish(tmp_path, report=False)
    page = (tmp_path / "tables/main.md").read_text(encoding="utf-8")
    (row,) = (line for line in page.splitlines() if line.startswith("| N-gram"))
    assert "K=2 | **3.00**" in row
    assert "setups that ran on the most datasets" in page


def test_an_untimed_run_has_no_speed_up_columns(tmp_path):
    publish(store(tmp_path, "ngram", untimed([turn("a", [(4, 1, 2)] * 3)])), report=False)
    assert "| Method | Built-in: τ |" in (tmp_path / "tables/main.md").read_text(encoding="utf-8")
    assert not (tmp_path / "tables/main_end_to_end.md").exists()


@pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not on PATH")
@pytest.mark.parametrize("size", ["narrow", "hostile", "long", "large"])
def test_the_table_compiles_within_the_margins_of_a_two_column_paper(two, tmp_path_factory, size):
    folder = two if size == "hostile" else tmp_path_factory.mktemp("run")
    for index in range({"narrow": 2, "long": 3, "large": 6}.get(size, 0)):
        facts = {"dataset": f"set{index}", "dataset_hash": str(index), "suffix": f"-{index}"}
        shapes = {"trees": ["dynamic"], "depths": range(1, 8)} if size == "large" and not index else {}
        if size == "long":
            shapes = {
                "strategies": ["eagle3", "a_plug_in_with_a_long_name"],
                "depths": [1, 2],
                "verify": "typical",
            }
            shapes["trees"] = ["dynamic", "sparse"]
        synthetic.sweep(folder, prompts=2, tokens=4, **{"trees": ["dynamic"]} | shapes, **facts)
    publish(folder, report=False)
    latex = (folder / "tables/main.tex").read_text(encoding="utf-8")
    assert latex.count(r"\begin{tabular}") == 1 + (size == "large")
    assert latex.count("EAGLE-3") == {"large": 2, "long": 4}.get(size, 1)
    (folder / "paper.tex").write_text(
        r"\documentclass[twocolumn]{article}\usepackage{booktabs}"
        r"\begin{document}Text.\input{tables/main}\end{document}"
    )
    command = ["pdflatex", "-interaction=nonstopmode", "-no-shell-escape", "paper.tex"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0 and "Overfull" not in done.stdout and "too large" not in done.stdout, (
        done.stdout
    )


def on(name):
    return {"dataset": name, "dataset_hash": name}


@pytest.mark.parametrize(
    ("cells", "rows", "columns"),
    [
        (
            [on("a") | {"drafter": "org/big"}, on("b") | {"drafter": "org/small"}],
            ["Draft model drafter=big", "Draft model drafter=small"],
            ["a", "b"],
        ),
        (
            [on(name) | {"tree": "paths", "tree_paths": [[rank]]} for name in "ab" for rank in (0, 1)],
            ["Draft model paths=1", "Draft model paths=2"],
            ["a", "b"],
        ),
        ([on("humaneval"), on("HumanEval")], ["Draft model"], ["HumanEval", "humaneval"]),
        (
            [{"model": "m/a"}, {"model": "m/a/"}],
            ["Draft model cell=draft-0 [a]", "Draft model cell=draft-1 [a]"],
            ["Built-in"],
        ),
        (
            [{"model": name, "runner": "vllm"} for name in "ab"] + [{"model": "a"}],
            [
                "Draft model [runner=engine, a]",
                *(f"Draft model (vllm) [runner=vllm, {name}]" for name in "ab"),
            ],
            ["Built-in"],
        ),
    ],
)
def test_a_row_is_one_method_and_has_its_own_name(tmp_path, cells, rows, columns):
    for index, facts in enumerate(cells):
        store(tmp_path, f"draft-{index}", [turn("a", [(4, 1, 2)] * 3)], **facts)
    table = publish(tmp_path, report=False).table("accepted_length")
    assert (list(table.index), list(table)) == (rows, [*columns, "Mean"])


def test_the_caption_names_an_adapter_that_all_targets_have(tmp_path):
    for bits in ("int4", "int8"):
        store(
            tmp_path,
            f"draft-{bits}",
            [turn("a", [(4, 1, 2)])],
            model_options={"adapter": "x", "quantize": bits},
        )
    publish(tmp_path, report=False)
    assert "adapter=x" in (tmp_path / "tables/main.md").read_text(encoding="utf-8")
