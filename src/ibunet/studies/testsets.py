"""Cases to test on, and how a model's labels are held against theirs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ibunet.datasets.folds import link_copies
from ibunet.datasets.labels import Label, LabelScheme
from ibunet.datasets.summary import CaseSummary
from ibunet.datasets.survey import Survey, check
from ibunet.errors import IbunetError, listed, naming
from ibunet.metrics.results import CaseScores, score_case
from ibunet.planning.expectations import require_suitable_dataset
from ibunet.planning.planner import make_plan
from ibunet.progress import OnProgress
from ibunet.studies.design import Design, External
from ibunet.volumes.volume import Array, membership


@dataclass(frozen=True)
class TestSet:
    """`name` is empty for a study's own cases.

    Attributes:
        labels: Those of the references.
        mapping: Each structure to score, in a prediction and in a reference; empty if the labels
            are the same in both.
    """

    name: str
    cases: Sequence[CaseSummary]
    labels: LabelScheme
    mapping: Sequence[tuple[Label, Label]] = ()

    @property
    def sides(self) -> tuple[Sequence[Label], Sequence[Label]]:
        """The scored labels in a prediction, and in a reference."""
        pairs = self.mapping or [(label, label) for label in self.labels.labels]
        return [ours for ours, _ in pairs], [theirs for _, theirs in pairs]

    def score(
        self, predicted: Array, reference: Array, spacing_mm: Array, tolerance_mm: float
    ) -> dict[str, CaseScores]:
        """Of two masks on one grid. Under a mapping, every other value is background."""
        if not self.mapping:
            return score_case(predicted, reference, self.labels, spacing_mm, tolerance_mm)
        scores: dict[str, CaseScores] = {}
        for ours, theirs in self.mapping:
            a, b = (
                membership(mask, label.values).astype(np.uint8)
                for mask, label in ((predicted, ours), (reference, theirs))
            )
            if self.labels.ignore:
                b[reference == self.labels.ignore] = 2
            alone = LabelScheme(labels=(_label(ours.name, [1]),), ignore=2)
            scores |= score_case(a, b, alone, spacing_mm, tolerance_mm)
        return scores


def read_external(external: External, design: Design, own: Survey, progress: OnProgress) -> TestSet:
    """Check another dataset against the study's own."""
    allow_mismatch = external.allow_mismatch or design.allow_mismatch
    other = check(
        external.dataset,
        cases=external.cases,
        structures=external.structures or (None if external.labels else design.structures),
        series=external.series or design.series,
        orientation=external.orientation or design.orientation,
        allow_mismatch=allow_mismatch,
        progress=progress,
    )
    other.require_sound()
    require_suitable_dataset(other, make_plan(own), external.dataset, allow_mismatch=allow_mismatch)
    link_copies(other.cases, own.cases)
    with naming(file=external.dataset):
        if not external.labels:
            _require_same_labels(other, own)
            labels = own.labels.model_copy(update={"ignore": other.labels.ignore})
            return TestSet(external.name, other.cases, labels)
        mapping = [
            (_merged(name, sides.predicted, own), _merged(name, sides.reference, other))
            for name, sides in external.labels.items()
        ]
    return TestSet(external.name, other.cases, other.labels, mapping)


def _require_same_labels(other: Survey, own: Survey) -> None:
    both_named = other.labels.named and own.labels.named
    ours, theirs = (
        [(label.name.casefold() if both_named else "", label.values) for label in s.labels.labels]
        for s in (own, other)
    )
    if ours != theirs:
        raise IbunetError(
            f"Its labels are {_described(other)}, but the models' are {_described(own)}.",
            "Say which belong together: labels.NAME = { predicted = [1], reference = [1, 2] }.",
        )


def _merged(name: str, parts: Iterable[int | str], survey: Survey) -> Label:
    known: dict[int | str, Iterable[int]] = {value: [value] for value in survey.labels.values}
    known |= {label.name.casefold(): label.values for label in survey.labels.labels}
    keys = [part.casefold() if isinstance(part, str) else part for part in parts]
    if unknown := [key for key in keys if key not in known]:
        raise IbunetError(
            f"The mapping of {name!r} has {listed(map(repr, unknown))}.",
            f"On that side the labels are {_described(survey)}.",
        )
    return _label(name, sorted({value for key in keys for value in known[key]}))


def _label(name: str, values: Sequence[int]) -> Label:
    return Label(name=name, values=tuple(values), written=values[0])


def _described(survey: Survey) -> str:
    return listed((f"{x.name} ({listed(x.values)})" for x in survey.labels.labels), most=20)
