"""A DICOM series as a source of voxels, and keeping its patient out of messages. No pydicom."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

from ibunet.errors import IbunetError
from ibunet.volumes.identifiers import is_neutral_name, split_words

MASK_MODALITIES = ("RTSTRUCT", "SEG")
_LONG_SECRET = 5  # shorter ones occur in other words by chance


@dataclass(frozen=True, eq=False)
class Series:
    """The slices of a scan, or the RTSTRUCT and SEG files of one. It prints without its patient.

    Attributes:
        modality: CT, MR, PET, RTSTRUCT, SEG, or another of DICOM's.
        frame: The frame of reference. Positions are comparable only within one.
        patient: A digest of the patient's ID; empty without one.
        refers: The UIDs of the series on which its structures were drawn.
        minor: Whether it is a screenshot or uncorrected PET, which other scans go before.
        damaged: Files that cannot be read and may be its slices.
        headers: Of its files, if they were just parsed. Reading it takes them out.
        secrets: What identifies the patient, as `compact` spells it.
        patient_keys: Digests that it shares with every series of its patient.
        public_id: The patient ID, if the tags say that the identity is removed.
        root: The path that the user gave. Directories below it print only if they are neutral.
        allow_missing_slices: Whether to read it although its tags state more slices.
    """

    files: tuple[Path, ...]
    modality: str = ""
    uid: str = ""
    frame: str = ""
    patient: str = ""
    number: str = ""
    description: str = ""
    slices: int = 0
    refers: frozenset[str] = frozenset()
    minor: bool = False
    damaged: tuple[Path, ...] = ()
    headers: dict[Path, Any] = field(default_factory=dict, repr=False)
    secrets: frozenset[str] = field(default=frozenset(), repr=False)
    patient_keys: frozenset[str] = field(default=frozenset(), repr=False)
    public_id: str = ""
    root: Path | None = field(default=None, repr=False)
    allow_missing_slices: bool = False

    @property
    def is_mask(self) -> bool:
        """Whether it holds structures."""
        return self.modality in MASK_MODALITIES

    @property
    def path(self) -> Path:
        """Its file if it has one, else their folder."""
        return self.files[0] if len(self.files) == 1 else self.files[0].parent

    @property
    def visit(self) -> tuple[str, str | Path]:
        """What it shares with the series that could be further channels."""
        return self.patient, self.frame or self.files[0].parent

    def at(self, file: Path) -> Self:
        """One of its files, to name in a message."""
        return replace(self, files=(file,))

    def aligned_with(self, other: "Series") -> bool:
        """Whether nothing says that the two count their millimetres from different places."""
        return self.frame == other.frame or not (self.frame and other.frame)

    def answers_to(self, word: str) -> bool:
        """Whether a word is its modality or its number, or is in its description."""
        word = word.strip()
        if (modality := word.upper().replace("PT", "PET")) in ("CT", "MR", "PET"):
            return modality == self.modality
        if word.isdecimal():
            return word == self.number
        return compact(word) in compact(self.description)

    def reveals(self, text: str) -> bool:
        """Whether a text, such as a folder's name, tells who the patient is."""
        words, whole = split_words(text), compact(text)
        runs = {"".join(words[at : at + n]) for at in range(len(words)) for n in (1, 2, 3)}
        return any(s in (whole if len(s) >= _LONG_SECRET else runs) for s in self.secrets)

    def is_safe_name(self, name: str) -> bool:
        """Return whether a directory or case name can be published without a pseudonym."""
        remainder = name.replace(self.public_id, " ") if self.public_id else name
        return is_neutral_name(remainder) and not self.reveals(name)

    def shown(self, text: str) -> str:
        """The text, unless it reveals the patient."""
        return "***" if self.reveals(text) else text

    def describe(self) -> str:
        """What a user needs to choose it."""
        number = f" {self.number}" if self.number else ""
        title = f" {self.shown(self.description)!r}" if self.description else ""
        file = self.at(self.files[0])
        return f"{self.modality} series{number}{title} ({self.slices} slices, such as {file})"

    def __fspath__(self) -> str:
        return str(self.files[0])

    def __str__(self) -> str:
        parts = list(map(self.shown, self.path.parts))
        if self.root and self.path.is_relative_to(self.root):
            directory_count = len(parts) - self.path.is_file()
            for index in range(len(self.root.parts), directory_count):
                parts[index] = parts[index] if self.is_safe_name(parts[index]) else "***"
        return str(Path(*parts))


Source = Path | Series


def joined(parts: Sequence[Series]) -> Series:
    """The slices of a scan, or several files of its structures, as one source."""
    return replace(
        parts[0],
        files=tuple(file for part in parts for file in part.files),
        slices=sum(part.slices for part in parts),
        minor=all(part.minor for part in parts),
        refers=frozenset[str]().union(*(part.refers for part in parts)),
    )


def matching(scans: Sequence[Series], word: str | None) -> list[Series]:
    """The series that a user's word means. A whole description goes before a part of one."""
    found = [scan for scan in scans if word is None or scan.answers_to(word)]
    return [scan for scan in found if word and compact(scan.description) == compact(word)] or found


def chosen(scans: Sequence[Series], word: str | None) -> Series:
    """The one series that is meant. Several are listed, and never mixed."""
    found = matching(scans, word)
    if len(found) != 1:
        raise doubt(found or scans, None if found else word)
    return found[0]


def doubt(scans: Sequence[Series], lacking: str | None) -> IbunetError:
    """The refusal of several series, or of those among which one is `lacking`."""
    return IbunetError(
        (f"A series {lacking!r} is not among these" if lacking else "There are several series")
        + f": {'; '.join(scan.describe() for scan in scans[:20])}.",
        "Choose with --series, by modality, number or description, or give one file of it.",
        file=scans[0].at(scans[0].files[0].parent),
    )


def compact(text: str) -> str:
    """Letters and digits alone, without case and accents."""
    return "".join(split_words(text))
