"""The manual's examples run, and its links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

import harness
import harness.engine

ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests/fixtures/conformance"
PAGES = [ROOT / "README.md", ROOT / "results/README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)


def test_every_link_has_its_file_and_heading():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
            goal = page.parent / path if path else page
            headings = re.findall(r"^#+ (.*)", prose(goal), re.MULTILINE) if anchor and goal.exists() else []
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            if not goal.exists() or anchor not in ["", *anchors]:
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken


def test_the_api_page_has_the_engines_names_and_its_example_runs(capsys):
    text = (ROOT / "docs/api.md").read_text("utf-8")
    assert [name for name in harness.engine.__all__ if f"`{name}" not in text] == []
    exec(re.sub(r"HuggingFaceTB/[\w-]+", str(TINY / "target"), blocks("api.md", "python")[-1]), {})
    assert re.search(r"\[\d+(, \d+)*\]$", capsys.readouterr().out.strip())


def test_the_guides_strategy_runner_and_metric_work_together(tmp_path):
    *plug_ins, metric = blocks("extending.md", "python")
    (tmp_path / "guide.py").write_text("\n".join(plug_ins))
    for group, name in (("strategy", "Common"), ("runner", "Threaded")):
        (tmp_path / group).mkdir()
        (tmp_path / group / "mine.yaml").write_text(f"_target_: guide.{name}\n")
    results = harness.run(
        f"--config-dir {tmp_path} strategy=mine runner=mine tree=kary draft_length=2 "
        f"model.path={TINY}/target "
        f"dataset=file dataset.path={TINY}/prompts.jsonl max_new_tokens=8 report=false "
        f"output_dir={tmp_path}/out"
    )
    assert list(results.summary["lossless"]) == ["exact", "exact"]
    cell = results.summary.iloc[1]
    exec(metric, names := {})
    assert names["wasted"](results, cell["cell"]).value == pytest.approx(1 - cell["vllm_acceptance_rate"])


@pytest.mark.slow
@pytest.mark.pretrained
def test_the_tutorial(tmp_path):
    def run(script):
        path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        return subprocess.run(
            ["bash", "-ec", script], cwd=tmp_path, env=os.environ | path, stdout=subprocess.PIPE, text=True
        )

    steps = blocks("tutorial.md", "bash")
    done = run("\n".join(steps))
    assert done.returncode == 0 and "| Method | chat: Speed-up |" in done.stdout and "Passed" in done.stdout
    assert (tmp_path / "third/plots/accepted_length_by_strategy.window.png").exists()
    drafter = tmp_path / "mine/repeat.py"
    drafter.write_text(drafter.read_text().replace("i + 1", "i + 2"))
    spoilt = run(steps[-1])
    assert spoilt.returncode == 1 and "lost most" in spoilt.stdout
