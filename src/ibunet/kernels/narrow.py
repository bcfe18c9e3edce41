"""Convolutions to 32 channels, made of `walking`'s blocks. The reference is `F.conv3d`.

Each block reads its input where it lies, so a skip needs no concatenation. The kernel is 3×3×3 or
1×3×3, the stride 1, and the padding keeps the size.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional as F
from torch.nn.grad import conv3d_weight

from ibunet.kernels.launching import empty
from ibunet.kernels.tuning import fastest
from ibunet.kernels.walking import WIDTH, Pace, convolve, correlate

PACES = Pace(64, 4, 1, sharing=2), Pace(64, 4, 3), Pace(128, 8, 1)
GRADIENT_PACES = Pace(64, 8, 3), Pace(32, 8, 3)
_TRIAL_GRID = 64, 128, 128  # larger than a card's cache


def _trial(device: torch.device, dtype: torch.dtype, kd: int) -> tuple[Tensor, Tensor]:
    """An input and a weight."""
    generator = torch.Generator(device).manual_seed(0)
    x, weight = (
        torch.randn(*shape, WIDTH, generator=generator, dtype=dtype, device=device).movedim(-1, 1)
        for shape in ((1, *_TRIAL_GRID), (WIDTH, kd, 3, 3))
    )
    return x, weight


@cache
def best_pace(device: torch.device, dtype: torch.dtype, kd: int) -> Pace | None:
    """For a kernel of depth `kd` on this card; None if cuDNN is faster."""
    x, weight = _trial(device, dtype, kd)
    matrix = _matrices(weight, dtype)[0, 0]

    def work(pace: Pace | None) -> Tensor:
        if pace is None:
            return F.conv3d(x, weight, padding=(kd // 2, 1, 1))
        return convolve(x, matrix, empty(x, WIDTH), pace)

    with torch.cuda.device_of(x):
        return fastest(work, PACES)


@cache
def best_gradient_pace(device: torch.device, dtype: torch.dtype, kd: int) -> Pace | None:
    """Likewise, for the weight's gradient."""
    x, _ = _trial(device, dtype, kd)
    dy = x.flip(2, 3, 4)
    return fastest(lambda pace: _block_gradient(x, dy, kd, pace), GRADIENT_PACES)


def _block_gradient(x: Tensor, dy: Tensor, kd: int, pace: Pace | None) -> Tensor:
    if pace is None:
        return conv3d_weight(x, (WIDTH, WIDTH, kd, 3, 3), dy, padding=(kd // 2, 1, 1))
    return correlate(x, dy, kd, pace)


def _blocks(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [block for tensor in tensors for block in tensor.split(WIDTH, 1)]


def _links(weight: Tensor, groups: int) -> list[tuple[int, int, int]]:
    """For each block of the weight: its output block, its column, and its input block."""
    outputs, columns = len(weight) // WIDTH, weight.shape[1] // WIDTH
    return [
        (output, column, output // (outputs // groups) * columns + column)
        for output in range(outputs)
        for column in range(columns)
    ]


def _matrices(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """(output blocks, input blocks, KH, KD, KW, inputs, outputs)."""
    blocks = weight.unflatten(1, (-1, WIDTH)).unflatten(0, (-1, WIDTH)).permute(0, 2, 5, 4, 6, 3, 1)
    return blocks.new_empty(blocks.shape, dtype=dtype).copy_(blocks)


class NarrowConvolution(torch.autograd.Function):
    """From a weight, its groups, a pace, and 16-bit tensors that together are the input."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, groups: int, pace: Pace, *parts: Tensor) -> Tensor:
        y, matrices = empty(parts[0], len(weight)), _matrices(weight, parts[0].dtype)
        xs, ys = _blocks(parts), _blocks([y])
        for output, column, source in _links(weight, groups):
            convolve(xs[source], matrices[output, column], ys[output], pace, column > 0)
        ctx.save_for_backward(weight, *parts)
        ctx.groups, ctx.pace = groups, pace
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        weight, *parts = ctx.saved_tensors
        dparts, dweight = [empty(part, part.shape[1]) for part in parts], torch.empty_like(weight)
        xs, dxs, dys = _blocks(parts), _blocks(dparts), _blocks([dy])
        matrices, begun = _matrices(weight.flip(2, 3, 4).transpose(0, 1), dy.dtype), set()
        pace = best_gradient_pace(dy.device, dy.dtype, weight.shape[2])
        for output, column, source in _links(weight, ctx.groups):
            convolve(dys[output], matrices[column, output], dxs[source], ctx.pace, source in begun)
            begun.add(source)
            block = dweight.split(WIDTH)[output].split(WIDTH, 1)[column]
            block.copy_(_block_gradient(xs[source], dys[output], weight.shape[2], pace))
        return dweight, None, None, *dparts
