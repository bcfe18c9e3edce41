"""Slurm set-ups that the one-node test cluster lacks, against mocks of its commands."""

import os
import signal
import subprocess
import sys

import pytest

from ibunet.workers import jobs
from ibunet.workers.slurm import Slurm
from ibunet.workers.task import RESUBMIT_MARKER, Task, _preemptible

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="it needs a POSIX shell")


@pytest.fixture
def submit(tmp_path, monkeypatch):
    """Submits a job to mocks, which log their calls. `squeue` prints the file `state`."""
    scripts = {
        "sbatch": 'echo "Submitted batch job 7 on cluster gpu"',
        "squeue": f'echo "CLUSTER: gpu"; cat {tmp_path}/state',
        "srun": "",
        "scancel": "",
    }
    for name, body in scripts.items():
        (tmp_path / name).write_text(f'#!/bin/sh\necho "{name} $*" >> {tmp_path}/calls\n{body}\n')
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setattr(jobs, "_ASKING_SECONDS", 0)
    task = Task(print, [], "cpu", tmp_path / "job")
    return lambda **settings: jobs.SlurmJob(task, Slurm.of(settings, "cpu"))


def test_a_job_is_watched_and_cancelled_on_the_cluster_that_took_it(submit, tmp_path):
    job = submit(clusters="cpu,gpu")
    (tmp_path / "state").write_text("RUNNING")
    assert job.running()
    job.stop()
    (tmp_path / "state").write_text("CANCELLED")
    assert not job.running()
    calls = [line.split()[:2] for line in (tmp_path / "calls").read_text().splitlines()[1:]]
    assert calls == [[name, "--clusters=gpu"] for name in ("squeue", "scancel", "squeue")]


@pytest.mark.parametrize(("state", "submission_count"), [("FAILED", 2), ("CANCELLED", 1)])
def test_a_job_whose_requeue_is_refused_is_submitted_again(
    submit, tmp_path, state, submission_count
):
    def refuse_requeue(*_):
        raise subprocess.CalledProcessError(1, "scontrol")

    job = submit()
    handlers = {signal.SIGTERM: signal.getsignal(signal.SIGTERM)}
    handlers[signal.SIGUSR2] = signal.signal(signal.SIGUSR2, refuse_requeue)
    try:
        with pytest.raises(SystemExit), _preemptible(job.task.folder):
            signal.raise_signal(signal.SIGUSR2)
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    assert (job.task.folder / RESUBMIT_MARKER).exists()
    (tmp_path / "state").write_text(state)
    job.running()
    assert not job.running()  # a second failure has another cause
    assert (tmp_path / "calls").read_text().count("sbatch") == submission_count
