"""The manual's recipe for CI, as another repository runs it: from a git URL, outside the checkout."""

import os
import re
import shutil
import subprocess
import sysconfig
import venv
from pathlib import Path

import pytest
import yaml
from safetensors.torch import load_file, save_file

pytestmark = pytest.mark.slow
ROOT = Path(__file__).parents[1]
TINY = ROOT / "tests/fixtures/conformance"


def commit(folder):
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for step in (["init", "-q"], ["add", "-A"], ["commit", "-qm", "Change"]):
        subprocess.run([*git, *step], check=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.fixture
def url(tmp_path):
    source = tmp_path / "source"
    for name in ("harness", "strategies", "conf", "kernels"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    return f"git+{source.as_uri()}@{commit(source)}"


@pytest.fixture
def environment(tmp_path):
    """A new one, which borrows our libraries. A path in a .pth file brings no editable install with it."""
    venv.create(folder := tmp_path / "venv", with_pip=True)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    return inherited | {"PATH": f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}"}


def test_the_recipe_passes_an_unchanged_head_and_fails_a_damaged_one(tmp_path, url, environment):
    experiment, workflow = re.findall(
        r"```yaml\n(.*?)```", (ROOT / "docs/gate.md").read_text("utf-8"), re.DOTALL
    )
    scripts = {
        step["name"]: step["run"]
        for step in yaml.safe_load(workflow)["jobs"]["gate"]["steps"]
        if "run" in step
    }
    repository, summary = tmp_path / "theirs", tmp_path / "summary.md"
    shutil.copytree(TINY / "eagle3", repository / "heads/eagle3")
    (repository / "gate/experiment").mkdir(parents=True)
    shutil.copy(TINY / "prompts.jsonl", repository / "gate")
    # Not "specsweep @ URL", in which an older pip refuses a URL without a host.
    (repository / "gate/requirements.txt").write_text(f"{url}\n")
    (repository / "gate/experiment/gate.yaml").write_text(
        re.sub(r"HuggingFaceTB/\S+", str(TINY / "target"), experiment)
    )
    environment |= {"BASE": commit(repository), "RUNNER_TEMP": str(tmp_path)}
    environment |= {"GITHUB_WORKSPACE": str(repository), "GITHUB_STEP_SUMMARY": str(summary)}

    def exit_code(script):
        return subprocess.run(["bash", "-ec", script], cwd=repository, env=environment).returncode

    assert [exit_code(script) for script in scripts.values()] == [0, 0, 0]
    assert summary.read_text("utf-8").startswith("Passed") and (repository / "run/report.html").exists()
    assert exit_code("python -c 'import harness; assert \"venv/lib\" in harness.__file__'") == 0
    assert exit_code("specsweep run +experiment=quickstart --cfg job") == 0

    (weights,) = (repository / "heads/eagle3").glob("*.safetensors")
    tensors = load_file(weights)
    save_file(tensors | {"fc.weight": tensors["fc.weight"].flip(0)}, repository / "damaged")
    (repository / "damaged").replace(weights)
    assert exit_code(scripts["Gate"].replace("output_dir=run", "output_dir=run report=false")) == 1
    assert "lost most accepted length, by prompt" in summary.read_text("utf-8")
