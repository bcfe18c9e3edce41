"""Instance and group norm, which keep a channels-last input channels-last."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet.kernels.support import fusable, interleaved, precise

_EPSILON = 1e-5
_GROUPS = 8


def group_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor) -> Tensor:
    """The plain reference of both norms, in float32: tensor operations that a compiler can fuse."""
    centred = x - _group_mean(x, groups)
    scale = torch.rsqrt(_group_mean(centred.square(), groups) + _EPSILON)
    return (centred * (scale * weight.view(-1, 1, 1, 1)) + bias.view(-1, 1, 1, 1)).to(x.dtype)


def _group_mean(x: Tensor, groups: int) -> Tensor:
    """The mean of each channel's group, of shape (B, C, 1, 1, 1)."""
    means = x.mean((2, 3, 4), dtype=precise(x)).unflatten(1, (groups, -1))
    return means.mean(2, keepdim=True).expand_as(means).flatten(1)[..., None, None, None]


class Norm(nn.Module):
    """Either norm: by Triton's kernel, or the reference where that is safer, or PyTorch's."""

    def __init__(self, channels: int, groups: int) -> None:
        super().__init__()
        self.groups = groups
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor, slope: float = 1, *, added_to: bool = False) -> Tensor:
        """Normalise, and multiply what is below zero by `slope`.

        `added_to` tells that the next layer keeps a sum with the result, and not the result.
        """
        if fusable(x) and interleaved(x):
            from ibunet.kernels.norm import NormActivation

            return NormActivation.apply(x, self.groups, self.weight, self.bias, _EPSILON, slope)
        # A lone sample's strides are ambiguous, and PyTorch's norms can then misread its gradient.
        if self.groups == len(self.weight) and torch.onnx.is_in_onnx_export():
            x = F.instance_norm(x, weight=self.weight, bias=self.bias, eps=_EPSILON)
        elif torch.compiler.is_compiling() or (len(x) == 1 and x.requires_grad):
            x = group_norm(x, self.groups, self.weight, self.bias)
        else:
            x = self._native(x)
        if slope == 1:
            return x
        if added_to and x.requires_grad:  # keeps a byte per value for the gradient, not a float
            return torch.where(x > 0, x, slope * x)
        return F.leaky_relu(
            x, slope, inplace=not torch.compiler.is_compiling()
        )  # 2.6 cannot export it

    def _native(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class InstanceNorm(Norm):
    """As `nn.InstanceNorm3d(affine=True)`."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, channels)

    def _native(self, x: Tensor) -> Tensor:
        # The batch norm of one sample is its instance norm, and has channels-last kernels.
        samples = [
            F.batch_norm(sample, None, None, self.weight, self.bias, training=True, eps=_EPSILON)
            for sample in x.split(1)
        ]
        return torch.cat(samples) if len(samples) > 1 else samples[0]


class GroupNorm(Norm):
    """As `nn.GroupNorm` with 8 groups, or with fewer if 8 does not divide the channels."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, math.gcd(channels, _GROUPS))

    def _native(self, x: Tensor) -> Tensor:
        # Centred first: PyTorch's channels-last kernel loses a small variance in a large mean.
        centred = x - _group_mean(x.detach(), self.groups).to(x.dtype)
        return F.group_norm(centred, self.groups, self.weight, self.bias, _EPSILON).to(x.dtype)
