"""All that checking and planning need to know of one case, from one reading of it."""

import hashlib
from dataclasses import dataclass, field, replace

import numpy as np

from ibunet.datasets.cases import Case
from ibunet.datasets.compatibility import ScanProfile
from ibunet.datasets.labels import Label, LabelScheme
from ibunet.datasets.sides import MaskMoments, measure_moments
from ibunet.errors import naming
from ibunet.volumes.contents import label_counts
from ibunet.volumes.file_header import has_orientation, require_consistent_header
from ibunet.volumes.geometry import Orientation
from ibunet.volumes.provenance import is_unedited_prediction
from ibunet.volumes.signature import ScanSignature
from ibunet.volumes.volume import (
    Array,
    Box,
    Segment,
    Volume,
    bounding_box,
    box_shape,
    check_label_count,
)

_QUANTILES = 10_000


@dataclass(frozen=True, eq=False)
class CaseSummary:
    """Shapes and spacings are along the voxel axes nearest to `STANDARD_AXES`, in that order.

    Attributes:
        affine: Of the scan as it is stored.
        axis_vectors: (3, 3), whose columns are the voxel steps along those axes in millimetres.
        counts: The number of voxels with each non-zero mask value.
        segments: What the mask calls its values, if it does.
        foreground: (channels, n) evenly spaced quantiles of the labelled voxels; n is the same
            for every case that has any, so that all cases weigh the same when pooled.
        scan_digest: Of the voxels, whatever their file's name, format and axis order.
        digest: Of everything that training reads: voxels, spacing and mask.
        copy_digests: The `scan_digest` of each inexact copy that `link_copies` has found.
    """

    case: Case
    affine: Array
    axis_vectors: Array
    has_orientation: bool
    spacing_mm: tuple[float, ...]
    shape: tuple[int, ...]
    cropped_shape: tuple[int, ...]
    counts: dict[int, int]
    segments: tuple[Segment, ...]
    is_unedited_prediction: bool
    moments: MaskMoments
    profile: ScanProfile
    foreground: Array
    signature: ScanSignature
    scan_digest: str
    digest: str
    copy_digests: set[str] = field(default_factory=set)

    @property
    def identities(self) -> set[str]:
        """The digests that it shares with a copy of its scan, or with a scan of its patient."""
        return {self.scan_digest, *self.copy_digests, *self.case.patient_keys}

    def voxels_of(self, label: Label) -> int:
        """The size of a structure in this case."""
        return sum(self.counts.get(value, 0) for value in label.values)


def nonzero_box(channels: Array) -> Box:
    """The part of a scan that is worked on: the box around its non-zero voxels."""
    return bounding_box(np.any(channels, axis=0))


def compute_digests(scan: Volume, mask: Array | None = None) -> tuple[str, str]:
    """Return the `scan_digest` and the `digest` of a scan and a mask in its storage order."""
    orientation = Orientation.of(scan.affine)
    content = hashlib.sha256(np.ascontiguousarray(orientation.view(scan.voxels)).data)
    scan_digest = content.hexdigest()
    if mask is not None:
        content.update(np.ascontiguousarray(orientation.view(mask)).data)
    content.update(repr((orientation.permute(scan.shape), orientation.spacing_mm(scan))).encode())
    return scan_digest, content.hexdigest()


def summarise(case: Case, declared: LabelScheme | None) -> CaseSummary:
    """Read a case and measure it, or refuse it."""
    return measure(case, *case.volumes(), declared)


def measure(
    case: Case, scan: Volume, labelled: Volume, declared: LabelScheme | None
) -> CaseSummary:
    """The summary of voxels that are read."""
    with naming(file=case.images[0]):
        require_consistent_header(scan)
    turn = Orientation.of(scan.affine)
    channels = np.ascontiguousarray(turn.view(scan.voxels))
    mask = np.ascontiguousarray(turn.view(labelled.voxels))
    counts = label_counts(mask)
    with naming(file=case.mask):
        check_label_count(len(counts))
        if declared:
            shared = (value for segment in labelled.segments for value in segment.values[1:])
            declared.require_known(counts.keys() - set(shared if case.selection else ()))
    box = nonzero_box(channels)
    inside = np.sort(channels[:, mask != 0], axis=1)
    ranks = ((np.arange(_QUANTILES) + 0.5) / _QUANTILES * inside.shape[1]).astype(int)
    standard_affine = np.eye(4)
    standard_affine[:3, :3] = axis_vectors = turn.get_axis_vectors(scan.affine)
    standard = replace(scan, voxels=channels, affine=standard_affine)
    scan_digest, digest = compute_digests(standard, mask)
    return CaseSummary(
        case=case,
        affine=scan.affine,
        axis_vectors=axis_vectors,
        has_orientation=has_orientation(scan),
        spacing_mm=turn.spacing_mm(scan),
        shape=mask.shape,
        cropped_shape=box_shape(box),
        counts=counts,
        segments=labelled.segments,
        is_unedited_prediction=is_unedited_prediction(labelled),
        moments=measure_moments(mask, list(counts), axis_vectors, box),
        profile=ScanProfile.from_scan(standard),
        foreground=inside[:, ranks] if counts else inside,
        signature=ScanSignature.from_scan(standard),
        scan_digest=scan_digest,
        digest=digest,
    )
