"""Finding the labels that a left-right flip would falsify, and masks with swapped sides."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy import ndimage

from ibunet.datasets.labels import LabelScheme
from ibunet.volumes.volume import Array, Box, bounding_box

RIGHT = np.array([1.0, 0.0, 0.0])
_MOST_CASES = 0.75
_SIDE_WORDS = {
    -1: r"(?!cleft$)(left.*|.*left)|l|lt|li|link(s|e[nrs]?)|gauche|sin|sinist(er|r.*)|izq.*",
    1: r"(?!(b|up)right$)(right.*|.*right)|r|rt|re|recht(s|e[nrs]?)|droite?|dx|de[xs]t(er|r.*)"
    r"|derech[ao]",
}


class LabelMoments(NamedTuple):
    """The position of one mask value's voxels, in RAS+ millimetres from the scan's centre."""

    voxel_count: int
    mean: Array
    covariance: Array
    touches_edge: bool

    def project(self, direction: Array) -> tuple[float, float]:
        """Return the mean and the SD along a unit vector."""
        variance = max(0.0, float(direction @ self.covariance @ direction))
        return round(float(self.mean @ direction), 6), round(variance**0.5, 6)


MaskMoments = Mapping[int, LabelMoments]


def measure_moments(
    mask: Array, values: Sequence[int], axis_vectors: Array, scan_box: Box
) -> MaskMoments:
    """Return the moments of each of the mask's ascending non-zero `values`.

    Args:
        axis_vectors: (3, 3), whose columns are the voxel steps in millimetres.
        scan_box: The non-zero part of the scan, whose centre is the origin.
    """
    if not values:
        return {}
    outer = bounding_box(mask)
    codes = mask[outer]
    if values[-1] > 2**16:
        codes = np.searchsorted([0, *values], codes)
    boxes = ndimage.find_objects(codes)
    centre = np.array([(side.start + side.stop - 1) / 2 for side in scan_box])
    moments = {}
    for rank, value in enumerate(values, 1):
        code = rank if values[-1] > 2**16 else value
        inside = codes[boxes[code - 1]] == code
        start = np.array([a.start + b.start for a, b in zip(outer, boxes[code - 1], strict=True)])
        planes = [inside.sum(axis=axis, dtype=np.int32) for axis in (2, 1, 0)]  # 01, 02 and 12
        profiles = planes[0].sum(axis=1), planes[0].sum(axis=0), planes[1].sum(axis=0)
        count = int(profiles[0].sum())
        mean = np.array([profile @ np.arange(len(profile)) for profile in profiles]) / count
        offsets = [np.arange(size) - m for size, m in zip(inside.shape, mean, strict=True)]
        covariance = np.diag([p @ o**2 for p, o in zip(profiles, offsets, strict=True)])
        for (i, j), plane in zip(combinations(range(3), 2), planes, strict=True):
            covariance[i, j] = covariance[j, i] = np.einsum("i,ij,j", offsets[i], plane, offsets[j])
        moments[value] = LabelMoments(
            count,
            axis_vectors @ (start + mean - centre),
            axis_vectors @ covariance @ axis_vectors.T / count,
            bool((start == 0).any() or (start + inside.shape == mask.shape).any()),
        )
    return moments


def parse_side(name: str) -> tuple[int, str]:
    """Return -1 for a left structure, 1 for a right one or else 0, and the name without it."""
    words = [word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name)]
    for side, pattern in _SIDE_WORDS.items():
        if any(re.fullmatch(pattern, word) for word in words):
            stems = [re.sub(r"^(left|right)|(left|right)$", "", word) for word in words]
            return side, "".join(stem for stem in stems if not re.fullmatch(pattern, stem))
    return 0, name


def one_sided(
    labels: LabelScheme, cases: Sequence[MaskMoments], flip_direction: Array = RIGHT
) -> tuple[str, ...]:
    """The labels that have a side. In doubt a label counts, since not flipping is always right.

    A label has a side if its name says so, if it keeps to one side of the scan or of another
    label, or if it never meets another label and so may be its twin. Sides are measured along the
    patient's left-right axis, and along `flip_direction`, the network's axis nearest to it.
    """
    present = [value for value in labels.values if any(value in case for case in cases)]
    sided: set[int] = set()
    for direction in np.unique([RIGHT, flip_direction], axis=0):
        spreads = [{v: moments.project(direction) for v, moments in c.items()} for c in cases]
        sided |= {v for v in present if _keeps_a_side([case[v] for case in spreads if v in case])}
        for a, b in combinations(present, 2):
            if {a, b} <= sided:
                continue
            both = [(case[a], case[b]) for case in spreads if a in case and b in case]
            if not both or _keeps_a_side([(p[0] - q[0], p[1] + q[1]) for p, q in both]):
                sided |= {a, b}
    return tuple(
        label.name
        for label in labels.labels
        if sided & set(label.values) or parse_side(label.name)[0]
    )


def _keeps_a_side(offsets: Sequence[tuple[float, float]]) -> bool:
    means, sds = np.array(offsets).T
    return bool(max(np.mean(means > sds), np.mean(means < -sds)) >= _MOST_CASES)


def find_swapped_sides(
    labels: LabelScheme, cases: Sequence[MaskMoments]
) -> Iterator[tuple[int, str]]:
    """Yield the index of each case that has a structure on the wrong side, and a description."""
    sides = {label.name: parse_side(label.name) for label in labels.labels}
    paired: set[str] = set()
    for first, second in combinations(labels.labels, 2):
        (side, stem), (other_side, other_stem) = sides[first.name], sides[second.name]
        is_named_pair = side * other_side == -1 and stem == other_stem
        if (side or other_side) and not is_named_pair:
            continue
        pairs = {
            index: (case[first.written], case[second.written])
            for index, case in enumerate(cases)
            if first.written in case and second.written in case
        }
        if is_named_pair:
            paired |= {first.name, second.name} if pairs else set()
        elif len(pairs) < 3 or not all(_are_mirror_images(*pair) for pair in pairs.values()):
            continue
        signs = {index: _get_relative_side(*pair) for index, pair in pairs.items()}
        expected = side or _get_majority(list(signs.values()), 0.5)
        for index, sign in signs.items():
            if sign and sign == -expected:
                position = "right" if sign > 0 else "left"
                yield index, f"Label {first.name} lies to the patient's {position} of {second.name}"
    for label in labels.labels:
        if sides[label.name][0] and label.name not in paired:
            spreads = {
                i: c[label.written].project(RIGHT)
                for i, c in enumerate(cases)
                if label.written in c
            }
            signs = {i: int(np.sign(m)) * (abs(m) > 2 * sd) for i, (m, sd) in spreads.items()}
            expected = _get_majority(list(signs.values()), _MOST_CASES)
            for index, sign in signs.items():
                if sign and sign == -expected:
                    yield (
                        index,
                        f"Label {label.name} lies on the other side than in the other cases",
                    )


def _get_relative_side(first: LabelMoments, second: LabelMoments) -> int:
    """Return 1 if `first` lies clearly to the right of `second`, -1 if to the left, or else 0."""
    (mean, sd), (other_mean, other_sd) = first.project(RIGHT), second.project(RIGHT)
    return int(np.sign(mean - other_mean)) * (abs(mean - other_mean) > sd + other_sd)


def _are_mirror_images(first: LabelMoments, second: LabelMoments) -> bool:
    offset = first.mean - second.mean
    return (
        1 / 3 < first.voxel_count / second.voxel_count < 3
        and abs(offset[0]) > 0.85 * float(np.sqrt(offset @ offset))
        and _get_relative_side(first, second) != 0
    )


def _get_majority(signs: Sequence[int], min_fraction: float) -> int:
    return next((s for s in (-1, 1) if signs and signs.count(s) >= min_fraction * len(signs)), 0)
