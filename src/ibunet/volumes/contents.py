"""What the voxels of a scan and of a mask must be."""

from collections import Counter
from dataclasses import replace

import numpy as np

from ibunet.errors import IbunetError
from ibunet.volumes.volume import (
    MAX_LABEL_VALUE,
    Array,
    ChannelSource,
    Segment,
    Volume,
    bounding_box,
    check_label_count,
    check_size,
)

_ROUNDING = 0.1  # a scaled integer file is off by less; interpolated labels are off by more


def as_scan(volume: Volume) -> Volume:
    """The volume as float32 channels. NaN, infinite and constant channels are refused."""
    check_size(volume.shape, len(volume.channels))
    channels = volume.channels.astype(np.float32, copy=False)
    for index, channel in enumerate(channels):
        which = "The scan" if len(channels) == 1 else f"Channel {index}"
        low, high = channel.min(), channel.max()
        if not (np.isfinite(low) and np.isfinite(high)):
            bad = ~np.isfinite(channel)
            first = tuple(int(at) for at in np.unravel_index(bad.argmax(), bad.shape))
            raise IbunetError(
                f"{which} has {np.count_nonzero(bad)} NaN or infinite voxel(s), first at {first}.",
                "Replace them with the background's value.",
            )
        if low == high:
            raise IbunetError(f"{which} is constant: every voxel is {low:g}.", "Export it again.")
    told = len(volume.modalities) == len(channels)
    modalities = volume.modalities if told else ("",) * len(channels)
    sources = volume.sources
    if len(sources) != len(channels):
        description = volume.series.shown(volume.series.description) if volume.series else ""
        sources = (ChannelSource(description),) * len(channels)
    return Volume(channels, volume.affine, volume.header, modalities=modalities, sources=sources)


def as_mask(mask: Volume) -> Volume:
    """The volume as unsigned integers. Values close to a whole number are rounded."""
    voxels = mask.voxels
    if voxels.ndim == 4:
        raise IbunetError(
            f"The mask has {len(voxels)} channels.", "Merge them into one map of label values."
        )
    if voxels.dtype.kind == "f":
        whole = np.rint(voxels)
        with np.errstate(invalid="ignore"):
            between = ~(np.abs(voxels - whole) <= _ROUNDING)
        if between.any():
            raise IbunetError(
                f"The mask holds {voxels[between][0]:g}, which is not a whole number.",
                "Export it again, with nearest-neighbour interpolation.",
            )
        voxels = whole
    low, high = int(voxels.min()), int(voxels.max())
    if low < 0 or high > MAX_LABEL_VALUE:
        raise IbunetError(
            f"The mask holds values from {low} to {high}.",
            "Use 0 for the background and positive whole numbers for labels.",
        )
    return replace(mask, voxels=voxels.astype(np.min_scalar_type(high), copy=False))


def label_counts(mask: Array) -> dict[int, int]:
    """The number of voxels with each non-zero value."""
    inside = mask[bounding_box(mask)].ravel("K")
    values, counts = np.unique(inside[inside != 0], return_counts=True)
    return dict(zip(values.tolist(), counts.tolist(), strict=True))


def with_segments(volume: Volume) -> Volume:
    """The volume as a mask in which every value has a name, if only its number."""
    mask = as_mask(volume)
    named = {value for segment in mask.segments for value in segment.values}
    unnamed = [value for value in label_counts(mask.voxels) if value not in named]
    check_label_count(len(mask.segments) + len(unnamed))
    return replace(mask, segments=(*mask.segments, *(Segment(str(v), (v,)) for v in unnamed)))


def smallest_whole(voxels: Array) -> Array:
    """Floats as 16-bit integers if that changes no value, as in most CT and MR."""
    for kind in (np.int16, np.uint16):
        with np.errstate(invalid="ignore"):
            if np.array_equal(whole := voxels.astype(kind), voxels):
                return whole
    return voxels


def overlapping(mask: Volume) -> list[Segment]:
    """The segments of a mask that share a voxel with another."""
    owners = Counter(value for segment in mask.segments for value in segment.values)
    shared = {value for value, count in owners.items() if count > 1}
    shared = shared and shared & label_counts(mask.voxels).keys()
    return [segment for segment in mask.segments if shared.intersection(segment.values)]
