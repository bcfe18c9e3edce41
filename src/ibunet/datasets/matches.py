"""Finding the predicted mask of each reference, and bringing the two onto one grid."""

import logging
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ibunet.datasets import descriptor
from ibunet.datasets.cases import Case, hiding, name_clashes, select
from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.layouts import ONE_FILE, ONE_FOLDER, open_dataset
from ibunet.datasets.pairing import make_mask_case
from ibunet.datasets.structures import choose_structures, choosing, selection_of
from ibunet.errors import IbunetError, listed, naming, raise_faults
from ibunet.volumes.file_header import require_consistent_header
from ibunet.volumes.geometry import mask_on_grid
from ibunet.volumes.provenance import is_prediction, is_training_prediction, is_unedited_prediction
from ibunet.volumes.reading import on_grid, open_mask, own_grid
from ibunet.volumes.selection import Selection, Structures, name_key
from ibunet.volumes.series import Series
from ibunet.volumes.structures import Drawing
from ibunet.volumes.volume import Array, Segment, Volume

log = logging.getLogger(__name__)


class MaskPair(NamedTuple):
    """A prediction and its reference on one grid, with the same value for each structure.

    Attributes:
        unnamed_voxels: Both masks' voxels, if a side's values were matched without names.
    """

    prediction: Volume
    reference: Volume
    unnamed_voxels: tuple[Array, Array] | None
    is_training_case: bool
    is_reference_unedited: bool


@dataclass(frozen=True)
class Match:
    """Two cases that have a mask.

    Attributes:
        prediction_labels: What a `dataset.json` declares for the predictions, if anything.
        reference_labels: The same for the references.
        is_order_given: Whether the user has named the values 1, 2, … of masks without names.
    """

    prediction: Case
    reference: Case
    prediction_labels: LabelScheme | None = None
    reference_labels: LabelScheme | None = None
    is_order_given: bool = False

    def read_pair(self, grid: Volume | None = None) -> MaskPair:
        """Read both masks, on `grid` or on one that suits both."""
        predicted, truth = (
            open_mask(c.files[-1], c.orientation) for c in (self.prediction, self.reference)
        )
        with naming(file=self.reference.mask):
            if isinstance(predicted, Drawing) or isinstance(truth, Drawing):
                grid = grid or self.reference.grid() or self.prediction.grid()
            grid = grid or own_grid(truth, predicted)
            require_consistent_header(grid, check_axes=False)
            reference = on_grid(truth, grid, self.reference.selection)
            truth_segments = _get_segments(truth)
            has_checksum = any(segment.provenance for segment in truth_segments)
            is_unedited = has_checksum and is_unedited_prediction(on_grid(truth, grid, None))
        place_prediction = partial(on_grid, grid=grid, grid_name="its reference", predicted=True)
        predicted_segments = _get_segments(predicted)
        predicted_names = _get_names(predicted_segments, self.prediction_labels)
        reference_names = _get_names(truth_segments, self.reference_labels)
        with naming(file=self.prediction.mask):
            prediction = place_prediction(predicted, selection=self.prediction.selection)
            if predicted_names and reference_names and not self.prediction.selection:
                prediction, reference = self._match_names(
                    replace(prediction, segments=predicted_names), reference, reference_names
                )
        unnamed_voxels = None
        if not (predicted_names and reference_names) and not (
            self.is_order_given and not self.reference_labels
        ):
            unnamed_voxels = prediction.voxels, reference.voxels
            if isinstance(predicted, Volume) and isinstance(truth, Volume):  # before any selection
                unnamed_voxels = mask_on_grid(predicted, grid, ""), mask_on_grid(truth, grid, "")
        # An editor that saves a mask unchanged drops its checksum.
        if is_prediction(predicted_segments) and not has_checksum:
            is_unedited = bool(
                np.array_equal(prediction.voxels, reference.voxels) and reference.voxels.any()
            )
        is_training_case = is_training_prediction(predicted_segments)
        return MaskPair(prediction, reference, unnamed_voxels, is_training_case, is_unedited)

    def _match_names(
        self, prediction: Volume, reference: Volume, reference_names: tuple[Segment, ...]
    ) -> tuple[Volume, Volume]:
        """Give the structures of two named label maps the reference's values."""
        own, expected = (
            {(name_key(s.name), s.values[0], frozenset(s.values)) for s in segments}
            for segments in (prediction.segments, reference_names)
        )
        if own <= expected or (own > expected and not self.reference_labels):
            return prediction, reference
        labels = self.reference_labels
        if labels and reference_names == labels.segments():
            selection = selection_of(labels)
        else:
            selection = Selection.of_all(reference_names)
            reference = on_grid(reference, reference, selection)
        return on_grid(prediction, reference, selection, predicted=True), reference


def _get_segments(mask: Volume | Drawing) -> tuple[Segment, ...]:
    return mask.segments if isinstance(mask, Volume) else tuple(s.segment for s in mask.structures)


def _get_names(segments: tuple[Segment, ...], declared: LabelScheme | None) -> tuple[Segment, ...]:
    """Return a mask's own segments if they have names, else the declared ones, else none."""
    if not all(segment.name.isdecimal() for segment in segments):
        return segments
    return declared.segments() if declared and declared.named else ()


def find_matches(
    predictions: Path,
    references: Path,
    names: Sequence[str] | None,
    structures: Structures,
    orientation: str | None = None,
) -> tuple[dict[str, Match], LabelScheme | None]:
    """A match for each reference by its name, and the labels that are declared for them."""
    found, declared, one_truth = _masks(references, names, orientation)
    truths = select(found, names)
    offered, theirs, one_offered = _masks(
        predictions, {case.given_name for case in truths}, orientation
    )
    with hiding([*truths, *offered]):
        raise_faults([*name_clashes(truths), *name_clashes(offered)])
    paired = (
        {case.name: offered[0] for case in truths}
        if one_truth and one_offered
        else _paired(truths, offered)
    )
    if missing := [case.name for case in truths if case.name not in paired]:
        raise IbunetError(
            f"{len(missing)} of {len(truths)} references have no prediction: {listed(missing)}.",
            "Predict them, or name the cases to score with --cases.",
            file=predictions,
        )
    if names is None and len(offered) > len(truths):
        log.info("%d prediction(s) have no reference.", len(offered) - len(truths))

    used = list(paired.values())
    selection = predicted = choose_structures(truths, structures, declared)
    if selection is None:  # plain references, whose values a prediction's structures must take
        predicted = choose_structures(used, None, declared)
        if predicted and predicted.invented:
            found_names = listed(wanted.name for wanted in predicted.wanted)
            raise IbunetError(
                f"The predictions have the structures {found_names}, the references only values.",
                "Name the structures of the values 1, 2, … in order with --structure.",
            )
        if predicted and not declared:
            covering = tuple(replace(wanted, covers=True) for wanted in predicted.wanted)
            predicted = replace(predicted, wanted=covering)
    if predicted:
        predicted = replace(predicted, legend=theirs.segments() if theirs else predicted.legend)
    sides = zip(choosing(used, predicted), choosing(truths, selection), strict=True)
    return {
        truth.name: Match(ours, truth, theirs, declared, bool(structures)) for ours, truth in sides
    }, None if structures else declared


def _paired(truths: Sequence[Case], offered: Sequence[Case]) -> dict[str, Case]:
    """By name, or else by the one DICOM series that both refer to."""
    by_name = {name: case for case in offered for name in (case.name, case.given_name)}
    indices_by_uid = defaultdict(set)
    for index, case in enumerate(offered):
        for uid in _series_uids(case):
            indices_by_uid[uid].add(index)
    paired = {}
    for truth in truths:
        indices = {index for uid in _series_uids(truth) for index in indices_by_uid[uid]}
        if named := by_name.get(truth.given_name) or by_name.get(truth.name):
            paired[truth.name] = named
        elif len(indices) == 1:
            paired[truth.name] = offered[indices.pop()]
    return paired


def _series_uids(case: Case) -> set[str]:
    return {uid for s in case.series for uid in (s.refers if s.is_mask else [s.uid]) if uid}


def _masks(
    path: Path, known: Collection[str] | None, orientation: str | None
) -> tuple[list[Case], LabelScheme | None, bool]:
    """The masks of a dataset or in a folder, their declared labels, and whether it is one file."""
    dataset = open_dataset(path, known, orientation=orientation)
    raise_faults(dataset.faults)
    masks = [case for case in dataset.cases if case.mask]
    paired = any(case.images for case in masks)
    if dataset.layout in (ONE_FILE, ONE_FOLDER) and not paired:  # then every file is a mask
        files = [file for case in dataset.cases for file in case.files if isinstance(file, Path)]
        plain = [
            replace(make_mask_case(file, known or ()), orientation=orientation) for file in files
        ]
        masks = plain + [case for case in masks if isinstance(case.mask, Series)]
    if not masks:
        raise IbunetError("There are no masks here.", "Give a folder of masks.", file=path)
    folder, labels = (path if path.is_dir() else path.parent).resolve(), dataset.labels
    if folder.name.startswith("labels") and (folder.parent / descriptor.NAME).is_file():
        labels = descriptor.read_declared(folder.parent)[1]
    elif labels is None and dataset.layout == ONE_FILE and (folder / descriptor.NAME).is_file():
        labels = descriptor.read_declared(folder)[1]
    return masks, labels, dataset.layout == ONE_FILE
