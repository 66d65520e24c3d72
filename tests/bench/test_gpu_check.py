"""Every step on a CPU, and each way in which the check must fail."""

import json
import os
import signal
from functools import partial

import pandas as pd
import pytest
import torch

from harness.bench import checks, gpu_check, sweeps
from harness.engine import Engine
from harness.errors import UserError
from spec_kernels import interpreter, launch

CPU = checks.Machine("cpu")


def check(folder, *names):
    code = gpu_check.main(["--device", "cpu", "--output-dir", str(folder), "--steps", *names])
    return code, json.loads((folder / "gpu-check.json").read_text())


@pytest.fixture(autouse=True)
def _own_environment(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # The check sets it, and this takes it back.


def test_without_a_gpu_it_says_so_and_fails(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        gpu_check.main(["--output", str(tmp_path / "result.json")])
    assert "no CUDA device" in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("name", checks.STEPS)
def test_each_step_passes_on_a_cpu(here, tmp_path, name):
    code, found = check(tmp_path, name)
    assert (code, found["passed"]) == (0, True)
    result = found["steps"][name]["result"]
    assert result.get("tests") or result.get("cells") or result["ratios"]
    if name.startswith("bench-"):
        assert set(pd.read_csv(tmp_path / "measurements.csv")["section"]) == {result["section"]}


@pytest.mark.parametrize(
    ("bodies", "message"),
    [
        (["assert False"], "exited with 1"),
        (["pass", "pytest.skip()"], "skipped in: .*test_1"),
        ([], "exited with 5"),
    ],
)
def test_a_suite_that_fails_is_skipped_or_is_empty_does_not_pass(monkeypatch, tmp_path, bodies, message):
    for index, body in enumerate(bodies):
        (tmp_path / f"test_{index}.py").write_text(f"import pytest\ndef test_one():\n    {body}\n")
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    with pytest.raises(UserError, match=message):
        checks.run_tests([], [str(tmp_path)], CPU)


def launch_error(patch):
    def refuse(*_):
        raise launch.LaunchError("ptxas refused it")

    patch.setattr(interpreter, "interpret", refuse)


def failed_capture(patch):
    def refuse(work):
        raise RuntimeError("the stream is not capturing")

    build = Engine.__init__
    patch.setattr(Engine, "__init__", lambda *args, **options: build(*args, **options | {"graphs": refuse}))


def twins(patch):
    patch.setattr("spec_kernels.Backend._through_triton", lambda self, operation, twin, kernel: twin)


def kill(_):
    os.kill(os.getpid(), signal.SIGKILL)


def with_fault(fault, machine):
    """Runs in the step's own process."""
    with pytest.MonkeyPatch.context() as patch:
        fault(patch)
        return (checks.batches if fault is failed_capture else checks.sweep)(machine)


def perform(name, machine):
    faults = {"launch": launch_error, "capture": failed_capture, "twins": twins, "kill": kill}
    return with_fault(faults[name], machine) if name in faults else {"found": name}


@pytest.mark.slow
def test_a_launch_error_a_failed_capture_a_twin_and_a_kill_each_fail_and_leave_the_rest(
    monkeypatch, tmp_path
):
    causes = {
        "launch": "ptxas refused it",
        "capture": "graphs=failed",
        "twins": "kernels did not run",
        "kill": "stopped by a signal",
    }
    monkeypatch.setattr(checks, "STEPS", dict.fromkeys(["before", *causes, "after"]))
    monkeypatch.setattr(checks, "perform", perform)
    assert check(tmp_path, "before")[0] == 0
    code, found = check(tmp_path, *causes, "after")
    assert (code, found["passed"]) == (1, False)
    for name, record in found["steps"].items():
        if name in causes:
            assert not record["passed"] and causes[name] in record["error"]
        else:
            assert record["passed"] and record["result"] == {"found": name}
    assert len(found["steps"]) == 6


@pytest.mark.slow
def test_a_replay_that_differs_from_the_engine_fails(monkeypatch):
    def one_more(*args, sweep=sweeps.sweep):
        results = sweep(*args)
        results.rounds.loc[results.rounds.query("strategy == 'eagle3'").index[0], "accepted"] += 1
        return results

    monkeypatch.setattr(sweeps, "sweep", one_more)
    with pytest.raises(UserError, match="differs from the engine in 1 rounds"):
        checks.replay(CPU)


@pytest.mark.slow
def test_a_strategy_that_is_lossless_but_accepts_nothing_fails(monkeypatch):
    monkeypatch.setattr("strategies.suffix.drafter.search", lambda *_: 0.0)
    with pytest.raises(UserError, match="Nothing was accepted in: suffix"):
        checks.strategy("suffix", CPU)


def test_a_skipped_cell_fails_a_strict_sweep():
    sweep = partial(
        sweeps.sweep, [*CPU.tiny_target(), "strategy=medusa", "draft_length=9", "max_new_tokens=2"]
    )
    with pytest.raises(UserError, match=r"skipped.*depth"):
        sweep()
    assert set(sweep(strict=False).summary["status"]) == {"ok", "skipped"}
