"""Reading a scan or a mask, in whichever format it comes."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ibunet.errors import IbunetError, listed, naming
from ibunet.volumes.contents import as_mask, as_scan, label_counts
from ibunet.volumes.file_header import get_file_header
from ibunet.volumes.files import located, read_stored
from ibunet.volumes.geometry import axis_code, channels_on_grid, mask_on_grid
from ibunet.volumes.selection import Selection
from ibunet.volumes.series import Source
from ibunet.volumes.structures import Drawing, as_drawing, covering
from ibunet.volumes.volume import Segment, Volume, check_size, voxel_ml


def read_scan(
    sources: Sequence[Source], orientation: str | None = None, *, stack_channels: bool = False
) -> Volume:
    """Return the channels of all `sources` as one float32 volume on the first one's grid.

    Args:
        sources: One file or series per channel, or per group of channels.
        orientation: Resolves ambiguous file headers; see `parse_orientation`.
        stack_channels: Whether files with one shape, spacing and axis code are stacked voxel by
            voxel whatever their origins, as nnU-Net does.
    """
    first = _read_channels(sources[0], orientation)
    channels, modalities, channel_sources = [first.voxels], first.modalities, first.sources
    for source in sources[1:]:
        scan = _read_channels(source, orientation)
        with naming(file=source):
            is_stacked = stack_channels and _is_stackable(scan, first)
            voxels, coverage = (scan.voxels, 1.0) if is_stacked else channels_on_grid(scan, first)
            channels.append(voxels)
            check_size(first.shape, sum(map(len, channels)))
        first_ml, own_ml = (math.prod(v.shape) * voxel_ml(v.affine) for v in (first, scan))
        overlap = min(1.0, coverage * max(1.0, first_ml / own_ml))
        modalities += scan.modalities
        channel_sources += tuple(
            replace(s, coverage=coverage, overlap=overlap) for s in scan.sources
        )
    voxels = np.concatenate(channels) if sources[1:] else first.voxels
    return replace(first, voxels=voxels, modalities=modalities, sources=channel_sources)


def _is_stackable(scan: Volume, first: Volume) -> bool:
    header, first_header = get_file_header(scan), get_file_header(first)
    if not (header and first_header and scan.shape == first.shape):
        return False
    return np.allclose(header.stored_spacing, first_header.stored_spacing, rtol=1e-4) and (
        axis_code(header.itk_affine) == axis_code(first_header.itk_affine)
        or not (header.has_orientation and first_header.has_orientation)
    )


def _read_channels(source: Source, orientation: str | None) -> Volume:
    source = located(source, mask=False)
    stored = read_stored(source, orientation)
    with naming(file=source):
        if isinstance(stored, Drawing):
            raise IbunetError("This is a mask, not a scan.", "Give the scan that it was drawn on.")
        return as_scan(stored)


def open_mask(source: Source, orientation: str | None = None) -> Volume | Drawing:
    """A label map as unsigned integers, or named structures that are yet to be painted."""
    stored = read_stored(located(source, mask=True), orientation)
    with naming(file=source):
        return stored if isinstance(stored, Drawing) else as_mask(stored)


def own_grid(*masks: Volume | Drawing) -> Volume:
    """The grid for masks without a scan: a label map's, else one that holds all their voxels."""
    plain = [mask for mask in masks if isinstance(mask, Volume)]
    drawn = [grid for mask in masks if isinstance(mask, Drawing) for grid in mask.grids]
    return plain[0] if plain else covering(drawn)


def on_grid(
    mask: Volume | Drawing,
    grid: Volume,
    selection: Selection | None,
    *,
    grid_name: str = "its scan",
    predicted: bool = False,
) -> Volume:
    """A mask in `grid`'s storage order, with the values of `selection` or else its own."""
    if isinstance(mask, Volume):
        voxels = mask_on_grid(mask, grid, grid_name)
        mask = Volume(voxels, grid.affine, grid.header, segments=mask.segments)
        if selection is None:
            return mask
        if not any(segment.named for segment in mask.segments):
            # A model that was trained on unnamed labels calls them by their values.
            mask = replace(mask, segments=selection.legend)
        named = {value for segment in mask.segments for value in segment.values}
        if (values := set(label_counts(voxels))) - named or not named:
            _require_values(values, selection)
            names = [Segment(wanted.name, (wanted.value,)) for wanted in selection.wanted]
            return replace(mask, segments=tuple(names))
        mask = as_drawing(mask)
    if selection is None:
        selection = replace(Selection.of_all(s.segment for s in mask.structures), alone=True)
        predicted = True  # nothing was asked for, so nothing can be lacking
    return selection.paint(mask, grid, predicted=predicted)


def _require_values(values: set[int], selection: Selection) -> None:
    """Refuse a mask without names unless its values can only mean the chosen structures."""
    if selection.invented or values - {wanted.value for wanted in selection.wanted}:
        raise IbunetError(
            f"The mask has the values {listed(sorted(values))} without names, and the others have "
            f"the structures {listed(wanted.name for wanted in selection.wanted)}.",
            "Name the structures of the values 1, 2, … in order with --structure.",
        )


def read_mask(
    source: Source,
    grid: Volume | None = None,
    selection: Selection | None = None,
    orientation: str | None = None,
) -> Volume:
    """A mask on its scan's `grid`, or else on its own."""
    mask = open_mask(source, orientation)
    with naming(file=source):
        return on_grid(mask, grid or own_grid(mask), selection)
