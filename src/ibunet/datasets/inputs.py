"""The scans that a user gives to a model: files, folders and datasets."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from ibunet.datasets import descriptor
from ibunet.datasets.cases import Case, Dataset
from ibunet.datasets.channel_names import find_name_mismatch
from ibunet.datasets.compatibility import make_mismatch_error
from ibunet.datasets.exports import Choice, read_export
from ibunet.datasets.layouts import (
    EXPORT,
    IMAGE_DIRECTORIES,
    MASK_DIRECTORIES,
    ONE_FOLDER,
    is_export,
    open_dataset,
)
from ibunet.datasets.mixed import is_series
from ibunet.datasets.naming import private, pseudonymize_file_case
from ibunet.datasets.pairing import is_mask_file, scans
from ibunet.datasets.patients import add_patient_keys
from ibunet.errors import listed, naming, raise_faults, warn
from ibunet.volumes.file_header import parse_orientation
from ibunet.volumes.files import ending, get_header_path, may_be_dicom
from ibunet.volumes.folders import PREDICTIONS, walk
from ibunet.volumes.identifiers import is_neutral_name

# Such a file becomes a case, which fails by name when it is read.
_UNREADABLE_EXTENSIONS = (
    *(".mgz", ".mgh", ".mnc", ".mnc.gz", ".gipl", ".gipl.gz", ".par", ".brik", ".brik.gz", ".vtk"),
    *(
        ".vti",
        ".v",
        ".mif",
        ".nii.bz2",
        ".nii.zst",
        ".nii.zip",
        ".nrrd.gz",
        ".mha.gz",
        ".tif",
        ".tiff",
    ),
)
_SCAN_DIRECTORIES = (*IMAGE_DIRECTORIES, "imagests")


class Input(Protocol):
    """A channel that a model takes."""

    @property
    def name(self) -> str: ...
    @property
    def modality(self) -> str: ...


def find_scans(
    paths: Sequence[Path],
    names: Sequence[str] | None,
    channels: Sequence[Input],
    series: str | None = None,
    *,
    orientation: str | None = None,
    allow_mismatch: bool = False,
    output_directory: Path | None = None,
) -> list[Case]:
    """Return the cases of scans, directories and datasets. No volume below them goes unmentioned.

    Args:
        paths: The inputs.
        names: The names of the requested cases, if only some are.
        channels: The model's channels, which a dataset must not name otherwise.
        output_directory: Is not searched, even if it lies within an input.
    """
    parse_orientation(orientation)
    paths = list(dict.fromkeys(map(get_header_path, paths)))
    needed = [channel.name for channel in channels]
    # Only their names tell channels of one modality apart.
    kinds = [channel.modality for channel in channels]
    words = [c.modality if kinds.count(c.modality) == 1 else c.name for c in channels]
    choice = Choice.of(series) if series else Choice(tuple(words), tuple(needed))
    files = [path for path in paths if ending(path.name) and not path.is_dir()]
    cases = scans(files, set(names or ()))
    # Read as one, so that a/CT and b/CT are named apart, and a/CT and a/PET can be one case.
    exports = [path for path in paths if is_export(path) and not (path / descriptor.NAME).exists()]
    exports = exports if len(exports) > 1 else []
    cases += [case for part in read_export(exports, choice) for case in part]
    for path in exports:
        cases += _find_nested_scans(path, Dataset(EXPORT, tuple(cases)), names, output_directory)
    handled = {*files, *exports}
    for path in paths:
        if path in handled:
            continue
        dataset = open_dataset(path, names, choice, allow_empty=True)
        raise_faults(dataset.faults)
        if not allow_mismatch and (mismatch := find_name_mismatch(dataset.channel_names, needed)):
            with naming(file=path):
                raise make_mismatch_error([mismatch])
        cases += [*dataset.cases, *dataset.held_out]
        if path.is_file():  # several slices of one series may be given, as by *.dcm
            handled.update(file for case in dataset.cases for s in case.series for file in s.files)
        else:
            cases += _find_nested_scans(path, dataset, names, output_directory)
            cases += _find_nested_series(path, dataset, choice, output_directory)
    masks = [case.name for case in cases if not case.images and isinstance(case.mask, Path)]
    if masks and names is None and len(masks) < len(cases):
        warn(f"{listed(masks)} are skipped: by their file names, they are masks without a scan.")
    return list(add_patient_keys([replace(case, orientation=orientation) for case in cases]))


def _find_nested_scans(
    root: Path, dataset: Dataset, names: Sequence[str] | None, output_directory: Path | None
) -> Iterator[Case]:
    """Yield the scans below `root` that `dataset` does not list, named after their paths."""
    listed_files = {Path(file) for case in dataset.cases + dataset.held_out for file in case.files}
    by_directory = defaultdict(list)
    for file in walk(root):
        is_volume = ending(file.name) or file.name.lower().endswith(_UNREADABLE_EXTENSIONS)
        if is_volume and file not in listed_files and not is_mask_file(file):
            by_directory[file.parent].append(file)
    unused = []
    for directory, files in by_directory.items():
        parts = directory.relative_to(root).parts
        lowered = [part.lower() for part in parts]
        if _is_output(directory, root, output_directory) or {*MASK_DIRECTORIES, "labelsts"} & set(
            lowered
        ):
            continue
        if dataset.layout not in (ONE_FOLDER, EXPORT) and set(lowered[:1]).isdisjoint(
            _SCAN_DIRECTORIES
        ):
            unused.append(directory)  # a dataset's layout says which directories hold its scans
            continue
        prefix = [part for part in parts if part.lower() not in _SCAN_DIRECTORIES]
        for case in scans(files, set(names or ())):
            case = replace(case, name="_".join([*prefix, case.name]))
            yield case if all(map(is_neutral_name, prefix)) else pseudonymize_file_case(case)
    if unused and names is None:
        warn(f"The volumes in {listed(unused)} are not part of the dataset, and are skipped.")


def _find_nested_series(
    root: Path, dataset: Dataset, choice: Choice, output_directory: Path | None
) -> Iterator[Case]:
    """Yield the DICOM series that lie too deep for a directory of other files to list them."""
    if dataset.layout != ONE_FOLDER:
        return
    for directory in filter(Path.is_dir, sorted(root.glob("[!.]*"))):
        is_listed = is_series(directory) or _is_output(directory, root, output_directory)
        if not is_listed and any(map(may_be_dicom, walk(directory))):
            for case in (case for part in read_export([directory], choice) for case in part):
                name = "_".join(dict.fromkeys([directory.name, case.given_name]))
                yield private(replace(case, name=name, alias="", sort_key=""))


def _is_output(directory: Path, root: Path, output_directory: Path | None) -> bool:
    """Return whether a directory below `root` holds predictions."""
    ancestors = [directory, *directory.parents][: len(directory.relative_to(root).parts)]
    return any(
        (each / PREDICTIONS).exists()
        or (output_directory and each.resolve() == output_directory.resolve())
        for each in ancestors
    )
