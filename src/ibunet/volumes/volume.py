"""A grid of voxels placed in the world, and the limits on its size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import reduce
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ibunet.errors import IbunetError, dims
from ibunet.volumes.series import Series

Array = NDArray[Any]
Box = tuple[slice, ...]

MAX_VOXELS = 2**30  # over all channels
MAX_AXIS = 8192
MAX_CHANNELS = 16
MAX_LABELS = 1000
MAX_LABEL_VALUE = 2**31 - 1
LPS_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])  # DICOM's and ITK's axes to ours, and back
COLOURS = (
    *("#ff9f1c", "#2ec4f1", "#5fe05f", "#c59bff", "#f2e529", "#ff9ecb"),
    *("#17b8a0", "#5b7cff", "#b5763c", "#b0d600", "#e040fb", "#9fb4c7"),
)


@dataclass(frozen=True)
class Segment:
    """A named structure of a mask.

    Attributes:
        values: Its own label value, and then those of the voxels that it shares with others.
        colour: Red, green and blue from 0 to 255, if it has been given one.
        algorithm: The name and version of what made it, if that was automatic.
        provenance: Of a prediction, as `volumes.provenance` encodes it.
    """

    name: str
    values: tuple[int, ...] = ()
    colour: tuple[int, ...] | None = None
    algorithm: str = ""
    provenance: str = field(default="", repr=False, compare=False)

    @property
    def named(self) -> bool:
        """Whether it has a name other than its value."""
        return self.name != str(self.values[0])

    def shown_colour(self, position: int) -> tuple[int, ...]:
        """Its colour, or else the default for its position among a mask's segments."""
        parts = self.colour or bytes.fromhex(COLOURS[position % len(COLOURS)][1:])
        return tuple(min(max(part, 0), 255) for part in parts)


@dataclass(frozen=True)
class ChannelSource:
    """What is known about a scan's channel apart from its voxels.

    Attributes:
        description: The description of its DICOM series.
        coverage: The fraction of the first channel's field of view that it covers.
        overlap: The fraction of the smaller of the two fields of view that they share.
    """

    description: str = ""
    coverage: float = 1.0
    overlap: float = 1.0


@dataclass(frozen=True, eq=False)
class Volume:
    """A scan or a mask.

    Attributes:
        voxels: Shape (I, J, K), or (channels, I, J, K), with the axes as the file stores them.
        affine: 4×4, from a voxel's index to its centre in RAS+ millimetres, as in nibabel.
        header: Of the source file or series, so that a mask can repeat its geometry or refer to it.
        segments: The names of a mask's values, where they are known.
        modalities: Of a scan's channels, where DICOM tells them.
        sources: Of a scan's channels.
    """

    voxels: Array
    affine: Array
    header: Any = field(default=None, repr=False)
    segments: tuple[Segment, ...] = ()
    modalities: tuple[str, ...] = ()
    sources: tuple[ChannelSource, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "voxels", np.asarray(self.voxels))
        object.__setattr__(self, "affine", np.asarray(self.affine, dtype=np.float64))
        if self.voxels.ndim not in (3, 4) or self.voxels.dtype.kind not in "biuf":
            raise IbunetError(
                f"The voxels are {self.voxels.dtype} of shape {dims(self.voxels.shape)}.",
                "Give real numbers of shape (I, J, K) or (channels, I, J, K).",
            )
        check_affine(self.affine)

    @property
    def shape(self) -> tuple[int, ...]:
        """The size of the grid, without channels."""
        return self.voxels.shape[-3:]

    @property
    def channels(self) -> Array:
        """The voxels as (channels, I, J, K), even if there is one channel."""
        return self.voxels if self.voxels.ndim == 4 else self.voxels[None]

    @property
    def spacing_mm(self) -> Array:
        """The distance between neighbours along each stored axis."""
        return np.linalg.norm(self.affine[:3, :3], axis=0)

    @property
    def series(self) -> Series | None:
        """The DICOM series whose grid this is."""
        return getattr(self.header, "series", None)


def blank(shape: Sequence[int], affine: Array, header: Any = None) -> Volume:
    """A grid that takes no memory."""
    check_size(shape)
    return Volume(np.broadcast_to(np.uint8(0), shape), affine, header)


def voxel_ml(affine: Array) -> float:
    """The volume of a voxel, which a tilted gantry makes less than its spacings' product."""
    return float(abs(np.linalg.det(affine[:3, :3]))) / 1000


def get_shear(affine: Array) -> float:
    """Return the largest absolute cosine between two voxel axes, which is 0 without shear."""
    directions = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return float(np.abs(directions.T @ directions - np.eye(3)).max())


def check_affine(affine: Array) -> None:
    """Refuse an affine that does not give each voxel a place of its own."""
    fix = "Correct the spacing and orientation, or export the scan again."
    if affine.shape != (4, 4) or not np.isfinite(affine).all():
        raise IbunetError("The affine is not a finite 4×4 matrix.", fix)
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    if spacing.min() <= 0:
        raise IbunetError(f"The spacing is {dims(spacing)} mm.", fix)
    if abs(np.linalg.det(affine[:3, :3] / spacing)) < 0.1:
        raise IbunetError("The three axes lie almost in one plane.", fix)


def check_size(shape: Sequence[int], channels: int = 1) -> None:
    """Refuse, before anything is allocated, a grid that is not 3D or is past the limits."""
    if len(shape) != 3 or min(shape) < 2:
        raise IbunetError(
            f"The image is {dims(shape)}, which is not a 3D volume.",
            "Stack 2D slices into one volume.",
        )
    if not 1 <= channels <= MAX_CHANNELS:
        raise IbunetError(
            f"The image has {channels} channels or time points; the limit is {MAX_CHANNELS}.",
            "Keep those that the model should see.",
        )
    if exceeds_limits(shape, channels):
        raise IbunetError(
            f"The image claims {dims(shape)} voxels in {channels} channel(s); the limits are "
            f"{MAX_VOXELS:,} in all and {MAX_AXIS} along an axis.",
            "Check the header, or crop the scan.",
        )


def exceeds_limits(shape: Sequence[int], channels: int) -> bool:
    """Whether a grid is too large to work on."""
    return math.prod(shape) * channels > MAX_VOXELS or max(shape) > MAX_AXIS


def check_label_count(count: int) -> None:
    """Refuse so many distinct values that the mask is more likely a scan."""
    if count > MAX_LABELS:
        raise IbunetError(
            f"There are {count} different mask values; the limit is {MAX_LABELS}.",
            "Check that scans and masks are not swapped.",
        )


def membership(mask: Array, values: Sequence[int]) -> Array:
    """Where a mask has any of a few values; faster than `np.isin`."""
    return reduce(np.logical_or, (mask == value for value in values))


def bounding_box(mask: Array) -> Box:
    """The smallest box around the non-zero voxels of a 3D array; empty if there are none."""
    plane = np.any(mask, axis=0)
    along = [np.flatnonzero(hits) for hits in (mask.any(axis=(1, 2)), plane.any(1), plane.any(0))]
    return tuple(slice(int(at[0]), int(at[-1]) + 1) if at.size else slice(0, 0) for at in along)


def box_shape(box: Box) -> tuple[int, ...]:
    """The size of a box along each axis."""
    return tuple(side.stop - side.start for side in box)


def enclosing(boxes: Sequence[Box]) -> Box:
    """The smallest box around those of `boxes` that are not empty."""
    filled = [box for box in boxes if all(box_shape(box))] or [(slice(0, 0),) * 3]
    return tuple(
        slice(min(side.start for side in sides), max(side.stop for side in sides))
        for sides in zip(*filled, strict=True)
    )
