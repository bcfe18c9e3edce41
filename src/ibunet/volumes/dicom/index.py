"""Sorting the DICOM files below some paths into series, by their headers alone."""

import hashlib
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag

from ibunet.errors import IbunetError
from ibunet.volumes.dicom.headers import get_referenced_series, read_header, silence, stored, text
from ibunet.volumes.folders import is_dicom, walk
from ibunet.volumes.identifiers import is_neutral_name, make_patient_key
from ibunet.volumes.series import MASK_MODALITIES, Series, chosen, compact, joined

_NO_SCANS = ("RTDOSE", "RTIMAGE", "RTPLAN", "SR", "PR", "KO", "REG", "DOC", "SM")
# CT, MR and PET of every kind, SEG and RTSTRUCT. Such a file must have a modality and content.
_NEEDED = re.compile(
    r"1\.2\.840\.10008\.5\.1\.4\.1\.1\.(2(\.[12])?|4(\.[14])?|128(\.1)?|130|66\.[47]|481\.3)"
)
_NUMBERS = ("AccessionNumber", "StudyInstanceUID", "SeriesInstanceUID")
_ALIKE = (
    *("SeriesInstanceUID", "FrameOfReferenceUID", "PatientID", "Modality", "SOPClassUID"),
    *("SeriesNumber", "SeriesDescription", "ImageType", "NumberOfFrames", "PatientName"),
)
_PRESENT = tuple(map(Tag, ("Columns", "ImagePositionPatient", "PixelData")))
_KEPT_HEADERS = 8192
_NOBODY = re.compile(r"\d+|.|anon\w*|patient|test|case|subject|phantom|unknown|none")


Slices = dict[object, Series]  # by what tells a slice from a copy of it
Parts = dict[tuple[Path, tuple[object, ...]], Slices]  # by folder and series


def find_series(paths: Iterable[Path], headers: dict[Path, Dataset] | None = None) -> list[Series]:
    """Each scan and each file of structures. Reports, doses and localisers are left out.

    The first few thousand files' `headers` are kept there, if it is given.
    """
    silence()
    paths = list(paths)
    parts: Parts = defaultdict(dict)
    described: dict[object, Series | None] = {}
    damaged = []
    for file in _files(paths):
        try:
            dataset = read_header(file)
            # Slices with the same bytes in these share a description, which is slow to make.
            alike = *(stored(dataset, key) for key in _ALIKE), *(key in dataset for key in _PRESENT)
            if alike not in described or getattr(described[alike], "is_mask", False):
                described[alike] = _describe(file, dataset) if _is_wanted(dataset) else None
            if (found := described[alike]) is None:
                continue
            # Some anonymisers give all slices one UID.
            own = stored(dataset, "SOPInstanceUID") or file, stored(dataset, "ImagePositionPatient")
            parts[file.parent, _identity(found, dataset)].setdefault(own, found.at(file))
            if not found.is_mask and "PixelData" not in dataset:
                damaged.append(file)
            if headers is not None and len(headers) < _KEPT_HEADERS:
                headers[file] = dataset
        except Exception:  # pydicom raises every kind
            damaged.append(file)
    series = [joined(list(slices.values())) for slices in _across_folders(parts)]
    minor = {s for s in series if not s.is_mask and (s.minor or s.slices < 2)}
    served = {s.patient or s.visit for s in series if not s.is_mask and s not in minor}
    series = [s for s in series if s not in minor or (s.patient or s.visit) not in served]
    series = _with_damaged(series, damaged) if damaged else series
    roots = set(paths)
    return [
        replace(s, root=next(filter(roots.__contains__, s.files[0].parents), None)) for s in series
    ]


def _identity(found: Series, dataset: Dataset) -> tuple[object, ...]:
    """What the files of a scan share, even if their UIDs were blanked. A mask stands alone."""
    if found.is_mask or not found.uid:
        own = found.files if found.is_mask else text(dataset, "SeriesTime")
        return None, own, found.number, found.description, found.modality, found.visit
    return found.uid, found.modality, found.patient, found.frame


def _with_damaged(series: list[Series], damaged: list[Path]) -> list[Series]:
    """Blame each scan that a file may be a slice of. Any other file is a series of its own."""
    owners = {file: each for each in series for file in each.files}
    blamed = []
    for each in series:
        folders = set() if each.is_mask else {file.parent for file in each.files}
        own = [f for f in damaged if f.parent in folders and owners.get(f, each) is each]
        blamed.append(replace(each, damaged=tuple(own)))
    strays = set(damaged).difference(*(each.damaged for each in blamed))
    secrets = frozenset[str]().union(*(each.secrets for each in series))
    return [*blamed, *(Series((f,), damaged=(f,), secrets=secrets) for f in sorted(strays))]


def _files(paths: Iterable[Path]) -> Iterator[Path]:
    files = (file for path in paths for file in (walk(path) if path.is_dir() else [path]))
    for file in dict.fromkeys(files):
        named = file.suffix.lower() in (".dcm", ".ima")
        # An interrupted copy leaves stubs, and slices often have a number for an ending.
        stub = re.search(r"\d$", file.name) and file.is_file() and file.stat().st_size < 132
        if named or stub or is_dicom(file):
            yield file


def _is_wanted(dataset: Dataset) -> bool:
    """Whether a file holds structures or a slice. Raises if it ends before it says which."""
    modality = text(dataset, "Modality")
    if modality in MASK_MODALITIES:
        return True
    kind = text(dataset.file_meta, "MediaStorageSOPClassUID") or text(dataset, "SOPClassUID")
    needed = _NEEDED.fullmatch(kind) or not (modality or "DirectoryRecordSequence" in dataset)
    if needed and not (modality and "Columns" in dataset):
        raise EOFError
    if modality in _NO_SCANS or "LOCALIZER" in text(dataset, "ImageType"):
        return False
    return bool(needed) or (_is_placed(dataset) and "PixelData" in dataset)


def _is_placed(dataset: Dataset) -> bool:
    return "ImagePositionPatient" in dataset or "PerFrameFunctionalGroupsSequence" in dataset


def _describe(file: Path, dataset: Dataset) -> Series:
    modality = text(dataset, "Modality")
    uncorrected = modality == "PT" and "ATTN" not in (dataset.get("CorrectedImage") or "ATTN")
    series_by_frame = get_referenced_series(dataset)
    if len(series_by_frame) > 1:  # a registered scan may be listed although no ROI lies in it
        regions = dataset.get("StructureSetROISequence") or []
        frames = dict.fromkeys(text(region, "ReferencedFrameOfReferenceUID") for region in regions)
        used = {frame: series_by_frame[frame] for frame in frames if frame in series_by_frame}
        series_by_frame = used or series_by_frame
    referenced = {
        text(s, "SeriesInstanceUID") for s in dataset.get("ReferencedSeriesSequence") or []
    }
    patient = text(dataset, "PatientID")
    return Series(
        files=(file,),
        modality="PET" if modality == "PT" else modality,
        uid=text(dataset, "SeriesInstanceUID"),
        frame=next(iter(series_by_frame), text(dataset, "FrameOfReferenceUID")),
        patient=patient and hashlib.sha256(patient.encode()).hexdigest(),
        number=text(dataset, "SeriesNumber"),
        description=text(dataset, "SeriesDescription"),
        slices=int(dataset.get("NumberOfFrames") or 1),
        refers=frozenset(referenced.union(*series_by_frame.values())) - {""},
        minor=uncorrected or not _is_placed(dataset),
        secrets=_secrets(dataset),
        patient_keys=_get_patient_keys(dataset),
        public_id=patient if _is_deidentified(dataset) else "",
    )


def _get_patient_keys(dataset: Dataset) -> frozenset[str]:
    """Return digests of the patient's IDs, and of the name together with the birth date."""
    name, birth_date = text(dataset, "PatientName"), text(dataset, "PatientBirthDate")
    others = dataset.get("OtherPatientIDsSequence") or []
    ids = [text(item, "PatientID") for item in (dataset, *others)]
    ids += np.ravel(dataset.get("OtherPatientIDs") or []).tolist()
    keys = frozenset[str]().union(*(make_patient_key("id", each) for each in ids))
    if not keys:
        keys = make_patient_key("name", name)
        keys |= make_patient_key("study", text(dataset, "StudyInstanceUID"))
    # Anonymisers give all patients one name and the first of January.
    if not (birth_date.endswith("0101") or is_neutral_name(name)):
        keys |= make_patient_key("name", name, birth_date)
    return keys


def _is_deidentified(dataset: Dataset) -> bool:
    is_removed = text(dataset, "PatientIdentityRemoved") == "YES"
    return is_removed and text(dataset, "PatientName") in ("", text(dataset, "PatientID"))


def _secrets(dataset: Dataset) -> frozenset[str]:
    name, patient = text(dataset, "PatientName"), text(dataset, "PatientID")
    if _is_deidentified(dataset):
        return frozenset()
    dates = [text(dataset, keyword) for keyword in ("PatientBirthDate", "StudyDate")]
    dates += [order for d in dates for order in (d[6:] + d[4:6] + d[:4], d[4:] + d[:4])]
    numbers = [patient, *dates, *(text(dataset, keyword) for keyword in _NUMBERS)]
    words = [compact(word) for word in re.split(r"[\s^=,_-]+", name)]
    words = [word for word in words if word and not _NOBODY.fullmatch(word)]
    pairs = [a + b for a in words[:9] for b in words[:9] if a != b]
    return frozenset([*words, *pairs, *(n for n in map(compact, numbers) if len(n) > 2)])


def _across_folders(parts: Parts) -> list[Slices]:
    """Join the folders over which an export spread one series. Copies of one stay apart."""
    series: dict[tuple[object, ...], list[Slices]] = defaultdict(list)
    for (folder, identity), slices in parts.items():
        others = series[identity if identity[0] else (folder, identity)]
        if others and others[-1].keys().isdisjoint(slices):
            others[-1] |= slices
        else:
            others.append(slices)
    return [slices for others in series.values() for slices in others]


def one_series(path: Path, mask: bool | None, choice: str | Series | None) -> Series:
    """The one series in a folder, or that of a file. With `mask=None` a scan comes first."""
    headers: dict[Path, Dataset] = {}
    found = find_series([path], headers)
    if path.is_file() and found and not found[0].is_mask and found[0].slices < 2:
        beside = find_series(filter(Path.is_file, sorted(path.parent.glob("[!.]*"))), headers)
        found = [series for series in beside if path in series.files] or found
    masks = [series for series in found if series.is_mask]
    scans = [series for series in found if not series.is_mask]
    if mask is None:
        mask = not scans
    if mask and masks:
        return joined(masks)
    if not mask and scans:
        if isinstance(choice, Series):
            scans, choice = [scan for scan in scans if scan.uid in choice.refers] or scans, None
        return replace(scans[0] if len(scans) == 1 else chosen(scans, choice), headers=headers)
    if mask and any(series.damaged for series in scans):
        return next(series for series in scans if series.damaged)
    what = "a scan, not a mask" if scans else "structures, not a scan" if masks else "no DICOM scan"
    raise IbunetError(f"This holds {what}.", "Check the path.")
