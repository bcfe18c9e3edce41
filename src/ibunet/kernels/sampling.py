"""Reading patches out of scans, in Triton. The reference is `transforms.spatial.sample`."""

from collections.abc import Sequence

import triton
import triton.language as tl
from torch import Tensor

from ibunet.kernels.launching import launch

_VOXELS = 256


@triton.jit
def _corner(index, weight, inside, points, origin, shape, upper):
    """Narrow the corners down along one more axis."""
    floor = tl.floor(points)
    at, size = floor.to(tl.int32) - tl.load(origin).to(tl.int32) + upper, tl.load(shape)
    share = tl.where(upper == 1, points - floor, 1 - (points - floor))
    return index * size + at, weight * share, inside & (at >= 0) & (at < size)


@triton.jit(do_not_specialize=["voxels", "length", "channels"])
def _sample(
    images, codes, offset, origin, shape, points, patches, patch_codes, voxels, length, channels,
    VOXELS: tl.constexpr,
):  # fmt: skip
    patch, v = tl.program_id(1).to(tl.int64), tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)
    corner, real = tl.arange(0, 8)[None, :], v < voxels
    index, weight = tl.zeros((VOXELS, 8), tl.int64), tl.full((VOXELS, 8), 1, tl.float32)
    inside = real[:, None] & (corner >= 0)
    for axis in tl.static_range(3):
        side = 3 * patch + axis
        along = tl.load(points + side * voxels + v, real, 0.0)[:, None]
        upper = (corner >> (2 - axis)) & 1
        index, weight, inside = _corner(
            index, weight, inside, along, origin + side, shape + side, upper
        )
    index = tl.where(inside, index + tl.load(offset + patch), 0)
    for channel in range(channels):
        values = tl.load(images + channel * length.to(tl.int64) + index)
        tl.store(
            patches + (patch * channels + channel) * voxels + v, tl.sum(values * weight, 1), real
        )
    corners = tl.load(codes + index).to(tl.int32)
    code, best = tl.zeros((VOXELS,), tl.int32), tl.full((VOXELS,), -1, tl.float32)
    for which in tl.static_range(8):
        candidate = tl.sum(tl.where(corner == which, corners, 0), 1)
        share = tl.sum(tl.where(corners == candidate[:, None], weight, 0.0), 1)
        code, best = tl.where(share > best, candidate, code), tl.maximum(share, best)
    tl.store(patch_codes + patch * voxels + v, code, real)


def sample(scans: Sequence[Tensor], points: Tensor) -> tuple[Tensor, Tensor]:
    """The images and the codes of `Scans` at (B, 3, D, H, W) points."""
    (channels, length), (batch, _, *patch) = scans[0].shape, points.shape
    images, codes = scans[0].new_empty(batch, channels, *patch), scans[1].new_empty(batch, *patch)
    voxels = codes[0].numel()
    launch(
        _sample, (triton.cdiv(voxels, _VOXELS), batch), *(t.contiguous() for t in (*scans, points)),
        images, codes, voxels, length, channels, VOXELS=_VOXELS, num_warps=8,
    )  # fmt: skip
    return images, codes
