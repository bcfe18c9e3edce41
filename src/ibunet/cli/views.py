"""Results as people read them, on standard output."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import typer
from rich import box
from rich.table import Table

from ibunet.cli.console import console, say
from ibunet.datasets.folds import group_cases
from ibunet.datasets.survey import Survey
from ibunet.errors import IbunetError, dims, listed
from ibunet.metrics.results import GROUPS, Evaluation
from ibunet.metrics.scores import DEFINITIONS, Scores
from ibunet.planning.plan import Plan
from ibunet.progress import clock
from ibunet.volumes.volume import voxel_ml

if TYPE_CHECKING:  # they are slow to load
    from ibunet.comparisons.tables import Table as TextTable
    from ibunet.models.card import ModelCard
    from ibunet.studies.estimate import PlannedRun


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=box.SIMPLE_HEAD, show_header=any(header), pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console().print(table)


def show_survey(survey: Survey) -> None:
    """A summary of the sound cases, and the warnings."""
    cases = survey.cases
    if not cases:
        return

    def spread(triples: Sequence[Sequence[float]]) -> str:
        low, median, high = np.percentile(triples, [0, 50, 100], axis=0, method="nearest").tolist()
        return dims(median) + ("" if low == high else f" (from {dims(low)} to {dims(high)})")

    patients = group_cases([s for s in cases if s.case.patient_keys], lambda s: s.case.patient_keys)
    sites = sorted({summary.case.site for summary in cases} - {""})
    hidden = sum(bool(summary.case.alias) for summary in cases)
    facts = [
        ("Layout", survey.source.layout),
        ("Sound cases", len(cases)),
        ("Patients", len(patients) or ""),
        ("Pseudonyms", f"{hidden}; --key lists their files" if hidden else ""),
        ("Sites", listed(sites)),
        ("Size (S×A×R)", spread([summary.shape for summary in cases])),
        ("Spacing (mm)", spread([summary.spacing_mm for summary in cases])),
        *(
            (f"Channel {c.name}", f"{c.modality}, by {c.source}; {c.intensities}")
            for c in survey.channels
        ),
        ("Ignored value", survey.labels.ignore or ""),
    ]
    _table(["", ""], [fact for fact in facts if fact[1] != ""])
    rows = []
    for label in survey.labels.labels:
        volumes = [
            voxels * voxel_ml(summary.affine)
            for summary in cases
            if (voxels := summary.voxels_of(label))
        ]
        median = f"{np.median(volumes):.4g}" if volumes else "-"
        sided = "yes" if label.name in survey.one_sided else "no"
        rows.append((label.name, listed(label.values), len(volumes), median, sided))
    _table(["Label", "Values", "Cases", "Median ml", "One-sided"], rows)
    for message in survey.warnings:
        say(f"Warning: {message}", "yellow")


def show_plan(plan: Plan) -> None:
    """Each choice, with its reason."""
    values = {
        "axes": plan.axes,
        "spacing_mm": dims(plan.spacing_mm),
        "patch_size": dims(plan.patch_size),
        "batch_size": plan.batch_size,
        "strides": " ".join("".join(map(str, stride)) for stride in plan.strides),
        "kernels": " ".join("".join(map(str, kernel)) for kernel in plan.kernels),
        "widths": " ".join(map(str, plan.widths)),
        "channels": ", ".join(f"{c.modality}: {c.normalization}" for c in plan.channels),
        "mask_normalization": plan.mask_normalization,
        "batch_dice": plan.batch_dice,
        "one_sided": listed(plan.one_sided) or "none",
    }
    _table(["Setting", "Value", "Why"], [(*item, plan.reasons[item[0]]) for item in values.items()])


def show_model(card: "ModelCard", folder: Path) -> None:
    """Where a trained model is, and how it did on the cases that it held out."""
    if card.validation:
        rule = card.postprocessing
        kept = listed(["all foreground"] * rule.foreground + list(rule.labels))
        say(f"Out-of-fold mean Dice: {card.validation.dice_before_postprocessing:.4f}.")
        say(
            f"Keeping the largest component of {kept} raises it to {card.validation.dice:.4f}."
            if kept
            else "Keeping only the largest component does not help, so it is off."
        )
        say("All four scores of every case are in the model's cross-validation.csv.")
    say(f"The model is in {folder}.")


def show_tables(tables: Iterable["TextTable"]) -> None:
    """Each table, and its note."""
    for table in tables:
        _table(table.header, table.rows)
        say(table.note)


def show_runs(runs: Sequence["PlannedRun"]) -> None:
    """What a study has left to do."""
    rows = [
        [
            *(run.model, run.training_set, run.seed),
            *("trained" if run.trained else run.steps, run.predictions_left, clock(run.seconds)),
        ]
        for run in runs
    ]
    _table(["Model", "Training set", "Seed", "Steps", "Predictions", "Time"], rows)
    total = clock(sum(run.seconds for run in runs))
    say(f"{len(runs)} run(s); expect about {total}, and the time to read and write the scans.")


def show_example(name: str) -> None:
    """A study file, or for "list" the name and the first line of each."""
    from ibunet.studies.design import examples

    found = examples()
    if name == "list":
        _table(["", ""], [(key, text.splitlines()[0].strip("# ")) for key, text in found.items()])
    elif name in found:
        typer.echo(found[name], nl=False)
    else:
        raise IbunetError(f"There is no example {name!r}.", f"Use {listed(found, len(found))}.")


def show_scores(evaluation: Evaluation) -> None:
    """Each label's means, their mean, and what the scores are."""

    def cells(scores: Scores) -> list[str]:
        values = ((scores.dice, 4), (scores.surface_dice, 4), (scores.hd95, 2), (scores.hd, 2))
        return ["n/a" if math.isnan(value) else f"{value:.{digits}f}" for value, digits in values]

    labels = evaluation.labels
    rows = [[name, *cells(scores), str(scores.scored)] for name, scores in labels.items()]
    header = ["Label", "Dice", f"Surface Dice ({evaluation.tolerance_mm:g} mm)", "HD95 mm", "HD mm"]
    _table([*header, "Cases"], [*rows, ["Mean", *cells(evaluation.mean), ""]])
    say(f"HD95 is {DEFINITIONS['hd95']}.")
    for group, grouped in evaluation.groups.items():
        say(
            f"In {len(grouped.cases)} case(s) {GROUPS[group]} ({listed(grouped.cases)}). Their "
            f"mean Dice is {cells(grouped.mean)[0]}."
        )
    if len(evaluation.summarised_cases) < len(evaluation.cases):
        say("They are left out of the table.")
    elif evaluation.groups:
        say("There are no other cases, so the table is no independent test.", "yellow")
    for name, scores in labels.items():
        if scores.empty_prediction or scores.empty_reference:
            say(
                f"Label {name}: {scores.empty_prediction} empty prediction(s) and "
                f"{scores.empty_reference} empty reference(s); {DEFINITIONS['one_empty']}."
            )
        if scores.both_empty:
            say(f"Label {name}: {scores.both_empty} case(s) empty in both, left out of the means.")
