"""Scoring a folder of predicted masks against their references."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ibunet.datasets.cases import each_case
from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.matches import Match, find_matches
from ibunet.errors import IbunetError, naming, raise_faults
from ibunet.metrics.results import (
    TRAINING_GROUP,
    UNEDITED_GROUP,
    CaseScores,
    Evaluation,
    score_case,
)
from ibunet.metrics.scores import get_voxel_metric
from ibunet.metrics.value_matching import Confusion, count_value_pairs, require_same_values
from ibunet.progress import OnProgress
from ibunet.volumes.contents import label_counts
from ibunet.volumes.selection import Structures
from ibunet.volumes.volume import Segment

_BINARY_VALUE_SETS = {frozenset([1]), frozenset([255])}  # two conventions for one structure


@dataclass(frozen=True)
class Scored:
    """Scores, and the files and labels that they are of."""

    evaluation: Evaluation
    matches: Mapping[str, Match]
    labels: LabelScheme


class _CaseResult(NamedTuple):
    """`value_sets` has the prediction's, then the reference's. Named masks have no `confusion`."""

    scores: dict[str, CaseScores]
    legends: Sequence[Sequence[Segment]]
    value_sets: Sequence[frozenset[int]]
    confusion: Confusion | None
    group: str


def score_masks(
    predictions: Path,
    references: Path,
    names: Sequence[str] | None,
    structures: Structures,
    tolerance_mm: float,
    progress: OnProgress,
    orientation: str | None = None,
) -> Scored:
    """Score every reference, or the named ones. A reference without a prediction is an error."""
    if not 0 <= tolerance_mm < math.inf:
        raise IbunetError(f"The tolerance is {tolerance_mm} mm.", "Use 0 or more.")
    matches, declared = find_matches(predictions, references, names, structures, orientation)
    truths = [match.reference for match in matches.values()]

    def score_all(binary_value: int | None) -> list[_CaseResult]:
        score = partial(
            _score_match, declared=declared, tolerance_mm=tolerance_mm, binary_value=binary_value
        )
        results, faults = each_case(
            lambda case: score(matches[case.name]), truths, "Scoring", progress
        )
        raise_faults(faults)
        return results

    results = score_all(None)
    value_sets = {values for result in results for values in result.value_sets} - {frozenset()}
    if value_sets == _BINARY_VALUE_SETS and all(result.confusion is not None for result in results):
        results = score_all(min(min(result.value_sets[1], default=255) for result in results))
    else:
        require_same_values(sum(filter(None, (result.confusion for result in results)), Counter()))
    seen = {value for result in results for values in result.value_sets for value in values}
    legends = [legend for result in results for legend in result.legends]
    labels, scores = LabelScheme.of_masks(legends, seen, declared), [r.scores for r in results]
    if unnamed := {name for case in scores for name in case} - {x.name for x in labels.labels}:
        found = f"Some references name the value {min(unnamed)}, and others do not."
        raise IbunetError(found, "Name the values 1, 2, … in order with --structure.")
    evaluation = Evaluation(
        {
            name: {label.name: found.get(label.name, CaseScores()) for label in labels.labels}
            for name, found in zip(matches, scores, strict=True)
        },
        tolerance_mm,
        {name: result.group for name, result in zip(matches, results, strict=True) if result.group},
    )
    return Scored(evaluation, matches, labels)


def _score_match(
    match: Match, *, declared: LabelScheme | None, tolerance_mm: float, binary_value: int | None
) -> _CaseResult:
    """Score one case. With `binary_value`, all foreground of both masks takes that value."""
    pair = match.read_pair()
    predicted, reference, is_selected = (
        pair.prediction,
        pair.reference,
        bool(match.reference.selection),
    )
    if binary_value:
        predicted, reference = (
            replace(mask, voxels=(mask.voxels > 0) * np.uint8(binary_value), segments=())
            for mask in (predicted, reference)
        )
    # The references name the labels. A prediction's own names only have to agree with theirs.
    is_named = is_selected or any(segment.named for segment in reference.segments)
    legends = [reference.segments, predicted.segments * is_named]
    value_sets: list[frozenset[int]] = []
    for side, mask in ((match.prediction, predicted), (match.reference, reference)):
        with naming(file=side.mask):
            value_sets.append(frozenset(label_counts(mask.voxels)))
            values = frozenset[int]().union(*value_sets)
            scheme = LabelScheme.of_masks(legends, values, declared)
            scheme.require_known(values)
    metric = get_voxel_metric(reference.affine)
    scores = score_case(predicted.voxels, reference.voxels, scheme, metric, tolerance_mm)
    confusion = count_value_pairs(*pair.unnamed_voxels) if pair.unnamed_voxels else None
    group = UNEDITED_GROUP if pair.is_reference_unedited else TRAINING_GROUP * pair.is_training_case
    return _CaseResult(scores, legends, value_sets, confusion, group)
