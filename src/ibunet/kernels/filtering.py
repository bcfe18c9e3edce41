"""Filtering a few channels, which convolution libraries are not made for."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ibunet.kernels.support import fusable, precise


class _ChannelSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.shape, ctx.dtype = x.shape, x.dtype
        return x.sum(1, keepdim=True, dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> Tensor:
        return dy.to(ctx.dtype).expand(ctx.shape)  # PyTorch would expand first, and so copy


def channel_sum(x: Tensor) -> Tensor:
    """Of shape (B, 1, D, H, W), in at least float32."""
    return _ChannelSum.apply(x) if fusable(x) else x.sum(1, keepdim=True, dtype=precise(x))


def filtered(x: Tensor, weight: Tensor, stride: Sequence[int] = (1, 1, 1)) -> Tensor:
    """`F.conv3d` in as many groups as the weight implies, padded by half its odd sides."""
    if fusable(x) and x.dtype == weight.dtype == torch.float32 and not weight.requires_grad:
        from ibunet.kernels.stencil import Stencil

        return Stencil.apply(x, weight, stride)
    padding = [side // 2 for side in weight.shape[2:]]
    return F.conv3d(x, weight, None, stride, padding, groups=x.shape[1] // weight.shape[1])
