"""Naming DICOM cases after their folders, and never after their patients."""

import hashlib
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ibunet.datasets.cases import Case
from ibunet.datasets.pairing import PSEUDONYM, is_mask_file, is_pseudonym, mask_name
from ibunet.volumes.files import ending, stem
from ibunet.volumes.folders import walk
from ibunet.volumes.series import Series

_SALT_BYTES = 2**14
_GENERIC = re.compile(  # a word for a part of an examination, a date or a UID
    r"(dicom|dcm|images?|scans?|ct|mri?|pe?t|study|series|s[te])[\W_]*\d*|[\d.-]{8,}.*",
    re.IGNORECASE,
)


def common_folder(paths: Iterable[Path]) -> Path:
    """The deepest path that holds them all, with links left as they are."""
    return Path(os.path.commonpath([*map(os.path.abspath, paths)] or [os.sep]))


def parts_below(base: Path, series: Series) -> tuple[str, ...]:
    """The names on the way down to a series' folder, or to its only file."""
    parts = common_folder([series.path]).parts[len(base.parts) :]
    if parts and len(series.files) == 1:
        return (*parts[:-1], mask_name(series.path, ()) if series.is_mask else stem(parts[-1]))
    return parts


def name_cases(
    cases: Sequence[Case], root: Path, landmarks: Sequence[Sequence[Series]]
) -> list[Case]:
    """Name each case by as few of its folders below `root` as tell it from the others.

    `landmarks` are the series of each examination that would be cases by default. They count among
    the others, so that a choice of series changes no name.
    """
    firsts = [case.series[0] for case in cases]
    every = {*firsts, *(series for own in landmarks for series in own)}
    # An examination's only landmark is the same case as whichever series was chosen instead.
    alone = {own[0].visit: own[0] for own in landmarks if len(own) == 1 and own[0] not in firsts}
    if len({series.patient or series.visit for series in every}) > 1:
        root = common_folder(series.path for series in every)
    ways = {series: parts_below(root, series) for series in every}
    sharing = defaultdict(set)
    for series, way in ways.items():
        for at in range(len(way) + 1):
            sharing[way[:at]].add(series)
    named = []
    for case, first in zip(cases, firsts, strict=True):
        way, own = ways[first], {first, alone.get(first.visit)}
        depth = next((at for at in range(len(way) + 1) if sharing[way[:at]] <= own), None)
        folder = root
        if depth is None:  # it shares its folder
            one_patient = len({series.patient for series in sharing[way]}) == 1
            name = f"{way[0]}-" if way and one_patient else PSEUDONYM
            name += _digest(first, "")
        elif depth or (way and _only_entry(root, way[0], case)):
            name, folder = "_".join(way[: depth or 1]), root.joinpath(*way[: depth or 1])
        else:
            name = mask_name(root, ()) if root.is_file() else root.name
        if case.mask is None and depth is not None and folder != root:
            case = replace(case, mask=_mask_file(folder))
        case = replace(case, name=stem(name))
        named.append(private(case))
    return named


def _only_entry(root: Path, name: str, case: Case) -> bool:
    """Whether a sole case is a patient's folder in `root`, rather than `root` itself."""
    within = all(parts_below(root, series)[:1] == (name,) for series in case.series)
    return within and not _GENERIC.fullmatch(name)


def _mask_file(folder: Path) -> Path | None:
    """The one mask in another format, such as Slicer's, that lies with a case's series."""
    files = [file for file in walk(folder) if ending(file.name) and is_mask_file(file)]
    return files[0] if len(files) == 1 else None


def private(case: Case, *, is_explicit: bool = False) -> Case:
    """Return a DICOM case under a pseudonym, unless its name is known to be safe.

    A name that `is_explicit`, from a table's case column, is kept unless it reveals the patient.
    """
    if case.alias or not case.series or is_pseudonym(case.name):
        return case
    revealed = [series for series in case.series if series.reveals(case.name)]
    if not revealed and (is_explicit or any(s.is_safe_name(case.name) for s in case.series)):
        return case
    pseudonym = PSEUDONYM + _digest((revealed or case.series)[0], case.name)
    sort_key = case.sort_key or (pseudonym if revealed else case.name)
    return replace(case, name=pseudonym, alias=case.name, sort_key=sort_key)


def pseudonymize_file_case(case: Case) -> Case:
    """Return a case under a pseudonym, which its scan's bytes salt against guessing."""
    if case.alias:
        return case
    digest, scan = hashlib.sha256(case.name.encode()), Path(case.images[0])
    with suppress(OSError), scan.open("rb") as file:  # an unreadable scan fails when it is read
        file.seek(max(0, scan.stat().st_size // 2 - _SALT_BYTES // 2))
        digest.update(file.read(_SALT_BYTES))
    name = PSEUDONYM + digest.hexdigest()[:8]
    return replace(case, name=name, alias=case.name, sort_key=case.stable_name)


def _digest(series: Series, name: str) -> str:
    """UIDs are long and random, so that trying out names does not undo this."""
    key = series.uid, series.frame, series.number, series.description, name
    return hashlib.sha256(repr(key).encode()).hexdigest()[:8]
