import json
import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
from filelock import FileLock

from harness.bench import steps
from harness.errors import UserError

ONE = partial(int, "1")


def python(code):
    return partial(exec, code, {})


def run(path, limit=120, machine="here", **work):
    list(steps.run_all(work, path, limit, machine))
    return json.loads(path.read_text())


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_each_kind_of_failure_is_recorded_and_the_rest_go_on(tmp_path, capsys):
    found = run(
        tmp_path / "steps.json",
        first=ONE,
        raised=python("print('so far'); 1 / 0"),
        killed=python("import os; os.kill(os.getpid(), 9)"),
        left=python("raise SystemExit(0)"),
        last=ONE,
    )
    records = found["steps"]
    assert [record["passed"] for record in records.values()] == [True, False, False, False, True]
    assert not found["passed"] and records["first"]["result"] == 1
    assert "ZeroDivisionError" in records["raised"]["error"] and "so far" in records["raised"]["output"]
    assert "signal" in records["killed"]["error"]
    assert "so far" in capsys.readouterr().out and "so far" in (tmp_path / "steps.log").read_text()


def test_a_step_is_stopped_at_its_limit_and_calls_add_up(tmp_path):
    path = tmp_path / "steps.json"
    assert run(path, first=ONE)["passed"]
    records = run(path, 0.1, endless=signal.pause)["steps"]
    assert records["first"]["passed"] and "--time-limit" in records["endless"]["error"]
    assert run(path, endless=ONE)["passed"]


def test_a_killed_run_keeps_earlier_steps_shows_no_old_pass_and_leaves_no_process(tmp_path):
    path, log = tmp_path / "steps.json", tmp_path / "steps.log"
    path.write_text(json.dumps({"machine": "here", "steps": {"second": {"passed": True}}}))
    endless = (
        "import subprocess as s; child = s.Popen(['sleep', '600']); print('pid', child.pid); child.wait()"
    )
    script = (
        "import functools, pathlib, sys; from harness.bench import steps\n"
        "work = {'first': int, 'second': functools.partial(exec, sys.argv[2], {})}\n"
        "list(steps.run_all(work, pathlib.Path(sys.argv[1]), 600, 'here'))"
    )
    with subprocess.Popen(
        [sys.executable, "-c", script, path, endless], env=os.environ | {"TMPDIR": str(tmp_path)}
    ) as process:
        try:
            wait_until(lambda: log.exists() and "pid" in log.read_text())  # so output is not held back
        finally:
            process.kill()
    found = json.loads(path.read_text())
    assert (found["passed"], found["steps"]["first"]["passed"], found["steps"]["second"]["passed"]) == (
        False,
        True,
        False,
    )
    wait_until(partial(has_ended, int(log.read_text().split()[-1])))


def test_a_call_has_its_own_environment():
    assert steps.call(partial(os.getenv, "COLD"), COLD="yes") == "yes"
    with pytest.raises(UserError, match="ValueError"):
        steps.call(partial(int, "x"))


@pytest.mark.parametrize(
    ("content", "message"),
    [('{"machine": "there", "steps": {}}', "does not hold"), ("[]", "does not hold"), ("{", "Cannot read")],
)
def test_other_results_are_not_overwritten(tmp_path, content, message):
    (path := tmp_path / "steps.json").write_text(content)
    with pytest.raises(UserError, match=message):
        run(path, first=ONE)
    assert path.read_text() == content


def test_a_folder_that_cannot_be_used_is_explained(tmp_path):
    with FileLock(tmp_path / ".steps.json.lock"), pytest.raises(UserError, match="Another run"):
        run(tmp_path / "steps.json", first=ONE)
    with pytest.raises(UserError, match="a file is in the way"):
        run(Path(__file__, "steps.json"), first=ONE)
