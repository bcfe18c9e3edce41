"""A model's way from its claimed folder, through its networks' training, to its finished card."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path

from ibunet import devices
from ibunet.errors import IbunetError, dims, listed
from ibunet.models import folder as folders
from ibunet.models.card import Settings
from ibunet.progress import OnProgress, clock
from ibunet.training.job import Job
from ibunet.training.lessons import learn
from ibunet.training.migration import adopt_stored_choices
from ibunet.training.team import ALONE, Team
from ibunet.training.unlabelled import remove_teacher
from ibunet.training.validation import validate
from ibunet.volumes.signature import write_signatures
from ibunet.workers.pool import Workers
from ibunet.workers.task import Post

log = logging.getLogger(__name__)


def train_jobs(
    jobs: Sequence[Job],
    workers: Workers,
    progress: OnProgress,
    *,
    cache: Path | None = None,
    spill: Path,
    team: Team = ALONE,
) -> None:
    """Train or resume each job's model, to its end. The folders are those of `TrainingData`."""
    jobs = [adopt_stored_choices(job) for job in jobs]
    with ExitStack() as held:
        cards = team.once(lambda: [held.enter_context(folders.claim(j.out, j.card)) for j in jobs])
        claimed = [replace(job, card=card) for job, card in zip(jobs, cards, strict=True)]
        waiting = [job for job in claimed if not (job.out / folders.CARD).exists()]
        if team.size > 1 and not team.agrees([(job.settings, _files(job.out)) for job in jobs]):
            raise IbunetError(
                "The processes differ in their settings, their data or what this folder holds.",
                "Give all the same command, and a model folder that every node sees.",
                file=jobs[0].out,
            )
        if not waiting:
            log.info("%s is already trained.", listed(job.out for job in jobs))
        for job in waiting:
            _announce(job.settings, workers, team)
        wanted = [
            (job, index)
            for job in waiting
            for index, member in enumerate(folders.members(job.out, job.settings))
            if not member.weights.exists()
        ]
        spread = partial(workers.spread, folder=jobs[0].out, progress=progress)
        spread(partial(learn, cache=cache, spill=spill, team=team), wanted)
        team.once(partial(spread, _validate, [job for job in waiting if job.settings.folds]))
        for job in waiting:
            team.once(partial(_finish, job))


def _files(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("[!.]*"))


def _validate(jobs: Sequence[Job], post: Post) -> None:
    """Completes each unfinished card."""
    with devices.working_on(post.device):
        for job in jobs:
            card = validate(job.out, job.card, job.survey.cases, post.device, post.progress)
            card.write(job.out / folders.UNFINISHED_CARD)


def _finish(job: Job) -> None:
    for member in folders.members(job.out, job.settings):
        if job.unlabelled:
            remove_teacher(member.teacher)
    signatures = [summary.signature for summary in (*job.survey.cases, *job.unlabelled)]
    inherited = job.source.signatures if job.source else ()
    write_signatures(job.out / folders.SIGNATURES, [*signatures, *inherited])
    folders.finish(job.out)


def _announce(settings: Settings, workers: Workers, team: Team) -> None:
    plan = settings.plan
    length = f"{settings.steps} steps" if settings.steps else clock(settings.seconds or 0)
    log.info(
        "%s %s on %d cases (%s) for %s on %s: recipe %s, %d patches of %s at %s mm, %s.",
        "Fine-tuning" if settings.source else "Training",
        settings.network,
        len(settings.cases),
        listed(channel.modality for channel in plan.channels),
        length,
        f"{team.size} processes" if team.size > 1 else workers,
        settings.recipe.name,
        plan.batch_size,
        dims(plan.patch_size),
        dims(plan.spacing_mm),
        "no left-right flips" if plan.one_sided else "with flips",
    )
    if settings.unlabelled:
        log.info("It then labels %d further scans, and trains on all.", len(settings.unlabelled))
