"""Starting, watching and stopping one job, on this machine or under Slurm."""

import logging
import os
import re
import shlex
import signal
import subprocess
import sys
from time import monotonic
from typing import Any

import submitit
import torch
from submitit.core.utils import FailedJobError
from submitit.helpers import clean_env

from ibunet.errors import IbunetError
from ibunet.workers.slurm import Slurm
from ibunet.workers.task import RESUBMIT_MARKER, Task

log = logging.getLogger(__name__)
_RESTARTS = 100
_YEAR_MINUTES = 365 * 24 * 60
_ASKING_SECONDS = 10
_INTERRUPTED = "PREEMPTED", "TIMEOUT", "NODE_FAIL", "BOOT_FAIL"
_ENDED = "COMPLETED", "FAILED", "CANCELLED", "OUT_OF_MEMORY", "DEADLINE", "FORGOTTEN"


class Job:
    """A submitted task. `failed` tells, after `outcome`, that it gave no answer."""

    job: submitit.Job[Any]
    state, failed = "", False

    def running(self) -> bool:
        """Whether it may yet answer."""
        raise NotImplementedError

    def stop(self) -> None:
        """Let it save and end, unless it has ended."""
        raise NotImplementedError

    def outcome(self) -> Any:
        """The task's result, or a refusal."""
        if self.job.paths.result_pickle.exists() and not self.job.exception():
            return self.job.result()
        self.failed = True
        return IbunetError(
            f"Job {self.job.job_id} ended before its work was done{self.state}.",
            "This is its log. The same command goes on from what was saved.",
            file=self.job.paths.stdout,
        )


class LocalJob(Job):
    """A process that sees only its own card."""

    def __init__(self, task: Task, device: torch.device, threads: int) -> None:
        cards = os.environ.get("CUDA_VISIBLE_DEVICES")
        card = cards.split(",")[device.index] if cards and device.type == "cuda" else device.index
        own = f"CUDA_VISIBLE_DEVICES={'' if card is None else card}"
        python = shlex.join(["env", own, f"OMP_NUM_THREADS={max(1, threads)}", sys.executable])
        executor = submitit.LocalExecutor(task.folder, _RESTARTS, python=python)
        executor.update_parameters(timeout_min=_YEAR_MINUTES, stderr_to_stdout=True)
        # Deaf to Ctrl-C, on which submitit would kill it before it has saved.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
        try:
            self.job = executor.submit(task)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def running(self) -> bool:
        return not self.job.done()

    def stop(self) -> None:
        if self.running():
            os.kill(int(self.job.job_id), signal.SIGTERM)
            self.job.wait()


class _SlurmExecutor(submitit.SlurmExecutor):
    """Keeps the cluster that `sbatch` names, which only it knows if several were allowed."""

    cluster_name = ""

    def _get_job_id_from_submission_command(self, string: bytes | str) -> str:  # type: ignore[override]
        match = re.search(r"on cluster (\S+)", os.fsdecode(string))
        self.cluster_name = match[1] if match else ""
        return super()._get_job_id_from_submission_command(string)


class SlurmJob(Job):
    """Slurm and submitit requeue it where they can; otherwise it is submitted again."""

    def __init__(self, task: Task, slurm: Slurm) -> None:
        self.task, self.restarts, self.ended, self.asked = task, 0, False, 0.0
        self.requested_clusters = slurm.options.get("clusters")
        self.executor = _SlurmExecutor(task.folder, _RESTARTS)
        self.executor.update_parameters(
            job_name="ibunet",
            wckey=None,
            stderr_to_stdout=True,
            additional_parameters=slurm.options,
        )
        self._submit()

    def running(self) -> bool:
        self.ended = self.ended or self.job.paths.result_pickle.exists()
        if not self.ended and monotonic() - self.asked >= _ASKING_SECONDS:
            state, self.asked = self._ask(), monotonic()
            marker = self.task.folder / RESUBMIT_MARKER
            is_refused = (
                state in _ENDED and state != "CANCELLED" and marker in marker.parent.iterdir()
            )
            if (state in _INTERRUPTED or is_refused) and self.restarts < _RESTARTS:
                self.restarts += 1
                marker.unlink(missing_ok=True)
                self._submit()
            elif state in _INTERRUPTED + _ENDED:
                self.ended, self.state = True, f" ({state})"
                list(self.task.folder.iterdir())  # makes a network file system look again
        return not self.ended

    def stop(self) -> None:
        if not self.ended:
            subprocess.run(["scancel", *self._get_cluster_options(), self.job.job_id])

    def _submit(self) -> None:
        # Without the variables of a job that we may be in, but with the site's and the user's.
        kept = {
            k: v
            for k, v in os.environ.items()
            if k.startswith(("SLURM_CONF", "SLURM_CLUSTERS", "SBATCH_"))
        }
        try:
            with clean_env():
                os.environ.update(kept)
                self.job = self.executor.submit(self.task)
        except FailedJobError as error:
            found = f"Slurm refused the job: {' '.join(str(error).split()).rstrip('.')}."
            raise IbunetError(found, "Change the settings with --slurm.") from error
        log.info("Submitted Slurm job %s.", self.job.job_id)

    def _ask(self) -> str:
        """Not by submitit, which needs the accounting database that some clusters lack."""
        options = [*self._get_cluster_options(), "--noheader", "--states=all", "--format=%T"]
        command = ["squeue", *options, "--jobs", self.job.job_id]
        answer = subprocess.run(command, capture_output=True, text=True)
        states = re.sub(r"(?m)^CLUSTER: .*$", "", answer.stdout)  # printed despite --noheader
        return "FORGOTTEN" if "Invalid job id" in answer.stderr else states.strip()

    def _get_cluster_options(self) -> list[str]:
        name = self.executor.cluster_name or self.requested_clusters
        return [f"--clusters={name}"] if name else []
