"""Reading and writing one scan or mask, as users do."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from ibunet.errors import naming
from ibunet.storage import PathLike
from ibunet.volumes.contents import as_mask
from ibunet.volumes.file_header import require_consistent_header
from ibunet.volumes.files import located, read_grid, read_stored, write_stored
from ibunet.volumes.geometry import realigned
from ibunet.volumes.reading import on_grid, own_grid
from ibunet.volumes.selection import Selection, Structures, parse_wanted
from ibunet.volumes.series import Series
from ibunet.volumes.structures import laid_on
from ibunet.volumes.volume import Volume

Like = PathLike | Volume | None


def read_volume(
    path: PathLike,
    *,
    like: Like = None,
    structures: Structures = None,
    series: str | None = None,
    orientation: str | None = None,
    allow_missing_slices: bool = False,
) -> Volume:
    """Read a scan or a mask. PET from DICOM is in body-weight SUV.

    Args:
        path: A file, or a DICOM series as its folder or any one of its files.
        like: A mask's scan. The mask then comes on its grid, which an RTSTRUCT needs.
        structures: Those of a mask to read as the values 1, 2, …; by default all.
        series: Which of several series in the folder of `path` or of `like` is meant.
        orientation: As for `check`.
        allow_missing_slices: Whether to read a DICOM series whose tags state more slices than it
            has, such as one that was cropped deliberately.
    """
    wanted = tuple(parse_wanted(structures))
    source = located(Path(path), mask=True if like or wanted else None, choice=series)
    choice = series or (source if isinstance(source, Series) else None)
    if isinstance(source, Series):
        source = replace(source, allow_missing_slices=allow_missing_slices)
    stored = read_stored(source, orientation)
    grid = grid_of(like, choice, orientation, allow_missing_slices)
    with naming(file=source):
        if isinstance(stored, Volume) and not grid:
            require_consistent_header(stored)
            if not wanted:
                return stored
        if isinstance(stored, Volume):
            stored = _widened(stored, grid) if grid else as_mask(stored)
        selection = Selection(wanted, alone=True) if wanted else None
        return on_grid(stored, grid or own_grid(stored), selection)


def write_volume(volume: Volume, path: PathLike, *, like: Like = None) -> None:
    """Write a scan or a mask in the format of the file's ending, whole or not at all.

    `like` is a mask's scan. A SEG or an RTSTRUCT needs it as DICOM, unless the mask came from it.
    """
    grid = grid_of(like, None)
    write_stored(_widened(volume, grid) if grid else volume, Path(path))


def grid_of(
    like: Like,
    choice: str | Series | None,
    orientation: str | None = None,
    allow_missing_slices: bool = False,
) -> Volume | None:
    """The grid of a scan, if one is given."""
    if like is None or isinstance(like, Volume):
        return like
    source = located(Path(like), mask=False, choice=choice)
    if isinstance(source, Series):
        source = replace(source, allow_missing_slices=allow_missing_slices)
    grid = read_grid(source, orientation)
    with naming(file=source):
        require_consistent_header(grid)
    return grid


def _widened(mask: Volume, grid: Volume) -> Volume:
    """A mask on the whole of a grid of which it may have only a part."""
    mask = as_mask(mask)
    if (voxels := realigned(mask, grid)) is None:
        require_consistent_header(mask)
        box, inside = laid_on(mask.voxels, mask.affine, grid)
        voxels = np.zeros(grid.shape, inside.dtype, order="F")
        voxels[box] = inside
    return Volume(np.asfortranarray(voxels), grid.affine, grid.header, mask.segments)
