"""Folders of DICOM as a PACS exports them: which series are cases, and which masks are theirs."""

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from ibunet.datasets.cases import Case
from ibunet.datasets.naming import common_folder, name_cases, parts_below
from ibunet.volumes.files import find_series
from ibunet.volumes.series import Series, doubt, joined, matching

log = logging.getLogger(__name__)
Drawn = Mapping[Series, Sequence[Series]]  # the masks that refer to each scan


@dataclass(frozen=True)
class Choice:
    """Which series of an examination are a case's channels.

    Attributes:
        words: For each channel a modality, a number or a description. None means the series that
            structures were drawn on.
        hints: If a model chose the words: its channels' names, which may settle a doubt.
    """

    words: tuple[str | None, ...] = (None,)
    hints: tuple[str, ...] = ()

    @classmethod
    def of(cls, series: str | None) -> Self:
        """From a user's words, joined by commas."""
        return cls(tuple(word.strip() for word in series.split(","))) if series else cls()

    def candidates(self, scans: Sequence[Series], channel: int) -> list[Series]:
        """The series that could be a channel."""
        found = matching(scans, self.words[channel])
        hint = self.hints[channel] if self.hints else ""
        return (matching(found, hint) if hint and not hint.isdecimal() else []) or found


def read_export(paths: Sequence[Path], choice: Choice) -> tuple[list[Case], list[Case]]:
    """The cases, and those without a mask whose patients have one in another examination."""
    found = find_series(paths)
    masks = [series for series in found if series.is_mask]
    scans = [series for series in found if series.modality and not series.is_mask]
    if len(choice.hints) == 1 and not choice.candidates(scans, 0):
        choice = Choice()  # the model rejects the other modality
    drawn, base = _drawn_on(scans, masks), common_folder(paths)
    visits, beside = _by_visit(scans), _by_visit(masks)
    cases, unfit = [], []
    for key, visit in visits.items():
        firsts = choice.candidates(visit, 0)
        if firsts:
            cases += _visit_cases(firsts, visit, beside.get(key, []), drawn, choice, base)
        else:
            fault = doubt(visit, choice.words[0])
            unfit.append(Case("", (visit[0],), patient=visit[0].patient, fault=fault))
    left = len(set(scans) - {scan for case in cases for scan in case.images})
    if left and cases and not all(case.fault for case in cases):
        log.info("%d of %d DICOM series are not used; --series chooses.", left, len(scans))
    served = {case.patient for case in cases} - {""}
    cases += [case for case in unfit if case.patient not in served]
    placed = {mask for key in visits for mask in beside.get(key, [])}.union(*drawn.values())
    cases += [Case("", mask=mask, patient=mask.patient) for mask in masks if mask not in placed]
    cases += [Case("", (broken,), broken) for broken in found if not broken.modality]
    landmarks = [[s for s in visit if s in drawn] or visit[:1] for visit in visits.values()]
    cases = name_cases(cases, base, landmarks)
    labelled = {case.patient for case in cases if case.mask} - {""}
    spare = [case for case in cases if not case.mask and case.patient in labelled]
    return [case for case in cases if case.mask or case.patient not in labelled], spare


def _by_visit(found: Sequence[Series]) -> dict[tuple[str, str | Path], list[Series]]:
    visits = defaultdict(list)
    for series in found:
        visits[series.visit].append(series)
    return dict(visits)


def _nearest(copies: Sequence[Series], other: Series) -> Series:
    """Of copies of a series, the one that was exported with another."""

    def nearness(copy: Series) -> tuple[bool, int]:
        return copy.patient == other.patient, len(common_folder([copy.path, other.path]).parts)

    return max(copies, key=nearness)


def _drawn_on(scans: Sequence[Series], masks: Sequence[Series]) -> Drawn:
    by_uid, drawn = defaultdict(list), defaultdict(list)
    for scan in scans:
        by_uid[scan.uid].append(scan)
    for mask in masks:
        referred = [scan for uid in sorted(mask.refers) for scan in by_uid[uid]]
        for frame in dict.fromkeys(scan.frame for scan in referred):
            drawn[_nearest([scan for scan in referred if scan.frame == frame], mask)].append(mask)
    return dict(drawn)


def _visit_cases(
    firsts: Sequence[Series],
    visit: Sequence[Series],
    masks: Sequence[Series],
    drawn: Drawn,
    choice: Choice,
    base: Path,
) -> list[Case]:
    """The cases among series that share a patient and a frame of reference."""
    referred = [scan for scan in firsts if scan in drawn]
    # Series that each have an entry of their own in the folder are like a folder of scans.
    entries = {parts_below(base, scan)[:1] for scan in firsts} - {()}
    unclear = len(firsts) > 1 and not referred and bool(masks or len(entries) < len(firsts))
    cases = []
    for first in firsts[:1] if unclear else referred or firsts:
        images, fault = [first], doubt(firsts, None) if unclear else None
        for channel, word in enumerate(choice.words[1:], 1):
            others = [scan for scan in choice.candidates(visit, channel) if scan not in images]
            if len({scan.uid or scan.path for scan in others}) == 1:
                images.append(_nearest(others, first))
            else:
                fault = fault or doubt(others or visit, None if others else word)
        own = [mask for scan in images for mask in drawn.get(scan, [])] or masks
        mask = joined(own) if own else None
        cases.append(Case("", tuple(images), mask, first.patient, fault=fault))
    return cases
