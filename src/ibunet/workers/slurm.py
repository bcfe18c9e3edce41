"""What a user asks of Slurm."""

import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from ibunet.errors import IbunetError, listed

_JOBS = 5
# Each default, after the options that stand in for it.
_DEFAULTS = {
    "time": ("time", "4:00:00"),
    "cpus_per_(task|gpu)": ("cpus_per_task", "4"),
    "mem(_per_.*)?": ("mem", "32G"),
    "gres|gpus.*": ("gres", "gpu:1"),
}
_OURS = r"array|chdir|error|no_requeue|nodes|ntasks.*|open_mode|output|signal|wait|wrap"


@dataclass(frozen=True)
class Slurm:
    """How many jobs to submit at most, their kind of device, and the options of `sbatch`."""

    jobs: int
    device: str
    options: Mapping[str, str | bool]

    @classmethod
    def of(cls, settings: Mapping[str, object], device: str) -> Self:
        """From the long options of `sbatch`, and `jobs`. An empty value makes a flag."""
        if device not in ("auto", "cuda", "cpu"):
            found = f"Slurm chooses the cards, so the device cannot be {device!r}."
            raise IbunetError(found, "Use auto, or cpu for jobs without a card.")
        given = {key.lstrip("-").replace("-", "_"): str(value) for key, value in settings.items()}
        jobs = given.pop("jobs", str(_JOBS))
        if not jobs.isdecimal() or int(jobs) < 1:
            raise IbunetError(f"{jobs!r} is no number of jobs.", "Write it as jobs=5.")
        if odd := [k for k, v in given.items() if not (k.isidentifier() and v.isprintable())]:
            found = f"{listed(map(repr, odd))} is no option of sbatch."
            raise IbunetError(found, "Write each by itself, as partition=gpu.")
        if ours := [key for key in given if re.fullmatch(_OURS, key)]:
            raise IbunetError(f"ibunet sets Slurm's {listed(ours)} itself.", "Leave it out.")
        if not all(map(shutil.which, ("sbatch", "srun", "squeue"))):
            raise IbunetError("Slurm's commands are not here.", "Run this on a login node.")
        options: dict[str, str | bool] = {"requeue": True}
        for pattern, (key, value) in _DEFAULTS.items():
            if not any(re.fullmatch(pattern, k) for k in given) and (key, device) != (
                "gres",
                "cpu",
            ):
                options[key] = value
        options |= {key: value or True for key, value in given.items()}
        return cls(int(jobs), "cpu" if device == "cpu" else "cuda", options)
