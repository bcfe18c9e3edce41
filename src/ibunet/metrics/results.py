"""The scores of a set of cases, their means, and their JSON and CSV forms."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import asdict, astuple, dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np

from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.tables import write_table
from ibunet.metrics.scores import DEFINITIONS, Scores, label_pairs, score, to_millimetres
from ibunet.storage import PathLike
from ibunet.volumes.volume import Array

TRAINING_GROUP, UNEDITED_GROUP = "training", "unedited_reference"
GROUPS = {
    TRAINING_GROUP: "the model was trained on the scan",
    UNEDITED_GROUP: "the reference is an unedited prediction",
}


@dataclass(frozen=True)
class CaseScores(Scores):
    """One label in one case, with the size of both masks."""

    predicted_voxels: int = 0
    reference_voxels: int = 0


@dataclass(frozen=True)
class LabelScores(Scores):
    """One label's means, and how many cases were scored, had an empty mask, or had two."""

    scored: int = 0
    empty_prediction: int = 0
    empty_reference: int = 0
    both_empty: int = 0


def score_case(
    predicted: Array, reference: Array, labels: LabelScheme, spacing_mm: Array, tolerance_mm: float
) -> dict[str, CaseScores]:
    """Score every label of two whole masks on one grid."""
    diagonals = np.array([[1, 1, 1], [-1, 1, 1], [1, -1, 1], [1, 1, -1]]) * reference.shape
    diagonal_mm = float(np.linalg.norm(to_millimetres(diagonals, spacing_mm), axis=1).max())
    if reference.flags.f_contiguous:  # as NIfTI stores it; walking against the grain is slow
        predicted, reference, spacing_mm = predicted.T, reference.T, spacing_mm[::-1]
    result = {}
    for name, a, b in label_pairs(predicted, reference, labels):
        scores = score(
            a, b, spacing_mm=spacing_mm, diagonal_mm=diagonal_mm, tolerance_mm=tolerance_mm
        )
        sizes = [int(np.count_nonzero(mask)) for mask in (a, b)]
        result[name] = CaseScores(
            **asdict(scores), predicted_voxels=sizes[0], reference_voxels=sizes[1]
        )
    return result


@dataclass(frozen=True)
class Evaluation:
    """`cases[case][label]` holds the scores; `labels` and `mean` summarise the `summarised_cases`.

    Attributes:
        case_groups: The key in `GROUPS` of each case that is no independent test.
    """

    cases: Mapping[str, Mapping[str, CaseScores]]
    tolerance_mm: float
    case_groups: Mapping[str, str] = field(default_factory=dict)

    @property
    def summarised_cases(self) -> Mapping[str, Mapping[str, CaseScores]]:
        """The cases outside every group, or all cases if there are no others."""
        return {
            name: s for name, s in self.cases.items() if name not in self.case_groups
        } or self.cases

    @property
    def groups(self) -> dict[str, "Evaluation"]:
        """The evaluation of each group that has cases."""
        by_group = {
            group: {
                name: s for name, s in self.cases.items() if self.case_groups.get(name) == group
            }
            for group in GROUPS
        }
        return {
            group: Evaluation(cases, self.tolerance_mm)
            for group, cases in by_group.items()
            if cases
        }

    @property
    def labels(self) -> dict[str, LabelScores]:
        """Each label's mean over the cases."""
        result, cases = {}, self.summarised_cases.values()
        for name in next(iter(cases)):
            rows = [case[name] for case in cases]
            filled = [(row.predicted_voxels > 0, row.reference_voxels > 0) for row in rows]
            result[name] = LabelScores(
                **asdict(_mean(rows)),
                scored=sum(map(any, filled)),
                empty_prediction=filled.count((False, True)),
                empty_reference=filled.count((True, False)),
                both_empty=filled.count((False, False)),
            )
        return result

    @property
    def mean(self) -> Scores:
        """The mean of the labels' means."""
        return _mean(self.labels.values())

    def as_dict(self) -> dict[str, Any]:
        """What `ibunet evaluate --json` prints. Scores that do not apply are None."""
        return {
            "mean": plain(self.mean),
            "labels": {name: plain(scores) for name, scores in self.labels.items()},
            "cases": {
                case: {name: plain(scores) for name, scores in labels.items()}
                for case, labels in self.cases.items()
            },
            "groups": {
                group: {
                    "cases": list(scores.cases),
                    "mean": plain(scores.mean),
                    "labels": {name: plain(own) for name, own in scores.labels.items()},
                }
                for group, scores in self.groups.items()
            },
            "tolerance_mm": self.tolerance_mm,
            "definitions": DEFINITIONS,
        }

    def write_csv(self, path: PathLike) -> None:
        """Write one row per case and label. Scores that do not apply are empty."""
        path = Path(path)
        header = ["case", "label", *(each.name for each in fields(CaseScores))]
        rows = [
            [
                case,
                name,
                *plain(scores).values(),
                self.tolerance_mm,
                DEFINITIONS["hd95"],
                self.case_groups.get(case, ""),
            ]
            for case, labels in self.cases.items()
            for name, scores in labels.items()
        ]
        write_table(path, [[*header, "tolerance_mm", "hd95_definition", "group"], *rows])


def _mean(rows: Iterable[Scores]) -> Scores:
    scored = [astuple(row)[: len(fields(Scores))] for row in rows if not math.isnan(row.dice)]
    return Scores(*np.mean(scored, axis=0).tolist()) if scored else Scores()


def plain(scores: Scores) -> dict[str, float | None]:
    """The fields by name, with None for NaN."""
    return {name: None if math.isnan(value) else value for name, value in asdict(scores).items()}
