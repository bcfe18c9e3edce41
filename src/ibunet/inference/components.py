"""Keeping only the largest connected component."""

from collections.abc import Mapping

import numpy as np
from scipy import ndimage

from ibunet.datasets.labels import LabelScheme
from ibunet.models.card import Postprocessing
from ibunet.volumes.volume import Array, bounding_box, membership


def postprocess(mask: Array, labels: LabelScheme, rule: Postprocessing) -> Array:
    """The mask with the smaller components that `rule` names turned to background."""
    if rule == Postprocessing():
        return mask
    mask = mask.copy("K")
    inside = mask[bounding_box(mask)]
    if rule.foreground:
        _keep_largest(inside, inside != 0, {})
    for index, label in enumerate(labels.labels):
        if label.name in rule.labels:
            replacements = _get_remaining_values(labels, index) if labels.combined else {}
            _keep_largest(inside, membership(inside, label.values), replacements)
    return mask


def _get_remaining_values(labels: LabelScheme, index: int) -> dict[int, int]:
    """Map each value of a region to the value of the other regions that share it, if any."""
    values = {labels.get_members(value): value for value in labels.values}
    own_values = labels.labels[index].values
    return {value: values.get(labels.get_members(value) - {index}, 0) for value in own_values}


def _keep_largest(mask: Array, region: Array, replacements: Mapping[int, int]) -> None:
    """In place. Voxels that share a corner are connected. Removed values default to 0."""
    if not region.any():
        return
    box = bounding_box(region)
    parts, _ = ndimage.label(region[box], np.ones((3, 3, 3)))
    sizes = np.bincount(parts[region[box]])
    # Equals all stay: choosing between them would depend on the storage order.
    is_removed = region[box] & (sizes < sizes.max())[parts]
    removed = mask[box][is_removed]
    mask[box][is_removed] = sum((removed == old) * new for old, new in replacements.items())
