"""DICOM within the other layouts: as a path in a table, or beside files of other formats."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ibunet.datasets.cases import Case
from ibunet.datasets.exports import Choice
from ibunet.datasets.naming import private
from ibunet.datasets.pairing import mask_name
from ibunet.errors import IbunetError
from ibunet.volumes.files import located, may_be_dicom, stem
from ibunet.volumes.series import Series, Source


def dicom_case(file: Path) -> Case:
    """The series that one file stands for, or its structures."""
    series = _light(located(file))
    assert isinstance(series, Series)
    name = mask_name(file, ()) if series.is_mask else stem(series.path.absolute().name)
    images, mask = ((), series) if series.is_mask else ((series,), None)
    return private(Case(name, images, mask, series.patient))


def with_series(case: Case, choice: Choice) -> Case:
    """The case with its paths to DICOM as series. Those that fail, fail again when it is read."""
    if case.series or not any(may_be_dicom(Path(file)) for file in case.files):
        return case
    words = choice.words if len(choice.words) == len(case.images) else [None] * len(case.images)
    try:
        pairs = zip(case.images, words, strict=True)
        images = [located(path, mask=False, choice=word) for path, word in pairs]
        case = replace(case, images=tuple(map(_light, images)))
    except IbunetError as fault:
        case = replace(case, fault=fault)
    with suppress(IbunetError):
        case = replace(case, mask=case.mask and located(case.mask, mask=True))
    return replace(case, patient=case.patient or next((s.patient for s in case.series), ""))


def _light(source: Source) -> Source:
    """Without its parsed headers, of which a whole dataset's would fill the memory."""
    return replace(source, headers={}) if isinstance(source, Series) else source


def is_series(path: Path) -> bool:
    """Beside other volumes, only DICOM that lies in the folder or straight below it counts."""
    entries = path.glob("[!.]*") if path.is_dir() else [path]
    return any(entry.is_file() and may_be_dicom(entry) for entry in entries)


def completed(cases: Sequence[Case]) -> tuple[Case, ...]:
    """Give scans the masks of their names, where one of the two is DICOM."""
    lone = {case.given_name: case for case in cases if not case.images}
    scans = [case for case in cases if case.images]
    whole = [replace(c, mask=lone.get(c.given_name, c).mask) for c in scans]
    taken = [lone.get(case.given_name) for case in scans]
    return (*map(private, whole), *(c for c in cases if not c.images and c not in taken))
