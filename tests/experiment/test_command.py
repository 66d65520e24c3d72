import subprocess
import sys

import pandas as pd

import harness
from harness.__main__ import main
from harness.config.composer import quote
from harness.experiment.folder import DERIVED


def test_the_command_prints_a_table_and_publishes(tiny, out, capsys):
    assert main([*tiny, f"output_dir={quote(str(out))}"]) == 0
    assert "ngram chain" in capsys.readouterr().out
    assert pd.read_csv(out / "summary.csv")["cell"].tolist() == harness.load(out).summary["cell"].tolist()
    assert {path.name for path in out.glob("[!.]*")} <= {"cells", "manifest.json", *DERIVED}


def test_help_lists_the_groups_and_examples(capsys):
    assert main(["--help"]) == 0
    text = capsys.readouterr().out
    assert "strategy: baseline, dflash, draft, dspark, eagle, eagle3, medusa, mtp, ngram, suffix" in text
    assert "python -m harness +experiment=quickstart" in text


def test_a_mistake_has_no_traceback_and_does_not_wait_for_torch(tmp_path):
    command = [sys.executable, "-X", "importtime", "-m", "harness", "batch_size=0"]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert ended.returncode == 2
    assert ended.stderr.splitlines()[-1].startswith("Error: batch_size=0") and "Traceback" not in ended.stderr
    assert "hydra" in imported and "torch" not in imported
    assert not list(tmp_path.iterdir())
