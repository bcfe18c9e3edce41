"""Spatial augmentation: all flips, moves, turns and bends make one grid, sampled once."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ibunet.kernels.support import fusable
from ibunet.planning.plan import THICK_SLICE_RATIO, Plan, thick_axis
from ibunet.recipes import Warp
from ibunet.transforms.draws import Draws
from ibunet.transforms.resample import along

_CONTROL_POINTS = 5
_MAX_LATERAL_COSINE = 0.35  # a flip along an axis with more exchanges left and right
_MOST_SDS = 3  # bounds the elastic shift, and so the part of a scan that a patch can reach


class Pose(NamedTuple):
    """Where each patch of a batch lies in its scan, in voxels."""

    centre: Tensor  # (B, 3)
    matrix: Tensor  # (B, 3, 3), from the patch's axes to the scan's
    shifts: Tensor  # (B, 3, 5, 5, 5), of the elastic control points


class Scans(NamedTuple):
    """Boxes of scans of any sizes, laid end to end. Element 0 holds the value of padding."""

    images: Tensor  # (C, N)
    codes: Tensor  # (N,)
    offset: Tensor  # (B,), where each patch's box begins in N
    origin: Tensor  # (B, 3), the box's first voxel in its scan
    shape: Tensor  # (B, 3)


def flip_axes(warp: Warp, plan: Plan) -> tuple[int, ...]:
    """The network's axes that are flipped, in training and at test time."""
    frame = plan.reference_frame
    return tuple(
        axis
        for axis, letter in enumerate(plan.axes)
        if letter in warp.flips
        and not (plan.one_sided and abs(frame.get_direction(letter)[0]) > _MAX_LATERAL_COSINE)
    )


def flat_axis(warp: Warp, plan: Plan) -> int | None:
    """The axis that is too coarse or short to tilt, so that augmentation stays in the slices."""
    if warp.in_mm:
        return thick_axis(plan.spacing_mm)
    return 0 if max(plan.patch_size) / plan.patch_size[0] > THICK_SLICE_RATIO else None


def smooth_field(controls: Tensor, shape: Sequence[int]) -> Tensor:
    """Spread (..., n, n, n) control values over `shape`, smoothly and within their range."""
    count = controls.shape[-1]
    knots = torch.arange(count, device=controls.device)
    for axis, size in enumerate(shape):
        at = torch.linspace(0, count - 1, size, device=controls.device)
        near = (1 - (at[:, None] - knots).abs()).clamp(min=0)
        controls = along(controls, axis, near * near * (3 - 2 * near))
    return controls


class Warper:
    """Draws poses, and turns them into sampling grids. Every tensor is made on `device`."""

    def __init__(self, warp: Warp, plan: Plan, device: torch.device) -> None:
        self.warp, self.patch_size = warp, plan.patch_size
        flat, flips = flat_axis(warp, plan), flip_axes(warp, plan)
        # Half a turn and a front-back flip would add up to the forbidden left-right flip.
        flat_angle = min(warp.angle, warp.flat_angle) if plan.one_sided else warp.flat_angle
        angles = [warp.angle if flat is None else flat_angle * (axis == flat) for axis in range(3)]
        voxel = [s / min(plan.spacing_mm) if warp.in_mm else 1 for s in plan.spacing_mm]

        def constant(values: Sequence[float]) -> Tensor:
            return torch.tensor(values, dtype=torch.float32, device=device)

        self.angles, self.voxel = constant(angles), constant(voxel)
        self.free = constant([axis != flat for axis in range(3)])
        self.flips = constant([axis in flips for axis in range(3)])
        self.size = constant(plan.patch_size)
        radius = math.hypot(*(size / 2 * v for size, v in zip(plan.patch_size, voxel, strict=True)))
        farthest = radius * max(1, *warp.scale) + _MOST_SDS * warp.elastic_sd
        self.farthest = [
            plan.patch_size[axis] / 2 if axis == flat else farthest / voxel[axis]
            for axis in range(3)
        ]

    def draw(self, draws: Draws, centre: Tensor) -> Pose:
        """A random pose around each of the (B, 3) centres."""
        warp, batch = self.warp, len(centre)
        angles = draws.uniform(-1, 1, batch, 3) * self.angles
        rotation = _rotation(angles * draws.chance(warp.rotation_probability, batch, 1))
        stretch = draws.uniform(*warp.scale, batch, 3 if warp.scale_per_axis else 1) - 1
        scale = 1 + stretch * self.free * draws.chance(warp.scale_probability, batch, 1)
        sign = 1 - 2 * self.flips * draws.chance(0.5, batch, 3)
        matrix = rotation * (scale * sign * self.voxel)[:, None] / self.voxel[:, None]
        sd = draws.uniform(0, warp.elastic_sd, batch, 1) * self.free / self.voxel
        sd = sd * draws.chance(warp.elastic_probability, batch, 1)
        shifts = draws.normal(batch, 3, *[_CONTROL_POINTS] * 3).clamp(-_MOST_SDS, _MOST_SDS)
        # By whole voxels, so that thick slices are not blended.
        moved = centre + (draws.uniform(-warp.shift, warp.shift, batch, 3) * self.size).round()
        return Pose(moved, matrix, shifts * sd[..., None, None, None])

    def reach(self, pose: Pose) -> Tensor:
        """(B, 3): how far from its centre each patch samples, at most."""
        return (pose.matrix.abs() * (self.size - 1) / 2).sum(2) + pose.shifts.abs().amax((2, 3, 4))

    def grid(self, pose: Pose) -> Tensor:
        """(B, 3, D, H, W): the place in its scan of every voxel of every patch."""
        points = pose.centre[..., None, None, None]
        for axis, size in enumerate(self.patch_size):
            steps = torch.arange(size, device=points.device) - (size - 1) / 2
            steps = steps.view([size if other == axis else 1 for other in range(3)])
            points = points + pose.matrix[:, :, axis, None, None, None] * steps
        if self.warp.elastic_probability:
            points = points + smooth_field(pose.shifts, self.patch_size)
        return points


def _rotation(angles: Tensor) -> Tensor:
    """(B, 3) angles about the three axes as (B, 3, 3) matrices."""
    (ca, cb, cc), (sa, sb, sc) = angles.cos().unbind(1), angles.sin().unbind(1)
    rows = [
        [cb * cc, sa * sb * cc - ca * sc, ca * sb * cc + sa * sc],
        [cb * sc, sa * sb * sc + ca * cc, ca * sb * sc - sa * cc],
        [-sb, sa * cb, ca * cb],
    ]
    return torch.stack([torch.stack(row, 1) for row in rows], 1)


def sample(scans: Scans, points: Tensor) -> tuple[Tensor, Tensor]:
    """Images (B, C, D, H, W), trilinearly, and codes (B, D, H, W), by the largest share.

    It gathers by index, where `grid_sample` would need all scans padded to one size.
    """
    if fusable(points):
        from ibunet.kernels import sampling

        return sampling.sample(scans, points)
    batch, _, *patch = points.shape
    points = points.flatten(2)
    floor = points.floor()
    first, fraction = floor.long() - scans.origin[..., None], points - floor
    # Each axis doubles the corners, to (8, B, voxels).
    index = torch.zeros_like(first[None, :, 0])
    weight, inside = torch.ones_like(fraction[None, :, 0]), index == 0
    for axis in range(3):
        at = torch.stack([first[:, axis], first[:, axis] + 1])
        share = torch.stack([1 - fraction[:, axis], fraction[:, axis]])
        size = scans.shape[:, axis, None]
        index = (index[:, None] * size + at).flatten(0, 1)
        weight = (weight[:, None] * share).flatten(0, 1)
        inside = (inside[:, None] & (at >= 0) & (at < size)).flatten(0, 1)
    index = (index + scans.offset[:, None]) * inside
    images = torch.stack([(channel[index] * weight).sum(0) for channel in scans.images], 1)
    corners = scans.codes[index]
    codes, best = corners[0], torch.zeros_like(weight[0])
    for candidate in corners:
        share = (weight * (corners == candidate)).sum(0)
        codes, best = torch.where(share > best, candidate, codes), torch.maximum(share, best)
    return images.view(batch, -1, *patch), codes.view(batch, *patch)
