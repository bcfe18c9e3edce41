"""What a predicted mask records about itself, in every format that ibunet writes."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ibunet.volumes.contents import label_counts
from ibunet.volumes.geometry import Orientation
from ibunet.volumes.volume import Segment, Volume, bounding_box, box_shape

ALGORITHM_NAME = "ibunet"
_TRAINING_MARK = "training"


def add_provenance(mask: Volume, *, is_training_case: bool) -> Volume:
    """Return the mask with a checksum of its voxels, and whether the model trained on its scan."""
    provenance = _compute_checksum(mask) + f" {_TRAINING_MARK}" * is_training_case
    return replace(mask, segments=tuple(replace(s, provenance=provenance) for s in mask.segments))


def is_prediction(segments: Sequence[Segment]) -> bool:
    """Return whether ibunet predicted the mask, which may have been edited since."""
    return any(segment.algorithm.startswith(ALGORITHM_NAME) for segment in segments)


def is_training_prediction(segments: Sequence[Segment]) -> bool:
    """Return whether the model that predicted the mask was trained on its scan."""
    return any(_TRAINING_MARK in segment.provenance.split() for segment in segments)


def is_unedited_prediction(mask: Volume) -> bool:
    """Return whether a mask with all its segments has the voxels that ibunet predicted."""
    checksums = {segment.provenance.partition(" ")[0] for segment in mask.segments} - {""}
    return bool(checksums) and checksums == {_compute_checksum(mask)}


def _compute_checksum(mask: Volume) -> str:
    """Return a checksum that is independent of the format, the axis order and the label values."""
    stored_box = bounding_box(mask.voxels)
    inside = mask.voxels[stored_box]
    counts = label_counts(inside)
    sizes = {s.name: sum(counts.get(value, 0) for value in s.values) for s in mask.segments}
    foreground = Orientation.of(mask.affine).view(inside != 0)
    centre = [(side.start + side.stop - 1) / 2 for side in stored_box]
    # The offset keeps round coordinates away from a rounding boundary.
    position_mm = np.floor(mask.affine[:3] @ [*centre, 1] + 0.3719) * all(box_shape(stored_box))
    facts = sorted(item for item in sizes.items() if item[1]), position_mm.astype(int).tolist()
    return f"{zlib.crc32(np.packbits(foreground).tobytes(), zlib.crc32(repr(facts).encode())):08x}"
