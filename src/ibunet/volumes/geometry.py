"""Turning volumes to anatomical axes, and bringing one volume onto another's grid."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import permutations, product
from typing import Any, Literal, Self, TypeVar

import numpy as np
from scipy import ndimage

from ibunet.errors import IbunetError, dims
from ibunet.volumes.file_header import (
    TRANSFORM_HINT,
    get_candidate_affines,
    get_file_header,
    has_orientation,
    require_consistent_header,
)
from ibunet.volumes.volume import Array, Volume

Item = TypeVar("Item")
# Axial slices first: the order in which nnU-Net sees an axial scan, so that ties break alike.
STANDARD_AXES = "SAR"
OPPOSITE = dict(zip("RASLPI", "LPIRAS", strict=True))
_SAME_PLACE_VOXELS = 0.25  # headers round differently; half a voxel would be another convention


@dataclass(frozen=True)
class Orientation:
    """A reordering and flipping of a stored grid's axes, which moves no voxel in the world."""

    order: tuple[int, ...]
    flipped: tuple[bool, ...]

    @classmethod
    def of(cls, affine: Array, axes: str = STANDARD_AXES) -> Self:
        """The one whose axes run most nearly towards `axes`, an ordering of "RAS"."""
        cosines = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)

        def fit(order: tuple[int, ...]) -> tuple[float, ...]:
            turned = cosines[:, order] * np.sign(np.diag(cosines[:, order]))
            # At 45° the directions themselves break the tie; the storage order must not.
            return tuple(np.round([np.trace(turned), *turned.ravel()], 4))

        best = max(permutations(range(3)), key=fit)
        world = ["RAS".index(letter) for letter in axes]
        return cls(
            tuple(best[axis] for axis in world),
            tuple(bool(cosines[axis, best[axis]] < 0) for axis in world),
        )

    def view(self, array: Array) -> Array:
        """The last three axes of `array`, turned. Writing to the view writes to `array`."""
        lead = array.ndim - 3
        turned = array.transpose(*range(lead), *(lead + axis for axis in self.order))
        return np.flip(turned, tuple(lead + axis for axis in range(3) if self.flipped[axis]))

    def permute(self, values: Sequence[Item]) -> tuple[Item, ...]:
        """Return one value per stored axis in the order of the turned axes."""
        return tuple(values[axis] for axis in self.order)

    def get_axis_vectors(self, affine: Array) -> Array:
        """Return the (3, 3) matrix whose columns are the voxel steps along the turned axes."""
        return affine[:3, list(self.order)] * np.where(self.flipped, -1, 1)

    def spacing_mm(self, volume: Volume) -> tuple[float, ...]:
        """The spacing along the turned axes, without the noise of a float32 header."""
        return tuple(float(f"{volume.spacing_mm[axis]:.6g}") for axis in self.order)


def axis_code(affine: Array) -> str:
    """Where the stored axes point, such as "LPS"."""
    turn = Orientation.of(affine, "RAS")
    letters = [OPPOSITE[to] if back else to for to, back in zip("RAS", turn.flipped, strict=True)]
    return "".join(letters[turn.order.index(axis)] for axis in range(3))


Placement = tuple[Orientation, tuple[int, ...]]


def placement(shape: tuple[int, ...], affine: Array, grid_affine: Array) -> Placement | None:
    """How to turn voxels that lie on a grid's lattice, and where the first of them then is."""
    return _placement(shape, np.linalg.solve(grid_affine, affine).tobytes())


@lru_cache(maxsize=4096)  # every structure of a mask asks for the same slices
def _placement(shape: tuple[int, ...], matrix: bytes) -> Placement | None:
    to_grid = np.frombuffer(matrix).reshape(4, 4)
    turn = Orientation.of(to_grid, "RAS")
    corners = np.array(list(product(*((0, size - 1) for size in shape))))
    turned = corners[:, turn.order]
    turned = np.where(turn.flipped, turned.max(axis=0) - turned, turned)
    shifts = corners @ to_grid[:3, :3].T + to_grid[:3, 3] - turned
    start = np.rint(shifts[0])
    if not np.abs(shifts - start).max() <= _SAME_PLACE_VOXELS:
        return None
    return turn, tuple(map(int, start))


def realigned(volume: Volume, grid: Volume) -> Array | None:
    """Return `volume`'s voxels in `grid`'s storage order, or None if the grids differ.

    A file that ITK or nibabel derived from a scan has the affine that this library read, so the
    grids are compared as each library places them.
    """
    orientations = set()
    affine_pairs = zip(get_candidate_affines(volume), get_candidate_affines(grid), strict=True)
    for affine, grid_affine in affine_pairs:
        placed = placement(volume.shape, affine, grid_affine)
        if placed and not any(placed[1]) and placed[0].permute(volume.shape) == grid.shape:
            orientations.add(placed[0])
    if len(orientations) > 1:
        require_consistent_header(volume)
        require_consistent_header(grid)
        placed = placement(volume.shape, volume.affine, grid.affine)
        orientations = {placed[0]} & orientations if placed else set()
    return orientations.pop().view(volume.voxels) if orientations else None


def mask_on_grid(mask: Volume, grid: Volume, grid_name: str) -> Array:
    """A mask's voxels in `grid`'s storage order. A mask on any other grid is refused."""
    voxels = realigned(mask, grid)
    if voxels is None:
        raise off_grid(mask, grid, grid_name)
    return voxels


def off_grid(mask: Volume, grid: Volume, grid_name: str) -> IbunetError:
    """The refusal of a mask whose voxels are not a grid's."""
    return IbunetError(
        f"The mask ({_describe(mask)}) is not on the grid of {grid_name} ({_describe(grid)}); "
        f"their centres are {np.linalg.norm(_centre(mask) - _centre(grid)):.1f} mm apart.",
        f"Check that the two belong together, and export the mask on the grid of {grid_name}.",
    )


def channels_on_grid(scan: Volume, grid: Volume) -> tuple[Array, float]:
    """Return a scan's channels on `grid`, and the fraction of `grid` that they cover.

    Channels on another grid are interpolated linearly.
    """
    if scan.series and grid.series and not scan.series.aligned_with(grid.series):
        raise IbunetError(
            "This channel has another frame of reference than the first.",
            "Register the channels to each other.",
        )
    _require_relative_position(scan, grid)
    voxels = realigned(scan, grid)
    if voxels is not None:
        return voxels.reshape(-1, *grid.shape), 1.0
    if not (has_orientation(scan) and has_orientation(grid)):
        raise IbunetError(
            "The channels have different grids, and a header states no orientation.",
            "Resample the channels onto one grid.",
        )
    to_scan = np.linalg.inv(scan.affine) @ grid.affine

    def moved(array: Array, order: Literal[0, 1], mode: Any) -> Array:
        return ndimage.affine_transform(
            array, to_scan, output_shape=grid.shape, order=order, mode=mode
        )

    covered = moved(np.ones(scan.shape, np.uint8), 0, "grid-constant")
    if not covered.any():
        raise IbunetError(
            f"This channel ({_describe(scan)}) does not overlap the first ({_describe(grid)}).",
            "Register the channels to each other.",
        )
    # The darkest value stands for air in every modality; 0 would be water in CT.
    channels = scan.channels.astype(np.float32, copy=False)
    resampled = [np.where(covered, moved(c, 1, "nearest"), c.min()) for c in channels]
    return np.stack(resampled), np.count_nonzero(covered) / covered.size


def _require_relative_position(scan: Volume, grid: Volume) -> None:
    """Raise if the qforms and the sforms register two channels differently."""
    headers = [get_file_header(volume) for volume in (scan, grid)]
    if not any(header and header.is_position_ambiguous for header in headers):
        return
    _, *transforms = map(np.linalg.solve, get_candidate_affines(scan), get_candidate_affines(grid))
    corners = np.array([[*corner, 1] for corner in product(*((0, size) for size in grid.shape))]).T
    if np.abs((transforms[0] - transforms[1]) @ corners).max() <= _SAME_PLACE_VOXELS:
        return
    # A channel with one transform was resampled onto the other by ITK or by nibabel.
    if all(h and h.is_position_ambiguous for h in headers) or realigned(scan, grid) is None:
        raise IbunetError(
            "The qform and the sform give this channel different positions relative to the first.",
            TRANSFORM_HINT,
        )


def _centre(volume: Volume) -> Array:
    return volume.affine[:3] @ [*((np.array(volume.shape) - 1) / 2), 1]


def _describe(volume: Volume) -> str:
    centre = ", ".join(f"{value:.1f}" for value in _centre(volume))
    return f"{dims(volume.shape)} voxels of {dims(volume.spacing_mm)} mm around [{centre}]"
