"""Running a study: train what is missing, test what is missing, and report on all."""

import logging
from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import torch

from ibunet.comparisons.comparison import Comparison
from ibunet.comparisons.trials import Trial, grouped
from ibunet.errors import IbunetError, first_line, listed, raise_faults
from ibunet.inference.model import load
from ibunet.progress import OnProgress, Progress, quiet
from ibunet.storage import PathLike
from ibunet.studies import folder as folders
from ibunet.studies.design import Design, read_design
from ibunet.studies.grid import Run, make_runs
from ibunet.studies.testing import examinations
from ibunet.training.cache import CACHE
from ibunet.training.course import train_jobs
from ibunet.training.job import Job
from ibunet.training.room import networks_at_once
from ibunet.workers.pool import SlurmSettings, Workers
from ibunet.workers.task import Post

log = logging.getLogger(__name__)
Failures = dict[str, Exception]  # by the run, or the run and its test


def study(
    file: PathLike,
    out: PathLike,
    *,
    steps: int | None = None,
    device: str = "auto",
    slurm: SlurmSettings = None,
    progress: OnProgress = quiet,
) -> Comparison:
    """Run a study file into the folder `out`, or resume or extend the study there.

    A run that fails does not stop the others; the failures are raised once the report is written.

    Args:
        steps: For every model, instead of the file's.
        device: As for `train`. The runs are spread over several.
        slurm: As for `train`.
    """
    out, workers = Path(out), Workers.of(device, slurm)
    design = read_design(Path(file))
    runs = make_runs(design, out, folders.recipes(out), steps, workers.device, progress)
    with folders.claim(out):
        left = [
            run
            for run in runs
            if not run.trained or any(each.unpredicted for each in examinations(run, design))
        ]
        work = partial(_work, design=design, spill=out / CACHE, order=[*map(str, runs)])
        by_folder = list(grouped(left, lambda run: run.folder).values())
        failures: Failures = {}
        for some in workers.spread(work, by_folder, out, progress):
            failures |= some
        post = Post(torch.device("cpu"), progress)  # all that is left is to read the scores
        trials = [trial for run in runs for trial in _test(run, design, post, failures)]
        # Without their paths, as the report gets shared.
        reasons = [f"{what}: {_reason(error)}" for what, error in failures.items()]
        facts = folders.describe_models(design, runs)
        comparison = Comparison(
            design.title, _in_order(trials, design), design.baselines, facts, reasons
        )
        progress(Progress("Reporting", 0, 1))
        folders.write_results(comparison, out)
        progress(Progress("Reporting", 1, 1))
    if failures and trials:
        log.info("The report on the other runs is %s.", out / folders.REPORT)
    raise_faults([IbunetError(f"{what} failed: {error}") for what, error in failures.items()])
    return comparison


def _work(
    by_folder: Sequence[Sequence[Run]], post: Post, design: Design, spill: Path, order: list[str]
) -> Failures:
    """Train and test runs, of which those in one list share a model."""
    failures: Failures = {}
    for group in _groups([run for runs in by_folder for run in runs], post.device):
        if jobs := list({r.folder: r.job for r in group if not r.trained}.values()):
            for run in group:
                log.info("Run %d of %d: %s.", order.index(str(run)) + 1, len(order), run)
        errors = _train(jobs, post, spill)
        for run in group:
            if run.job.out in errors:
                failures[str(run)] = errors[run.job.out]
            _test(run, design, post, failures)
    return failures


def _groups(runs: Sequence[Run], device: torch.device) -> Iterator[list[Run]]:
    """Consecutive runs, with as many untrained ones as can share the device."""
    group: list[Run] = []
    for run in runs:
        waiting = [each for each in (*group, run) if not each.trained]
        room = min(
            (networks_at_once(each.job.settings.plan, device) for each in waiting), default=1
        )
        if len(waiting) > room:
            yield group
            group = []
        group.append(run)
    yield group


def _train(jobs: Sequence[Job], post: Post, spill: Path) -> dict[Path, Exception]:
    """The error of each job that failed, by its folder."""
    try:
        if jobs:
            train_jobs(jobs, Workers((post.device,)), post.progress, spill=spill)
    except Exception as error:  # whatever it is, hours of other runs must not end with it
        if len(jobs) == 1:
            log.info("It failed: %s", error)
            return {jobs[0].out: error.with_traceback(None)}
    else:
        return {}
    # One of them ended them all, so each goes on alone from its checkpoint.
    return {at: error for job in jobs for at, error in _train([job], post, spill).items()}


def _test(run: Run, design: Design, post: Post, failures: Failures) -> list[Trial]:
    """All that has not failed before."""
    model, trials = cache(partial(load, run.job.out, device=str(post.device))), []
    for examination in examinations(run, design):
        what = f"{run}, tested {examination.condition}"
        try:
            if not failures.keys() & {str(run), what}:
                trials.append(examination.take(model, post.progress))
        except Exception as error:  # as in training
            failures[what] = error.with_traceback(None)
    return trials


def _in_order(trials: Sequence[Trial], design: Design) -> list[Trial]:
    """By model within each group and condition, as in the file, whichever runs failed."""
    names = [model.name for model in design.models]
    groups = grouped(trials, lambda trial: (trial.training.group, trial.condition)).values()
    return [t for group in groups for t in sorted(group, key=lambda t: names.index(t.model))]


def _reason(error: Exception) -> str:
    if isinstance(error, IbunetError):
        return listed((fault.found for fault in getattr(error, "faults", [error])), most=3)
    return error.strerror or "" if isinstance(error, OSError) else first_line(error)
