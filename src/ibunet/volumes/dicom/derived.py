"""What every DICOM file that we write shares with its source, and says of its maker."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pydicom import Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.uid import generate_uid
from pydicom.valuerep import validate_value

from ibunet import __version__
from ibunet.errors import IbunetError, warn
from ibunet.volumes.dicom.headers import Frame, text
from ibunet.volumes.dicom.scans import SeriesHeader
from ibunet.volumes.volume import MAX_LABEL_VALUE, Segment, Volume

PATIENT_AND_STUDY = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex"),
    *("StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
_OPTIONAL = ("IssuerOfPatientID", "StudyDescription")
_LONGEST_NAME = 64


def item(**attributes: Any) -> Dataset:
    """A dataset of these attributes."""
    dataset = Dataset()
    dataset.update(attributes)  # type: ignore[arg-type]
    return dataset


def new_series() -> dict[str, Any]:
    """Arguments of highdicom's constructors."""
    return {
        "series_instance_uid": generate_uid(),
        "series_number": 9001,
        "sop_instance_uid": generate_uid(),
        "instance_number": 1,
        "manufacturer": "ibunet",
        "manufacturer_model_name": "ibunet",
        "software_versions": __version__,
        "device_serial_number": "0",
    }


def source_frames(mask: Volume) -> Sequence[Frame]:
    """The slices that a mask refers to. It must lie on their grid."""
    header = mask.header
    if not isinstance(header, SeriesHeader) or not header.fits(mask):
        raise IbunetError(
            "A SEG or an RTSTRUCT refers to a DICOM series, and this mask has none.",
            "Give the scan as DICOM; to convert a mask, name its series with --like.",
        )
    for segment in mask.segments:
        if len(segment.name) > _LONGEST_NAME or re.search(r"[\\\x00-\x1f]", segment.name):
            found = f"DICOM cannot hold the name {segment.name!r}."
            raise IbunetError(found, f"Use up to {_LONGEST_NAME} characters and no backslash.")
    if not header.series.uid:
        warn(f"{header.series} has no series UID, so no planning system can link this mask to it.")
    return header.frames


def uid(frame: Frame, keyword: str) -> str:
    """A UID of a slice; where an anonymiser blanked it, the file's own copy or a stand-in."""
    dataset = frame.dataset
    found = text(dataset, keyword) or text(dataset.file_meta, f"MediaStorage{keyword}")
    own = frame.file.name if keyword.startswith("SOP") else text(dataset, "SeriesTime")
    return found or generate_uid(entropy_srcs=[keyword, text(dataset, "FrameOfReferenceUID"), own])


def reference(frame: Frame, *, whole_file: bool = False) -> Dataset:
    """An item that points to a slice."""
    found = item(
        ReferencedSOPClassUID=uid(frame, "SOPClassUID"),
        ReferencedSOPInstanceUID=uid(frame, "SOPInstanceUID"),
    )
    if "PerFrameFunctionalGroupsSequence" in frame.dataset and not whole_file:
        found.ReferencedFrameNumber = frame.index + 1
    return found


def references(frames: Sequence[Frame]) -> list[Dataset]:
    """An item for each file of a series."""
    return [reference(frame, whole_file=True) for frame in frames if frame.index == 0]


def describe(segment: Segment) -> str:
    """A description that keeps the label value, for which DICOM has no place."""
    return "; ".join(filter(None, [f"Label value {segment.values[0]}", segment.provenance]))


def described_values(description: str) -> tuple[int, ...]:
    """The value that `describe` kept, if it wrote this."""
    found = re.fullmatch(r"Label value ([1-9]\d{0,9})(; .*)?", description)
    return (int(found[1]),) if found and int(found[1]) <= MAX_LABEL_VALUE else ()


def parse_provenance(description: str) -> str:
    """Return the provenance that `describe` stored, or an empty string."""
    return description.partition("; ")[2] if described_values(description) else ""


def series_description(segments: Sequence[Segment]) -> str:
    """What a list of series shows."""
    automatic = any(segment.algorithm for segment in segments)
    return "ibunet: automatic, not reviewed" if automatic else "Converted by ibunet"


def _copied(source: Dataset, keyword: str) -> str:
    """What breaks DICOM's rules is left empty, unless a planning system finds the patient by it."""
    value = text(source, keyword)
    try:
        validate_value(dictionary_VR(keyword), value, config.RAISE)
    except ValueError:
        return value if keyword in ("PatientName", "PatientID") else ""
    return "" if keyword == "PatientSex" and value not in ("M", "F", "O") else value


def save(dataset: Dataset, source: Frame | None, path: Path, names: Sequence[str] = ()) -> None:
    """Write a file into its source's patient, study and frame of reference."""
    texts = list(names)
    if source:
        for keyword in (*PATIENT_AND_STUDY, *filter(source.dataset.get, _OPTIONAL)):
            texts.append(_copied(source.dataset, keyword))
            setattr(dataset, keyword, texts[-1])
        for keyword in ("StudyInstanceUID", "FrameOfReferenceUID"):
            setattr(dataset, keyword, uid(source, keyword))
    # Older planning systems read Latin-1 but not UTF-8.
    latin = max("".join(texts), default="") <= "\xff"
    dataset.SpecificCharacterSet = "ISO_IR 100" if latin else "ISO_IR 192"
    dataset.save_as(path, enforce_file_format=True)
