"""A convolution that takes the fastest way to PyTorch's result."""

import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet.kernels import support

Parts = Tensor | tuple[Tensor, ...]  # a batch, or several whose channels together are one
_HALVES = torch.bfloat16, torch.float16
_SMALL_KERNELS = (3, 3, 3), (1, 3, 3)
_THIN_TERMS = 512
_WINOGRAD_VOXELS = 4000


def joined(x: Parts) -> Tensor:
    """The parts as one batch."""
    if not isinstance(x, tuple):
        return x
    return torch.cat(x, dim=1) if len(x) > 1 else x[0]


class Conv(nn.Conv3d):
    """As `nn.Conv3d` with zero padding. It also takes its input in parts."""

    def forward(self, input: Parts) -> Tensor:
        parts = input if isinstance(input, tuple) else (input,)
        fast = None
        if support.eager() and self._is_plain(parts):
            dtype = support.computing_type(parts[0])
            if dtype in _HALVES and support.fusable(parts[0]):
                fast = self._by_triton(parts, dtype)
            elif dtype == torch.float32 and self._repays_winograd(parts):
                from ibunet.kernels.winograd import WinogradConvolution

                fast = WinogradConvolution.apply(self.weight, self.groups, *parts)
        return super().forward(joined(input)) if fast is None else fast

    def _by_triton(self, parts: tuple[Tensor, ...], dtype: torch.dtype) -> Tensor | None:
        from ibunet.kernels import narrow, thin

        uneven = self.in_channels % 8 or self.out_channels % 8
        if uneven and self.groups == 1 and self.weight[0].numel() <= _THIN_TERMS:
            return thin.ThinConvolution.apply(joined(parts).to(dtype), self.weight, self.bias)
        if (
            torch.backends.cudnn.benchmark  # without it, results must not depend on a stopwatch
            and self._is_in_blocks(parts)
            and self.out_channels == 32 * self.groups
            and (pace := narrow.best_pace(parts[0].device, dtype, self.kernel_size[0]))
        ):
            halves = (part.to(dtype) for part in parts)
            return narrow.NarrowConvolution.apply(self.weight, self.groups, pace, *halves)
        return None

    def _is_plain(self, parts: tuple[Tensor, ...]) -> bool:
        """Whether all is channels-last and fits together, and the convolution keeps the size."""
        return (
            self.weight.stride(1) == 1
            and self.stride == self.dilation == (1, 1, 1)
            and self.kernel_size == tuple(2 * int(pad) + 1 for pad in self.padding)
            and all(support.interleaved(part) for part in parts)
            and len({(len(part), part.shape[2:]) for part in parts}) == 1
            and sum(part.shape[1] for part in parts) == self.in_channels
            and all(part.device == self.weight.device for part in parts)
        )

    def _is_in_blocks(self, parts: tuple[Tensor, ...]) -> bool:
        """Whether it is a small kernel between multiples of 32 channels."""
        widths = (
            *(part.shape[1] for part in parts),
            self.weight.shape[1],
            len(self.weight) // self.groups,
        )
        return (
            self.bias is None
            and self.kernel_size in _SMALL_KERNELS
            and not any(n % 32 for n in widths)
        )

    def _repays_winograd(self, parts: tuple[Tensor, ...]) -> bool:
        """With few voxels, transforming the weight costs more than is saved."""
        enough = parts[0][:, 0].numel() >= _WINOGRAD_VOXELS
        plain = all(t.is_cpu and t.dtype == torch.float32 for t in (*parts, self.weight))
        few = len(parts) <= (2 if self.groups == 1 else 1)
        return enough and plain and few and self._is_in_blocks(parts)


class UpConv(nn.ConvTranspose3d):
    """As `nn.ConvTranspose3d` whose kernel is its stride: each voxel becomes a block of voxels."""

    def __init__(
        self, inputs: int, outputs: int, stride: tuple[int, int, int], bias: bool = True
    ) -> None:
        super().__init__(inputs, outputs, stride, stride, bias=bias)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        if not (support.eager() and support.interleaved(input) and input.is_cpu):
            return super().forward(input)
        # As a matrix product, whose gradient oneDNN takes several times faster.
        bias = None if self.bias is None else self.bias.repeat(math.prod(self.stride))
        blocks = F.linear(
            input.movedim(1, -1), self.weight.permute(2, 3, 4, 1, 0).flatten(0, 3), bias
        )
        blocks = blocks.unflatten(4, (*self.stride, -1)).permute(0, 1, 4, 2, 5, 3, 6, 7)
        size = [n * step for n, step in zip(input.shape[2:], self.stride, strict=True)]
        return blocks.reshape(len(input), *size, -1).movedim(-1, 1)
