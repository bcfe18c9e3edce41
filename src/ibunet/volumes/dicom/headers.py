"""Opening DICOM files, and finding an attribute of one slice wherever its file keeps it."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from pydicom import Dataset, dcmread
from pydicom.tag import BaseTag, Tag
from pydicom.uid import ExplicitVRLittleEndian, ImplicitVRLittleEndian

from ibunet.errors import IbunetError, first_line, naming
from ibunet.volumes.series import Series
from ibunet.volumes.volume import LPS_RAS, Array

_DEFERRED_BYTES = 2048
_UNUSED_GROUPS = {Tag("DerivationImageSequence"), Tag("FrameContentSequence")}  # slow to parse


@contextmanager
def refusing(series: Series) -> Iterator[None]:
    """Turn pydicom's errors, which are of any kind and arise on any access, into a refusal."""
    with naming(file=series):
        try:
            yield
        except IbunetError:
            raise
        except Exception as error:
            cause = series.shown(first_line(error)[:160]) or type(error).__name__
            found = f"This DICOM file is damaged or cut short ({cause})."
            raise IbunetError(found, "Copy or export it again.") from None


def silence() -> None:
    """These warnings are of faults that users cannot mend, and quote the patient's data."""
    warnings.filterwarnings("ignore", module="(pydicom|highdicom)")


def read_header(path: Path) -> Dataset:
    """A file whose long values, such as its pixels, are read when they are used."""
    dataset = dcmread(path, defer_size=_DEFERRED_BYTES, force=True)
    if "TransferSyntaxUID" not in dataset.file_meta:
        implicit = dataset.original_encoding[0]
        syntax = ImplicitVRLittleEndian if implicit else ExplicitVRLittleEndian
        dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def text(dataset: Dataset, keyword: str) -> str:
    """An attribute as a string; empty if it is absent."""
    value = dataset.get(keyword)
    return "" if value is None else str(value).strip()


@cache
def _tag(key: str | int) -> BaseTag:
    return Tag(key)


def stored(dataset: Dataset, keyword: str) -> Any:
    """An attribute's bytes if it has not been used yet, which is far faster than its value."""
    element = dataset.get_item(_tag(keyword))
    return element and element.value


def decimals(dataset: Dataset, keyword: str) -> Array:
    """The numbers of a decimal string, without an object for each; none if it is absent."""
    value = stored(dataset, keyword)
    if isinstance(value, bytes):
        value = value.strip(b"\0 ").split(b"\\") if value.strip(b"\0 ") else None
    return np.array(() if value in (None, "") else value, float).ravel()


def get_referenced_series(dataset: Dataset) -> dict[str, frozenset[str]]:
    """Return the series UIDs that an RTSTRUCT references, by frame of reference UID."""
    series_by_frame: dict[str, frozenset[str]] = {}
    for reference in dataset.get("ReferencedFrameOfReferenceSequence") or []:
        frame = text(reference, "FrameOfReferenceUID")
        uids = {
            text(series, "SeriesInstanceUID")
            for study in reference.get("RTReferencedStudySequence") or []
            for series in study.get("RTReferencedSeriesSequence") or []
        }
        series_by_frame[frame] = series_by_frame.get(frame, frozenset()) | uids - {""}
    return series_by_frame


def tag_name(keyword: str) -> str:
    """For a message."""
    return f"{keyword} {_tag(keyword)}"


@dataclass(frozen=True, eq=False)
class Frame:
    """One slice: a whole file, or the frame `index` of a file that has several."""

    file: Path
    dataset: Dataset
    index: int

    @cached_property
    def _places(self) -> list[Dataset]:
        own = self.dataset.get("PerFrameFunctionalGroupsSequence")
        groups = [own[self.index]] if own else []
        groups += self.dataset.get("SharedFunctionalGroupsSequence") or []
        tags = [(group, tag) for group in groups for tag in group.keys() - _UNUSED_GROUPS]
        elements = [group[tag] for group, tag in tags if not tag.is_private]
        return [*(e.value[0] for e in elements if e.VR == "SQ" and e.value), self.dataset]

    def get(self, key: str | int, default: Any = None) -> Any:
        """The value for this frame, else that for all frames, else the file's."""
        tag = _tag(key)
        for place in self._places:
            if tag in place and not (element := place[tag]).is_empty:
                return element.value
        return default

    def get_raw(self, keyword: str) -> Any:
        """Return the unparsed bytes of a tag, its value once it is parsed, or None."""
        values = (stored(place, keyword) for place in self._places)
        return next((value for value in values if value is not None), None)

    def numbers(self, keyword: str, count: int, default: float | None = None) -> Array:
        """An attribute that must hold so many finite numbers."""
        found = (decimals(place, keyword) for place in self._places)
        values = next((each for each in found if each.size), np.array([default], float))
        if len(values) != count or not np.isfinite(values).all():
            raise IbunetError(f"{tag_name(keyword)} is missing or damaged.", "Export it again.")
        return values

    @cached_property
    def shape(self) -> tuple[int, int]:
        """Columns and rows."""
        return int(self.dataset.Columns), int(self.dataset.Rows)

    @cached_property
    def affine(self) -> Array:
        """From a column, a row and millimetres along the normal to RAS+."""
        directions = self.numbers("ImageOrientationPatient", 6).tolist()
        affine = _axes(*self.numbers("PixelSpacing", 2).tolist(), *directions).copy()
        affine[:3, 3] = self.numbers("ImagePositionPatient", 3)
        return LPS_RAS @ affine


@lru_cache(maxsize=16)  # the slices of a series share them
def _axes(height: float, width: float, *directions: float) -> Array:
    if min(height, width) <= 0:
        found = f"The spacing is {width:g}×{height:g} mm."
        raise IbunetError(found, f"Correct {tag_name('PixelSpacing')}.")
    along, down = np.reshape(directions, (2, 3))
    normal = np.cross(along, down)
    if not max(abs(axis @ axis - 1) for axis in (along, down, normal)) < 0.02:
        found = f"{tag_name('ImageOrientationPatient')} is not two perpendicular directions."
        raise IbunetError(found, "Export the series again.")
    axes = np.eye(4)
    axes[:3, :3] = np.column_stack([along * width, down * height, normal])
    return axes


def frames_of(file: Path, dataset: Dataset) -> list[Frame]:
    """The slices of a file."""
    count = int(dataset.get("NumberOfFrames") or 1)
    described = len(dataset.get("PerFrameFunctionalGroupsSequence") or ())
    if count != (described or 1):
        found = f"It claims {count} frames, and gives the positions of {described}."
        raise IbunetError(found, "Export the series as single slices.")
    return [Frame(file, dataset, index) for index in range(count)]
