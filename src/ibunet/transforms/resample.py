"""Changing a grid's size one axis at a time. Voxels are cells, so the outer faces stay in place."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ibunet.planning.plan import THICK_SLICE_RATIO, thick_axis
from ibunet.volumes.volume import Array

_BAND = 64  # outputs at a time


def nearest_axis(source_mm: Sequence[float], target_mm: Sequence[float]) -> int | None:
    """The axis across thick slices, if any, along which interpolation would invent anatomy."""
    uneven = max(source_mm) / min(source_mm) > THICK_SLICE_RATIO
    return thick_axis(source_mm if uneven else target_mm)


@dataclass(frozen=True)
class Taps:
    """Linear interpolation along an axis: output i is `weight[i]` of the way from low to high."""

    low: Array
    high: Array
    weight: Array

    @classmethod
    def of(cls, source: int, target: int, nearest: bool) -> Self:
        """From `source` voxels to `target` voxels."""
        # In nnU-Net's order of operations, whose rounding picks between two equally near slices.
        at = (source / target * (np.arange(target) + 0.5) - 0.5).clip(0, source - 1)
        at = np.floor(at + 0.5) if nearest else at
        return cls(np.floor(at).astype(int), np.ceil(at).astype(int), at - np.floor(at))

    def __getitem__(self, outputs: slice) -> "Taps":
        return Taps(self.low[outputs], self.high[outputs], self.weight[outputs])

    def counted_from(self, start: int) -> "Taps":
        """The same taps into a part of the source that begins at `start`."""
        return Taps(self.low - start, self.high - start, self.weight)

    @property
    def reads(self) -> slice:
        """The source voxels that are used."""
        return slice(int(self.low[0]), int(self.high[-1]) + 1)

    def touched_by(self, source: slice) -> slice:
        """The outputs that may use any of the `source` voxels."""
        return slice(
            int(self.high.searchsorted(source.start)), int(self.low.searchsorted(source.stop))
        )

    def apply(self, x: Tensor, dim: int) -> Tensor:
        """Interpolate `x`, which along `dim` holds the source voxels in `reads`."""
        if not self.weight.any() and (np.diff(self.low) == 1).all():
            return x
        low, high = (torch.from_numpy(i - self.low[0]).to(x.device) for i in (self.low, self.high))
        if not self.weight.any():
            return x.index_select(dim, low)
        weight = torch.from_numpy(self.weight).float().to(x.device)
        weight = weight.view(-1, *[1] * (x.ndim - dim - 1))
        return x.index_select(dim, low).lerp_(x.index_select(dim, high), weight)


def grid_taps(source: Sequence[int], target: Sequence[int], nearest: int | None) -> list[Taps]:
    """The taps of all three axes."""
    return [Taps.of(source[axis], target[axis], axis == nearest) for axis in range(3)]


def along(x: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """Multiply spatial `axis` of (..., D, H, W) by a (..., new size, size) matrix."""
    *lead, depth, height, width = x.shape
    if axis == 0:
        return (matrix @ x.reshape(*lead, depth, -1)).unflatten(-1, (height, width))
    if axis == 1:
        return matrix.unsqueeze(-3) @ x
    return (x.reshape(*lead, -1, width) @ matrix.mT).unflatten(-2, (depth, height))


def resize_image(image: Tensor, shape: Sequence[int], nearest: int | None) -> Tensor:
    """Resize (C, D, H, W) by cubic splines, as matrix products, within its range of values.

    Along `nearest` it takes whole slices, each within its own range.
    """
    source = image.shape[1:]
    if source == tuple(shape):
        return image
    smooth = [axis + 1 for axis in range(3) if axis != nearest]
    low, high = image.amin(smooth, keepdim=True), image.amax(smooth, keepdim=True)
    for axis in sorted(range(3), key=lambda axis: shape[axis] / source[axis]):  # shrink first
        if axis == nearest:
            slices = torch.from_numpy(Taps.of(source[axis], shape[axis], nearest=True).low)
            slices = slices.to(image.device)
            image, low, high = (x.index_select(axis + 1, slices) for x in (image, low, high))
        elif source[axis] != shape[axis]:
            image = _along_band(image, axis, _cubic_matrix(source[axis], shape[axis]))
    return image.clamp_(low, high)


def _along_band(image: Tensor, axis: int, matrix: Tensor) -> Tensor:
    """`along`, without the zeros of a banded matrix, which would grow with the square of a side."""
    result = image.new_empty(*image.shape[: axis + 1], len(matrix), *image.shape[axis + 2 :])
    for rows, part in zip(matrix.split(_BAND), result.split(_BAND, axis + 1), strict=True):
        first, last = rows.any(0).nonzero()[[0, -1], 0].tolist()
        near = image.narrow(axis + 1, first, last + 1 - first)
        part.copy_(along(near, axis, rows[:, first : last + 1].to(image.device)))
    return result


def _cubic_matrix(source: int, target: int) -> Tensor:
    # SciPy's spline is linear in the voxels, so its answer to each single voxel is a column.
    columns = [
        ndimage.zoom(voxel, target / source, order=3, mode="nearest", grid_mode=True)
        for voxel in np.eye(source)
    ]
    matrix = torch.from_numpy(np.stack(columns, axis=1)).float()
    return matrix.masked_fill(matrix.abs() < 1e-9, 0)  # denormal numbers slow a CPU down


def resize_codes(codes: Array, shape: Sequence[int], nearest: int | None) -> Array:
    """Resize a map of codes ≥ 0: each voxel takes the code with the largest interpolated share.

    Each code is handled inside its own box, so many small labels cost no more than a large one.
    A label that would vanish keeps one voxel.
    """
    if codes.shape == tuple(shape):
        return codes
    taps = grid_taps(codes.shape, shape, nearest)
    result = np.zeros(shape, codes.dtype)
    best, background = np.zeros(shape, np.float32), np.ones(shape, np.float32)
    boxes = {code: box for code, box in enumerate(ndimage.find_objects(codes), 1) if box}
    targets = {
        code: tuple(axis.touched_by(side) for axis, side in zip(taps, box, strict=True))
        for code, box in boxes.items()
    }
    for code, target in targets.items():
        if not result[target].size:
            continue
        local = [axis[side] for axis, side in zip(taps, target, strict=True)]
        share = torch.from_numpy(codes[tuple(axis.reads for axis in local)] == code).float()
        for dim, axis in enumerate(local):
            share = axis.apply(share, dim)
        np.copyto(result[target], code, where=share.numpy() > best[target])
        np.maximum(best[target], share.numpy(), out=best[target])
        background[target] -= share.numpy()
    result[background >= best] = 0
    for code, box in boxes.items():
        if not (result[targets[code]] == code).any():
            voxels = np.argwhere(codes[box] == code) + [side.start for side in box]
            middle = (voxels[len(voxels) // 2] + 0.5) * shape / codes.shape
            result[tuple(middle.astype(int))] = code
    return result
