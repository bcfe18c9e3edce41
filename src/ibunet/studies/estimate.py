"""A dry run: what a study has left to do, and how long that takes by a few timed steps."""

import math
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter

import torch

from ibunet import devices
from ibunet.datasets.summary import CaseSummary
from ibunet.inference.windows import spans
from ibunet.planning.plan import Plan
from ibunet.planning.topology import scales
from ibunet.progress import OnProgress, Progress, quiet
from ibunet.storage import PathLike
from ibunet.studies.design import read_design
from ibunet.studies.folder import recipes
from ibunet.studies.grid import make_runs
from ibunet.studies.testing import examinations
from ibunet.training.data import TrainingData, prepared_shape
from ibunet.training.job import Job
from ibunet.training.step import Step
from ibunet.workers.pool import Workers

_HOST_VOXELS = 2**18  # of a timed batch; a CPU's time grows with the voxels from there on
_CPU = torch.device("cpu")


@dataclass(frozen=True)
class PlannedRun:
    """What a dry run says of a run. `seconds` is the time that its remaining work should take."""

    model: str
    training_set: str
    seed: int
    steps: int
    trained: bool
    predictions_left: int
    seconds: float


def plan_study(
    file: PathLike,
    out: PathLike | None = None,
    *,
    steps: int | None = None,
    device: str = "auto",
    progress: OnProgress = quiet,
) -> list[PlannedRun]:
    """Check a study and list its runs, with the time that each should take. Nothing is written.

    `out` is the study's folder, if some runs may be finished.
    """
    chosen = Workers.of(device).device
    design = read_design(Path(file))
    with tempfile.TemporaryDirectory() as empty:
        folder = Path(out or empty)
        runs = make_runs(design, folder, recipes(folder), steps, chosen, progress)
    stopwatch, planned = Stopwatch(chosen), []
    for done, run in enumerate(runs):
        progress(Progress("Timing", done, len(runs)))
        job, seconds = run.job, 0.0
        left = [e.summaries[c.name] for e in examinations(run, design) for c in e.unpredicted]
        if all(earlier.folder != run.folder for earlier in runs[:done]):
            seconds += 0 if run.trained else stopwatch.training_seconds(job)
            seconds += stopwatch.predicting_seconds(job, left, design.flips)
        what = run.model, run.training.name, job.settings.seed, job.settings.steps or 0
        planned.append(PlannedRun(*what, run.trained, len(left), seconds))
    progress(Progress("Timing", len(runs), len(runs)))
    return planned


class Stopwatch:
    """Times each network once, when it is first asked about."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.paces: dict[object, tuple[float, float]] = {}

    def training_seconds(self, job: Job) -> float:
        """Of all its steps, and of labelling its unlabelled scans."""
        settings = job.settings
        voxels = settings.networks * (settings.steps or 0) * settings.plan.batch_voxels
        return voxels * self._paces(job)[0] + self.predicting_seconds(job, job.unlabelled, True)

    def predicting_seconds(self, job: Job, cases: Iterable[CaseSummary], flips: bool) -> float:
        """Of the network alone."""
        plan = job.settings.plan
        windows = sum(
            math.prod(
                len(spans(size, patch, _CPU))
                for size, patch in zip(prepared_shape(case, plan), plan.patch_size, strict=True)
            )
            for case in cases
        )
        voxels = windows * math.prod(plan.patch_size) * 2 ** (len(job.card.flip_axes) * flips)
        return voxels and voxels * self._paces(job)[1]

    def _paces(self, job: Job) -> tuple[float, float]:
        """The seconds per voxel of a step, and of a prediction."""
        settings = job.settings
        key = (
            settings.network,
            settings.recipe.optimizer,
            settings.plan.strides,
            settings.plan.widths,
        )
        if key not in self.paces:
            plan = settings.plan if self.device.type == "cuda" else _shrunk(settings.plan)
            small = settings.model_copy(update={"plan": plan, "unlabelled": ()})
            with devices.working_on(self.device):
                data = TrainingData(
                    job.survey.cases[:1], small, self.device, cache=None, spill=None, progress=quiet
                )
                step = Step(small, data.feed(()), self.device, seed=0)
                step.accelerate(compiled=False)
                learning, images = _seconds(lambda: step(0, 0)), step.patches(0)[0]
                with torch.inference_mode(), devices.mixed_precision(self.device, step.bfloat16):
                    predicting = _seconds(lambda: step.network.eval()(images))
            self.paces[key] = learning / plan.batch_voxels, predicting / plan.batch_voxels
        return self.paces[key]


def _seconds(work: Callable[[], torch.Tensor]) -> float:
    """The least of three, as the first call tunes and compiles."""
    times = []
    for _ in range(3):
        began = perf_counter()
        work().sum().item()
        times.append(perf_counter() - began)
    return min(times)


def _shrunk(plan: Plan) -> Plan:
    patch, steps = list(plan.patch_size), scales(plan.strides)[-1]
    while 2 * math.prod(patch) > _HOST_VOXELS:
        counts = [size // step for size, step in zip(patch, steps, strict=True)]
        if math.prod(counts) <= 2:
            break
        patch[counts.index(max(counts))] -= steps[counts.index(max(counts))]
    return plan.model_copy(update={"patch_size": tuple(patch), "batch_size": 2})
