"""From a checked dataset and a user's choices to all that defines a model, before any work."""

import hashlib
import platform
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import cast

import torch

from ibunet import __version__
from ibunet.datasets.folds import make_folds
from ibunet.datasets.summary import CaseSummary
from ibunet.datasets.survey import Survey
from ibunet.datasets.training_range import TrainingRange
from ibunet.errors import IbunetError, listed, naming
from ibunet.models.card import SEEN_LETTERS, ModelCard, Settings
from ibunet.networks.build import planned_layout
from ibunet.networks.settings import NetworkSettings
from ibunet.planning.expectations import require_suitable_cases, require_suitable_dataset
from ibunet.planning.plan import Plan
from ibunet.planning.planner import make_plan
from ibunet.recipes import Recipe
from ibunet.training.data import prepared_shape
from ibunet.training.finetuning import Source
from ibunet.training.length import default_steps
from ibunet.transforms.spatial import flip_axes
from ibunet.volumes.file_header import make_orientation_error


@dataclass(frozen=True)
class Job:
    """A model to be trained into `out`. `defaults` names the settings that the user left open."""

    out: Path
    card: ModelCard
    survey: Survey
    source: Source | None
    unlabelled: Sequence[CaseSummary]
    defaults: frozenset[str]

    @property
    def settings(self) -> Settings:
        """Those of the card."""
        return cast(Settings, self.card.settings)


def automatic_plan(survey: Survey, source: Source | None) -> Plan:
    """The plan unless the user gives one."""
    return source.plan_for(survey) if source else make_plan(survey)


def make_job(
    survey: Survey,
    out: Path,
    device: torch.device,
    *,
    plan: Plan,
    network: NetworkSettings,
    recipe: Recipe,
    seed: int,
    steps: int | None,
    seconds: float | None = None,
    folds: int | None = None,
    source: Source | None = None,
    unlabelled: Sequence[CaseSummary] | None = None,
    allow_mismatch: bool = False,
    is_plan_automatic: bool = True,
) -> Job:
    """Settle every default, and refuse what cannot be trained. Nothing is written."""
    plan = _adopt(plan, survey, allow_mismatch)
    held_out = () if folds is None else make_folds(survey.cases, folds, seed, survey.source.splits)
    if source:  # it decides whatever the user left open
        given = {name: getattr(network, name) for name in network.model_fields_set}
        network = source.card.settings.network.model_copy(update=given)
        old_plan = source.card.settings.plan
        require_suitable_dataset(survey, old_plan, source.folder, allow_mismatch=allow_mismatch)
        source.require_fit(plan, network)
        source.require_held_out(survey.cases, held_out)
    planned_layout(plan, survey.labels.outputs, network)
    extra = [] if unlabelled is None else _new_scans(unlabelled, survey, plan)
    require_suitable_cases(extra, plan, allow_mismatch=allow_mismatch)
    defaults = {"plan"} if is_plan_automatic else set()
    if steps is None and seconds is None:
        defaults.add("steps")
        steps = default_steps(recipe, plan, len(survey.cases), device)
    everything = [*survey.cases, *extra]
    settings = Settings(
        plan=plan,
        labels=survey.labels,
        network=network,
        recipe=recipe,
        seed=seed,
        steps=steps,
        seconds=seconds,
        cases=tuple(summary.case.name for summary in survey.cases),
        folds=held_out,
        data=hashlib.sha256("".join(s.digest for s in everything).encode()).hexdigest(),
        unlabelled=tuple(summary.case.name for summary in extra),
        source=source.digest if source else None,
    )
    seen = {
        *(s.scan_digest[:SEEN_LETTERS] for s in everything),
        *(source.card.seen if source else ()),
    }
    libraries = {name: version(name) for name in ("torch", "numpy", "scipy", "nibabel")}
    card = ModelCard(
        settings=settings,
        flip_axes=flip_axes(recipe.warp, plan),
        seen=tuple(sorted(seen)),
        colours=survey.colours,
        versions={"ibunet": __version__, "python": platform.python_version(), **libraries},
    )
    return Job(out, card, survey, source, extra, frozenset(defaults))


def _new_scans(scans: Sequence[CaseSummary], survey: Survey, plan: Plan) -> list[CaseSummary]:
    """One copy of each scan that has no true mask."""
    labelled = {summary.scan_digest for summary in survey.cases}
    new = {scan.scan_digest: scan for scan in scans if scan.scan_digest not in labelled}
    if not new:
        raise IbunetError(
            "There is no unlabelled scan but those of the labelled cases.",
            "Give a folder of further scans.",
        )
    for scan in new.values():
        if plan.one_sided and not scan.has_orientation:
            with naming(case=scan.case.name):
                raise make_orientation_error(f"label {listed(plan.one_sided)} has a side")
        prepared_shape(scan, plan)  # refuses now, and not once the first network is trained
    return list(new.values())


def _adopt(plan: Plan, survey: Survey, allow_mismatch: bool) -> Plan:
    """Return the plan with the range of these cases, and without flips that swap their labels."""
    fields, training_range = plan.model_dump(), TrainingRange.from_survey(survey).model_dump()
    for planned, seen, own in zip(
        fields["channels"], training_range["channels"], survey.channels, strict=True
    ):
        planned["intensities"] = own.intensities
        if allow_mismatch and planned["modality"] != own.modality:
            seen["other_modalities"] += (own.modality,)
    sided = tuple(dict.fromkeys(plan.one_sided + survey.one_sided))
    # Validated anew, since `model_copy` lets a caller skip that.
    plan = Plan.model_validate(fields | {"one_sided": sided, "training_range": training_range})
    return plan.anatomical(survey.usual_axes)
