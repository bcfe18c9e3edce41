"""The networks that jobs need, and their training, as many at once as suit the device."""

import gc
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from ibunet import devices
from ibunet.datasets.folds import unrelated
from ibunet.datasets.summary import CaseSummary
from ibunet.errors import listed
from ibunet.inference.model import Model
from ibunet.models import folder as folders
from ibunet.models.card import Settings
from ibunet.models.folder import Member
from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.training import loop
from ibunet.training.data import TrainingData
from ibunet.training.feeds import Feed
from ibunet.training.finetuning import inherit
from ibunet.training.job import Job
from ibunet.training.length import worth_compiling
from ibunet.training.room import networks_at_once, step_bytes
from ibunet.training.step import Step
from ibunet.training.team import Team
from ibunet.training.trainee import Trainee
from ibunet.training.unlabelled import model_labelled
from ibunet.transforms.draws import derive_seed
from ibunet.workers.task import Post

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Lesson:
    """One network to train. Its data is read only when its turn comes."""

    settings: Settings
    index: int  # of its fold
    member: Member
    seed: int
    feed: Callable[[], Feed]
    start: Callable[[EncoderDecoder], None] | None


def learn(
    wanted: Sequence[tuple[Job, int]], post: Post, *, cache: Path | None, spill: Path, team: Team
) -> None:
    """Train or resume each job's network of that index. The folders are those of `TrainingData`."""
    device, progress = post.device, post.progress
    read = partial(
        TrainingData, device=device, cache=cache, spill=spill, progress=progress, team=team
    )
    first: list[Lesson] = []
    students: list[Lesson] = []
    for job in {job.out: job for job, _ in wanted}.values():
        indices = [index for each, index in wanted if each.out == job.out]
        _add_lessons(job, indices, first, students, read, post, team)
    with devices.working_on(device, max(step_bytes(job.settings.plan) for job, _ in wanted)):
        _teach(first, "", post, team, len(students))
        _teach(students, " with unlabelled scans", post, team, 0)


def _add_lessons(
    job: Job,
    indices: Sequence[int],
    first: list[Lesson],
    students: list[Lesson],
    read: Callable[[Sequence[CaseSummary], Settings], TrainingData],
    post: Post,
    team: Team,
) -> None:
    """Each unfinished member; with unlabelled scans, its own teacher and then itself."""
    settings, labelled = job.settings, job.survey.cases
    shared = cache(partial(read, labelled, settings))

    def plain_feed(member: Member) -> Feed:
        return shared().feed(member.held_out)

    def labelled_for(member: Member) -> list[CaseSummary]:
        held_out = [summary for summary in labelled if summary.case.name in member.held_out]
        teacher, scans = Model(job.card, [member.teacher], post.device), job.unlabelled
        folder = member.teacher.folder / "masks"
        return model_labelled(
            teacher, unrelated(scans, held_out), job.survey, folder, post.progress
        )

    def mixed_feed(member: Member) -> Feed:
        extra = team.once(partial(labelled_for, member))
        return read([*labelled, *extra], settings).feed(member.held_out)

    for index, member in enumerate(folders.members(job.out, settings)):
        if index not in indices or member.weights.exists():
            continue
        own = member.teacher if job.unlabelled else member
        start = partial(job.source.hand_on, index, labels=settings.labels) if job.source else None
        if not own.weights.exists():
            seed = derive_seed(settings.seed, index)
            first.append(Lesson(settings, index, own, seed, partial(plain_feed, own), start))
        if job.unlabelled:
            seed, feed = derive_seed(settings.seed, index, 1), partial(mixed_feed, member)
            taught = partial(inherit, labels=settings.labels, card=job.card, member=own)
            students.append(Lesson(settings, index, member, seed, feed, taught))


def _teach(waiting: list[Lesson], suffix: str, post: Post, team: Team, later: int) -> None:
    """Empties `waiting`, so that each lesson's data is freed with it."""
    device, alone = post.device, team.size == 1

    def trainee(lesson: Lesson) -> Trainee:
        step = Step(lesson.settings, lesson.feed(), device, lesson.seed, team)
        if lesson.start:
            lesson.start(step.network)
        resumed = Trainee(step, lesson.member, lesson.settings)
        if compiled := alone and worth_compiling(lesson.settings, device):
            log.info("Compiling, which this run is long enough to repay.")
        step.accelerate(compiled=compiled)
        return resumed

    at_once = min(
        (networks_at_once(each.settings.plan, device) for each in waiting if alone), default=1
    )
    while waiting:
        group, waiting[:] = waiting[:at_once], waiting[at_once:]
        numbers = listed((lesson.index + 1 for lesson in group), at_once)
        folds = len(group[0].settings.folds)
        task = (f"Fold {numbers} of {folds}" if folds else "Training") + suffix
        loop.run([*map(trainee, group)], task, post.progress, len(waiting) + later)
        del group
        if waiting or later:
            gc.collect()  # the next networks need the memory of these
