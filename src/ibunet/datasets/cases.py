"""Cases, datasets, and choosing cases by name."""

import difflib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.tables import read_case_list
from ibunet.errors import IbunetError, listed, naming
from ibunet.progress import OnProgress, Progress
from ibunet.storage import PathLike
from ibunet.volumes.files import located, names_structures, read_grid, stem
from ibunet.volumes.identifiers import is_neutral_name
from ibunet.volumes.reading import read_mask, read_scan
from ibunet.volumes.selection import Selection
from ibunet.volumes.series import Series, Source, compact
from ibunet.volumes.volume import Array, Volume

CaseList = PathLike | Iterable[str] | None  # a file of names, the names, or every case
Result = TypeVar("Result")
_READERS = min(4, os.cpu_count() or 1)  # each holds a whole scan in memory


@dataclass(frozen=True)
class Case:
    """The files of one scan. Either side may be missing; each command asks for what it needs.

    Attributes:
        patient_keys: Digests of the identifiers of its patient.
        alias: The name that its files or its table give it, if `name` is a pseudonym.
        sort_key: What orders the cases and names a study's runs, if that is not `name`. A change
            of pseudonyms must not change either, and it is never stored unhashed.
        orientation: Resolves ambiguous file headers; see `parse_orientation`.
        selection: Which structures of its mask are the labels.
        fault: Why its scan cannot be read, if that is known from listing it.
    """

    name: str
    images: tuple[Source, ...] = ()
    mask: Source | None = None
    patient: str = ""
    site: str = ""
    alias: str = field(default="", repr=False)
    selection: Selection | None = field(default=None, repr=False)
    fault: IbunetError | None = None
    patient_keys: frozenset[str] = field(default=frozenset(), repr=False)
    sort_key: str = field(default="", repr=False)
    orientation: str | None = None

    @property
    def stable_name(self) -> str:
        """The `sort_key`, or else the name."""
        return self.sort_key or self.name

    @property
    def given_name(self) -> str:
        """As the user knows it."""
        return self.alias or self.name

    @property
    def file_stem(self) -> str:
        """Of its predictions. Both names, so that listing them undoes a table's pseudonyms."""
        return f"{self.alias}.{self.name}" if self.alias else self.name

    @property
    def series(self) -> list[Series]:
        """Those of its sources that are DICOM."""
        sources = (*self.files, self.fault and self.fault.file)
        return [source for source in sources if isinstance(source, Series)]

    @property
    def files(self) -> tuple[Source, ...]:
        """The images and the mask."""
        return (*self.images, self.mask) if self.mask else self.images

    def redact(self, text: str) -> str:
        """Return a path or a message with the words of the case's `alias` replaced by ***."""
        words = [word for word in re.findall(r"[^\W_]+", self.alias) if not is_neutral_name(word)]
        pattern = "|".join(map(re.escape, [self.alias, *words]))
        return re.sub(rf"(?i)(?<![^\W_])({pattern})(?![^\W_])", "***", text) if self.alias else text

    def scan(self, *, stack_channels: bool = False) -> Volume:
        """Its channels. `stack_channels` is as for `read_scan`."""
        if self.fault:
            raise self.fault
        return read_scan(self.images, self.orientation, stack_channels=stack_channels)

    def read(self) -> tuple[Volume, Array]:
        """The scan, and its mask's voxels in the scan's storage order."""
        scan, mask = self.volumes()
        return scan, mask.voxels

    def reference(self) -> Volume:
        """Its mask, for which the scan is read only if it has no grid of its own."""
        assert self.mask is not None
        grid = self.grid() if names_structures(self.mask) else None
        return read_mask(self.mask, grid, self.selection, self.orientation)

    def grid(self) -> Volume | None:
        """That of its first channel, if it has one."""
        if self.fault:
            raise self.fault
        return (
            read_grid(located(self.images[0], mask=False), self.orientation)
            if self.images
            else None
        )

    def volumes(self) -> tuple[Volume, Volume]:
        """The scan, and its mask on the scan's grid."""
        fix = "or leave the case out with --cases."
        if not self.images:
            raise IbunetError("This mask has no scan.", f"Add one, {fix}", file=self.mask)
        if self.mask is None:
            lacking = IbunetError("This scan has no mask.", f"Add one, {fix}", file=self.images[0])
            raise self.fault or lacking
        scan = self.scan()
        return scan, read_mask(self.mask, scan, self.selection, self.orientation)


def redact_error(error: IbunetError, cases: Sequence[Case]) -> None:
    """Remove the identifiers of the cases' patients from an error's text and file."""
    for case in cases:
        if case.alias:
            error.found = error.found.replace(case.alias, "***")
        for series in case.series:
            if isinstance(error.file, Path) and series.reveals(str(error.file)):
                error.file = series.at(error.file)
        if case.alias and isinstance(error.file, Path):
            error.file = Path(case.redact(str(error.file)))
        elif case.alias and isinstance(error.file, Series):
            error.file = replace(error.file, secrets=error.file.secrets | {compact(case.alias)})


@contextmanager
def hiding(cases: Sequence[Case]) -> Iterator[None]:
    """Apply `redact_error` to any `IbunetError` of the block."""
    try:
        yield
    except IbunetError as error:
        redact_error(error, cases)
        raise


@dataclass(frozen=True)
class Dataset:
    """What a layout says, before any volume is read.

    Attributes:
        cases: The labelled part.
        held_out: Scans that the layout sets aside without labels, such as `imagesTs`.
        channel_names: Empty unless the layout names them.
        labels: None unless the layout declares them.
        announced: The number of cases that the layout claims, if it does.
        faults: Entries of the layout that could not become cases.
        splits: nnU-Net's `splits_final.json` for it, if there is one.
    """

    layout: str
    cases: tuple[Case, ...]
    held_out: tuple[Case, ...] = ()
    channel_names: tuple[str, ...] = ()
    labels: LabelScheme | None = None
    announced: int | None = None
    faults: tuple[IbunetError, ...] = ()
    splits: Path | None = None


def case_names(cases: CaseList) -> list[str] | None:
    """The names that a case list gives, without file endings."""
    if cases is None:
        return None
    path = None
    if isinstance(cases, str | os.PathLike):
        path = Path(cases)
        cases = read_case_list(path)
    names = [stem(name) for name in cases]
    if not names:
        raise IbunetError("The case list is empty.", "Give one case name per line.", file=path)
    return names


def select(cases: Iterable[Case], names: Sequence[str] | None) -> list[Case]:
    """The named cases, or all, sorted by `stable_name`. Unknown names are refused."""
    ordered = sorted(cases, key=lambda case: case.stable_name)
    if names is not None:
        known, wanted = {case.name for case in ordered}, set(names)
        if unknown := sorted(wanted - known - {case.alias for case in ordered}):
            close = difflib.get_close_matches(unknown[0], known, 1, 0.4)
            raise IbunetError(
                f"The case list names {listed(map(repr, unknown))}, which the data does not have.",
                f"Did you mean {close[0]!r}?"
                if close
                else f"Its cases are {listed(sorted(known))}.",
            )
        ordered = [case for case in ordered if wanted & {case.name, case.given_name}]
    return ordered


def name_clashes(cases: Iterable[Case]) -> list[IbunetError]:
    """A refusal for each name that several cases share, as Windows and macOS compare names."""
    sharing = defaultdict(list)
    for case in cases:
        sharing[case.given_name.casefold()].append(case)
    return [
        IbunetError(
            "Several scans or masks have this name: "
            f"{listed(dict.fromkeys(str(file) for case in twins for file in case.files))}.",
            "Rename or remove all but one, or name them in a table's case column.",
            case=twins[0].name,
        )
        for twins in sharing.values()
        if len(twins) > 1
    ]


def each_case(
    work: Callable[[Case], Result], cases: Sequence[Case], task: str, progress: OnProgress
) -> tuple[list[Result], list[IbunetError]]:
    """Run `work` on a few cases at a time; return the results and the refusals, both in order."""

    def attempt(case: Case) -> Result | IbunetError:
        try:
            with naming(case=case.name), hiding([case]):
                return work(case)
        except IbunetError as fault:
            return fault

    results, faults = [], []
    with ThreadPoolExecutor(_READERS) as pool:
        for done, outcome in enumerate(pool.map(attempt, cases), 1):
            if isinstance(outcome, IbunetError):
                faults.append(outcome)
            else:
                results.append(outcome)
            progress(Progress(task, done, len(cases)))
    return results, faults
