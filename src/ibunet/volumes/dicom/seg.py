"""DICOM segmentations: a frame of pixels for each segment and slice."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from itertools import islice
from pathlib import Path

import highdicom as hd
import numpy as np
from pydicom import Dataset
from pydicom.sr.coding import Code
from pydicom.uid import CTImageStorage

from ibunet.errors import IbunetError
from ibunet.volumes.contents import overlapping
from ibunet.volumes.dicom import derived
from ibunet.volumes.dicom.derived import item
from ibunet.volumes.dicom.headers import Frame, frames_of, silence, text
from ibunet.volumes.dicom.pixels import decoded
from ibunet.volumes.series import Series
from ibunet.volumes.structures import Drawing, Piece, Structure, laid_on, slicing
from ibunet.volumes.volume import (
    Array,
    Segment,
    Volume,
    blank,
    check_label_count,
    check_size,
    membership,
)

_STAND_IN = "1.2."
_TISSUE = Code("85756007", "SCT", "Tissue")  # a label's name does not tell its anatomy's code
_LEARNED = Code("123110", "DCM", "Artificial Intelligence")


def read(dataset: Dataset, series: Series) -> Drawing:
    """Binary, label-map and fractional segments; of the last, the voxels above one half."""
    frames = frames_of(series.path, dataset)
    check_size((*frames[0].shape, 2))
    check_label_count(len(dataset.SegmentSequence))
    kind, pixels = text(dataset, "SegmentationType"), _pixel_reader(dataset)
    half = float(dataset.get("MaximumFractionalValue") or 1) / 2 if kind == "FRACTIONAL" else 0

    @cache
    def by_segment() -> dict[int, list[Frame]]:
        found = defaultdict(list)
        for frame in frames:
            own = [frame.get("ReferencedSegmentNumber")]
            for number in np.unique(pixels(frame)) if kind == "LABELMAP" else own:
                found[int(number)].append(frame)
        return found

    def pieces(number: int, grid: Volume) -> Iterator[Piece]:
        for frame in by_segment()[number]:
            inside = pixels(frame) == number if kind == "LABELMAP" else pixels(frame) > half
            yield laid_on(inside.T[..., None], frame.affine, grid)

    structures = []
    for each in dataset.SegmentSequence:
        number, lab = int(each.SegmentNumber), each.get("RecommendedDisplayCIELabValue")
        automatic = text(each, "SegmentAlgorithmType") == "AUTOMATIC"
        segment = Segment(
            text(each, "SegmentLabel") or f"Segment {number}",
            derived.described_values(text(each, "SegmentDescription")) or (number,),
            hd.color.CIELabColor.from_dicom_value(lab).to_rgb(clip=True) if lab else None,
            (text(each, "SegmentAlgorithmName") or "unknown") if automatic else "",
            derived.parse_provenance(text(each, "SegmentDescription")),
        )
        if number:  # 0 is a label map's background
            structures.append(Structure(segment, partial(pieces, number)))
    return Drawing(structures, [_own_grid(frames)])


def _pixel_reader(dataset: Dataset) -> Callable[[Frame], Array]:
    if dataset.BitsAllocated != 1 or dataset.file_meta.TransferSyntaxUID.is_encapsulated:
        return lambda frame: decoded(dataset, frame.index)
    rows, columns = dataset.Rows, dataset.Columns

    def unpacked(frame: Frame) -> Array:
        # Frames follow each other bit by bit, so that most begin within a byte.
        start, skipped = divmod(frame.index * rows * columns, 8)
        stored = np.frombuffer(
            dataset.PixelData, np.uint8, (skipped + rows * columns + 7) // 8, start
        )
        bits = np.unpackbits(stored, bitorder="little")
        return bits[skipped : skipped + rows * columns].reshape(rows, columns)

    return unpacked


def _own_grid(frames: Sequence[Frame]) -> Volume:
    """From the first frame to the last. Files leave out the empty ones."""
    affine = frames[0].affine.copy()
    positions = np.unique([frame.affine[:3, 3] for frame in frames], axis=0)
    positions = positions[np.argsort(positions @ affine[:3, 2])]
    heights = positions @ affine[:3, 2]
    gaps = np.diff(heights)[np.diff(heights) > 1e-2]
    stated = abs(float(frames[0].get("SpacingBetweenSlices", 0)))
    whole = stated and np.abs(gaps / stated - np.rint(gaps / stated)).max(initial=0) < 0.1
    step = stated if whole else gaps.min() if gaps.size else frames[0].get("SliceThickness", 1)
    steps = round(np.ptp(heights) / float(step))
    affine[:3, 2] = (positions[-1] - positions[0]) / steps if steps else affine[:3, 2] * float(step)
    affine[:3, 3] = positions[0]
    return blank((*frames[0].shape, max(2, steps + 1)), affine)


def write(mask: Volume, path: Path) -> None:
    """A binary segmentation, which every reader knows, without its empty frames."""
    silence()
    frames, slices = derived.source_frames(mask), slicing(mask.voxels)
    if not mask.segments:
        raise IbunetError("The mask is empty, and a SEG needs a segment.", "Use another format.")
    # highdicom would want a whole volume for each segment. It lays out frames of one pixel instead.
    present = np.zeros((len(frames), 1, 1, len(mask.segments)), bool)
    for number, segment in enumerate(mask.segments):
        present[[at for at, _ in slices(segment)], ..., number] = True
    used = np.flatnonzero(present.any(axis=(1, 2, 3))).tolist() or [0]
    between_mm = round(abs(float(mask.affine[:3, 2] @ frames[0].affine[:3, 2])), 6)
    spacing = frames[0].numbers("PixelSpacing", 2).tolist()
    dataset = hd.seg.Segmentation(
        [_stand_in(frames, at) for at in used],
        present[used],
        "BINARY",
        [_description(segment, number) for number, segment in enumerate(mask.segments, 1)],
        pixel_measures=hd.PixelMeasuresSequence(spacing, between_mm, between_mm),
        content_label="IBUNET",
        series_description=derived.series_description(mask.segments),
        **derived.new_series(),
    )
    groups = dataset.PerFrameFunctionalGroupsSequence
    sources = [group.DerivationImageSequence[0].SourceImageSequence[0] for group in groups]
    indices = [int(source.ReferencedSOPInstanceUID.removeprefix(_STAND_IN)) for source in sources]
    for at, source in {id(s): (at, s) for at, s in zip(indices, sources, strict=True)}.values():
        source.update(derived.reference(frames[at]))
    numbers = [frame.get("ReferencedSegmentNumber") for frame in frames_of(path, dataset)]
    dataset.Columns, dataset.Rows = frames[0].shape
    dataset.PixelData = _packed(
        membership(mask.voxels[..., at].T, mask.segments[number - 1].values)
        for at, number in zip(indices, numbers, strict=True)
    )
    dataset.SegmentsOverlap = "YES" if overlapping(mask) else "NO"
    del dataset.SourceImageSequence
    dataset.ReferencedSeriesSequence[0].ReferencedInstanceSequence = derived.references(frames)
    derived.save(dataset, frames[0], path, [segment.name for segment in mask.segments])


def _packed(planes: Iterator[Array]) -> bytes:
    """Bit by bit. Eight frames always end on a whole byte."""
    eights = iter(lambda: list(islice(planes, 8)), [])
    return b"".join(np.packbits(eight, bitorder="little").tobytes() for eight in eights)


def _stand_in(frames: Sequence[Frame], index: int) -> Dataset:
    """A slice for highdicom, which would refuse most anonymised ones and log patients' names."""
    uids = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")
    return item(
        SOPClassUID=CTImageStorage,
        SOPInstanceUID=f"{_STAND_IN}{index}",
        Rows=1,
        Columns=1,
        SliceThickness=1,  # unused, as the measures are given
        **dict.fromkeys(derived.PATIENT_AND_STUDY),
        **{keyword: derived.uid(frames[0], keyword) for keyword in uids},
        ImagePositionPatient=frames[index].get("ImagePositionPatient"),
        **{
            keyword: frames[0].get(keyword)
            for keyword in ("ImageOrientationPatient", "PixelSpacing")
        },
    )


def _description(segment: Segment, number: int) -> hd.seg.SegmentDescription:
    """DICOM has no word for an unknown origin, and to say MANUAL could be false."""
    name = (segment.algorithm or "unknown")[:64]
    found = hd.seg.SegmentDescription(
        number,
        segment.name,
        _TISSUE,
        _TISSUE,
        "AUTOMATIC" if segment.algorithm else "SEMIAUTOMATIC",
        hd.AlgorithmIdentificationSequence(name, _LEARNED, name.partition(" ")[2] or "unknown"),
        display_color=hd.color.CIELabColor.from_rgb(*segment.shown_colour(number - 1)),
    )
    if not segment.algorithm:
        del found.SegmentationAlgorithmIdentificationSequence
    found.SegmentDescription = derived.describe(segment)
    return found
