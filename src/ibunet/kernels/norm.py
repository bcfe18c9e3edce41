"""Group norm and leaky ReLU in Triton. The reference is `networks.norms.group_norm`.

Each direction is three kernels: sums over stretches of voxels, their combination, and the result.
Only the input is kept for the gradient. Sums are taken in a fixed order, so results repeat.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ibunet.kernels.launching import empty, launch, processors, rows, spread

_VOXELS, _CHANNELS = 64, 32  # of a tile
_PROGRAMS_PER_PROCESSOR = 8


@triton.jit
def _stretch(voxels, channels, span, CHANNELS: tl.constexpr):
    """This program's channels, its first row in the batch, and how many rows it has."""
    start = tl.program_id(1) * span
    first = tl.program_id(2).to(tl.int64) * voxels + start
    c = tl.program_id(0) * CHANNELS + tl.arange(0, CHANNELS)
    return c, c < channels, first, tl.minimum(span, voxels - start)


@triton.jit
def _store_pair(parts, a, b, c, real, channels):
    """Into (B, stretches, 2, C)."""
    parts += (tl.program_id(2) * tl.num_programs(1) + tl.program_id(1)) * 2 * channels + c
    tl.store(parts, a, real)
    tl.store(parts + channels, b, real)


@triton.jit
def _load_pair(pairs, index, c, real, channels):
    """From (…, 2, C)."""
    pairs += index * 2 * channels + c
    return tl.load(pairs, real, 0.0), tl.load(pairs + channels, real, 0.0)


@triton.jit(do_not_specialize=["voxels", "span"])
def _moments(x, parts, voxels, channels, span, VOXELS: tl.constexpr, CHANNELS: tl.constexpr):
    c, real, first, count = _stretch(voxels, channels, span, CHANNELS)
    v = tl.arange(0, VOXELS)[:, None]
    x += first * channels + v * channels + c[None, :]
    # Summed about a first guess at the mean, since squares of a large mean would drown the spread.
    some = tl.load(x, (v < count) & real[None, :], 0.0).to(tl.float32)
    guess = tl.sum(some, 0) / tl.minimum(count, VOXELS)
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    squares = tl.zeros((VOXELS, CHANNELS), tl.float32)
    for at in range(0, count, VOXELS):
        inside = (at + v < count) & real[None, :]
        off = tl.where(inside, tl.load(x + at * channels, inside).to(tl.float32) - guess, 0.0)
        total += off
        squares += off * off
    off = tl.sum(total, 0) / count
    _store_pair(parts, guess + off, tl.sum(squares, 0) - off * off * count, c, real, channels)


@triton.jit
def _group(channels, width, stretches, STRETCHES: tl.constexpr, WIDTH: tl.constexpr):
    """The stretches and the channels of this program's group."""
    s, within = tl.arange(0, STRETCHES)[:, None], tl.arange(0, WIDTH)[None, :]
    return s, tl.program_id(0) * width + within, within < width, (s < stretches) & (within < width)


@triton.jit(do_not_specialize=["voxels", "channels", "span", "stretches"])
def _combine_moments(
    parts, moments, voxels, channels, span, width, stretches, epsilon,
    STRETCHES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    sample = tl.program_id(1)
    s, c, real, inside = _group(channels, width, stretches, STRETCHES, WIDTH)
    means, squares = _load_pair(parts, sample * stretches + s, c, inside, channels)
    share = tl.where(inside, tl.minimum(span, voxels - s * span) / voxels / width, 0.0)
    guess = tl.load(parts + sample * stretches * 2 * channels + tl.program_id(0) * width)
    mean = guess + tl.sum(share * (means - guess))
    variance = tl.sum(squares / voxels / width + share * (means - mean) * (means - mean))
    moments += sample * 2 * channels + c
    tl.store(moments, mean, real)
    tl.store(moments + channels, tl.rsqrt(tl.maximum(variance, 0.0) + epsilon), real)


@triton.jit
def _affine(moments, weight, bias, c, real, channels):
    mean, inverse_sd = _load_pair(moments, tl.program_id(2), c, real, channels)
    gain = tl.load(weight + c, real, 0.0).to(tl.float32) * inverse_sd
    return mean, inverse_sd, gain, tl.load(bias + c, real, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["voxels", "span"])
def _activate(
    x, y, moments, weight, bias, slope, voxels, channels, span,
    VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    c, real, first, count = _stretch(voxels, channels, span, CHANNELS)
    mean, _, gain, shift = _affine(moments, weight, bias, c, real, channels)
    v = tl.arange(0, VOXELS)[:, None]
    tile = first * channels + v * channels + c[None, :]
    for at in range(0, count, VOXELS):
        inside = (at + v < count) & real[None, :]
        normed = (tl.load(x + tile + at * channels, inside).to(tl.float32) - mean) * gain + shift
        tl.store(y + tile + at * channels, tl.where(normed > 0, normed, normed * slope), inside)


@triton.jit(do_not_specialize=["voxels", "span"])
def _gradient(
    x, dy, dx, parts, moments, weight, bias, slope, voxels, channels, span, dy_pitch,
    SUMS: tl.constexpr, VOXELS: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    """With SUMS, fill `parts` with each stretch's sums. Else `parts` has their groups' means."""
    c, real, first, count = _stretch(voxels, channels, span, CHANNELS)
    mean, inverse_sd, gain, shift = _affine(moments, weight, bias, c, real, channels)
    v = tl.arange(0, VOXELS)[:, None]
    tile = first * channels + v * channels + c[None, :]
    dy += first * dy_pitch + v * dy_pitch + c[None, :]
    total = tl.zeros((VOXELS, CHANNELS), tl.float32)
    along = tl.zeros((VOXELS, CHANNELS), tl.float32)
    if not SUMS:
        level, tilt = _load_pair(parts, tl.program_id(2), c, real, channels)
    for at in range(0, count, VOXELS):
        inside = (at + v < count) & real[None, :]
        centred = tl.load(x + tile + at * channels, inside, 0.0).to(tl.float32) - mean
        upstream = tl.load(dy + at * dy_pitch, inside, 0.0).to(tl.float32)
        upstream = tl.where(centred * gain + shift > 0, upstream, upstream * slope)
        if SUMS:
            total += upstream
            along += upstream * centred
        else:
            result = gain * upstream - inverse_sd * (level + centred * inverse_sd * tilt)
            tl.store(dx + tile + at * channels, result, inside)
    if SUMS:
        _store_pair(parts, tl.sum(total, 0), tl.sum(along, 0) * inverse_sd, c, real, channels)


@triton.jit(do_not_specialize=["batch", "voxels", "channels", "stretches"])
def _combine_gradients(
    parts, means, weight, dweight, dbias, batch, voxels, channels, width, stretches,
    STRETCHES: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    s, c, real, inside = _group(channels, width, stretches, STRETCHES, WIDTH)
    gain = tl.load(weight + c, real, 0.0).to(tl.float32) / voxels / width
    totals, alongs = tl.zeros((1, WIDTH), tl.float32), tl.zeros((1, WIDTH), tl.float32)
    for sample in range(batch):
        total, along = _load_pair(parts, sample * stretches + s, c, inside, channels)
        total, along = tl.sum(total, 0)[None, :], tl.sum(along, 0)[None, :]
        tl.store(means + sample * 2 * channels + c, tl.sum(gain * total), real)
        tl.store(means + (sample * 2 + 1) * channels + c, tl.sum(gain * along), real)
        totals += total
        alongs += along
    tl.store(dbias + c, totals, real)
    tl.store(dweight + c, alongs, real)


class _Work:
    """How a batch is shared among programs."""

    def __init__(self, x: Tensor, groups: int) -> None:
        batch, channels = x.shape[:2]
        voxels, columns = x[0, 0].numel(), triton.cdiv(channels, _CHANNELS)
        programs = _PROGRAMS_PER_PROCESSOR * processors(x.device)
        stretches, span = spread(voxels, _VOXELS, programs // (batch * columns))
        self.grid, self.sizes = (columns, stretches, batch), (voxels, channels, span)
        self.tile = {"VOXELS": _VOXELS, "CHANNELS": _CHANNELS}
        self.group = {
            "width": channels // groups,
            "stretches": stretches,
            "WIDTH": triton.next_power_of_2(channels // groups),
            "STRETCHES": triton.next_power_of_2(
                programs // columns if groups < channels else programs
            ),
        }
        self.parts = x.new_empty(batch, stretches, 2, channels, dtype=torch.float32)
        self.pairs = x.new_empty(batch, 2, channels, dtype=torch.float32)


class NormActivation(torch.autograd.Function):
    """From a channels-last `x`, its groups, weight, bias and epsilon, and the slope below zero."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, groups: int, weight: Tensor, bias: Tensor, epsilon: float, slope: float
    ) -> Tensor:
        work, y = _Work(x, groups), empty(x, x.shape[1])
        launch(_moments, work.grid, x, work.parts, *work.sizes, **work.tile)
        launch(
            _combine_moments, (groups, len(x)), work.parts, work.pairs, *work.sizes,
            epsilon=epsilon, **work.group,
        )  # fmt: skip
        affine = work.pairs, weight, bias
        launch(_activate, work.grid, x, y, *affine, float(slope), *work.sizes, **work.tile)
        ctx.save_for_backward(x, *affine)
        ctx.groups, ctx.slope = groups, float(slope)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, moments, weight, bias = ctx.saved_tensors
        work, dx, dy = _Work(x, ctx.groups), empty(x, x.shape[1]), rows(dy)
        tensors = rows(x).contiguous(), dy, dx
        dweight, dbias = torch.empty_like(weight), torch.empty_like(bias)
        common = moments, weight, bias, ctx.slope, *work.sizes, dy.stride(0)
        launch(_gradient, work.grid, *tensors, work.parts, *common, SUMS=True, **work.tile)
        launch(
            _combine_gradients, [ctx.groups], work.parts, work.pairs, weight, dweight, dbias,
            len(x), *work.sizes[:2], **work.group,
        )  # fmt: skip
        launch(_gradient, work.grid, *tensors, work.pairs, *common, SUMS=False, **work.tile)
        return dx, None, dweight, dbias, None, None
