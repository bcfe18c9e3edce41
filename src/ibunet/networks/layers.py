"""Convolutions, and the units that the backbones make of them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet.errors import IbunetError
from ibunet.networks.convolving import Conv, Parts
from ibunet.networks.norms import GroupNorm, InstanceNorm, Norm

SLOPE = 0.01
ONE = (1, 1, 1)
Convolution = nn.Conv3d | nn.ConvTranspose3d


def triple(sizes: int | Sequence[int]) -> tuple[int, int, int]:
    """Three sizes, typed as PyTorch's layers want them."""
    depth, height, width = sizes if isinstance(sizes, Sequence) else (sizes,) * 3
    return depth, height, width


def require_batch(x: Tensor) -> None:
    """Refuse a tensor without a batch axis, which convolutions would take and sums misread."""
    if x.ndim != 5:
        raise IbunetError(f"The input has {x.ndim} axes.", "Give it the shape (B, C, D, H, W).")


def convolution(
    inputs: int, outputs: int, kernel: Sequence[int], stride: Sequence[int] = ONE, groups: int = 1
) -> nn.Conv3d:
    """One without bias that divides the size by its stride, rounding up."""
    padding = triple([size // 2 for size in kernel])
    return Conv(inputs, outputs, triple(kernel), triple(stride), padding, groups=groups, bias=False)


def max_pool(stride: Sequence[int]) -> nn.Module:
    """Pooling that leaves as many voxels as a `convolution` of this stride."""
    return nn.Identity() if triple(stride) == ONE else nn.MaxPool3d(triple(stride), ceil_mode=True)


class Unit(nn.Module):
    """A convolution, instance norm and leaky ReLU. `slope` is the activation's below zero."""

    slope: float | Tensor

    def __init__(self, conv: Convolution, slope: float | Tensor = SLOPE) -> None:
        super().__init__()
        self.conv, self.slope = conv, slope
        self.norm: Norm = InstanceNorm(conv.out_channels)

    def forward(self, x: Parts, *, added_to: bool = False) -> Tensor:
        if isinstance(self.slope, Tensor):
            y = self.norm(self.conv(x))
            return F.prelu(y, self.slope.to(y.dtype))
        return self.norm(self.conv(x), self.slope, added_to=added_to)


def relu_unit(conv: Convolution) -> Unit:
    """A convolution, instance norm and ReLU."""
    return Unit(conv, 0.0)


def prelu_unit(conv: Convolution) -> Unit:
    """A convolution, instance norm and PReLU, which learns a slope for each channel."""
    return Unit(conv, nn.Parameter(torch.full([conv.out_channels], 0.25)))


class PreActivationUnit(Unit):
    """Group norm, ReLU and then a convolution."""

    def __init__(self, conv: Convolution) -> None:
        super().__init__(conv, 0.0)
        self.norm = GroupNorm(conv.in_channels)

    def forward(self, x: Parts, *, added_to: bool = False) -> Tensor:
        return self.conv(self.norm(x, self.slope))
