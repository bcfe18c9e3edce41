"""Landmarks of a scan: the extrema of its band-pass responses at fixed physical scales.

They keep their relative positions when a scan is cropped, and most do when it is resampled.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ibunet.volumes.volume import Array

# By level k, whose Gaussian has sigma = 2^k mm: int16 rows of R, A and S in quanta, and the sign.
Landmarks = Mapping[int, Array]

_QUANTA_PER_SIGMA = 32
_LEVEL_COUNT = 3
_MAX_COUNT = 1200  # expected at the finest level
_SIGMAS_APART = 5.5  # the typical distance between landmarks
_MIN_SHARED_COUNT = 8
_TOLERANCE_SIGMAS = 0.5
_HASH_CELL_SIGMAS = 0.6
_MAX_BUCKET = 32
_ROW_SCALE = np.array([*[1 / _QUANTA_PER_SIGMA] * 3, 100])  # maxima and minima lie far apart


def find_landmarks(channel: Array, affine: Array) -> Landmarks:
    """Return the landmarks of a float32 (I, J, K) array whose `affine` is in millimetres."""
    spacing = np.linalg.norm(affine[:3, :3], axis=0)
    extent_mm = channel.shape * spacing
    first_level = math.ceil(math.log2(0.6 * spacing.min()))
    while True:
        cell_mm = np.maximum(_SIGMAS_APART * 2.0**first_level, 2 * spacing)
        if np.maximum(1, extent_mm / cell_mm).prod() <= _MAX_COUNT:
            break
        first_level += 1
    landmarks, step = {}, np.ones(3)  # of the reduced grid, in voxels
    for level in range(first_level, first_level + _LEVEL_COUNT):
        sigma_mm = 2.0**level
        max_factors = np.maximum(1, np.array(channel.shape) // 4)
        factors = np.clip(sigma_mm / (1.25 * spacing * step), 1, max_factors).astype(int)
        channel, step = _average_blocks(channel, factors), step * factors
        variance = (sigma_mm / (spacing * step)) ** 2
        box_variance = np.minimum(variance, 1 - step**-2) / 12  # which averaging has added
        inner = ndimage.gaussian_filter(channel, np.sqrt(variance - box_variance), truncate=3)
        outer = ndimage.gaussian_filter(channel, np.sqrt(2.5 * variance - box_variance), truncate=3)
        indices, signs = _find_extrema(inner - outer, 1e-5 * float(np.abs(inner).max()))
        if len(indices) < _MIN_SHARED_COUNT:
            break
        points = (indices * step) @ affine[:3, :3].T * (_QUANTA_PER_SIGMA / sigma_mm)
        rows = np.column_stack([np.rint(points - points.mean(axis=0)), signs])
        landmarks[level] = rows[: 2 * _MAX_COUNT].astype(np.int16)
    return landmarks


def _average_blocks(array: Array, factors: Array) -> Array:
    for axis, factor in enumerate(factors.tolist()):
        if factor > 1:
            moved = array.swapaxes(0, axis)
            stop = len(moved) // factor * factor
            total = moved[:stop:factor].copy(order="K")
            for offset in range(1, factor):
                total += moved[offset:stop:factor]
            array = (total / np.float32(factor)).swapaxes(0, axis)
    return array


def _find_extrema(response: Array, min_curvature: float) -> tuple[Array, Array]:
    """Return the (n, 3) sub-voxel indices and the signs of the extrema off the array's faces.

    The strongest come first.
    """
    core = response[1:-1, 1:-1, 1:-1]
    is_extremum = np.zeros(core.shape, bool)
    for reduce, has_sign in ((np.maximum, core > 0), (np.minimum, core < 0)):
        extreme = response
        for axis in range(3):
            moved = extreme.swapaxes(0, axis)
            extreme = reduce(reduce(moved[:-2], moved[1:-1]), moved[2:]).swapaxes(0, axis)
        is_extremum |= (core == extreme) & has_sign
    indices = np.argwhere(is_extremum) + 1
    values, steps = response[tuple(indices.T)], np.eye(3, dtype=int)
    before, after = (response[tuple((indices[:, None] + s).T)] for s in (-steps, steps))
    curvature = before + after - 2 * values
    is_distinct = (np.abs(curvature) > min_curvature).all(axis=0)
    offsets = (before - after)[:, is_distinct] / (2 * curvature[:, is_distinct])
    order = np.argsort(-np.abs(values[is_distinct]), kind="stable")
    return (indices[is_distinct] + offsets.T)[order], np.sign(values[is_distinct])[order]


def hash_neighbourhoods(rows: Array) -> Array:
    """Return per landmark a hash of its sign and the vectors to its two nearest neighbours."""
    points = rows * _ROW_SCALE
    neighbours = KDTree(points).query(points, k=[2, 3])[1]
    vectors = (points[neighbours] - points[:, None])[..., :3].reshape(len(points), -1)
    cells = np.column_stack([np.rint(vectors / _HASH_CELL_SIGMAS), rows[:, 3]]).astype(np.int64)
    return cells @ 256 ** np.arange(cells.shape[1], dtype=np.int64)


def match_landmarks(
    scans: Sequence[Landmarks], hashes: Sequence[Mapping[int, Array]], first_query: int
) -> Iterator[tuple[int, int]]:
    """Yield the index pairs (i, j), i < j and `first_query` <= j, of scans that are copies.

    Args:
        scans: The landmarks of each scan.
        hashes: `hash_neighbourhoods` of each scan and level.
        first_query: The scans before this index are not compared with each other.
    """
    for level in {level for scan in scans[first_query:] for level in scan}:
        indices = [index for index, scan in enumerate(scans) if level in scan]
        counts = np.array([len(scan.get(level, ())) for scan in scans])
        owners = np.repeat(np.arange(len(scans)), counts)
        points = np.concatenate([scans[index][level] for index in indices]) * _ROW_SCALE
        hits = _find_equal_pairs(np.concatenate([hashes[index][level] for index in indices]))
        hits = hits[owners[hits[:, 1]] >= np.maximum(owners[hits[:, 0]] + 1, first_query)]
        offsets = points[hits[:, 1]] - points[hits[:, 0]]
        # Each hit votes for a pair of scans and a translation between them.
        ballots = np.column_stack([owners[hits], np.rint(offsets[:, :3]).astype(int)])
        keys = (ballots % 1024) @ [0, 0, 2**20, 2**10, 1] + (ballots[:, :2] @ [len(scans), 1] << 30)
        order = np.argsort(keys, kind="stable")
        _, starts, vote_counts = np.unique(keys[order], return_index=True, return_counts=True)
        pairs = ballots[order[starts], :2]
        min_votes = np.clip(np.ceil(np.sqrt(counts[pairs].min(axis=1) / 100)), 1, 3)
        candidates = np.flatnonzero(vote_counts >= min_votes)
        candidates = candidates[np.argsort(vote_counts[candidates], kind="stable")]
        best = {tuple(pairs[c].tolist()): (starts[c], vote_counts[c]) for c in candidates}
        for (i, j), (start, count) in best.items():
            offset = np.median(offsets[order[start : start + count]], axis=0)
            first, second = (scans[index][level] * _ROW_SCALE for index in (i, j))
            if _is_copy(first + offset, second, level == max(min(scans[i]), min(scans[j]))):
                yield i, j


def _find_equal_pairs(keys: Array) -> Array:
    """Return the (n, 2) ascending indices of equal keys, at most `_MAX_BUCKET` per key."""
    order = np.argsort(keys, kind="stable")
    ordered, starts, pairs = keys[order], np.arange(len(keys)), []
    for distance in range(1, _MAX_BUCKET + 1):
        starts = starts[starts + distance < len(keys)]
        starts = starts[ordered[starts] == ordered[starts + distance]]
        pairs.append(order[np.column_stack([starts, starts + distance])])
    return np.concatenate(pairs)


def _is_copy(first: Array, second: Array, is_finest: bool) -> bool:
    """Return whether two aligned sets of landmarks are those of one scan.

    Similar anatomy gives similar landmarks at coarse scales. So they must either coincide exactly,
    as in a crop, or be numerous and at the finest scale that both scans have. The weaker ones,
    which follow noise and texture, must coincide too.
    """
    low = np.maximum(first.min(axis=0), second.min(axis=0)) - _TOLERANCE_SIGMAS
    high = np.minimum(first.max(axis=0), second.max(axis=0)) + _TOLERANCE_SIGMAS
    overlap_count = np.mean([((p >= low) & (p <= high)).all(1).sum() for p in (first, second)])
    distances = np.asarray(KDTree(second).query(first)[0])
    inside = np.flatnonzero(((first >= low) & (first <= high)).all(axis=1))
    weak = inside[len(inside) * 2 // 3 :]

    def has_matches(tolerance: float, min_count: int, min_fraction: float) -> bool:
        is_shared = distances < tolerance
        has_enough = is_shared.sum() >= max(min_count, min_fraction * overlap_count)
        return bool(has_enough and is_shared[weak].sum() > min_fraction / 2 * len(weak))

    is_crop = has_matches(0.06, _MIN_SHARED_COUNT, 0.4)
    return is_crop or (is_finest and has_matches(_TOLERANCE_SIGMAS, 30, 0.2))
