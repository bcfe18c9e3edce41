"""Checking a whole dataset: every fault at once, and what its sound cases have in common."""

import statistics
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import cast, get_args

import numpy as np

from ibunet.datasets import doubts
from ibunet.datasets.cases import (
    CaseList,
    Dataset,
    case_names,
    each_case,
    name_clashes,
    redact_error,
    select,
)
from ibunet.datasets.compatibility import require_channel_count
from ibunet.datasets.consistency import find_inconsistencies
from ibunet.datasets.exports import Choice
from ibunet.datasets.folds import link_copies
from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.layouts import open_dataset
from ibunet.datasets.modality import Channel, Intensities, Modality, named_modality, told_modalities
from ibunet.datasets.sides import one_sided
from ibunet.datasets.structures import choose_structures, choosing
from ibunet.datasets.summary import CaseSummary, summarise
from ibunet.datasets.tables import write_table
from ibunet.errors import IbunetError, listed, naming, raise_faults, warn
from ibunet.progress import OnProgress, quiet
from ibunet.storage import PathLike
from ibunet.volumes.file_header import make_orientation_error
from ibunet.volumes.geometry import axis_code
from ibunet.volumes.reference_frame import ReferenceFrame
from ibunet.volumes.selection import Structures
from ibunet.volumes.series import Series, Source


@dataclass(frozen=True)
class Survey:
    """A checked dataset. `faults` stop training; `warnings` do not."""

    source: Dataset
    modality: str | None
    cases: tuple[CaseSummary, ...]
    channels: tuple[Channel, ...]
    labels: LabelScheme
    frame: ReferenceFrame
    one_sided: tuple[str, ...]
    faults: tuple[IbunetError, ...]
    warnings: tuple[str, ...]

    def subset(self, names: Collection[str]) -> "Survey":
        """What checking only these cases would give. Nothing of the others remains in it."""
        kept = [summary for summary in self.cases if summary.case.name in names]
        return _assemble(self.source, kept, self.modality, [], allow_mismatch=True)

    @property
    def colours(self) -> dict[str, tuple[int, ...]]:
        """Of each label, as the first mask that gives one has it."""
        segments = (segment for summary in self.cases[::-1] for segment in summary.segments)
        return {segment.name: segment.shown_colour(0) for segment in segments if segment.colour}

    @property
    def usual_axes(self) -> str:
        """The commonest way in which the scans are stored, such as "LPS"."""
        return statistics.mode(axis_code(summary.affine) for summary in self.cases)

    def write_key(self, path: PathLike) -> None:
        """Write a CSV file of each case's files, which undoes the pseudonyms of DICOM cases."""

        def place(source: Source | None) -> str:
            return str(source.path if isinstance(source, Series) else source or "")

        cases = select(self.source.cases, None)
        rows = [[c.name, place(c.images[0] if c.images else None), place(c.mask)] for c in cases]
        write_table(Path(path), [["case", "scan", "mask"], *rows])

    def require_sound(self) -> None:
        """Raise the faults, or else issue the warnings."""
        raise_faults(self.faults)
        for message in self.warnings:
            warn(message)


def check(
    dataset: PathLike,
    *,
    cases: CaseList = None,
    structures: Structures = None,
    series: str | None = None,
    modality: str | None = None,
    orientation: str | None = None,
    allow_mismatch: bool = False,
    progress: OnProgress = quiet,
) -> Survey:
    """Read every case and report all that is wrong with it.

    Args:
        dataset: A dataset folder, or a CSV table of cases.
        cases: A file of case names, or the names. No other case is read.
        structures: The labels among the masks' named structures, each as "NAME" or
            "NAME=ALIAS,ALIAS". The default is all.
        series: For each channel, joined by commas, the modality, number or description of its
            DICOM series. The default is the series that the structures were drawn on.
        modality: "CT", "MR" or "PET" for each channel, joined by commas, where the channels'
            names and intensities would mislead.
        orientation: For files whose header is ambiguous: "qform" or "sform" where the two
            disagree, or the axis code of files that state no orientation, such as "LPS".
        allow_mismatch: Whether to accept cases that contradict the others in their modality,
            units, label values or sides.
    """
    names = case_names(cases)
    choice = Choice.of(series)
    found = open_dataset(Path(dataset), names, choice, orientation=orientation)
    chosen = select(found.cases, names)
    if not any(case.mask for case in chosen):
        raise_faults([case.fault for case in chosen if case.fault])
        raise IbunetError(
            "No case has a mask.",
            "Put the scans in images/ and masks of the same names in masks/, or export each "
            "series with its RTSTRUCT or SEG.",
            file=Path(dataset),
        )
    chosen = choosing(chosen, choose_structures(chosen, structures, found.labels))
    if structures:
        found = replace(found, labels=None)
    if series and not found.channel_names and all(case.series for case in chosen):
        found = replace(found, channel_names=tuple(map(str, choice.words)))
    read, faults = each_case(lambda c: summarise(c, found.labels), chosen, "Checking", progress)
    link_copies(read)
    faults = [*found.faults, *name_clashes(chosen), *faults]
    return _assemble(found, read, modality, faults, allow_mismatch=allow_mismatch)


def _assemble(
    found: Dataset,
    read: Sequence[CaseSummary],
    modality: str | None,
    faults: list[IbunetError],
    *,
    allow_mismatch: bool,
) -> Survey:
    usual = Counter(len(summary.profile.channels) for summary in read).most_common(1)
    names = found.channel_names or ("",) * (usual[0][0] if usual else 0)
    sound = []
    for summary in read:
        try:
            with naming(case=summary.case.name, file=summary.case.images[0]):
                expected = [name or str(index) for index, name in enumerate(names)]
                require_channel_count(len(summary.profile.channels), expected)
            sound.append(summary)
        except IbunetError as error:
            faults.append(error)
    values = {value for summary in sound for value in summary.counts}
    labels = LabelScheme.of_masks((s.segments for s in sound), values, found.labels)
    if sound and not values & set(labels.values):
        faults.append(IbunetError("Every mask is empty.", "Label at least one structure."))
    channels = _channels(sound, names) if sound else ()
    if modality and channels:
        told = zip(channels, told_modalities(modality, len(channels)), strict=True)
        channels = tuple(replace(c, modality=word, source="--modality") for c, word in told)
    frame = ReferenceFrame.fit([s.axis_vectors for s in sound]) if sound else ReferenceFrame()
    sided = one_sided(labels, [summary.moments for summary in sound], frame.get_direction("R"))
    unoriented = [summary.case for summary in sound if sided and not summary.has_orientation]
    for case in unoriented:
        faults.append(make_orientation_error(f"label {listed(sided)} has a side"))
        faults[-1].case, faults[-1].file = case.name, case.images[0]
    is_named = bool(found.labels or labels.named)
    mismatches = list(
        find_inconsistencies(sound, channels, labels, is_named=is_named) if sound else ()
    )
    cases = {summary.case.name: summary.case for summary in read}
    for fault in faults + mismatches:
        if fault.case in cases:
            redact_error(fault, [cases[fault.case]])
    return Survey(
        source=found,
        modality=modality,
        cases=tuple(sound),
        channels=channels,
        labels=labels,
        frame=frame,
        one_sided=sided,
        faults=(*faults, *([] if allow_mismatch else mismatches)),
        warnings=(
            *(
                f"Case {e.case}: {e.found}" if e.case else e.found
                for e in mismatches
                if allow_mismatch
            ),
            *doubts.about_scans(found, sound),
            *doubts.about_labels(found, sound, labels),
        ),
    )


def _channels(cases: Sequence[CaseSummary], names: Sequence[str]) -> tuple[Channel, ...]:
    channels = []
    for index, name in enumerate(names):
        profiles = [summary.profile.channels[index] for summary in cases]
        each = [profile.intensities for profile in profiles]
        low, median, high = np.median([(i.low, i.median, i.high) for i in each], axis=0).tolist()
        modality, source = statistics.mode(p.modality for p in profiles), "its intensities"
        if (tag := statistics.mode(profile.tag for profile in profiles)) in get_args(Modality):
            modality, source = cast(Modality, tag), "DICOM"
        elif named := named_modality(name):
            modality, source = named, "its name"
        typical = Intensities(low=low, median=median, high=high)
        channels.append(Channel(name or str(index), modality, source, typical))
    return tuple(channels)
