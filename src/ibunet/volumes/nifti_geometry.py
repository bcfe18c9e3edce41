"""Resolving the qform, the sform and `pixdim` of a NIfTI header into one affine."""

import math
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

from ibunet.errors import dims
from ibunet.volumes.file_header import (
    FileHeader,
    OrientationOption,
    make_axis_affine,
    scale_affine,
)
from ibunet.volumes.geometry import axis_code
from ibunet.volumes.volume import Array, check_affine, get_shear

_UNIT_CODE_MM = {1: 1000.0, 3: 0.001}  # metres and microns
_SCANNER_CODE, _FIRST_TEMPLATE_CODE = 1, 3
_ROUNDING_VOXELS = 0.25  # a quaternion in float32 is imprecise near half a turn
_MAX_ITK_SHEAR = 1e-4  # ITK ignores an sform with more
_MAX_ANGLE_DEGREES = 30
_MAX_SPACING_RATIO = 1.02


def resolve_geometry(header: Any, option: OrientationOption) -> FileHeader:
    """Return the geometry of a NIfTI header.

    Transforms that differ by a shift or a small rotation give the same mask, and the volume takes
    the one that ITK does, because every other format that ibunet writes is read through ITK. A
    difference that would change the mask is recorded as a conflict, unless `option` resolves it.
    """
    unit_mm = _UNIT_CODE_MM.get(int(header["xyzt_units"]) & 7, 1.0)
    pixdim = header["pixdim"][1:4].astype(np.float64)
    qform_code, sform_code = int(header["qform_code"]), int(header["sform_code"])
    if qform_code <= 0 and sform_code <= 0:
        return replace(describe_unoriented(pixdim, unit_mm, option), nifti=header)

    sform = scale_affine(header.get_sform() if sform_code > 0 else _get_qform(header), unit_mm)
    check_affine(sform)
    pixdim = np.abs(pixdim) if np.all(np.abs(pixdim) > 0) else _get_spacing(sform) / unit_mm
    rescaled = sform @ np.diag([*(pixdim * unit_mm / _get_spacing(sform)), 1])
    qform = rescaled
    if qform_code > 0 and np.all(np.abs(header["pixdim"][1:4]) > 0):
        qform = scale_affine(_get_qform(header), unit_mm)
    geometry = FileHeader(sform, sform, sform, pixdim, unit_mm, nifti=header)
    if _is_same_grid(qform, sform, header.get_data_shape()[:3]):
        return geometry

    shear = get_shear(sform)
    itk_uses_sform = sform_code == _SCANNER_CODE and shear <= _MAX_ITK_SHEAR
    geometry = replace(geometry, itk_affine=rescaled if itk_uses_sform else qform)
    if option.transform:
        affine = qform if option.transform == "qform" else sform
        return replace(geometry, affine=affine, stored_spacing=_get_spacing(affine) / unit_mm)
    angles, ratios = _compare_axes(qform, sform)
    is_same_handedness = np.linalg.det(qform) * np.linalg.det(sform) > 0
    # A tilted gantry's qform is its sform without the shear.
    is_tilt = shear > _MAX_ITK_SHEAR and np.sort(angles)[1] < 20 and ratios.max() < 1.25
    if (is_tilt and is_same_handedness) or (qform_code <= 0 and np.all(pixdim == 1)):
        return geometry
    if qform_code == _SCANNER_CODE and sform_code >= _FIRST_TEMPLATE_CODE and is_same_handedness:
        return replace(geometry, affine=qform, is_position_ambiguous=True)
    axis_conflict = spacing_conflict = ""
    if angles.max() > _MAX_ANGLE_DEGREES:
        axis_conflict = (
            f"The qform's axes ({axis_code(qform)}) and the sform's ({axis_code(sform)}) differ "
            f"by {angles.max():.0f} degrees."
        )
    if ratios.max() > _MAX_SPACING_RATIO:
        spacing_conflict = (
            f"The spacing is {dims(_get_spacing(qform))} mm in pixdim, which the qform uses, and "
            f"{dims(_get_spacing(sform))} mm in the sform."
        )
    return replace(
        geometry,
        affine=geometry.itk_affine,
        is_position_ambiguous=True,
        axis_conflict=axis_conflict,
        spacing_conflict=spacing_conflict,
    )


def describe_unoriented(pixdim: Array, unit_mm: float, option: OrientationOption) -> FileHeader:
    """Return the geometry of a NIfTI or Analyze header that has only a spacing."""
    affine = make_axis_affine(option.axis_code or "RAS", pixdim * unit_mm)
    return FileHeader(
        affine=affine,
        itk_affine=make_axis_affine("LPS", np.abs(pixdim) * unit_mm),
        nibabel_affine=affine,
        stored_spacing=np.abs(pixdim),
        unit_mm=unit_mm,
        has_orientation=bool(option.axis_code),
    )


def _get_qform(header: Any) -> Array:
    header = header.copy()
    header["pixdim"][0] = -1 if header["pixdim"][0] < 0 else 1
    header["pixdim"][1:4] = np.abs(header["pixdim"][1:4])
    return header.get_qform()


def _get_spacing(affine: Array) -> Array:
    return np.linalg.norm(affine[:3, :3], axis=0)


def _is_same_grid(first: Array, second: Array, shape: tuple[int, ...]) -> bool:
    corners = np.array([[*corner, 1] for corner in product(*((0, size) for size in shape))]).T
    return bool(np.abs(np.linalg.solve(second, first @ corners) - corners).max() < _ROUNDING_VOXELS)


def _compare_axes(first: Array, second: Array) -> tuple[Array, Array]:
    """Return, per voxel axis, the angle in degrees and the spacing ratio (at least 1)."""
    spacings = _get_spacing(first), _get_spacing(second)
    cosines = (first[:3, :3] * second[:3, :3]).sum(axis=0) / math.prod(spacings)
    return np.degrees(np.arccos(cosines.clip(-1, 1))), np.maximum(*spacings) / np.minimum(*spacings)
