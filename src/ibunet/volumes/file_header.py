"""The geometry that a NIfTI, NRRD or MetaImage header states, and what it leaves ambiguous."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ibunet.errors import IbunetError
from ibunet.volumes.volume import Array, Volume

AXIS_LETTERS = ("RL", "AP", "SI")  # the positive and the negative direction of each world axis
TRANSFORM_HINT = "Select the correct one with --orientation qform or --orientation sform."
_UNIT_NAMES = {
    1e-6: ("nm", "nanometer", "nanometre"),
    1e-3: ("um", "μm", "micron", "micrometer", "micrometre"),
    1.0: ("mm", "millimeter", "millimetre", "", "?", "???", "unknown", "pixel", "voxel", "px"),
    10.0: ("cm", "centimeter", "centimetre"),
    25.4: ("in", "inch", "inche"),
    1000.0: ("m", "meter", "metre"),
}


@dataclass(frozen=True, eq=False)
class FileHeader:
    """The `header` of a volume that was read from a file. Affines are 4×4, to RAS+.

    Attributes:
        affine: The affine that the volume was given, in millimetres.
        itk_affine: Where ITK, and so 3D Slicer and nnU-Net, places the voxels, in `itk_unit`.
        nibabel_affine: Where nibabel places the voxels, in millimetres.
        stored_spacing: The header's spacing without unit conversion.
        unit_mm: The length of the unit of `stored_spacing`.
        itk_unit: The unit of an NRRD or MetaImage file, which ITK does not convert.
        has_orientation: Whether the file or the user stated the anatomical directions.
        is_position_ambiguous: Whether two stated transforms differ, and neither was selected.
        axis_conflict: Describes two stated transforms whose axes point in different directions.
        spacing_conflict: Describes two stated transforms with different voxel sizes.
        nifti: The nibabel header of a NIfTI file.
    """

    affine: Array
    itk_affine: Array
    nibabel_affine: Array
    stored_spacing: Array
    unit_mm: float = 1.0
    itk_unit: str = "mm"
    has_orientation: bool = True
    is_position_ambiguous: bool = False
    axis_conflict: str = ""
    spacing_conflict: str = ""
    nifti: Any = None


class OrientationOption(NamedTuple):
    """The parsed `orientation` option. Each field is empty unless it was given."""

    transform: str
    axis_code: str


def get_file_header(volume: Volume) -> FileHeader | None:
    """Return the header of the source file, unless the volume's affine has changed since."""
    header = volume.header
    is_current = isinstance(header, FileHeader) and np.array_equal(header.affine, volume.affine)
    return header if is_current else None


def has_orientation(volume: Volume) -> bool:
    """Return whether the anatomical directions of the volume's axes are known."""
    header = get_file_header(volume)
    return header is None or header.has_orientation


def get_candidate_affines(volume: Volume) -> tuple[Array, Array, Array]:
    """Return the volume's affine as ibunet, ITK and nibabel read it."""
    header = get_file_header(volume)
    if header is None:
        return volume.affine, volume.affine, volume.affine
    return volume.affine, header.itk_affine, header.nibabel_affine


def require_consistent_header(volume: Volume, *, check_axes: bool = True) -> None:
    """Raise if the header states two spacings or, with `check_axes`, two orientations."""
    header = get_file_header(volume)
    if conflict := header and (header.spacing_conflict or header.axis_conflict * check_axes):
        raise IbunetError(conflict, TRANSFORM_HINT)


def make_orientation_error(reason: str) -> IbunetError:
    """Return the error for a file without orientation, which is required for `reason`."""
    return IbunetError(
        f"The header states no orientation, and {reason}.",
        "Give the directions of the stored axes with --orientation, such as LPS or RAS.",
    )


def is_axis_code(text: str) -> bool:
    """Return whether `text` names one direction of each world axis, such as "LPS"."""
    return len(text) == 3 and all(set(text) & set(letters) for letters in AXIS_LETTERS)


def parse_orientation(orientation: str | None) -> OrientationOption:
    """Parse "qform", "sform", an axis code, or one of each joined by a comma."""
    words = [word.strip().upper() for word in orientation.split(",")] if orientation else []
    transforms = [word.lower() for word in words if word in ("QFORM", "SFORM")]
    codes = [word for word in words if is_axis_code(word)]
    if len(transforms[:1] + codes[:1]) != len(words):
        raise IbunetError(
            f"orientation must be qform, sform or an axis code such as LPS, got {orientation!r}."
        )
    return OrientationOption("".join(transforms), "".join(codes))


def make_axis_affine(axis_code: str, spacing: Array) -> Array:
    """Return the affine with a zero origin whose axes point towards `axis_code`."""
    affine = np.diag([0.0, 0.0, 0.0, 1.0])
    for axis, letter in enumerate(axis_code):
        row, is_negative = divmod("".join(AXIS_LETTERS).index(letter), 2)
        affine[row, axis] = -spacing[axis] if is_negative else spacing[axis]
    return affine


def get_unit_mm(unit: str) -> float:
    """Return the length of a header's spatial unit in millimetres."""
    name = unit.strip().rstrip(".").casefold().removesuffix("s")
    for length_mm, names in _UNIT_NAMES.items():
        if name in names:
            return length_mm
    raise IbunetError(
        f"The header's spatial unit {unit!r} is unknown.", "Change it to nm, um, mm, cm or m."
    )


def scale_affine(affine: Array, factors: float | Array) -> Array:
    """Return `affine` with its world coordinates multiplied by one factor, or one per axis."""
    return np.diag([*np.broadcast_to(factors, 3), 1.0]) @ affine
