"""From a study file to its runs, each in a folder that is named after what it learns from."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any, TypeVar

import torch
from pydantic import BaseModel, ValidationError

from ibunet.comparisons.trials import Training
from ibunet.datasets import doubts
from ibunet.datasets.folds import link_copies, unrelated
from ibunet.datasets.summary import CaseSummary
from ibunet.errors import IbunetError, raise_faults, warn
from ibunet.extras import require_extra
from ibunet.models.folder import CARD
from ibunet.progress import OnProgress
from ibunet.recipes import Recipe
from ibunet.storage import problems
from ibunet.studies.design import MAX_RUNS, Design, ModelDesign, merged
from ibunet.studies.splits import divide, read_cases, require_apart
from ibunet.studies.testsets import TestSet, read_external
from ibunet.training.finetuning import Source
from ibunet.training.job import Job, automatic_plan, make_job
from ibunet.training.unlabelled import read_unlabelled

Value = TypeVar("Value", bound=BaseModel)


@dataclass(frozen=True, eq=False)
class Run:
    """One model to train, and what to test it on. Runs that would be equal share a folder."""

    model: str
    training: Training
    job: Job
    tests: Sequence[TestSet]

    @property
    def folder(self) -> Path:
        """Holds the model and its masks."""
        return self.job.out.parent

    @property
    def trained(self) -> bool:
        """Whether its model is finished."""
        return (self.job.out / CARD).exists()

    def __str__(self) -> str:
        return f"{self.model}, on {self.training.name}, seed {self.job.settings.seed}"


def make_runs(
    design: Design,
    out: Path,
    recipes: Mapping[str, Recipe],
    steps: int | None,
    device: torch.device,
    progress: OnProgress,
) -> list[Run]:
    """Check all data and settle every run, so that a mistake shows before the first one trains."""
    if steps is not None and steps < 1:
        raise IbunetError(f"{steps} steps are too few.", "Use 1 or more.")
    if any(strengths for _, strengths in design.corruptions):
        require_extra("corruptions")
    split = design.split
    _require_few(design, len(split.sizes) * split.draws if split else 1)
    survey = read_cases(design, progress)
    divisions = divide(survey, split)
    _require_few(design, len(divisions))
    others = [read_external(external, design, survey, progress) for external in design.external]
    open_source = cache(Source.open)

    @cache
    def unlabelled(path: Path) -> list[CaseSummary]:
        scans = read_unlabelled(
            path,
            survey,
            progress,
            orientation=design.orientation,
            allow_mismatch=design.allow_mismatch,
        )
        if others:
            link_copies(scans, [summary for other in others for summary in other.cases])
        return scans

    for path in dict.fromkeys(model.source for model in design.models if model.source):
        open_source(path).warn_of_unknown_cases()
    runs = []
    for division in divisions:
        for other in others:
            require_apart(division, other.cases)
        # Planning sees nothing but this subset.
        train = survey.subset({summary.case.name for summary in division.train})
        raise_faults(train.faults)
        for doubt in doubts.about_labels(train.source, train.cases, train.labels):
            if doubt not in survey.warnings:
                warn(f"In {division.training.name}: {doubt}")
        tests = [t for t in (TestSet("", division.test, survey.labels), *others) if t.cases]
        tested = [summary for test in tests for summary in test.cases]
        plan_for = cache(lambda at, train=train: automatic_plan(train, at and open_source(at)))
        for seed, model in product(design.seeds, design.models):
            try:
                source = open_source(model.source) if model.source else None
                if source:
                    source.require_unseen(tested, "the study would test on")
                extra = (
                    unrelated(unlabelled(model.unlabelled), tested) if model.unlabelled else None
                )
                job = make_job(
                    train,
                    out,
                    device,
                    plan=_changed(
                        plan_for(model.source).with_suv_window(model.suv_window),
                        model.plan_changes,
                        "plan",
                    ),
                    network=model.network,
                    recipe=_changed(recipes[model.recipe], model.recipe_changes, "recipe"),
                    seed=seed,
                    steps=steps or model.steps,
                    source=source,
                    unlabelled=extra,
                    allow_mismatch=design.allow_mismatch,
                )
            except IbunetError as error:
                error.found = f"Model {model.name!r}: {error.found}"
                raise
            job = replace(job, out=out / "runs" / _folder_name(job, model) / "model")
            runs.append(Run(model.name, division.training, job, tests))
    return runs


def _require_few(design: Design, divisions: int) -> None:
    if (count := divisions * len(design.seeds) * len(design.models)) > MAX_RUNS:
        raise IbunetError(f"This makes {count:,} runs; the limit is {MAX_RUNS:,}.", "Use fewer.")


def _changed(value: Value, changes: dict[str, Any], what: str) -> Value:
    try:
        return value.model_validate(merged(value.model_dump(), changes))
    except ValidationError as error:
        raise IbunetError(f"In {what}_changes, {problems(error)}.", "Correct them.") from error


def _folder_name(job: Job, model: ModelDesign) -> str:
    """Only the user's choices count, so that a newer ibunet still finds a finished run."""
    settings = job.settings
    chosen = settings.model_dump(exclude={"plan", "recipe"}, exclude_defaults=True)
    for key_name, summaries in (("cases", job.survey.cases), ("unlabelled", job.unlabelled)):
        if summaries:
            chosen[key_name] = [summary.case.stable_name for summary in summaries]
    modalities = [channel.modality for channel in job.survey.channels]
    key: list[object] = [chosen, model.recipe, model.recipe_changes, model.plan_changes, modalities]
    key += [model.suv_window] if model.suv_window else []
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:12]
    network = settings.network.backbone + "-ib" * bool(settings.network.ib)
    return f"{network}-{model.recipe}-{len(settings.cases)}-cases-seed-{settings.seed}-{digest}"
