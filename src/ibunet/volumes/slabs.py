"""From the planar contours of a structure, in RAS+ millimetres, to the voxels of a grid."""

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, product
from typing import NamedTuple

import numpy as np

from ibunet.errors import IbunetError
from ibunet.volumes.contours import fill
from ibunet.volumes.structures import Piece
from ibunet.volumes.volume import Array, Volume

_SLICE_TOLERANCE = 0.25  # of the distance between slices
_SAME_PLANE_MM = 0.05
_TIE_BREAK_MM = 0.02  # exceeds the rounding of coordinates, so no boundary meets a voxel centre
_MAX_CONTIGUOUS_GAP = 1.6  # of the plane spacing; a plane without contours doubles the gap
_FINE_PIXELS = 4096


class _Slab(NamedTuple):
    """The contours of one plane, and the range of heights along the normal that they stand for."""

    contours: Sequence[Array]
    low_mm: float
    high_mm: float


def get_plane_spacing(contours: Sequence[Array]) -> float | None:
    """Return the distance between a structure's planes in mm, or None if no gap recurs."""
    gaps = np.diff(_group_planes(contours, _basis(contours)[2])[1])
    # The smallest gap that recurs; one stray plane must not thin all the others.
    similar_gaps = [gaps[np.abs(gaps / gap - 1) < 0.2] for gap in np.unique(gaps.round(2))]
    return next((float(similar.mean()) for similar in similar_gaps if len(similar) > 1), None)


def rasterise(
    contours: Sequence[Array],
    grid: Volume,
    *,
    is_own_grid: bool,
    is_per_slice: bool,
    get_default_spacing: Callable[[], float | None],
) -> Iterator[Piece]:
    """Return the voxels of one structure, whose planes each stand for a slab.

    Args:
        contours: Closed planar polygons of shape (n, 3).
        grid: The grid to rasterise on.
        is_own_grid: Whether `grid` is the series that the contours reference.
        is_per_slice: Whether a contour on a slice of its own grid stands for that slice alone.
        get_default_spacing: Gives the plane spacing in mm for a structure with too few planes.
    """
    to_grid = np.linalg.inv(grid.affine)
    polygons = [contour @ to_grid[:3, :3].T + to_grid[:3, 3] for contour in contours]
    thickness = np.max([np.ptp(polygon, axis=0) for polygon in polygons], axis=0)
    axis = 2 if thickness[2] < _SLICE_TOLERANCE else int(thickness.argmin())
    is_parallel = bool(thickness[axis] < _SLICE_TOLERANCE)
    slice_mm = float(1 / np.linalg.norm(to_grid[axis, :3]))
    normal = to_grid[axis, :3] * slice_mm if is_parallel else _basis(contours)[2]
    # The sign decides ties, so it must not depend on the storage order.
    normal = normal * np.sign(normal[np.abs(normal).round(4).argmax()])
    planes, heights = _group_planes(contours, normal)
    indices = np.array([plane[0].mean(axis=0) @ to_grid[axis, :3] for plane in planes])
    indices += to_grid[axis, 3]
    if (
        is_own_grid
        and is_parallel
        and np.abs(indices - indices.clip(0, grid.shape[axis] - 1)).max() > 0.51
    ):
        found = "It has contours beyond the scan's first or last slice."
        raise IbunetError(found, "Export the series again, with all its slices.")
    points = np.concatenate(polygons)
    if (points.max(axis=0) < -0.5).any() or (points.min(axis=0) + 0.5 > grid.shape).any():
        raise IbunetError("It lies outside the scan.", "Check that the two belong together.")

    slice_indices = np.rint(indices)
    is_on_slices = is_parallel and np.abs(indices - slice_indices).max() < _SLICE_TOLERANCE
    is_on_slices = is_on_slices and len(set(slice_indices)) == len(planes)
    if is_on_slices and is_own_grid and (is_per_slice or not _skips_slices(planes, slice_indices)):
        return _fill_slices(dict(zip(map(int, slice_indices), planes, strict=True)), axis, grid)
    spacing_mm = get_plane_spacing(contours)
    if spacing_mm is None or is_per_slice:
        default_mm = get_default_spacing() or (slice_mm if is_on_slices or is_own_grid else None)
        spacing_mm = min(filter(None, [default_mm, *np.diff(heights)]), default=None)
    if spacing_mm is None:
        found = "Its contours lie between the scan's slices, and are too few to interpolate."
        raise IbunetError(found, "Give the series on which they were drawn.")
    slabs = _make_slabs(planes, heights, spacing_mm)
    if not is_parallel:
        return _fill_oblique_slabs(slabs, normal, grid)
    steps = np.arange(grid.shape[axis])[:, None] * grid.affine[:3, axis]
    return _fill_slices(_assign_slices(slabs, (grid.affine[:3, 3] + steps) @ normal), axis, grid)


def _group_planes(contours: Sequence[Array], normal: Array) -> tuple[list[list[Array]], Array]:
    """Return the contours of each plane, and the planes' ascending heights along `normal`."""
    heights = np.array([contour.mean(axis=0) @ normal for contour in contours])
    order = np.argsort(heights, kind="stable")
    groups = np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_PLANE_MM) + 1)
    planes = [[contours[index] for index in group] for group in groups]
    return planes, np.array([heights[group].mean() for group in groups])


def _skips_slices(planes: Sequence[Sequence[Array]], slice_indices: Array) -> bool:
    """Return whether one continuous structure is contoured on every second or further slice."""
    steps = np.abs(np.diff(slice_indices))
    if len(steps) < 2 or np.median(steps) < 2 or np.mean(steps == np.median(steps)) <= 0.5:
        return False
    normal = _basis([contour for plane in planes for contour in plane])[2]
    projected = [points - np.outer(points @ normal, normal) for points in map(np.vstack, planes)]
    overlaps = [
        (np.minimum(a.max(0), b.max(0)) - np.maximum(a.min(0), b.min(0)) > -_SAME_PLANE_MM).all()
        for a, b in pairwise(projected)
    ]
    return bool(np.mean(overlaps) > 0.5)


def _make_slabs(
    planes: Sequence[Sequence[Array]], heights: Array, spacing_mm: float
) -> list[_Slab]:
    """Extend each plane halfway to a contiguous neighbour, and by half a spacing elsewhere."""
    gaps = np.diff(heights)
    is_contiguous = gaps < _MAX_CONTIGUOUS_GAP * spacing_mm
    for index in range(len(gaps) - 2):  # three equal gaps are a section with thicker slices
        if np.ptp(gaps[index : index + 3]) < 0.1 * gaps[index]:
            is_contiguous[index : index + 3] = True
    lows, highs = heights - spacing_mm / 2, heights + spacing_mm / 2
    middles = (heights[:-1] + gaps / 2)[is_contiguous]
    highs[:-1][is_contiguous] = lows[1:][is_contiguous] = middles
    return list(map(_Slab, planes, lows - _TIE_BREAK_MM, highs - _TIE_BREAK_MM))


def _assign_slices(slabs: Sequence[_Slab], slice_heights: Array) -> dict[int, Sequence[Array]]:
    """Return, by slice index, the contours of the slab that contains the slice's centre."""
    runs: list[list[_Slab]] = []
    for slab in slabs:
        if not runs or slab.low_mm > runs[-1][-1].high_mm:
            runs.append([])
        runs[-1].append(slab)
    contours_by_slice: dict[int, Sequence[Array]] = {}
    half_slice_mm = abs(slice_heights[1] - slice_heights[0]) / 2
    for run in runs:
        contained = {
            int(index): slab.contours
            for slab in run
            for index in np.flatnonzero(
                (slab.low_mm <= slice_heights) & (slice_heights < slab.high_mm)
            )
        }
        contours_by_slice |= contained
        distances = np.abs(slice_heights - (run[0].low_mm + run[-1].high_mm) / 2)
        if not contained and distances.min() <= half_slice_mm:  # thinner than one slice
            contours_by_slice.setdefault(int(distances.argmin()), run[len(run) // 2].contours)
    return contours_by_slice


def _fill_slices(
    contours_by_slice: dict[int, Sequence[Array]], axis: int, grid: Volume
) -> Iterator[Piece]:
    to_slice = np.delete(np.linalg.inv(grid.affine)[:3], axis, axis=0)
    for index, contours in contours_by_slice.items():
        if 0 <= index < grid.shape[axis]:
            polygons = [contour @ to_slice[:, :3].T + to_slice[:, 3] for contour in contours]
            box, pixels = fill(polygons, np.delete(grid.shape, axis).tolist())
            yield (*box[:axis], slice(index, index + 1), *box[axis:]), np.expand_dims(pixels, axis)


def _fill_oblique_slabs(slabs: Sequence[_Slab], normal: Array, grid: Volume) -> Iterator[Piece]:
    """Look up the voxel centres within each slab in a finer drawing of its contours."""
    in_plane = _basis([contour for slab in slabs for contour in slab.contours])[:2]
    basis = np.vstack([in_plane, normal])
    to_plane = np.vstack([basis @ grid.affine[:3], [0, 0, 0, 1]])
    for slab in slabs:
        projected = [contour @ in_plane.T for contour in slab.contours]
        points = np.concatenate(projected)
        low = np.append(points.min(axis=0), slab.low_mm)
        high = np.append(points.max(axis=0), slab.high_mm)
        pixel = max(grid.spacing_mm.min() / 8, (high - low).max() / _FINE_PIXELS)
        polygons = [(contour - low[:2]) / pixel for contour in projected]
        fine = np.pad(fill(polygons, [_FINE_PIXELS + 1] * 2)[1], 1)
        corners = [[*corner, 1] for corner in product(*zip(low, high, strict=True))]
        ends = np.linalg.solve(to_plane, np.transpose(corners))[:3]
        first = np.clip(np.ceil(ends.min(axis=1)), 0, grid.shape).astype(int)
        stop = np.clip(np.floor(ends.max(axis=1)) + 1, first, grid.shape).astype(int)
        box = tuple(map(slice, first.tolist(), stop.tolist()))
        i, j, k = np.ogrid[box]
        u, v, w = (a * i + b * j + c * k + d for a, b, c, d in to_plane[:3])
        u, v = (
            np.clip(np.rint((values - low[axis]) / pixel) + 1, 0, fine.shape[axis] - 1).astype(int)
            for axis, values in enumerate((u, v))
        )
        yield box, fine[u, v] & (low[2] <= w) & (w < high[2])


def _basis(contours: Sequence[Array]) -> Array:
    """Two directions in the contours' planes, and their normal."""
    centred = np.concatenate([contour - contour.mean(axis=0) for contour in contours])
    return np.linalg.eigh(centred.T @ centred)[1].T[::-1]
