"""NRRD and MetaImage, through SimpleITK."""

import math
import re
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import SimpleITK as sitk

from ibunet.errors import IbunetError
from ibunet.volumes import legend
from ibunet.volumes.file_header import (
    FileHeader,
    get_file_header,
    get_unit_mm,
    make_axis_affine,
    parse_orientation,
    scale_affine,
)
from ibunet.volumes.text_header import read_text_header
from ibunet.volumes.volume import LPS_RAS, Array, Volume, check_affine, check_size

_ANATOMICAL_SPACE = re.compile(r"left|right|ras|las|lps", re.IGNORECASE)
_METAIMAGE_DIRECTION_KEYS = {"transformmatrix", "orientation", "rotation"}
Check = Callable[[Sequence[int], int], None]


@contextmanager
def _reading(path: Path) -> Iterator[sitk.ImageFileReader]:
    reader = sitk.ImageFileReader()
    reader.SetImageIO("MetaImageIO" if path.suffix.lower() in (".mha", ".mhd") else "NrrdImageIO")
    reader.SetFileName(str(path))
    try:
        yield reader
    except RuntimeError as error:
        cause = str(error).strip().splitlines()[-1].rpartition(": ")[2].rstrip(".")
        raise IbunetError(
            f"This file is damaged, cut short or of a kind that ITK cannot read ({cause}).",
            "Copy or export it again, with its data file if it has one.",
        ) from error


def read_header(
    path: Path, orientation: str | None = None, check: Check = check_size
) -> tuple[Volume, int, dict[str, str]]:
    """A file's grid, its number of channels and its free fields, if its size passes `check`."""
    with _reading(path) as reader:
        reader.ReadImageInformation()
    size = reader.GetSize()
    channels = math.prod(size[3:]) * reader.GetNumberOfComponents()
    check(size[:3], channels)
    affine = np.eye(4)
    direction = np.reshape(reader.GetDirection(), (len(size), len(size)))
    affine[:3, :3] = direction[:3, :3] * reader.GetSpacing()[:3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    keys = filter(str.isascii, reader.GetMetaDataKeys())
    fields = {key: reader.GetMetaData(key).encode(errors="replace").decode() for key in keys}
    header = _resolve_geometry(path, LPS_RAS @ affine, np.array(reader.GetSpacing()), orientation)
    return Volume(np.broadcast_to(0, size[:3]), header.affine, header), channels, fields


def _resolve_geometry(
    path: Path, itk_affine: Array, spacing: Array, orientation: str | None
) -> FileHeader:
    """Apply the header's spatial units, which ITK ignores, and find a missing orientation."""
    check_affine(itk_affine)
    fields, _ = read_text_header(path)
    quoted = re.findall(r'"([^"]*)"', fields.get("space units") or fields.get("units", ""))
    if "space units" not in fields and len(quoted) > 3:  # `units` includes the channel axis
        quoted = [unit for unit in quoted if unit.lower() not in ("", "s", "ms", "sec")]
    units = quoted[:3] if len(quoted) >= 3 else [fields.get("distanceunits", "mm")]
    units_mm = np.array([get_unit_mm(unit) for unit in units])
    affine = scale_affine(itk_affine, units_mm)
    is_uniform = len(set(units_mm)) == 1
    has_orientation = bool(
        ("space directions" in fields and _ANATOMICAL_SPACE.match(fields.get("space", "")))
        or _METAIMAGE_DIRECTION_KEYS & fields.keys()
    )
    axis_code = parse_orientation(orientation).axis_code
    if axis_code and not has_orientation:
        affine = make_axis_affine(axis_code, np.linalg.norm(affine[:3, :3], axis=0))
    return FileHeader(
        affine=affine,
        itk_affine=itk_affine if is_uniform else affine,
        nibabel_affine=scale_affine(itk_affine, units_mm),
        stored_spacing=spacing[:3],
        unit_mm=float(units_mm[0]),
        itk_unit=units[0] if is_uniform and units_mm[0] != 1 else "mm",
        has_orientation=has_orientation or bool(axis_code),
    )


def read(path: Path, orientation: str | None = None, check: Check = check_size) -> Volume:
    """Read a `.nrrd`, `.nhdr`, `.mha` or `.mhd` file. Components or a fourth axis are channels."""
    grid, _, fields = read_header(path, orientation, check)
    with _reading(path) as reader:
        image = reader.Execute()
    components = image.GetNumberOfComponentsPerPixel()
    stored = sitk.GetArrayFromImage(image).reshape(-1, *grid.shape[::-1], components)
    channels = stored.transpose(0, 4, 3, 2, 1).reshape(-1, *grid.shape)
    segments = legend.read_legend(fields.get(legend.KEY, ""))
    voxels = channels[0] if len(channels) == 1 else channels
    return Volume(voxels, grid.affine, grid.header, segments)


def write(volume: Volume, path: Path, fields: Mapping[str, str] | None = None) -> None:
    """Write a compressed `.nrrd` or `.mha` file."""
    image = sitk.GetImageFromArray(volume.voxels.T, isVector=volume.voxels.ndim == 4)
    source = get_file_header(volume)
    affine = LPS_RAS @ (source.itk_affine if source else volume.affine)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetOrigin(affine[:3, 3].tolist())
    image.SetDirection((affine[:3, :3] / spacing).ravel().tolist())
    if volume.segments:
        image.SetMetaData(legend.KEY, legend.write_legend(volume.segments))
    for key, value in (fields or {}).items():
        image.SetMetaData(key, value)
    try:
        sitk.WriteImage(image, str(path), useCompression=True)
    except RuntimeError as error:
        raise OSError(str(error).strip().splitlines()[-1]) from error
    _require_complete(path)
    if source and source.itk_unit != "mm":
        _insert_unit(path, source.itk_unit)


def _require_complete(path: Path) -> None:
    """Raise `OSError` unless the compressed stream ends. ITK ignores a failed final flush."""
    stream = zlib.decompressobj(zlib.MAX_WBITS | 32)  # gzip in NRRD, zlib in MetaImage
    with path.open("rb") as file, suppress(zlib.error):
        file.seek(read_text_header(path)[1])
        while not stream.eof and (block := file.read(2**16)):
            stream.decompress(block)
    if not stream.eof:
        raise OSError("the file was truncated")


def _insert_unit(path: Path, unit: str) -> None:
    """Add the spatial unit to the header, for which SimpleITK has no parameter."""
    if path.suffix == ".mha":
        name = {1e-3: "um", 10.0: "cm"}.get(get_unit_mm(unit), unit)
        next_field, line = b"\nDimSize =", f"\nDistanceUnits = {name}"
    else:
        next_field, line = b"\nencoding:", f'\nspace units: "{unit}" "{unit}" "{unit}"'
    path.write_bytes(path.read_bytes().replace(next_field, line.encode() + next_field, 1))
