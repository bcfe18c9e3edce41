"""Dice, surface Dice, HD95 and Hausdorff distance of one label, as MONAI defines them."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ibunet.datasets.labels import LabelScheme
from ibunet.volumes.volume import Array, bounding_box, enclosing, get_shear, membership

TOLERANCE_MM = 1.0
DEFINITIONS = {
    "surface": "the voxels of a mask that have a face neighbour outside it",
    "surface_dice": "the share of both surfaces' voxels within the tolerance of the other surface",
    "hd95": "the larger of the two directed 95th percentiles of surface distances, in mm",
    "hd": "the largest surface distance in either direction, in mm",
    "one_empty": "Dice and surface Dice are 0, distances are the scan's diagonal",
    "both_empty": "not applicable: counted, and left out of means",
    "mean": "over cases for each label, then over labels",
}


@dataclass(frozen=True)
class Scores:
    """Distances are in millimetres. All four are NaN where both masks are empty."""

    dice: float = math.nan
    surface_dice: float = math.nan
    hd95: float = math.nan
    hd: float = math.nan


def get_voxel_metric(affine: Array) -> Array:
    """Return a grid's spacing or, if it is sheared, the (3, 3) rows of its voxel steps in mm."""
    steps = affine[:3, :3].T
    return steps if get_shear(affine) > 1e-4 else np.linalg.norm(steps, axis=1)


def to_millimetres(indices: Array, spacing_mm: Array) -> Array:
    """Return the positions of (n, 3) voxel indices, for what `get_voxel_metric` gives."""
    return indices * spacing_mm if np.ndim(spacing_mm) == 1 else indices @ spacing_mm


def dice(predicted: Array, reference: Array) -> float:
    """Of two boolean masks; NaN if both are empty."""
    total = np.count_nonzero(predicted) + np.count_nonzero(reference)
    return float(2 * np.count_nonzero(predicted & reference) / total) if total else math.nan


def score(
    predicted: Array,
    reference: Array,
    *,
    spacing_mm: Array,
    diagonal_mm: float,
    tolerance_mm: float = TOLERANCE_MM,
) -> Scores:
    """Score two boolean masks, which may be cropped to any box that holds them both.

    `spacing_mm` is what `get_voxel_metric` gives.
    """
    filled = [bool(mask.any()) for mask in (predicted, reference)]
    if not all(filled):
        return Scores(0.0, 0.0, diagonal_mm, diagonal_mm) if any(filled) else Scores()
    directed = _surface_distances(predicted, reference, spacing_mm)
    pooled = np.concatenate(directed)
    return Scores(
        dice=dice(predicted, reference),
        # A float32 header can make 1 mm 1.0000001 mm, which must not decide the score.
        surface_dice=float(np.mean(pooled <= tolerance_mm * (1 + 1e-6))),
        hd95=float(max(np.percentile(distances, 95) for distances in directed)),
        hd=float(pooled.max()),
    )


def _surface_distances(a: Array, b: Array, spacing_mm: Array) -> list[Array]:
    """From each surface voxel of `a` to the surface of `b`, and the reverse.

    A tree over the surfaces visits far fewer points than a distance map of their box would.
    """
    surfaces = [_surface(a), _surface(b)]
    indices = [np.flatnonzero(surface) for surface in surfaces]
    points = [
        to_millimetres(np.column_stack(np.unravel_index(at, a.shape)), spacing_mm) for at in indices
    ]
    directed = []
    for source, target in ((0, 1), (1, 0)):
        apart = ~surfaces[target].ravel()[indices[source]]
        distances = np.zeros(len(apart))
        if apart.any():
            tree = KDTree(points[target], leafsize=32, balanced_tree=False, compact_nodes=False)
            distances[apart] = tree.query(points[source][apart], workers=-1)[0]
        directed.append(distances)
    return directed


def _surface(mask: Array) -> Array:
    core, result = slice(1, -1), np.array(mask, order="C")
    inner = mask[core, core, core].copy()
    for axis in range(3):
        for side in (slice(None, -2), slice(2, None)):
            inner &= mask[tuple(side if other == axis else core for other in range(3))]
    result[core, core, core] &= ~inner
    return result


def label_pairs(
    predicted: Array, reference: Array, labels: LabelScheme
) -> Iterator[tuple[str, Array, Array]]:
    """Each label's name and its two boolean masks, cropped to it, without ignored voxels."""
    box = enclosing([bounding_box(predicted), bounding_box(reference)])
    pair = [labels.encode(mask[box]) for mask in (predicted, reference)]
    if labels.ignore:
        ignored = pair[1] == labels.ignore_code
        pair = [np.where(ignored, 0, codes) for codes in pair]
    count = labels.ignore_code
    boxes = [ndimage.find_objects(codes, count) if codes.size else [None] * count for codes in pair]
    for label, members in zip(labels.labels, labels.codes(), strict=True):
        around = enclosing(
            [part for found in boxes for code in members if (part := found[code - 1])]
        )
        first, second = (membership(codes[around], members) for codes in pair)
        yield label.name, first, second
