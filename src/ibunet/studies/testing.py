"""Predicting and scoring a trained run under one condition, once."""

import hashlib
import re
import warnings
from collections.abc import Callable, Sequence
from functools import cached_property

from pydantic import ConfigDict

from ibunet.comparisons.trials import Condition, Sight, Trial
from ibunet.datasets.cases import Case, each_case
from ibunet.datasets.folds import patients
from ibunet.datasets.summary import CaseSummary
from ibunet.errors import IbunetWarning, raise_faults
from ibunet.inference.batch import predict_cases
from ibunet.inference.model import Model
from ibunet.inference.results import Prediction
from ibunet.metrics.results import UNEDITED_GROUP, CaseScores, Evaluation
from ibunet.metrics.scores import get_voxel_metric
from ibunet.outputs import (
    OutputState,
    get_status,
    keep_records_in,
    make_protection_error,
    set_aside,
    write_output,
)
from ibunet.progress import OnProgress
from ibunet.storage import Document
from ibunet.studies.corruptions import corrupt
from ibunet.studies.design import Design
from ibunet.studies.grid import Run
from ibunet.studies.testsets import TestSet
from ibunet.volumes.files import write_stored
from ibunet.volumes.geometry import Orientation
from ibunet.volumes.reading import read_mask
from ibunet.volumes.volume import Volume


class _Record(Document):
    """`scores.json`.

    Attributes:
        scans: By case, a digest of the scan that its mask is of.
        scores: By a digest of the case, its labels and the tolerance.
    """

    model_config = ConfigDict(allow_inf_nan=True, ser_json_inf_nan="constants")
    scans: dict[str, str]
    scores: dict[str, dict[str, CaseScores]]


class Examination:
    """A run's masks and scores for one test set and condition, in a folder that `compare` reads."""

    def __init__(self, run: Run, test: TestSet, condition: Condition, design: Design) -> None:
        self.run, self.test, self.condition, self.design = run, test, condition, design
        folder = run.folder / "masks" / _folder_name(condition, design.flips)
        self.summaries = {summary.case.name: summary for summary in test.cases}
        self.masks = {name: folder / f"{name}.nii.gz" for name in self.summaries}
        self.scans = {
            name: _digest(s.scan_digest, s.affine.tolist(), *self._get_revisions(s))
            for name, s in self.summaries.items()
        }
        self.path = folder / "scores.json"

    def _get_revisions(self, summary: CaseSummary) -> list[str]:
        """Return the rules that give this case another mask than a record without them has."""
        plan, labels = self.run.job.settings.plan, self.run.job.settings.labels
        is_oblique = plan.reference_frame.orient(summary.affine) != Orientation.of(summary.affine)
        rules = {
            "centred motion": self.condition.corruption == "motion",
            "oblique axes": is_oblique,
            "partial overlap": labels.has_partial_overlap and not labels.combined,
        }
        return [name for name, applies in rules.items() if applies]

    @cached_property
    def record(self) -> _Record:
        """What earlier calls did."""
        return _Record.read(self.path) if self.path.exists() else _Record(scans={}, scores={})

    @property
    def unpredicted(self) -> list[Case]:
        """The cases that have no mask yet, or one of a scan that has since been edited."""
        return [
            summary.case
            for name, summary in self.summaries.items()
            if self.record.scans.get(name) != self.scans[name] or not self.masks[name].exists()
        ]

    def take(self, model: Callable[[], Model], progress: OnProgress) -> Trial:
        """Do what is left. The model is loaded only if it has something to predict."""
        if cases := self.unpredicted:
            for case in cases:  # first, so that the record never vouches for an old mask
                path = self.masks[case.name]
                if (status := get_status(path)).state is OutputState.EDITED:
                    raise make_protection_error(path, status)
                set_aside(path)
            self.record.scans.update(self.scans)
            self.record.write(self.path)
            with warnings.catch_warnings():
                if self.condition.corruption:  # odd intensities and empty masks are no news then
                    warnings.simplefilter("ignore", IbunetWarning)
                # The clean scans were checked when the runs were planned.
                faults = predict_cases(
                    model(),
                    cases,
                    self._write,
                    flips=self.design.flips,
                    allow_mismatch=True,
                    progress=progress,
                    read=self._read,
                )
            raise_faults(faults)
        groups = {
            name: UNEDITED_GROUP for name, s in self.summaries.items() if s.is_unedited_prediction
        }
        evaluation = Evaluation(self._scores(cases, progress), self.design.tolerance_mm, groups)
        seed = self.run.job.settings.seed
        return Trial(
            *(self.run.model, evaluation, self.look, self.condition, self.run.training, seed),
            patients=patients(self.test.cases),
        )

    def look(self, name: str) -> Sight:
        """A case as it was predicted."""
        case = self.summaries[name].case
        scan, reference = case.read()
        predicted = read_mask(self.masks[name], scan, orientation=case.orientation).voxels
        ours, theirs = self.test.sides
        return Sight(self._corrupted(name, scan), predicted, ours, reference, theirs)

    def _write(self, case: Case, prediction: Prediction) -> None:
        keep_records_in(self.path.parent)
        write_stored(prediction.mask, self.masks[case.name], open_output=write_output)

    def _read(self, case: Case) -> Volume:
        return self._corrupted(case.name, case.scan())

    def _corrupted(self, name: str, scan: Volume) -> Volume:
        kind, strength = self.condition.corruption, self.condition.strength
        return corrupt(scan, self.summaries[name], kind, strength) if kind else scan

    def _scores(
        self, renewed: Sequence[Case], progress: OnProgress
    ) -> dict[str, dict[str, CaseScores]]:
        stored, tolerance_mm = self.record.scores, self.design.tolerance_mm
        sides = [[label.model_dump() for label in side] for side in self.test.sides]
        how = _digest(sides, self.test.labels.ignore, tolerance_mm)
        keys = {
            name: _digest(name, s.digest, how, *_get_shear_key(s))
            for name, s in self.summaries.items()
        }
        for case in renewed:
            stored.pop(keys[case.name], None)

        def score(case: Case) -> None:
            reference = case.reference()
            predicted = read_mask(
                self.masks[case.name], reference, orientation=case.orientation
            ).voxels
            metric = get_voxel_metric(reference.affine)
            found = self.test.score(predicted, reference.voxels, metric, tolerance_mm)
            stored[keys[case.name]] = found

        if cases := [s.case for name, s in self.summaries.items() if keys[name] not in stored]:
            raise_faults(each_case(score, cases, "Scoring", progress)[1])
            self.record.write(self.path)
        return {name: stored[key] for name, key in keys.items()}


def examinations(run: Run, design: Design) -> list[Examination]:
    """Of each test set: clean, and at every strength of every corruption."""
    states = [("", 0), *((kind, s) for kind, some in design.corruptions for s in sorted(some))]
    return [
        Examination(run, test, Condition(test.name, *state), design)
        for test in run.tests
        for state in states
    ]


def _get_shear_key(summary: CaseSummary) -> list[object]:
    """Return the voxel steps of a sheared grid, whose `digest` has only their lengths."""
    metric = get_voxel_metric(summary.affine)
    return metric.tolist() if metric.ndim == 2 else []


def _folder_name(condition: Condition, flips: bool) -> str:
    parts = [condition.corruption, repr(condition.strength)] if condition.corruption else ["clean"]
    if dataset := condition.dataset:
        parts += [*re.findall(r"\w+", dataset[:40]), _digest(dataset)]
    return "-".join(parts + ["no-flips"] * (not flips))


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:12]
