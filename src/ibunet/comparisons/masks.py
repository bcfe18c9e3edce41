"""Scoring and comparing masks from any tool."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from ibunet.comparisons.trials import Sight, Trial
from ibunet.datasets.cases import CaseList, case_names, hiding
from ibunet.datasets.patients import group_by_keys
from ibunet.errors import IbunetError
from ibunet.metrics.evaluation import Scored, score_masks
from ibunet.metrics.results import Evaluation
from ibunet.metrics.scores import TOLERANCE_MM
from ibunet.progress import OnProgress, quiet
from ibunet.storage import PathLike
from ibunet.volumes.selection import Structures

if TYPE_CHECKING:
    from ibunet.comparisons.comparison import Comparison


def evaluate(
    predictions: PathLike,
    references: PathLike,
    *,
    cases: CaseList = None,
    structures: Structures = None,
    tolerance_mm: float = TOLERANCE_MM,
    report: PathLike | None = None,
    orientation: str | None = None,
    progress: OnProgress = quiet,
) -> Evaluation:
    """Score every reference, or the listed ones. A reference without a prediction is an error.

    Args:
        predictions: A folder of masks that are named after their cases, or one mask.
        references: A folder of masks, a dataset, or one mask.
        cases: A file of case names, or the names.
        structures: The named structures to score, as for `check`.
        tolerance_mm: The distance within which two surfaces agree, for surface Dice.
        report: An HTML file to write. It shows the scans if `references` is a dataset.
        orientation: As for `check`.
    """
    if report is None:  # and so without loading Matplotlib
        paths = Path(predictions), Path(references)
        return score_masks(
            *paths, case_names(cases), structures, tolerance_mm, progress, orientation
        ).evaluation
    (trial,) = compare(
        [predictions],
        references,
        cases=cases,
        structures=structures,
        tolerance_mm=tolerance_mm,
        report=report,
        orientation=orientation,
        progress=progress,
    ).trials
    return trial.evaluation


def compare(
    predictions: Sequence[PathLike] | Mapping[str, PathLike],
    references: PathLike,
    *,
    cases: CaseList = None,
    structures: Structures = None,
    tolerance_mm: float = TOLERANCE_MM,
    report: PathLike | None = None,
    orientation: str | None = None,
    progress: OnProgress = quiet,
) -> "Comparison":
    """Score several folders of masks on the same cases, and test each against the first.

    `predictions` may map names to the folders. The other arguments are those of `evaluate`.
    """
    from ibunet.comparisons import page
    from ibunet.comparisons.comparison import Comparison

    if isinstance(predictions, str | os.PathLike) or not predictions:
        raise IbunetError("There are no folders to compare.", "Give a list of them.")
    if report is not None:
        page.require_room(Path(report))
    named = predictions if isinstance(predictions, Mapping) else _named(predictions)
    names, trials = case_names(cases), []
    for name, folder in named.items():
        scored = score_masks(
            Path(folder), Path(references), names, structures, tolerance_mm, progress, orientation
        )
        patients = group_by_keys([(c, m.reference.patient_keys) for c, m in scored.matches.items()])
        trials.append(Trial(name, scored.evaluation, partial(_look, scored), patients=patients))
    # Every tool is summarised on the same cases, whichever one's masks gave a case its group.
    groups = {case: group for t in trials for case, group in t.evaluation.case_groups.items()}
    trials = [replace(t, evaluation=replace(t.evaluation, case_groups=groups)) for t in trials]
    first, *others = named
    title = f"{', '.join(others)} against {first}" if others else f"Scores of {first}"
    comparison = Comparison(title, trials, dict.fromkeys(others, first))
    if report is not None:
        page.write_report(comparison, Path(report))
    return comparison


def _named(folders: Sequence[PathLike]) -> dict[str, PathLike]:
    """By as few of the last parts of their paths as tell them apart."""
    parts = [Path(os.path.normpath(Path(folder).absolute())).parts for folder in folders]
    for count in range(1, 1 + max(map(len, parts))):
        names = ["/".join(each[-count:]) for each in parts]
        if len(set(names)) == len(names):
            return dict(zip(names, folders, strict=True))
    raise IbunetError("One folder is given twice.", "Give different predictions.")


def _look(scored: Scored, name: str) -> Sight:
    """Without a scan, the reference stands in for it."""
    match, labels = scored.matches[name], scored.labels.labels
    with hiding([match.reference]):
        scan = match.reference.scan() if match.reference.images else None
        predicted, reference, *_ = match.read_pair(scan)
    voxels = [mask.voxels for mask in (predicted, reference)]
    if scored.labels.values in ([1], [255]) and not scored.labels.ignore:  # the sides may differ
        voxels = [(mask > 0) * np.uint8(labels[0].written) for mask in voxels]
    return Sight(scan or reference, voxels[0], labels, voxels[1], labels)
