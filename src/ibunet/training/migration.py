"""Resuming a run whose stored plan has no reference frame, as format 1 allows."""

from dataclasses import replace

from ibunet.models.card import Settings
from ibunet.models.folder import read_started_card
from ibunet.planning.plan import Plan
from ibunet.training.job import Job

_DERIVED_FIELDS = {"frame", "training_range", "one_sided", "reasons", "channels"}


def adopt_stored_choices(job: Job) -> Job:
    """Return the job with the plan, steps and folds that such a run derived from the same data.

    They were derived from each scan's nearest anatomical axes and from fewer patient identifiers,
    so deriving them again could give others, which its checkpoints do not fit.
    """
    card = read_started_card(job.out)
    stored, new = card.settings if card else None, job.settings
    if not isinstance(stored, Settings) or stored.plan.frame or stored.data != new.data:
        return job
    changes: dict[str, object] = {}
    is_same_grid = "plan" in job.defaults or _get_grid(stored.plan) == _get_grid(new.plan)
    if is_same_grid and _get_normalization(stored.plan) == _get_normalization(new.plan):
        changes["plan"] = stored.plan.model_copy(update={"training_range": new.plan.training_range})
    if "steps" in job.defaults and stored.steps:
        changes["steps"] = stored.steps
    if len(stored.folds) == len(new.folds) and len(stored.cases) == len(new.cases):
        names = dict(zip(stored.cases, new.cases, strict=True))
        changes["folds"] = tuple(tuple(names[name] for name in fold) for fold in stored.folds)
    return replace(
        job, card=job.card.model_copy(update={"settings": new.model_copy(update=changes)})
    )


def _get_grid(plan: Plan) -> dict[str, object]:
    return plan.model_dump(exclude=_DERIVED_FIELDS)


def _get_normalization(plan: Plan) -> list[object]:
    return [(channel.name, channel.normalization, channel.foreground) for channel in plan.channels]
