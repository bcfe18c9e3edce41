"""Converting a scan or a mask from any format to any other."""

import logging
import shutil
from dataclasses import replace
from pathlib import Path
from tempfile import mkdtemp
from typing import get_args

from ibunet.datasets.modality import Modality, profile_channels, told_modalities
from ibunet.errors import IbunetError, listed, naming
from ibunet.extras import require_extra
from ibunet.outputs import require_writable, write_output
from ibunet.storage import PARTIAL, PathLike, unwritten
from ibunet.volumes import files
from ibunet.volumes.contents import as_scan, overlapping, smallest_whole
from ibunet.volumes.file_header import (
    get_file_header,
    has_orientation,
    make_orientation_error,
    require_consistent_header,
)
from ibunet.volumes.files import located, read_stored, write_stored
from ibunet.volumes.folders import MASK_FORMATS
from ibunet.volumes.selection import Structures
from ibunet.volumes.series import Series
from ibunet.volumes.single import grid_of, read_volume
from ibunet.volumes.structures import Drawing
from ibunet.volumes.volume import Volume

log = logging.getLogger(__name__)


def convert(
    source: PathLike,
    out: PathLike,
    *,
    like: PathLike | None = None,
    structures: Structures = None,
    series: str | None = None,
    format: str | None = None,
    modality: str | None = None,
    orientation: str | None = None,
    allow_missing_slices: bool = False,
    overwrite: bool = False,
) -> Path:
    """Convert a scan or a mask, and return `out`.

    Args:
        source: The input. It, `structures`, `series` and `allow_missing_slices` are as for
            `read_volume`.
        out: A file, whose ending gives the format; or a new folder, for a scan as DICOM.
        like: A mask's scan. For a scan as DICOM, a series of its patient and frame of reference.
        format: "seg" or "rtstruct", for a file whose ending does not say.
        modality: "CT", "MR" or "PET", for a scan as DICOM, where its intensities would mislead.
        orientation: As for `check`. Without `like`, the output's header states it.
        overwrite: Whether an earlier, unedited output of ibunet may be replaced.
    """
    out = Path(out)
    if format not in (None, "seg", "rtstruct"):
        raise IbunetError(f"There is no format {format!r}.", "Use seg or rtstruct, or an ending.")
    end = MASK_FORMATS[format] if format else files.written_ending(out, folder=True)
    if modality and end:
        raise IbunetError("A modality is only for a scan as DICOM.", "Leave it out.")
    _require_room(out, Path(source), Path(like) if like else None, end, overwrite)
    if not end:
        found = located(Path(source), mask=False, choice=series)
        if isinstance(found, Series):
            found = replace(found, allow_missing_slices=allow_missing_slices)
        scan, grid = (
            read_stored(found, orientation),
            grid_of(like, series, None, allow_missing_slices),
        )
        with naming(file=found):
            _write_series(scan, out, grid, modality)
        return out
    volume = read_volume(
        source,
        like=like,
        structures=structures,
        series=series,
        orientation=orientation,
        allow_missing_slices=allow_missing_slices,
    )
    if volume.modalities:
        if files.naming_ending(end):
            raise IbunetError("This is a scan, and that format holds masks.", file=volume.series)
        volume = replace(volume, voxels=smallest_whole(volume.voxels))
    if not files.naming_ending(end) and (structures or files.names_structures(Path(source))):
        _require_apart(volume)
    if like is None and (header := get_file_header(volume)):
        if not (
            header.has_orientation
            or (end.startswith(".nii") and not header.itk_affine[:3, 3].any())
        ):
            with naming(file=Path(source)):
                raise make_orientation_error("the output would state one")
        volume = replace(volume, header=None) if orientation else volume
    with naming(file=out):
        write_stored(volume, out, end, open_output=write_output)
    legend = listed((f"{s.name} as {s.values[0]}" for s in volume.segments), 20)
    log.info("Wrote %s%s.", out, legend and f", with {legend}")
    return out


def _require_room(out: Path, source: Path, like: Path | None, end: str, overwrite: bool) -> None:
    if out.is_file():
        given = any(path and path.exists() and out.samefile(path) for path in (source, like))
        within = source.resolve() in out.resolve().parents
        if given or any(within or (s.slices and not s.is_mask) for s in files.find_series([out])):
            raise IbunetError("This is an input, or a DICOM scan.", "Give another name.", file=out)
    if end:
        require_writable([out], overwrite=overwrite)
    elif out.exists() and not (out.is_dir() and not any(out.iterdir())):
        raise IbunetError("This exists.", "Give another name.", file=out)


def _require_apart(mask: Volume) -> None:
    if names := [segment.name for segment in overlapping(mask)]:
        raise IbunetError(
            f"The structures {listed(map(repr, names))} overlap, and a voxel holds one label.",
            "Choose some with --structure, or write a .seg.nrrd, which keeps them all.",
        )


def _write_series(
    scan: Volume | Drawing, out: Path, like: Volume | None, modality: str | None
) -> None:
    require_extra("dicom")
    from ibunet.volumes.dicom import export

    if isinstance(scan, Drawing) or scan.segments:
        raise IbunetError("This is a mask.", "Write it as .seg.dcm or .rtstruct.dcm.")
    if like and not isinstance(like.series, Series):
        raise IbunetError("--like is not a DICOM series.", "Give one, or leave it out.")
    require_consistent_header(scan)
    if not has_orientation(scan):
        raise make_orientation_error("DICOM requires one")
    scan, owner = as_scan(scan), like or scan
    kind = told_modalities(modality, 1)[0] if modality else "".join(scan.modalities)
    profile = profile_channels(scan)[0]
    kind = kind if kind in get_args(Modality) else profile.modality
    if kind == "PET" and profile.tag != "PET" and not profile.intensities.is_in_suv_range:
        raise IbunetError(
            f"PET is written in SUV, but the values are {profile.intensities}, as in Bq/ml.",
            "Multiply them by the body weight in g over the decayed dose in Bq. If the scan is "
            "not PET, give --modality.",
        )
    out.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(mkdtemp(prefix=PARTIAL, dir=out.parent))
    try:  # half a series would pass for a shorter scan
        export.write(scan, kind, partial, owner.header.frames[0] if owner.series else None)
        if out.exists():  # and empty; Windows replaces no folder
            out.rmdir()
        partial.replace(out)
        log.info("Wrote %d slices of %s to %s.", scan.shape[2], kind, out)
    except OSError as error:
        raise unwritten(out, error) from error
    finally:
        shutil.rmtree(partial, ignore_errors=True)
