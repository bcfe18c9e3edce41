"""RT structure sets: closed contours in the patient's millimetres."""

from collections.abc import Iterator, Sequence
from functools import cache, partial
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.dataelem import RawDataElement
from pydicom.tag import Tag
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from ibunet.errors import IbunetError
from ibunet.volumes.contours import trace
from ibunet.volumes.dicom import derived
from ibunet.volumes.dicom.derived import item
from ibunet.volumes.dicom.headers import Frame, decimals, get_referenced_series, silence, text
from ibunet.volumes.series import Series
from ibunet.volumes.slabs import get_plane_spacing, rasterise
from ibunet.volumes.structures import Drawing, Piece, Structure, slicing
from ibunet.volumes.volume import LPS_RAS, Array, Segment, Volume, bounding_box, check_label_count

_CONTOUR_DATA = Tag("ContourData")
_CLOSED = ("CLOSED_PLANAR", "CLOSEDPLANAR_XOR")
_DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"
_FARTHEST_MM = 1e5


def read(dataset: Dataset, series: Series) -> Drawing:
    """Each region that could have a volume. Points and open lines are left out."""
    regions = dataset.get("StructureSetROISequence") or []
    check_label_count(len(regions))
    if "RTROIObservationsSequence" not in dataset and _cut_short(dataset, series):
        raise EOFError("it ends before its last contour")
    drawn = {
        int(each.ReferencedROINumber): each for each in dataset.get("ROIContourSequence") or []
    }
    frames = {int(r.ROINumber): text(r, "ReferencedFrameOfReferenceUID") for r in regions}
    series_by_frame = get_referenced_series(dataset)
    all_frames = {*frames.values(), *series_by_frame} - {""}
    closed: dict[int, list[Dataset]] = {}

    @cache
    def contours(number: int) -> list[Array]:
        # A contour that is stored twice would cancel itself.
        return list({(p := _points(each)).tobytes(): p for each in closed[number]}.values())

    # Our own contours are those of single slices, however few slices have one.
    is_per_slice = text(dataset, "Manufacturer") == "ibunet"

    @cache
    def get_default_spacing(frame: str) -> float | None:
        numbers = [number for number in closed if closed[number] and frames[number] == frame]
        spacings = filter(None, (get_plane_spacing(contours(number)) for number in numbers))
        return min(spacings, default=None)

    def pieces(number: int, grid: Volume) -> Iterator[Piece]:
        if not closed[number]:
            return iter(())
        frame, scan = frames[number], grid.series
        # Anonymisers may renew frame UIDs inconsistently, so a series UID takes precedence.
        referenced = series_by_frame.get(frame, series.refers if len(all_frames) < 2 else ())
        is_referenced = bool(scan and scan.uid in referenced)
        if frame and (scan or series).frame not in ("", frame) and not is_referenced:
            raise IbunetError(
                "It lies in another frame of reference than the scan.",
                "Choose the structures of this scan with --structure, or its series with --series.",
            )
        return rasterise(
            contours(number),
            grid,
            is_own_grid=is_referenced and len(referenced) == 1,
            is_per_slice=is_per_slice,
            get_default_spacing=partial(get_default_spacing, frame),
        )

    structures = []
    for region in regions:
        number = int(region.ROINumber)
        found = drawn.get(number, Dataset())
        outlines = found.get("ContourSequence") or []
        closed[number] = [c for c in outlines if text(c, "ContourGeometricType") in _CLOSED]
        if outlines and not closed[number]:
            continue
        automatic = text(region, "ROIGenerationAlgorithm") == "AUTOMATIC"
        colour = np.ravel(found.get("ROIDisplayColor") or ()).astype(int).tolist()
        segment = Segment(
            text(region, "ROIName") or f"ROI {number}",
            derived.described_values(text(region, "ROIDescription")),
            tuple(colour) if len(colour) == 3 else None,
            (text(region, "ROIGenerationDescription") or "unknown") if automatic else "",
            derived.parse_provenance(text(region, "ROIDescription")),
        )
        structures.append(
            Structure(segment, partial(pieces, number), drawn=bool(outlines), frame=frames[number])
        )
    return Drawing(structures)


def _cut_short(dataset: Dataset, series: Series) -> bool:
    """pydicom takes the end of a file for the end of a sequence."""
    last = dataset.get_item("ROIContourSequence", keep_deferred=True)
    if isinstance(last, RawDataElement):
        return last.value_tell + last.length > series.path.stat().st_size
    return last is None


def _points(contour: Dataset) -> Array:
    points = decimals(contour, "ContourData").reshape(-1, 3)
    if not np.abs(points).max() < _FARTHEST_MM:
        raise IbunetError("A contour has a point at no real place.", "Export it again.")
    return points * np.diag(LPS_RAS)[:3]


def write(mask: Volume, path: Path) -> None:
    """A region for each segment, whose contours enclose exactly its voxels' centres."""
    from highdicom.base import SOPClass  # slow to load, and not needed to read

    silence()
    frames, slices = derived.source_frames(mask), slicing(mask.voxels)
    study, frame_uid = (
        derived.uid(frames[0], k) for k in ("StudyInstanceUID", "FrameOfReferenceUID")
    )
    dataset = SOPClass(
        study,
        sop_class_uid=RTStructureSetStorage,
        modality="RTSTRUCT",
        transfer_syntax_uid=ImplicitVRLittleEndian,  # explicit lengths end at 64 KiB
        series_description=derived.series_description(mask.segments),
        **derived.new_series(),
    )
    series = item(
        SeriesInstanceUID=derived.uid(frames[0], "SeriesInstanceUID"),
        ContourImageSequence=derived.references(frames),
    )
    studied = item(
        ReferencedSOPClassUID=_DETACHED_STUDY,
        ReferencedSOPInstanceUID=study,
        RTReferencedSeriesSequence=[series],
    )
    images = [derived.reference(frame) for frame in frames]
    regions, drawn, observed = [], [], []
    for number, segment in enumerate(mask.segments, 1):
        region = item(
            ROINumber=number,
            ReferencedFrameOfReferenceUID=frame_uid,
            ROIName=segment.name,
            ROIDescription=derived.describe(segment),
            ROIGenerationAlgorithm="AUTOMATIC" if segment.algorithm else "",
        )
        if segment.algorithm:
            region.ROIGenerationDescription = segment.algorithm
        regions.append(region)
        colour = list(segment.shown_colour(number - 1))
        drawn.append(item(ReferencedROINumber=number, ROIDisplayColor=colour))
        if outlines := [
            c for at, plane in slices(segment) for c in _outlines(plane, frames[at], images[at])
        ]:
            drawn[-1].ContourSequence = outlines
        observed.append(
            item(
                ObservationNumber=number,
                ReferencedROINumber=number,
                RTROIInterpretedType="",
                ROIInterpreter="",
            )
        )
    dataset.update(
        item(
            OperatorsName="",
            PositionReferenceIndicator="",
            StructureSetLabel="ibunet",
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ReferencedFrameOfReferenceSequence=[
                item(FrameOfReferenceUID=frame_uid, RTReferencedStudySequence=[studied])
            ],
            StructureSetROISequence=regions,
            ROIContourSequence=drawn,
            RTROIObservationsSequence=observed,
            ApprovalStatus="UNAPPROVED",
        )
    )
    derived.save(dataset, frames[0], path, [segment.name for segment in mask.segments])


def _outlines(plane: Array, frame: Frame, image: Dataset) -> Sequence[Dataset]:
    box, to_patient = bounding_box(plane), (LPS_RAS @ frame.affine)[:3]
    outlines = []
    for polygon in trace(plane[box][..., 0]):
        pixels = polygon + np.array([box[0].start, box[1].start])
        points = (pixels @ to_patient[:, :2].T + to_patient[:, 3]).round(5)
        stored = "\\".join(map("{:.10g}".format, points.ravel().tolist())).encode()
        stored += b" " * (len(stored) % 2)
        outline = item(
            ContourImageSequence=[image],
            ContourGeometricType="CLOSED_PLANAR",
            NumberOfContourPoints=len(points),
        )
        outline[_CONTOUR_DATA] = RawDataElement(
            _CONTOUR_DATA, "DS", len(stored), stored, 0, True, True
        )
        outline.set_original_encoding(True, True, "iso8859")  # or pydicom parses the bytes again
        outlines.append(outline)
    return outlines
