"""Convolutions by Winograd's minimal filtering, for a CPU. The reference is `F.conv3d`.

A direct float32 convolution already runs at the processor's peak, so only fewer products help.
Tiles of 4 voxels a side are evaluated at 6 points per axis, where filtering is one product per
point: an eighth of the products of a 3×3×3 kernel (Lavin and Gray, CVPR 2016). The kernel may also
be 1×3×3. The stride is 1, the padding keeps the size, and channels come in multiples of 32.
"""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.amp.autocast_mode import custom_bwd, custom_fwd
from torch.autograd.function import once_differentiable
from torch.nn import functional as F

from ibunet.kernels.tiles import ROWS, A, B, convolve
from ibunet.kernels.vectors import LANES, place

_LAST = torch.channels_last_3d
_BLOCK = 6 * ROWS  # tiles at a time


@cache
def _kernel_matrix(depth: int) -> Any:
    """From a kernel's taps to its values at the points, with the interpolation's divisors."""
    points = np.array([0, A, -A, B, -B])
    divisors = (points[:, None] - points + np.eye(5)).prod(1, keepdims=True)
    axis = np.vstack([np.vander(points, 3, increasing=True) / divisors, [0, 0, 1]])
    return reduce(np.kron, [axis] * (3 if depth == 3 else 2)).astype(np.float32)


def _batch(parts: Sequence[Tensor]) -> tuple[int, ...]:
    first, last = (part.movedim(1, -1).view(-1, part.shape[1]) for part in (parts[0], parts[-1]))
    channels = sum(part.shape[1] for part in parts)
    return channels, first.shape[1], place(first), first.stride(0), place(last), last.stride(0)


def _convolve(
    xs: Sequence[Tensor], taps: Tensor, ys: Sequence[Tensor], dys: Sequence[Tensor] = ()
) -> Tensor:
    """Fill `ys`, by (KD, KH, KW, inputs, outputs) taps, and return their gradient for `dys`."""
    (batch, _, *shape), matrix = xs[0].shape, torch.from_numpy(_kernel_matrix(len(taps)))
    panels = taps.unflatten(4, (-1, LANES)).transpose(3, 4)
    filters = matrix @ F.pad(panels.reshape(matrix.shape[1], -1), (0, LANES))
    steps = (4 if len(taps) == 3 else 1, 4, 4)
    tiles = batch * math.prod(-(-size // step) for size, step in zip(shape, steps, strict=True))
    threads = max(1, min(torch.get_num_threads(), tiles // _BLOCK))
    step = _BLOCK * max(taps.shape[3:]) + LANES  # no power of two, which would crowd the caches
    scratch = filters.new_empty(threads, 216 * LANES + 2 * len(matrix) * step)
    dfilters = filters.new_empty(threads if dys else 0, *filters.shape)

    def work(thread: int) -> None:
        start, stop = (tiles * edge // threads for edge in (thread, thread + 1))
        own, grid = place(dfilters[thread]) if dys else 0, (*shape, len(taps))
        batches = _batch(xs), _batch(ys), _batch(dys or ys)
        convolve(
            *batches, place(filters), own, grid, start, stop, _BLOCK, place(scratch[thread]), step
        )

    with ThreadPoolExecutor(threads) as pool:
        others = pool.map(work, range(1, threads))
        work(0)
        list(others)
    if not dys:
        return taps
    dpanels = (matrix.T @ reduce(Tensor.add_, dfilters))[:, :-LANES]
    return dpanels.view(panels.shape).transpose(3, 4).flatten(4)


def _like(x: Tensor, channels: int) -> Tensor:
    return x.new_empty(len(x), *x.shape[2:], channels).movedim(-1, 1)


def _groups(parts: Sequence[Tensor], count: int) -> list[Sequence[Tensor]]:
    return [parts] if count == 1 else [[group] for group in parts[0].chunk(count, 1)]


class WinogradConvolution(torch.autograd.Function):
    """From a weight, its groups, and a channels-last float32 input: two parts if ungrouped."""

    @staticmethod
    @custom_fwd(device_type="cpu")
    def forward(ctx: Any, weight: Tensor, groups: int, *parts: Tensor) -> Tensor:
        ctx.save_for_backward(weight, *parts)
        ctx.groups, y = groups, _like(parts[0], len(weight))
        taps = weight.permute(2, 3, 4, 1, 0).chunk(groups, 4)
        for group in zip(_groups(parts, groups), taps, _groups([y], groups), strict=True):
            _convolve(*group)
        return y

    @staticmethod
    @custom_bwd(device_type="cpu")  # an autocast around `backward` must not halve the filters
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        """The input's gradient is a mirrored convolution, whose windows also serve the weight's."""
        weight, *saved = ctx.saved_tensors
        dy, *parts = (tensor.contiguous(memory_format=_LAST) for tensor in (dy, *saved))
        dparts = [_like(part, part.shape[1]) for part in parts]
        dys, dxs, xs = (_groups(tensors, ctx.groups) for tensors in ([dy], dparts, parts))
        taps = weight.permute(2, 3, 4, 0, 1).flip(0, 1, 2).chunk(ctx.groups, 3)
        dtaps = torch.cat([*map(_convolve, dys, taps, dxs, xs)], 3)
        return dtaps.flip(0, 1, 2).permute(3, 4, 0, 1, 2), None, *dparts
