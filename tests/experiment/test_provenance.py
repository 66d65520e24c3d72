import importlib
import json
import os
import subprocess
import sys

import pytest

from harness.experiment import dependencies, hashes, provenance

PLUGIN = """
import sys, numpy
import sweep_first
from importlib import import_module
from pathlib import Path
raise SystemExit("a fingerprint must not run this")
TABLE = Path(__file__).with_name("table.json")
def Drafter(target):
    from sweep_lazy.inner import thing
    import_module("sweep_named")
"""
FILES = {
    "sweep_plugin.py": PLUGIN,
    "sweep_first.py": "import sweep_second, sweep_plugin",
    "sweep_second.py": "",
    "sweep_lazy/inner.py": "from . import sibling",
    "sweep_lazy/sibling.py": "import sweep_third",
    "sweep_third.py": "",
    "sweep_named.py": "",
    "sweep_option.py": "",
    "table.json": "",
    "data/corpus.txt": "",
    "beside.txt": "",
    "index/deep/part": "",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(files):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(text)
        importlib.invalidate_caches()

    monkeypatch.syspath_prepend(tmp_path)
    yield write
    for name in [name for name in sys.modules if name.startswith("sweep_")]:
        del sys.modules[name]


def test_every_file_behind_a_plug_in_counts_and_no_other(write, tmp_path):
    write(FILES)
    options = {
        "corpus": str(tmp_path / "data/corpus.txt"),
        "more": [{"a": "beside.txt", "_target_": "sweep_option.score"}, str(tmp_path / "index")],
        "not_paths": ["x" * 5000, "\0", "", "/", "~nobody-at-all", 3],
    }
    seen = [provenance.plugin_code("sweep_plugin.Drafter", options)]
    write({"sweep_unused.py": "", "notes.txt": ""})
    assert provenance.plugin_code("sweep_plugin.Drafter", options) == seen[0]
    for name, text in FILES.items():
        write({name: text + "\n# edited"})
        seen.append(provenance.plugin_code("sweep_plugin.Drafter", options))
        assert seen[-1] != seen[-2], name


@pytest.mark.parametrize(
    ("source", "helper"),
    [
        ("import sys\nsys.path.insert(0, HERE / 'lib')\nimport sweep_helper", "lib/sweep_helper.py"),
        ("import importlib\nimportlib.import_module('sweep_' + NAME)", "sweep_helper.py"),
        ("spec_from_file_location('helper', HERE / 'lib/helper.py')", "lib/helper.py"),
    ],
)
def test_imports_that_are_arranged_at_run_time_count(write, source, helper):
    write({"sweep_plugin.py": source, helper: ""})
    before = provenance.plugin_code("sweep_plugin.Drafter")
    assert provenance.plugin_code("sweep_plugin.Drafter") == before
    write({helper: "# edited"})
    assert provenance.plugin_code("sweep_plugin.Drafter") != before


def test_what_cannot_be_followed_is_never_taken_for_unchanged(write, caplog):
    write({"sweep_plugin.py": "import sys\nsys.path.append(os.environ['LIB'])\nimport sweep_elsewhere"})
    assert provenance.plugin_code("sweep_plugin.Drafter") != provenance.plugin_code("sweep_plugin.Drafter")
    assert "sweep_elsewhere can't be followed" in caplog.text


def test_an_installed_package_counts_by_its_version(write, monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    seen = set()
    for version in ("1.0", "1.1"):
        about = f"Name: sweep_installed\nVersion: {version}"
        write({"site-packages/sweep_installed-0.dist-info/METADATA": about})
        write({"sweep_plugin.py": "import sweep_installed", "site-packages/sweep_installed.py": ""})
        dependencies._release.cache_clear()
        seen.add(provenance.plugin_code("sweep_plugin.Drafter"))
    assert len(seen) == 2


def test_old_code_that_is_still_loaded_does_not_pass_for_the_new(write, caplog):
    write({"sweep_plugin.py": "import sweep_helper", "sweep_helper.py": "K = 1"})
    old = provenance.plugin_code("sweep_plugin.Drafter")
    importlib.import_module("sweep_plugin")
    assert provenance.plugin_code("sweep_plugin.Drafter") == old
    write({"sweep_helper.py": "K = 22"})
    stale = provenance.plugin_code("sweep_plugin.Drafter")
    assert "sweep_helper.py was edited after" in caplog.text
    importlib.reload(sys.modules["sweep_helper"])
    assert len({old, stale, provenance.plugin_code("sweep_plugin.Drafter")}) == 3


def test_large_weights_are_read_once_and_an_edit_that_keeps_size_and_time_shows(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashes, "LARGE", 1)
    monkeypatch.setattr(hashes, "SETTLED_S", -1)
    reads, read = [], hashes._read
    monkeypatch.setattr(hashes, "_read", lambda file: reads.append(file) or read(file))
    weights = tmp_path / "snapshots" / "step1" / "model.safetensors"  # named like the hub's cache
    weights.parent.mkdir(parents=True)
    weights.write_text("old")
    before, status = provenance.weights_revision(str(weights.parent)), weights.stat()
    assert provenance.weights_revision(str(weights.parent)) == before
    assert len(reads) == 1
    while weights.stat().st_ctime_ns == status.st_ctime_ns:
        weights.write_text("new")
    os.utime(weights, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert provenance.weights_revision(str(weights.parent)) != before


@pytest.mark.parametrize("name", ["bench/new.py", "analysis/plots/new.py", "unheard_of/table.json"])
def test_our_own_code_counts_in_whatever_folder(write, monkeypatch, name):
    monkeypatch.setattr(provenance, "OURS", ["sweep_ours"])
    write({"sweep_ours/__init__.py": "", f"sweep_ours/{name}": "1"})
    before = provenance.harness_code.__wrapped__()
    write({f"sweep_ours/{name}": "2"})
    assert provenance.harness_code.__wrapped__() != before


def test_a_models_code_counts_at_any_depth_and_its_older_checkpoints_do_not(write, tmp_path):
    write({"config.json": "{}", "layers/attention.py": "1"})
    before = provenance.weights_revision(str(tmp_path))
    write({"checkpoint-10/model.safetensors": ""})
    assert provenance.weights_revision(str(tmp_path)) == before
    write({"layers/attention.py": "2"})
    assert provenance.weights_revision(str(tmp_path)) != before


def test_fingerprints_need_no_torch_and_are_the_same_with_it(fixtures):
    script = f"""
import json, sys
from harness.experiment import provenance as p
def facts():
    code = [p.plugin_code("strategies.eagle3.Eagle3"), p.harness_code(), p.packages()]
    return [*code, p.machine(), p.weights_revision({str(fixtures / "target")!r})]
before, heavy = facts(), sorted({{"torch", "transformers", "strategies"}} & set(sys.modules))
import torch
print(json.dumps([heavy, before, facts()]))
"""
    heavy, before, after = json.loads(subprocess.check_output([sys.executable, "-c", script]))
    assert heavy == []
    assert before == after
