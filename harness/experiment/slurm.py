"""Tells submitit when a sweep's Slurm jobs have ended. Importing it needs submitit."""

import getpass
import math
import subprocess
import time

from submitit.slurm.slurm import SlurmInfoWatcher, SlurmJob

POLL_S = 10


class QueueWatcher(SlurmInfoWatcher):
    """A job without a result is given up once its whole array has left the queue.

    submitit asks `sacct`, and so waits for a killed job for ever on a cluster that keeps no accounts. Where
    it does learn of one, it stops waiting for the others.
    """

    def __init__(self) -> None:
        super().__init__(delay_s=60)
        self._queued: set[str] = set()
        self._seen: set[str] = set()
        self._asked = -math.inf

    def is_done(self, job_id: str, mode: str = "standard") -> bool:
        if time.monotonic() - self._asked > POLL_S:
            command = ["squeue", "--noheader", "--all", f"--user={getpass.getuser()}", "--format=%F"]
            listing = subprocess.run(command, capture_output=True, text=True)
            self._asked = time.monotonic()
            if listing.returncode == 0:  # A controller that does not answer has not ended the jobs.
                self._queued = set(listing.stdout.split())
                self._seen |= self._queued
        array = job_id.partition("_")[0]
        # One that was never listed may be on another cluster.
        return array not in self._queued if array in self._seen else super().is_done(job_id, mode)


def watch_the_queue() -> None:
    SlurmJob.watcher = QueueWatcher()
