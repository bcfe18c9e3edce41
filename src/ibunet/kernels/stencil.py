"""Fixed filters of one or two channels, in Triton and in float32. The reference is `F.conv3d`."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ibunet.kernels.launching import launch

_VOXELS = 256


@triton.jit(do_not_specialize=["outputs", "groups", "depth", "height", "width"])
def _filter(
    x, weight, y, outputs, groups, depth, height, width,
    INPUTS: tl.constexpr, KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
    SD: tl.constexpr, SH: tl.constexpr, SW: tl.constexpr, VOXELS: tl.constexpr,
):  # fmt: skip
    rows, columns = tl.cdiv(height, SH), tl.cdiv(width, SW)
    voxels, channel = tl.cdiv(depth, SD) * rows * columns, tl.program_id(1)
    v = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)
    d, h, w = v // (rows * columns) * SD, v // columns % rows * SH, v % columns * SW
    x += (channel // (outputs // groups)).to(tl.int64) * INPUTS * depth * height * width
    weight += channel % outputs * (INPUTS * KD * KH * KW)
    total = tl.zeros((VOXELS,), tl.float32)
    for plane in range(INPUTS * KD):
        at = d + plane % KD - KD // 2
        within = (v < voxels) & (at >= 0) & (at < depth)
        for kh in tl.static_range(KH):
            row = h + kh - KH // 2
            inside = within & (row >= 0) & (row < height)
            line = x + (((plane // KD * depth + at) * height + row) * width + w)
            for kw in tl.static_range(KW):
                real = inside & (w + kw - KW // 2 >= 0) & (w + kw - KW // 2 < width)
                tap = tl.load(weight + (plane * KH + kh) * KW + kw)
                total += tap * tl.load(line + (kw - KW // 2), real, 0.0)
    tl.store(y + channel.to(tl.int64) * voxels + v, total, v < voxels)


def _filtered(x: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
    shape = [*map(triton.cdiv, x.shape[2:], stride)]
    y, groups = x.new_empty(len(x), len(weight), *shape), x.shape[1] // weight.shape[1]
    launch(
        _filter, (triton.cdiv(math.prod(shape), _VOXELS), len(x) * len(weight)),
        x.contiguous(), weight.contiguous(), y, len(weight), groups, *x.shape[2:],
        *weight.shape[1:], *stride, _VOXELS,
    )  # fmt: skip
    return y


class Stencil(torch.autograd.Function):
    """From `x`, a weight that takes no gradient, and the stride."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, stride: Sequence[int]) -> Tensor:
        ctx.save_for_backward(weight)
        ctx.shape, ctx.stride = x.shape, stride
        return _filtered(x, weight, stride)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        [weight], (d, h, w) = ctx.saved_tensors, ctx.stride
        dense = dy.new_zeros(*dy.shape[:2], *ctx.shape[2:])
        dense[..., ::d, ::h, ::w] = dy
        by_group = weight.flip(2, 3, 4).unflatten(0, (ctx.shape[1] // weight.shape[1], -1))
        return _filtered(dense, by_group.transpose(1, 2).flatten(0, 1), (1, 1, 1)), None, None
