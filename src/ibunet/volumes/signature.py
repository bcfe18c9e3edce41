"""Recognising resampled, rounded and cropped copies of a scan, without storing its intensities."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file, save
from scipy.sparse import csr_array

from ibunet.errors import IbunetError, first_line
from ibunet.storage import atomic
from ibunet.volumes.geometry import Orientation
from ibunet.volumes.landmarks import Landmarks, find_landmarks, hash_neighbourhoods, match_landmarks
from ibunet.volumes.volume import Array, Volume

_CELLS = 16
_PATTERN_SIZE = 3 * _CELLS * (_CELLS - 1) ** 2
_MIN_CORRELATION = 0.5
_MIN_TEXTURED_FRACTION = 0.1


@dataclass(frozen=True, eq=False)
class ScanSignature:
    """Describes the first channel of a scan.

    Attributes:
        pattern: The int8 signs of the mixed second differences between 16³ cells that tile the
            field of view. It survives resampling and rounding.
        landmarks: They survive cropping.
    """

    pattern: Array
    landmarks: Landmarks

    @classmethod
    def from_scan(cls, scan: Volume) -> Self:
        """Compute the signature of a float32 scan."""
        channel, affine = scan.channels[0], scan.affine
        if channel.flags.f_contiguous:  # as files store it; the other order is slower
            channel, affine = channel.T, affine[:, [2, 1, 0, 3]]
        cells = Orientation.of(affine).view(_average_cells(channel))
        differences = np.concatenate(
            [np.diff(np.diff(cells, axis=axis), axis=axis - 1).ravel() for axis in range(3)]
        )
        is_textured = np.abs(differences) > 1e-5 * np.abs(cells).max()
        pattern = (np.sign(differences) * is_textured).astype(np.int8)
        return cls(pattern, find_landmarks(channel, affine))

    @cached_property
    def hashes(self) -> dict[int, Array]:
        """The index keys of the landmarks, by level."""
        return {level: hash_neighbourhoods(rows) for level, rows in self.landmarks.items()}


def write_signatures(path: Path, signatures: Sequence[ScanSignature]) -> None:
    """Write signatures as a safetensors file, atomically."""
    rows = [
        np.insert(rows.astype(np.int32), [0, 0], [index, level], axis=1)
        for index, signature in enumerate(signatures)
        for level, rows in signature.landmarks.items()
    ]
    tensors = {
        "patterns": np.array([signature.pattern for signature in signatures]),
        "landmarks": np.concatenate([np.zeros((0, 6), np.int32), *rows]),
    }
    with atomic(path) as partial:
        partial.write_bytes(save(tensors, {"format_version": "1"}))


def read_signatures(path: Path) -> list[ScanSignature]:
    """Invert `write_signatures`. A missing file, as in an imported model, has no signatures."""
    if not path.exists():
        return []
    try:
        tensors = load_file(path)
        patterns, rows = tensors["patterns"].reshape(-1, _PATTERN_SIZE), tensors["landmarks"]
        groups = np.split(rows, np.searchsorted(rows[:, 0], np.arange(1, len(patterns))))
    except (OSError, SafetensorError, KeyError, ValueError, IndexError) as error:
        found = f"The file is corrupt ({first_line(error)})."
        raise IbunetError(found, "Copy the whole model directory again.", file=path) from error
    return [
        ScanSignature(pattern, {int(k): rows[rows[:, 1] == k, 2:] for k in np.unique(rows[:, 1])})
        for pattern, rows in zip(patterns, groups, strict=False)
    ]


def _average_cells(channel: Array) -> Array:
    """Return the mean of each of 16³ equal cells, weighting voxels by their overlap with it."""
    for axis, size in enumerate(channel.shape):
        edges = np.linspace(0, size, _CELLS + 1)[:, None]
        weights = np.diff((edges - np.arange(size)).clip(0, 1), axis=0) * (_CELLS / size)
        moved = channel.swapaxes(0, axis)
        # A sparse product, because BLAS threads would compete with those that read other scans.
        reduced = csr_array(weights.astype(np.float32)) @ moved.reshape(size, -1)
        channel = reduced.reshape(_CELLS, *moved.shape[1:]).swapaxes(0, axis)
    return channel


def find_copies(signatures: Sequence[ScanSignature], first_query: int = 0) -> set[tuple[int, int]]:
    """Return the index pairs (i, j), i < j and `first_query` <= j, of scans that are copies."""
    if len(signatures) < max(2, first_query + 1):
        return set()
    patterns = np.array([signature.pattern for signature in signatures], np.float32)
    counts = np.count_nonzero(patterns, axis=1)
    is_textured = counts > _MIN_TEXTURED_FRACTION * _PATTERN_SIZE
    patterns *= (is_textured / np.sqrt(np.maximum(counts, 1)))[:, None]
    correlations = patterns @ patterns[first_query:].T
    # Scans that are registered to one template all correlate, and a copy must stand out from them.
    baseline = np.median(correlations, axis=0) if len(signatures) > 4 else 0.15
    hits = np.argwhere(correlations > np.minimum(0.92, _MIN_CORRELATION + 0.7 * baseline))
    pairs = {(i, j + first_query) for i, j in hits.tolist() if i < j + first_query}
    landmarks, hashes = [s.landmarks for s in signatures], [s.hashes for s in signatures]
    return pairs.union(match_landmarks(landmarks, hashes, first_query))
