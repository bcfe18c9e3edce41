"""Whether a scan suits a model, and the softer signs that its mask needs review."""

from collections.abc import Mapping, Sequence

import numpy as np

from ibunet.datasets.compatibility import ScanProfile, find_geometry_mismatches, make_mismatch_error
from ibunet.datasets.sides import parse_side
from ibunet.errors import listed
from ibunet.models.card import ModelCard
from ibunet.planning.expectations import find_mismatches, get_geometry_ranges
from ibunet.volumes.file_header import (
    has_orientation,
    make_orientation_error,
    require_consistent_header,
)
from ibunet.volumes.volume import Array, Volume

_MAX_USUAL_RATIO = 2  # beyond the training range, of a volume, a spacing or a field of view


def check_scan(scan: Volume, card: ModelCard, *, allow_mismatch: bool) -> list[str]:
    """Raise if the scan does not suit the model, and return the flags of its softer differences."""
    plan = card.settings.plan
    # An imported model resolves an ambiguous header as ITK did for its training scans.
    if not plan.is_read_as_stored(scan):
        require_consistent_header(scan)
    flags = []
    if not has_orientation(scan):
        named = [label.name for label in card.settings.labels.labels if parse_side(label.name)[0]]
        if sided := plan.one_sided or named:
            raise make_orientation_error(f"the model's label {listed(sided)} has a side")
        flags.append("scan has no orientation")
    if plan.as_stored and not plan.stored_axes:
        flags.append("training orientation unknown")
    profile = ScanProfile.from_scan(scan, plan.get_spacing(scan))
    if mismatches := find_mismatches(profile, plan):
        if not allow_mismatch:
            raise make_mismatch_error(mismatches)
        flags.append("scan does not suit the model")
    elif find_geometry_mismatches(profile, *get_geometry_ranges(plan), _MAX_USUAL_RATIO):
        flags.append("spacing or field of view outside the training range")
    return flags


def find_label_flags(
    mask: Array, volumes_ml: Mapping[str, float], card: ModelCard
) -> dict[str, Sequence[str]]:
    """Return for each label how it differs from the training masks, as far as they are known."""
    training_range = card.settings.plan.training_range
    faces = [np.moveaxis(mask, axis, 0)[index] for axis in range(3) for index in (0, -1)]
    edge_values = {value for face in faces for value in np.unique(face[face != 0]).tolist()}
    flags: dict[str, Sequence[str]] = {}
    for label in card.settings.labels.labels:
        volume_ml, seen = (
            volumes_ml[label.name],
            training_range and training_range.labels.get(label.name),
        )
        low_ml, high_ml = seen.volume_ml if seen else (0, np.inf)
        signs = {
            "structure missing": not volume_ml and (not seen or seen.is_always_present),
            "volume below the training range": 0 < volume_ml < low_ml / _MAX_USUAL_RATIO,
            "volume above the training range": volume_ml > high_ml * _MAX_USUAL_RATIO,
            "cut by the scan's edge": bool(edge_values & set(label.values))
            and not (seen and seen.touches_edge),
        }
        flags[label.name] = [flag for flag, is_set in signs.items() if is_set]
    return flags
