"""Which files are volumes, and the one door through which each format is read and written."""

import os
import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from importlib import import_module
from pathlib import Path
from types import ModuleType

from ibunet.errors import IbunetError, naming
from ibunet.extras import require_extra
from ibunet.storage import atomic
from ibunet.volumes.contents import with_segments
from ibunet.volumes.folders import is_dicom, walk
from ibunet.volumes.series import Series, Source
from ibunet.volumes.structures import Drawing
from ibunet.volumes.text_header import read_text_header
from ibunet.volumes.volume import Volume

# Each ending that is read, with the ending of the single compressed file that is written for it.
_WRITTEN_AS = {
    ".nii.gz": ".nii.gz",
    ".nii": ".nii.gz",
    ".hdr": ".nii.gz",
    ".nrrd": ".nrrd",
    ".nhdr": ".nrrd",
    ".mha": ".mha",
    ".mhd": ".mha",
}
_NIFTI_ENDINGS = (".nii.gz", ".nii", ".hdr")
_NAMING_WRITERS = {
    ".seg.nrrd": "slicer",
    ".seg.dcm": "dicom.seg",
    ".rtstruct.dcm": "dicom.rtstruct",
}


def ending(name: str) -> str:
    """The NIfTI, NRRD or MetaImage ending of a file name, in lower case; empty if it has none."""
    return next((end for end in _WRITTEN_AS if name.lower().endswith(end)), "")


def stem(name: str) -> str:
    """A name without its volume ending, with accents and spaces as they are typed."""
    cut = len(ending(name)) or len(".dcm") * name.lower().endswith(".dcm")
    return unicodedata.normalize("NFC", name[: len(name) - cut]).replace("\xa0", " ")


def mask_ending(scan: Source) -> str:
    """The ending of the mask that is written for a scan, unless a format is asked for."""
    return _WRITTEN_AS.get(ending(Path(scan).name), ".nii.gz")


def naming_ending(name: str) -> str:
    """The ending of a format that keeps structures apart; empty for any other."""
    return next((end for end in _NAMING_WRITERS if name.lower().endswith(end)), "")


def volume_files(folder: Path) -> list[Path]:
    """The volumes directly in a folder, sorted, without hidden files such as macOS's `._*`."""
    paths = folder.iterdir() if folder.is_dir() else ()
    return sorted(path for path in paths if ending(path.name) and not path.name.startswith("."))


def may_be_dicom(path: Path) -> bool:
    """Whether only the DICOM reader could make sense of a path."""
    if ending(path.name) and not path.is_dir():
        return False
    return path.is_dir() or path.suffix.lower() == ".dcm" or is_dicom(path)


def find_series(paths: Sequence[Path]) -> list[Series]:
    """The DICOM series in files and folders, at any depth. Without any, pydicom is not loaded."""
    files = (file for path in paths for file in (walk(path) if path.is_dir() else [path]))
    return _module("dicom.index").find_series(paths) if any(map(may_be_dicom, files)) else []


def names_structures(mask: Source) -> bool:
    """Whether a mask's format calls its structures by name."""
    return isinstance(mask, Series) or may_be_dicom(mask) or is_slicer_segmentation(mask)


def is_slicer_segmentation(path: Path) -> bool:
    """Return whether the file's header lists Slicer segments, whatever its extension."""
    if ending(path.name) in ("", *_NIFTI_ENDINGS) or not os.access(path, os.R_OK) or path.is_dir():
        return False
    return "segment0_id" in read_text_header(path)[0]


def get_header_path(path: Path) -> Path:
    """Return the `.hdr` file of an `.img` file that has one, and any other path unchanged."""
    header_path = Path(re.sub(r"(?i)\.img(\.gz)?$", ".hdr", str(path)))
    return header_path if header_path.is_file() else path


def located(
    source: Source, *, mask: bool | None = None, choice: str | Series | None = None
) -> Source:
    """A DICOM file or folder as its series, which may have to be a `mask` or a scan.

    Among several scans, `choice` is a user's word for one, or a mask that refers to one.
    """
    if isinstance(source, Series):
        return source
    source = get_header_path(source)
    with naming(file=source):
        if not source.exists():
            raise IbunetError("There is no such file.", "Check the path.")
        if may_be_dicom(source):
            return _module("dicom.index").one_series(source, mask, choice)
        if not ending(source.name):
            raise IbunetError(
                "This format cannot be read.", f"Use DICOM or {', '.join(_WRITTEN_AS)}."
            )
    return source


def read_stored(source: Source, orientation: str | None = None) -> Volume | Drawing:
    """What a `located` source holds. `orientation` resolves an ambiguous file header."""
    with naming(file=source):
        if isinstance(source, Series):
            return _module("dicom.masks" if source.is_mask else "dicom.scans").read(source)
        extension = ".seg.nrrd" if is_slicer_segmentation(source) else ending(source.name)
        return file_format(extension).read(source, orientation)


def read_grid(source: Source, orientation: str | None = None) -> Volume:
    """The grid of a `located` scan. Of DICOM only the headers are read."""
    with naming(file=source):
        if isinstance(source, Series):
            return _module("dicom.scans").read_grid(source)
        return file_format(ending(source.name)).read(source, orientation)


def written_ending(path: Path, *, folder: bool = False) -> str:
    """The ending that gives a new file's format; empty for a `folder`, where one may be."""
    end = naming_ending(path.name) or ending(path.name)
    if end in (".nii", *_WRITTEN_AS.values(), *_NAMING_WRITERS) or (folder and not path.suffix):
        return end
    raise IbunetError(
        "This format cannot be written.",
        f"Use .nii.gz, .nii, .nrrd, .mha or, for a mask, {', '.join(_NAMING_WRITERS)}.",
        file=path,
    )


def write_stored(
    volume: Volume,
    path: Path,
    end: str = "",
    *,
    open_output: Callable[[Path], AbstractContextManager[Path]] = atomic,
) -> None:
    """Write a file, whole or not at all, in the format of its own ending or of `end`.

    Commands pass `write_output` as `open_output`, which protects users' files.
    """
    end = end or written_ending(path)
    with open_output(path) as partial:
        file_format(end).write(with_segments(volume) if end in _NAMING_WRITERS else volume, partial)


def file_format(end: str) -> ModuleType:
    """The module of an ending; refused if its extra is not installed."""
    return _module(_NAMING_WRITERS.get(end) or ("nifti" if end in _NIFTI_ENDINGS else "itk"))


def _module(name: str) -> ModuleType:
    # On demand, so that work on NIfTI files never loads SimpleITK or pydicom.
    if name != "nifti":
        require_extra("dicom" if name.startswith("dicom") else "itk")
    return import_module(f"ibunet.volumes.{name}")
