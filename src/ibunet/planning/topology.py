"""nnU-Net's rules for strides, kernels, patch and batch: pure functions of shapes and spacings."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

Triple = tuple[int, ...]

BUDGET = 560e6  # feature-map values of one patch, for a card of 8 GB


@dataclass(frozen=True)
class Topology:
    """A U-Net's stages, finest first, and a patch that they divide evenly."""

    patch_size: Triple
    strides: tuple[Triple, ...]
    kernels: tuple[Triple, ...]

    @property
    def widths(self) -> tuple[int, ...]:
        """The channels of each stage."""
        return tuple(min(32 * 2**stage, 320) for stage in range(len(self.strides)))

    def cost(self, label_entries: int) -> float:
        """The number of feature-map values that one patch needs."""
        full = math.prod(self.patch_size)
        sizes = [
            width * full / math.prod(scale)
            for width, scale in zip(self.widths, scales(self.strides), strict=True)
        ]
        return 5 * sum(sizes[:-1]) + 2 * sizes[-1] + label_entries * full


def scales(strides: Sequence[Triple]) -> list[Triple]:
    """How many input voxels one voxel of each stage spans, per axis."""
    return list(accumulate(strides, lambda a, b: tuple(x * y for x, y in zip(a, b, strict=True))))


def derive(spacing_mm: Sequence[float], patch_size: Sequence[int]) -> Topology:
    """Halve the finest axes until the patch is too small, then round the patch up to fit."""
    spacing, size = np.array(spacing_mm, float), np.array(patch_size)
    strides, kernels, kernel = [(1, 1, 1)], [], np.ones(3, int)
    while (large := size >= 8).any():
        halved = large & (spacing / spacing[large].min() < 2)
        if halved.sum() == 1 and size[halved][0] < 12:
            break
        kernel[spacing / spacing.min() < 2] = 3
        kernels.append(tuple(kernel.tolist()))
        stride = 1 + halved
        strides.append(tuple(stride.tolist()))
        spacing, size = spacing * stride, -(-size // stride)
    divisor = np.array(scales(strides)[-1])
    patch = -(-np.array(patch_size) // divisor) * divisor
    return Topology(tuple(patch.tolist()), tuple(strides), (*kernels, (3, 3, 3)))


def fit(spacing_mm: Sequence[float], median_shape: Sequence[float], label_entries: int) -> Topology:
    """The largest patch within the budget, shrunk where it covers most of a typical scan."""
    density, median = 1 / np.array(spacing_mm), np.array(median_shape)
    start = np.round(density * (256**3 / density.prod()) ** (1 / 3))
    topology = derive(spacing_mm, np.ceil(np.minimum(start, median)).clip(1).astype(int).tolist())
    while topology.cost(label_entries) > BUDGET:
        patch = list(topology.patch_size)
        axis = int(np.argsort(patch / median, kind="stable")[-1])
        # A smaller patch may need one stage fewer, and can then shrink by a smaller step.
        trial = patch.copy()
        trial[axis] -= scales(topology.strides)[-1][axis]
        patch[axis] -= scales(derive(spacing_mm, trial).strides)[-1][axis]
        topology = derive(spacing_mm, patch)
    if len(topology.strides) < 2:  # a U-Net needs a second stage, however small the scans
        return derive(spacing_mm, [max(size, 12) for size in topology.patch_size])
    return topology


def batch_size(
    topology: Topology, median_shape: Sequence[float], label_entries: int, cases: int
) -> int:
    """As many patches as fit, but no more than 5% of the dataset and no fewer than two."""
    fitting = round(2 * BUDGET / topology.cost(label_entries))
    share = round(0.05 * cases * math.prod(median_shape) / math.prod(topology.patch_size))
    return max(2, min(fitting, share))


def wants_batch_dice(
    spacing_mm: Sequence[float], median_shape: Sequence[float], label_entries: int
) -> bool:
    """Whether patches are so small a part of a scan that nnU-Net would plan a coarser model."""
    spacing, shape = np.array(spacing_mm, float), np.array(median_shape, float)
    patch = fit(spacing_mm, median_shape, label_entries).patch_size
    while math.prod(patch) < 0.25 * shape.prod():
        fine = spacing.max() / spacing > 2
        spacing[fine if fine.any() else slice(None)] *= 1.03
        shape = np.array(median_shape) * spacing_mm / spacing
        patch = fit(spacing.tolist(), np.round(shape).tolist(), label_entries).patch_size
    return bool(math.prod(median_shape) >= 2 * shape.prod())
