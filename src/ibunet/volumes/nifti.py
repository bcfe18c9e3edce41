"""NIfTI-1 and NIfTI-2, as one file or as a pair of `.hdr` and `.img`, and Analyze."""

import gzip
import math
import zlib
from pathlib import Path
from typing import Any

import nibabel as nib
import numpy as np
from nibabel.spatialimages import HeaderDataError
from nibabel.volumeutils import array_from_file

from ibunet.errors import IbunetError, first_line
from ibunet.volumes.file_header import (
    FileHeader,
    get_file_header,
    get_unit_mm,
    parse_orientation,
    scale_affine,
)
from ibunet.volumes.legend import read_legend, write_legend
from ibunet.volumes.nifti_geometry import describe_unoriented, resolve_geometry
from ibunet.volumes.volume import Array, Volume, check_size, get_shear

_BEST_DEFLATE_RATIO = 1032
_EXTENSION_HEAD, _LONGEST_NOTE = 8, 2**22
_GEOMETRY = (
    *("qform_code", "quatern_b", "quatern_c", "quatern_d", "qoffset_x", "qoffset_y", "qoffset_z"),
    *("sform_code", "srow_x", "srow_y", "srow_z", "xyzt_units"),
)


def read(path: Path, orientation: str | None = None) -> Volume:
    """Read a `.nii`, `.nii.gz` or `.hdr` file. Axes after the third become channels."""
    option, is_pair = parse_orientation(orientation), path.suffix.lower() == ".hdr"
    data_path = _find_pair_data(path) if is_pair else path
    is_compressed = data_path.suffix.lower() == ".gz"
    try:
        max_bytes = data_path.stat().st_size * (_BEST_DEFLATE_RATIO if is_compressed else 1)
        with (gzip.open if is_compressed else open)(data_path, "rb") as file:
            if is_pair:
                with path.open("rb") as header_file:
                    header = _parse_header(header_file, nib.Spm2AnalyzeHeader)
                offset, note = header.get_data_offset(), b""
            else:
                header = _parse_header(file)
                offset = max(header.get_data_offset(), header.single_vox_offset)
                file.seek(header.single_vox_offset + _EXTENSION_HEAD)
                note = file.read(min(max(0, offset - file.tell()), _LONGEST_NOTE))
            shape, dtype = header.get_data_shape(), header.get_data_dtype()
            check_size(shape[:3], math.prod(shape[3:]))
            if math.prod(shape) * dtype.itemsize > max_bytes:
                raise EOFError("the file is shorter than its header says")
            voxels = array_from_file(shape, dtype, file, offset, mmap=False)
            file.read(1)  # gzip verifies its checksum only at the end
        voxels = voxels.astype(dtype.newbyteorder("="), copy=False)
        slope, intercept = header.get_slope_inter()
        if slope is not None and (slope, intercept or 0) != (1, 0) and dtype.kind in "iuf":
            voxels = voxels.astype(np.float32) * np.float32(slope) + np.float32(intercept or 0)
        channels = np.moveaxis(voxels.reshape(*shape[:3], -1, order="F"), -1, 0)
        voxels = channels[0] if len(channels) == 1 else channels
        if isinstance(header, nib.Nifti1Header):
            geometry = resolve_geometry(header, option)
        else:
            unit_mm = get_unit_mm(header["vox_units"].item().decode("latin-1"))
            geometry = describe_unoriented(np.abs(header["pixdim"][1:4]), unit_mm, option)
        return Volume(voxels, geometry.affine, geometry, read_legend(note.partition(b"\0")[0]))
    except (OSError, EOFError, zlib.error, HeaderDataError, KeyError, ValueError) as error:
        raise IbunetError(
            f"This NIfTI file is damaged or cut short ({first_line(error)}).",
            "Copy or export it again.",
        ) from error


def _find_pair_data(header_path: Path) -> Path:
    paths = [header_path.with_suffix(suffix) for suffix in (".img", ".IMG", ".img.gz")]
    return next(filter(Path.exists, paths), paths[0])


def _parse_header(file: Any, *other_classes: Any) -> Any:
    block = file.read(nib.Nifti2Header.sizeof_hdr)
    for header_class in (nib.Nifti1Header, nib.Nifti2Header, *other_classes):
        if header_class.may_contain_header(block):
            # Unchecked, because nibabel's check turns a spacing of 0 into 1.
            return header_class(block[: header_class.sizeof_hdr], check=False)
    raise ValueError("it has no NIfTI header")


def write(volume: Volume, path: Path) -> None:
    """Write the voxels with the source's geometry fields, and none of its free text."""
    voxels = np.moveaxis(volume.voxels, 0, -1) if volume.voxels.ndim == 4 else volume.voxels
    source = get_file_header(volume)
    is_nifti2 = source and isinstance(source.nifti, nib.Nifti2Header)
    image = (nib.Nifti2Image if is_nifti2 else nib.Nifti1Image)(voxels, None, dtype=voxels.dtype)
    if source and source.nifti is not None:
        for name in _GEOMETRY:
            image.header[name] = source.nifti[name]
        image.header["pixdim"][:4] = source.nifti["pixdim"][:4]
    else:
        _set_geometry(image.header, volume, source)
    if volume.segments:
        note = write_legend(volume.segments).encode()
        image.header.extensions.append(nib.nifti1.Nifti1Extension("comment", note))
    image.to_filename(path)


def _set_geometry(header: Any, volume: Volume, source: FileHeader | None) -> None:
    affine = (
        scale_affine(source.itk_affine, get_unit_mm(source.itk_unit)) if source else volume.affine
    )
    header.set_xyzt_units("mm")
    header.set_qform(_remove_shear(affine), "scanner")
    header.set_sform(affine, "scanner")
    # ITK's placement of a file without orientation is also that of a NIfTI file without one.
    if source and not source.has_orientation and not affine[:3, 3].any():
        header["qform_code"] = header["sform_code"] = 0


def _remove_shear(affine: Array) -> Array:
    """Return `affine` with the slice axis along the normal, as ITK reads a tilted DICOM series.

    A qform cannot hold shear, and ITK cannot open a file that has only a sheared sform.
    """
    if get_shear(affine) < 1e-6:
        return affine
    rotation, triangle = np.linalg.qr(affine[:3, :3])
    orthogonal = affine.copy()
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    orthogonal[:3, :3] = rotation * np.sign(np.diag(triangle)) * spacing
    return orthogonal
