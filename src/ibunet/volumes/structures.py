"""Named structures as RTSTRUCT, SEG and Slicer files hold them: apart, and on no fixed grid."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from itertools import product

import numpy as np

from ibunet.errors import IbunetError
from ibunet.volumes.file_header import get_candidate_affines
from ibunet.volumes.geometry import off_grid, placement
from ibunet.volumes.volume import Array, Box, Segment, Volume, blank, bounding_box, membership

Piece = tuple[Box, Array]  # a box of a grid, and which of its voxels belong to a structure


@dataclass(frozen=True)
class Structure:
    """`segment.values` is empty if the file gives it no label value.

    Attributes:
        pieces: Its voxels on a grid, computed when they are asked for.
        drawn: False for a name that an RTSTRUCT lists without contours.
        file: Which of a drawing's files has it.
        frame: The frame of reference of an RTSTRUCT's ROI.
    """

    segment: Segment
    pieces: Callable[[Volume], Iterator[Piece]]
    drawn: bool = True
    file: int = 0
    frame: str = ""


@dataclass(frozen=True)
class Drawing:
    """The structures of one scan, and the grids that they were stored on, if any."""

    structures: Sequence[Structure]
    grids: Sequence[Volume] = ()


def covering(grids: Sequence[Volume]) -> Volume:
    """The first grid, grown to hold the others."""
    if not grids:
        raise IbunetError(
            "Contours have no grid of their own.",
            "Give their series too: with --like, or in the dataset that holds them.",
        )
    first = grids[0]
    corners = [
        np.linalg.solve(first.affine, grid.affine @ [*corner, 1])[:3]
        for grid in grids
        for corner in product(*((0, size - 1) for size in grid.shape))
    ]
    low, high = np.rint(np.min(corners, axis=0)), np.rint(np.max(corners, axis=0))
    shape = [max(2, int(size)) for size in high - low + 1]
    return blank(shape, _moved(first.affine, low))


def laid_on(voxels: Array, affine: Array, grid: Volume) -> Piece:
    """Voxels that are some of a grid's, in its order. Empty ones may lie beyond it."""
    error = None
    own_affine, itk_affine, _ = get_candidate_affines(grid)
    for grid_affine in (itk_affine, own_affine):  # Slicer draws on the scan as ITK places it
        if (placed := placement(voxels.shape, affine, grid_affine)) is None:
            continue
        turned = placed[0].view(voxels)
        inside = bounding_box(turned)
        if not inside[0].stop:
            return inside, turned[inside]
        sides = zip(inside, placed[1], strict=True)
        box = tuple(slice(side.start + offset, side.stop + offset) for side, offset in sides)
        if all(s.start >= 0 and s.stop <= size for s, size in zip(box, grid.shape, strict=True)):
            return box, turned[inside]
        error = IbunetError(
            "The mask has voxels outside its scan.",
            "Check that the two belong together, and that the scan has all its slices.",
        )
    raise error or off_grid(Volume(voxels, affine), grid, "its scan")


def slicing(voxels: Array) -> Callable[[Segment], Iterator[tuple[int, Array]]]:
    """A function that gives a segment's (I, J, 1) slices with their index, skipping empty ones."""
    present = [set(np.unique(plane[plane != 0]).tolist()) for plane in voxels.T]

    def slices(segment: Segment) -> Iterator[tuple[int, Array]]:
        for index, values in enumerate(present):
            if found := values.intersection(segment.values):
                yield index, membership(voxels[..., index : index + 1].T, list(found)).T

    return slices


def layer_structures(
    segments: Sequence[Segment], voxels: Callable[[], Array], affine: Array
) -> list[Structure]:
    """The segments of a label map, which is read when one of them is needed."""
    sliced = cache(lambda: slicing(voxels()))

    def pieces(segment: Segment, grid: Volume) -> Iterator[Piece]:
        for index, plane in sliced()(segment):
            yield laid_on(plane, _moved(affine, [0, 0, index]), grid)

    return [Structure(replace(s, values=s.values[:1]), partial(pieces, s)) for s in segments]


def as_drawing(mask: Volume) -> Drawing:
    """A label map by its segments."""
    return Drawing(layer_structures(mask.segments, lambda: mask.voxels, mask.affine), [mask])


def _moved(affine: Array, voxels: Sequence[int] | Array) -> Array:
    moved = affine.copy()
    moved[:3, 3] += affine[:3, :3] @ voxels
    return moved
