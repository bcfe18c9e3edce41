"""Reading a DICOM series: slices in the order of their positions, in their true geometry."""

import os
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import numpy as np

from ibunet.errors import IbunetError, listed
from ibunet.volumes.dicom.completeness import require_all_slices, require_one_acquisition
from ibunet.volumes.dicom.headers import Frame, frames_of, read_header, refusing, silence
from ibunet.volumes.dicom.pixels import decoded
from ibunet.volumes.dicom.suv import suv_factors
from ibunet.volumes.series import Series
from ibunet.volumes.volume import Array, Volume, blank, check_size

_JITTER_VOXELS = 0.1  # scanners round positions; a missing slice moves some by over a quarter


@dataclass(frozen=True, eq=False)
class SeriesHeader:
    """A series, and the slices along its volume's last axis without their pixels."""

    series: Series
    frames: Sequence[Frame] = field(repr=False)

    def fits(self, volume: Volume) -> bool:
        """Whether a volume that was made from the series still has its grid."""
        shape = (*self.frames[0].shape, len(self.frames))
        return volume.shape == shape and np.array_equal(volume.affine, _stacked(self.frames))


def read_grid(series: Series) -> Volume:
    """The geometry of a series, or a refusal if its slices do not form one regular grid."""
    silence()
    for file in series.damaged:
        found = "This DICOM file is damaged or cut short."
        raise IbunetError(found, "Copy or export it again.", file=series.at(file))
    frames: list[Frame] = []
    for file in series.files:
        with refusing(series.at(file)):
            own = frames_of(file, series.headers.pop(file, None) or read_header(file))
            check_size((*own[0].shape, series.slices))
            frames += own
            if len(frames) == len(own):
                _require_plain(own[0])
            for frame in own:
                _require_alike(frame, frames[0])
    normal = frames[0].affine[:3, 2]
    frames.sort(key=lambda frame: frame.affine[:3, 3] @ normal)
    affine = _stacked(frames)
    with refusing(series):
        gap_mm = float(affine[:3, 2] @ normal)
        require_one_acquisition(frames, gap_mm)
        if not series.allow_missing_slices:
            require_all_slices(frames, gap_mm)
    return blank((*frames[0].shape, len(frames)), affine, SeriesHeader(series, frames))


def _require_plain(frame: Frame) -> None:
    if frame.get("SamplesPerPixel", 1) != 1 or "COLOR" in frame.get(
        "PhotometricInterpretation", ""
    ):
        raise IbunetError("This is a colour picture.", "Export the scanner's own series.")
    if "MOSAIC" in frame.get("ImageType", ()) or frame.get("ModalityLUTSequence"):
        found = "This is a mosaic of slices, or its values need a lookup table."
        raise IbunetError(found, "Convert it to NIfTI with a tool for that scanner.")


def _require_alike(frame: Frame, first: Frame) -> None:
    axes = first.affine[:3, :2]
    drift = np.abs(frame.affine[:3, :2] - axes) @ frame.shape  # of the far corner
    if frame.shape != first.shape or drift.max() > 2 * _JITTER_VOXELS * np.abs(axes).max():
        raise IbunetError(
            "This slice has another size, spacing or orientation than others of its series.",
            "Keep only the slices of one volume.",
        )


def _stacked(frames: Sequence[Frame]) -> Array:
    """The affine of sorted slices. Under a tilted gantry its last axis is not their normal."""
    affine = frames[0].affine.copy()
    positions = np.array([frame.affine[:3, 3] for frame in frames])
    heights = positions @ affine[:3, 2]
    gaps = np.diff(heights)
    if twice := np.count_nonzero(gaps < 1e-3):
        raise IbunetError(
            f"Its {len(frames)} slices have only {len(frames) - twice} positions, as with several "
            "echoes, b-values or time points.",
            "Export each volume as a series of its own.",
        )
    affine[:3, 2] = (positions[-1] - positions[0]) / len(gaps)
    errors = np.linalg.solve(affine[:3, :3], (positions - positions[0]).T)
    errors[2] -= np.arange(len(frames))
    if np.abs(errors[2]).max() > _JITTER_VOXELS:
        usual = np.sort(gaps)[(len(gaps) - 1) // 2]
        odd = np.argsort(-np.abs(gaps - usual), kind="stable")
        odd = odd[np.abs(gaps - usual)[odd] >= np.abs(gaps - usual).max() / 2]
        named = (f"{gaps[at]:.4g} mm between {heights[at]:g} and {heights[at + 1]:g}" for at in odd)
        raise IbunetError(
            f"Its slices are {usual:.4g} mm apart, but there is a gap of {listed(named, 3)}.",
            "Export it again with all its slices, or reconstruct it at one spacing.",
        )
    if np.abs(errors[:2]).max() > 2 * _JITTER_VOXELS:
        raise IbunetError("Its slices do not lie in a line.", "Keep only those of one volume.")
    return affine


def read(series: Series) -> Volume:
    """The series in its modality's units, and PET in body-weight SUV."""
    grid = read_grid(series)
    frames = grid.header.frames
    with refusing(series):
        slopes = np.concatenate([frame.numbers("RescaleSlope", 1, default=1) for frame in frames])
        intercepts = np.concatenate([f.numbers("RescaleIntercept", 1, default=0) for f in frames])
        factors = suv_factors(frames) if series.modality == "PET" else 1
    scales, offsets = ((each * factors).astype(np.float32) for each in (slopes, intercepts))
    voxels = np.empty(grid.shape[::-1], np.float32)

    def decode(members: list[tuple[int, Frame]]) -> None:
        first = members[0][1]
        with refusing(series.at(first.file)), np.errstate(all="ignore"):
            pixels = decoded(first.dataset).reshape(len(members), *voxels.shape[1:])
            del first.dataset.PixelData
            for at, frame in members:
                np.multiply(pixels[frame.index], scales[at], out=voxels[at], casting="unsafe")
                voxels[at] += offsets[at]

    files = defaultdict(list)
    for at, frame in enumerate(frames):
        files[frame.file].append((at, frame))
    with ThreadPoolExecutor(min(4, os.cpu_count() or 1)) as pool:
        list(pool.map(decode, files.values()))
    return Volume(voxels.T, grid.affine, grid.header, modalities=(series.modality,))
