"""A sweep through a real Slurm of one node, which the test starts as its own user. See `make test-slurm`."""

import getpass
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import harness
from harness.config.composer import quote

pytestmark = [pytest.mark.slow, pytest.mark.slurm]

CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.socket
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
KillWait=5
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
NodeName=localhost NodeAddr=127.0.0.1 CPUs=1 RealMemory=8000
PartitionName=test Nodes=localhost Default=YES
"""


def until(condition, seconds=600):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "Timed out"
        time.sleep(0.5)
    return value


def output(*command):
    return subprocess.run(command, capture_output=True, text=True, timeout=60).stdout.split()


def queued(*states):
    return output("squeue", "--noheader", "--array", "--format=%i", *(f"--states={each}" for each in states))


@pytest.fixture
def cluster(monkeypatch):
    """One CPU, so that jobs run one after another. Nothing of it outlasts the test."""
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
    if not all(map(shutil.which, ("munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("Slurm is not installed: apt-get install slurm-wlm")
    with ExitStack() as stack:

        def start(*command):
            process = stack.enter_context(subprocess.Popen(command))
            stack.callback(process.terminate)

        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # A socket's path must be short.
        with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
            ports = [each.getsockname()[1] for each in (one, other)]
        host, user = socket.gethostname().partition(".")[0], getpass.getuser()
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, ports=ports, host=host, user=user))
        monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
        (folder / "munge.key-file").touch(0o600)
        (folder / "munge.key-file").write_bytes(os.urandom(128))
        files = (
            f"--{name}={folder}/munge.{name}" for name in ("key-file", "socket", "pid-file", "seed-file")
        )
        start("munged", "--foreground", "--force", *files)
        until((folder / "munge.socket").exists, 30)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", "localhost")
        until(lambda: output("sinfo", "--noheader", "--format=%t") == ["idle"], 60)
        yield
        output("scancel", "--partition=test")
        until(lambda: not queued(), 60)


def test_a_sweep_with_a_cancelled_job_resumes(cluster, tiny, out, run, tmp_path):
    line = "-m strategy=ngram,medusa"
    command = [sys.executable, "-m", "harness", *line.split(), *tiny, f"output_dir={quote(str(out))}"]
    command += ["report=false", "hydra/launcher=submitit_slurm", "hydra.launcher.mem_gb=4"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as sweep:
        try:
            # The second job, once it is under way: the first has then stored its cell.
            (victim,) = until(lambda: [job for job in queued("running") if job.endswith("_1")])
            output("scancel", victim)
            said = sweep.communicate(timeout=600)[0]
        finally:
            sweep.kill()
    assert sweep.returncode == 1 and "A job gave no result" in said
    assert not queued()
    before = harness.load(out)
    assert sorted(before.summary["status"]) == ["failed", "ok", "ok"]

    resumed = subprocess.run(command, stdout=subprocess.PIPE, text=True, timeout=600)
    assert resumed.returncode == 0 and "Running 1 of 3 cells" in resumed.stdout
    after, local = harness.load(out), run(line, f"output_dir={quote(str(tmp_path / 'local'))}")
    columns = ["cell", "status", "lossless", "accepted_length"]
    assert after.summary[columns].equals(local.summary[columns])
    kept = after.requests[after.requests["cell"].isin(before.requests["cell"])]
    assert list(kept["decode_s"]) == list(before.requests["decode_s"])
