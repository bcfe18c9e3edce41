"""Where a command's work runs: in this process, or dealt out to jobs that it waits for."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar
from uuid import uuid4

import torch

from ibunet import devices
from ibunet.errors import IbunetError, listed, raise_faults
from ibunet.outputs import JOBS, remove_job_directories
from ibunet.progress import OnProgress, Progress
from ibunet.workers.slurm import Slurm
from ibunet.workers.task import Journal, Post, Report, Task, unheard

Item = TypeVar("Item")
Result = TypeVar("Result")
SlurmSettings = Mapping[str, object] | None
_POLL_SECONDS = 0.2


@dataclass(frozen=True)
class Workers:
    """A device for each worker. Under Slurm, only their kind is known."""

    devices: tuple[torch.device, ...]
    slurm: Slurm | None = None

    @classmethod
    def of(cls, device: str, slurm: SlurmSettings = None) -> Self:
        """From devices that are joined by commas, or "all" for every card, and Slurm's settings."""
        if slurm is not None:
            cluster = Slurm.of(slurm, device)
            return cls((torch.device(cluster.device),) * cluster.jobs, cluster)
        names = [name.strip() for name in device.split(",")]
        if names == ["all"]:
            names = [f"cuda:{index}" for index in range(torch.cuda.device_count())] or ["auto"]
        chosen = tuple(map(devices.pick_device, names))
        if len({each.type for each in chosen}) > 1:
            raise IbunetError(f"The devices {device!r} are of several kinds.", "Give one kind.")
        return cls(chosen)

    @property
    def device(self) -> torch.device:
        """The one that settles defaults."""
        return self.devices[0]

    @property
    def here(self) -> bool:
        """Whether this process does all the work."""
        return len(self.devices) == 1 and not self.slurm

    def __str__(self) -> str:
        return f"{self.device} under Slurm" if self.slurm else listed(self.devices)

    def spread(
        self,
        work: Callable[[Sequence[Item], Post], Result],
        items: Sequence[Item],
        folder: Path,
        progress: OnProgress,
        receive: Report = unheard,
    ) -> list[Result]:
        """Deal out the items, and return each worker's result. A failed one stops no other.

        `work` starts anew after a pre-emption, so it must skip what is done. `folder` is the
        output folder, which the caller holds, and `receive` gets what workers `Post.report`.
        """
        count = min(len(self.devices), len(items))
        if count <= 1 and not self.slurm:
            return [work(items, Post(self.device, progress, receive))] if items else []
        hands: list[list[Item]] = [[] for _ in range(count)]
        for index, item in enumerate(items):  # staggered, as a study's slow model recurs evenly
            hands[(index + index // count) % count].append(item)
        (folder / JOBS).mkdir(mode=0o700, exist_ok=True)  # they name the patients' files
        tasks = [
            Task(work, hand, self.device.type, folder / JOBS / uuid4().hex[:8]) for hand in hands
        ]
        jobs = self._run(tasks, progress, receive)
        outcomes = [job.outcome() for job in jobs]
        if not any(job.failed for job in jobs):  # otherwise their logs are needed
            remove_job_directories(folder)
        raise_faults([*{str(o): o for o in outcomes if isinstance(o, IbunetError)}.values()])
        return outcomes

    def _run(self, tasks: Sequence[Task], progress: OnProgress, receive: Report) -> list[Any]:
        from ibunet.workers.jobs import Job, LocalJob, SlurmJob  # submitit needs POSIX signals

        journals = [Journal(task.folder) for task in tasks]
        threads = torch.get_num_threads() // max(1, len(tasks))
        jobs: list[Job] = []
        try:
            for task, device in zip(tasks, self.devices, strict=False):
                task.folder.mkdir(mode=0o700)
                Journal(task.folder).path.touch()  # marks the directory as a job's
                jobs.append(
                    SlurmJob(task, self.slurm) if self.slurm else LocalJob(task, device, threads)
                )
            while [job for job in jobs if job.running()]:
                time.sleep(_POLL_SECONDS)
                if any([journal.relay(receive) for journal in journals]):  # noqa: C419
                    progress(_together([journal.latest for journal in journals if journal.latest]))
        finally:
            for job in jobs:
                job.stop()
            for journal in journals:
                journal.relay(receive)
        progress(Progress("Jobs", len(jobs), len(jobs)))
        return jobs


def _together(states: Sequence[Progress]) -> Progress:
    left = [state.seconds_left for state in states if state.seconds_left is not None]
    losses = [state.loss for state in states if state.loss is not None]
    return Progress(
        ", ".join(dict.fromkeys(state.task for state in states)),
        sum(state.done for state in states),
        sum(state.total for state in states),
        statistics.mean(losses) if losses else None,
        max(left, default=None),
    )
