"""The typical axes of a set of scans, and the mapping of any scan's axes onto them."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Literal, Self, cast

import numpy as np
from pydantic import Field, model_validator

from ibunet.storage import Frozen
from ibunet.volumes.geometry import STANDARD_AXES, Orientation
from ibunet.volumes.volume import Array

AxisName = Literal["R", "A", "S"]
_Vector = Annotated[tuple[float, ...], Field(min_length=3, max_length=3)]
_MIN_SLICE_RATIO = 1.5  # of the coarsest spacing to the next
# A stack lies in another plane if its normal is this far from the slice axis, or near another.
_MIN_SLICE_COSINE = math.cos(math.radians(75))
_MAX_OTHER_COSINE = math.cos(math.radians(25))
_CANDIDATE_COUNT, _ITERATION_COUNT = 8, 3


def get_stack_axis(spacing_mm: Sequence[float] | Array) -> int | None:
    """Return the axis whose spacing is distinctly the coarsest, or None."""
    _, middle, coarsest = np.argsort(spacing_mm).tolist()
    return coarsest if spacing_mm[coarsest] >= _MIN_SLICE_RATIO * spacing_mm[middle] else None


class ReferenceFrame(Frozen):
    """Three perpendicular directions, each named after its nearest anatomical axis.

    Attributes:
        directions: The RAS+ unit vectors of the axes R, A and S.
        slice_axis: The axis across the slices, if the scans are stacks of thick slices.
    """

    directions: tuple[_Vector, _Vector, _Vector] = ((1, 0, 0), (0, 1, 0), (0, 0, 1))
    slice_axis: AxisName | None = None

    @model_validator(mode="after")
    def _require_rotation(self) -> Self:
        matrix = np.array(self.directions)
        if not np.allclose(matrix @ matrix.T, np.eye(3), atol=0.01) or np.linalg.det(matrix) < 0:
            raise ValueError("directions must be right-handed perpendicular unit vectors")
        return self

    def get_direction(self, axis: str) -> Array:
        """Return the RAS+ unit vector of the axis "R", "A" or "S"."""
        return np.array(self.directions["RAS".index(axis)], float)

    def orient(self, affine: Array, axes: str = STANDARD_AXES) -> Orientation:
        """Return the orientation that maps a scan's voxel axes to `axes`, an ordering of "RAS".

        The axis across thick slices goes to `slice_axis`, unless the scan lies in another plane.
        """
        vectors = np.array(self.directions) @ affine[:3, :3]
        spacing = np.linalg.norm(vectors, axis=0)
        stack_axis = get_stack_axis(spacing)
        if self.slice_axis and stack_axis is not None:
            index = "RAS".index(self.slice_axis)
            normal = vectors[:, stack_axis] / spacing[stack_axis]
            other_cosine = np.abs(np.delete(normal, index)).max()
            if abs(normal[index]) > _MIN_SLICE_COSINE and other_cosine < _MAX_OTHER_COSINE:
                target = np.eye(3)[index] * np.sign(normal[index])
                vectors = _get_shortest_rotation(normal, target) @ vectors
        return Orientation.of(vectors, axes)

    def refit(self, affines: Sequence[Array]) -> Self:
        """Return the frame of the mean directions of scans, whose axes keep their mapping."""
        stacks, frame = _count_distinct(affines), self
        for _ in range(_ITERATION_COUNT):
            total = np.sum([count * frame._map_directions(a) for a, count in stacks], axis=0)
            frame = frame._with_directions(total)
        return frame

    @classmethod
    def fit(cls, affines: Sequence[Array]) -> Self:
        """Return the typical frame of scans with these voxel-to-world matrices."""
        stacks = _count_distinct(affines)
        candidates, voters = (
            stacks[:: math.ceil(len(stacks) / count)]
            for count in (_CANDIDATE_COUNT, 4 * _CANDIDATE_COUNT)
        )
        frame = max(
            (cls._from_axis_vectors(affine) for affine, _ in candidates),
            key=lambda frame: sum(count * frame._measure_fit(a) for a, count in voters),
        ).refit(affines)
        # The mean may be nearer to other anatomical axes than the first estimate was.
        scales = [_MIN_SLICE_RATIO**2 if name == frame.slice_axis else 1 for name in "RAS"]
        return cls._from_axis_vectors(np.transpose(frame.directions) * scales)

    @classmethod
    def _from_axis_vectors(cls, affine: Array) -> Self:
        vectors = Orientation.of(affine, "RAS").get_axis_vectors(affine)
        spacing = np.linalg.norm(vectors, axis=0)
        axis = get_stack_axis(spacing)
        slice_axis = None if axis is None else cast(AxisName, "RAS"[axis])
        return cls(slice_axis=slice_axis)._with_directions(vectors / spacing)

    def _with_directions(self, columns: Array) -> Self:
        left, _, right = np.linalg.svd(columns)
        left[:, 2] *= np.sign(np.linalg.det(left @ right))  # the nearest proper rotation
        rows = (left @ right).T.round(4) + 0.0
        return self.model_copy(update={"directions": tuple(map(tuple, rows.tolist()))})

    def _map_directions(self, affine: Array) -> Array:
        vectors = self.orient(affine, "RAS").get_axis_vectors(affine)
        return vectors / np.linalg.norm(vectors, axis=0)

    def _measure_fit(self, affine: Array) -> float:
        orientation = self.orient(affine, "RAS")
        axis = get_stack_axis(np.linalg.norm(orientation.get_axis_vectors(affine), axis=0))
        is_stack_aligned = axis is not None and "RAS"[axis] == self.slice_axis
        return float(np.trace(self.directions @ self._map_directions(affine))) + is_stack_aligned


def _count_distinct(affines: Sequence[Array]) -> list[tuple[Array, int]]:
    """Return the distinct combinations of directions and stack axis, the commonest first."""
    counts: Counter[tuple[float, ...]] = Counter()
    for affine in affines:
        spacing = np.linalg.norm(affine[:3, :3], axis=0)
        scales = np.where(np.arange(3) == get_stack_axis(spacing), _MIN_SLICE_RATIO**2, 1)
        counts[tuple((affine[:3, :3] / spacing * scales).round(5).ravel().tolist())] += 1
    return [(np.reshape(key, (3, 3)), count) for key, count in counts.most_common()]


def _get_shortest_rotation(source: Array, target: Array) -> Array:
    """Return the rotation matrix that takes one unit vector to another within their plane."""
    skew = np.outer(target, source) - np.outer(source, target)
    return np.eye(3) + skew + skew @ skew / (1 + source @ target)
