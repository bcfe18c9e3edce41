"""Recognising how a dataset is laid out. Files are read in place."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from ibunet.datasets import descriptor
from ibunet.datasets.case_table import TABLE, read_case_table
from ibunet.datasets.cases import Case, Dataset
from ibunet.datasets.exports import Choice, read_export
from ibunet.datasets.mixed import completed, dicom_case, is_series, with_series
from ibunet.datasets.naming import private
from ibunet.datasets.pairing import PSEUDONYM, is_mask_file, pair
from ibunet.datasets.patients import add_patient_keys
from ibunet.datasets.splits import find_splits
from ibunet.errors import IbunetError, listed, raise_faults
from ibunet.volumes.file_header import parse_orientation
from ibunet.volumes.files import ending, get_header_path, may_be_dicom, volume_files
from ibunet.volumes.folders import walk

ONE_FILE, ONE_FOLDER, EXPORT = "one file", "one folder", "DICOM export"
IMAGE_DIRECTORIES = ("images", "imagestr", "image", "imgs", "img", "scans")
MASK_DIRECTORIES = ("masks", "labelstr", "labels", "mask", "label", "segmentations", "segs", "gt")


def open_dataset(
    path: Path,
    known: Collection[str] | None = None,
    choice: Choice | None = None,
    *,
    orientation: str | None = None,
    allow_empty: bool = False,
) -> Dataset:
    """List the cases of a dataset folder or table, or of a single volume.

    `known` case names settle whether `X_0000` is a case or a channel.
    """
    known, choice = set(known or ()), choice or Choice()
    parse_orientation(orientation)
    everyone = not known or any(name.startswith(PSEUDONYM) for name in known)

    def resolve_series(case: Case) -> Case:
        return with_series(case, choice) if everyone or case.name in known else case

    path = get_header_path(path)
    if not path.exists():
        raise IbunetError("There is no such file or folder.", "Check the path.", file=path)
    if path.name == descriptor.NAME:
        path = path.parent
    if path.is_file() and ending(path.name):
        dataset = Dataset(ONE_FILE, pair([path], [], known))
    elif path.is_file() and may_be_dicom(path):
        dataset = Dataset(ONE_FILE, (dicom_case(path),))
    elif path.is_file():
        dataset = read_case_table(path, resolve_series)
    elif (path / descriptor.NAME).is_file():
        dataset = descriptor.read_described(path, known)
        if not dataset.cases:
            found = _read_folder(path, known, choice)
            # nnU-Net also copies the descriptor to its predictions, which lie in one folder.
            layout = found.layout if found.layout in (ONE_FOLDER, EXPORT) else dataset.layout
            held_out = dataset.held_out + found.held_out
            dataset = replace(dataset, layout=layout, cases=found.cases, held_out=held_out)
    else:
        dataset = _read_folder(path, known, choice)
    if not (dataset.cases or dataset.held_out or (allow_empty and path.is_dir())):
        raise_faults(dataset.faults)
        raise IbunetError(
            "No scans were found here.",
            "Give a folder with dataset.json, one with images/ and masks/, a folder of DICOM, "
            "NIfTI, NRRD or MetaImage files, or a CSV table of cases.",
            file=path,
        )
    if dataset.layout != TABLE:
        dataset = replace(dataset, cases=tuple(private(resolve_series(c)) for c in dataset.cases))
    cases, held_out = (
        add_patient_keys([replace(case, orientation=orientation) for case in part])
        for part in (dataset.cases, dataset.held_out)
    )
    return replace(
        dataset, cases=cases, held_out=held_out, splits=find_splits(path, path.resolve())
    )


def is_export(path: Path) -> bool:
    """Whether a folder has DICOM, and no other volumes where the other layouts have theirs."""
    if not path.is_dir() or volume_files(path):
        return False
    return (
        not _subfolder(path, IMAGE_DIRECTORIES)
        and not _subfolder(path, MASK_DIRECTORIES)
        and any(map(may_be_dicom, walk(path)))
    )


def _read_folder(root: Path, known: Collection[str], choice: Choice) -> Dataset:
    if is_export(root):
        labelled, spare = read_export([root], choice)
        return Dataset(EXPORT, tuple(labelled), tuple(spare))
    images, masks = _subfolder(root, IMAGE_DIRECTORIES), _subfolder(root, MASK_DIRECTORIES)
    files = volume_files(root)
    if images or masks:
        layout = "image and mask folders"
        cases = pair(volume_files(images or root), volume_files(masks) if masks else [], known)
        names = (*IMAGE_DIRECTORIES, *MASK_DIRECTORIES)
        dicom = [[path] for path in sorted(root.iterdir()) if path.name.lower() in names]
    else:
        layout, scans = ONE_FOLDER, [file for file in files if not is_mask_file(file)]
        cases = pair(scans, filter(is_mask_file, files), known)
        dicom = [[path for path in sorted(root.glob("[!.]*")) if is_series(path)]]
    others = [case for paths in dicom for part in read_export(paths, choice) for case in part]
    return Dataset(layout, completed([*cases, *others]) if others else cases)


def _subfolder(root: Path, names: tuple[str, ...]) -> Path | None:
    found = sorted(p for p in root.iterdir() if p.name.lower() in names and volume_files(p))
    if len(found) > 1:
        raise IbunetError(
            f"It is unclear which of {listed(p.name for p in found)} to use.",
            "Rename all but one, or list the files in a CSV table.",
            file=root,
        )
    return found[0] if found else None
