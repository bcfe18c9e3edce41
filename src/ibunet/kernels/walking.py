"""The Triton kernels of `narrow`: one convolution of 32 channels to 32, and its weight's gradient.

A matrix product this narrow waits for its operand, which a plain convolution fetches 27 times.
Here a program walks along H with a tile of lines, fetches 9 neighbours at each step, and adds them
to three rows of the result at once.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from ibunet.kernels.launching import launch, processors, rows, spread

WIDTH = 32
_C = tl.constexpr(WIDTH)
_STEPS_TO_START = 6  # what a program's beginning and end cost


class Pace(NamedTuple):
    """How a kernel is launched, and how many of its programs then share a multiprocessor."""

    lines: int
    warps: int
    stages: int
    sharing: int = 1


@triton.jit
def _neighbours(
    x, line, pitch, lines, depth, height, width,
    FIRST: tl.constexpr, TAPS: tl.constexpr, KD: tl.constexpr,
):  # fmt: skip
    """Where some neighbours of each line along H begin, (lines, taps·C), and which exist."""
    k = tl.arange(0, TAPS * _C)[None, :]
    tap = FIRST + k // _C
    dd, dw = tap // 3 - KD // 2, tap % 3 - 1
    d, w = line // width % depth + dd, line % width + dw
    inside = (line < lines) & (d >= 0) & (d < depth) & (w >= 0) & (w < width)
    start = ((line // width).to(tl.int64) * height * width + line % width) * pitch
    return x + start + ((dd * height * width + dw) * pitch + k % _C), inside


@triton.jit
def _weights(matrix, FIRST: tl.constexpr, TAPS: tl.constexpr, KD: tl.constexpr):
    """Of those neighbours, for two rows and for the third; from (KH, KD, KW, inputs, outputs)."""
    matrix += (FIRST * _C + tl.arange(0, TAPS * _C)[:, None]) * _C
    n, row = tl.arange(0, 2 * _C)[None, :], KD * 3 * _C * _C
    return tl.load(matrix + n // _C * row + n % _C), tl.load(
        matrix + 2 * row + tl.arange(0, _C)[None, :]
    )


@triton.jit(do_not_specialize=["lines", "depth", "height", "width", "span"])
def _convolve(
    x, matrix, y, x_pitch, y_pitch, lines, depth, height, width, span,
    KD: tl.constexpr, ADD: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    # A tile's sides are powers of two, so the last neighbour stands apart.
    MOST: tl.constexpr = KD * 3 - 1
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    most, most_inside = _neighbours(x, line, x_pitch, lines, depth, height, width, 0, MOST, KD)
    last, last_inside = _neighbours(x, line, x_pitch, lines, depth, height, width, MOST, 1, KD)
    own, own_inside = _neighbours(y, line, y_pitch, lines, depth, height, width, 1, 1, 1)
    most_two, most_third = _weights(matrix, 0, MOST, KD)
    last_two, last_third = _weights(matrix, MOST, 1, KD)
    start = tl.program_id(1) * span
    before, here = tl.zeros((LINES, _C), tl.float32), tl.zeros((LINES, _C), tl.float32)
    for h in range(start - 1, tl.minimum(start + span, height) + 1):
        real = (h >= 0) & (h < height)
        a = tl.load(most + h * width * x_pitch, most_inside & real, 0.0)
        b = tl.load(last + h * width * x_pitch, last_inside & real, 0.0)
        finished, wanted = own + (h - 1) * width * y_pitch, tl.where(h > start, own_inside, False)
        if ADD:
            earlier = tl.load(finished, wanted, 0.0)
        two = tl.dot(b, last_two, tl.dot(a, most_two))
        result = before + tl.dot(b, last_third, tl.dot(a, most_third))
        after, middle = tl.split(tl.permute(tl.reshape(two, (LINES, 2, _C)), (0, 2, 1)))
        before, here = here + middle, after
        if ADD:
            result += earlier.to(tl.float32)
        tl.store(finished, result, wanted)


@triton.jit(do_not_specialize=["lines", "depth", "height", "width", "span"])
def _correlate(
    x, dy, parts, x_pitch, dy_pitch, lines, depth, height, width, span,
    KD: tl.constexpr, LINES: tl.constexpr,
):  # fmt: skip
    """A program's share of the weight's gradient, as (KH, outputs, KD, KW, inputs)."""
    MOST: tl.constexpr = KD * 3 - 1
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)[:, None]
    most, most_inside = _neighbours(x, line, x_pitch, lines, depth, height, width, 0, MOST, KD)
    last, last_inside = _neighbours(x, line, x_pitch, lines, depth, height, width, MOST, 1, KD)
    n = tl.arange(0, 4 * _C)  # three rows of the gradient, and an idle fourth
    kh = (n // _C)[None, :]
    own = ((line // width).to(tl.int64) * height * width + line % width) * dy_pitch
    own = dy + own + ((1 - kh) * width * dy_pitch + (n % _C)[None, :])
    start = tl.program_id(1) * span
    most_total = tl.zeros((4 * _C, MOST * _C), tl.float32)
    last_total = tl.zeros((4 * _C, _C), tl.float32)
    for h in range(start, tl.minimum(start + span, height)):
        real = (line < lines) & ((kh < 3) & (h + 1 - kh >= 0) & (h + 1 - kh < height))
        upstream = tl.trans(tl.load(own + h * width * dy_pitch, real, 0.0))
        a = tl.load(most + h * width * x_pitch, most_inside, 0.0)
        b = tl.load(last + h * width * x_pitch, last_inside, 0.0)
        most_total = tl.dot(upstream, a, most_total)
        last_total = tl.dot(upstream, b, last_total)
    program = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    parts += (program.to(tl.int64) * 3 * _C + n[:, None]) * (KD * 3 * _C)
    used = n[:, None] < 3 * _C
    tl.store(parts + tl.arange(0, MOST * _C)[None, :], most_total, used)
    tl.store(parts + MOST * _C + tl.arange(0, _C)[None, :], last_total, used)


def _walk(kernel: Any, pace: Pace, grid: tuple[int, int], *arguments: Any, **options: Any) -> None:
    launch(
        kernel,
        grid,
        *arguments,
        LINES=pace.lines,
        num_warps=pace.warps,
        num_stages=pace.stages,
        **options,
    )


def _shares(x: Tensor, pace: Pace) -> tuple[tuple[int, int], tuple[int, ...]]:
    """The grid, and the sizes that the kernels take. H is cut where that ends the work sooner."""
    batch, _, depth, height, width = x.shape
    lines = batch * depth * width
    tiles, side_by_side = triton.cdiv(lines, pace.lines), pace.sharing * processors(x.device)
    cuts, span = min(
        (spread(height, 1, cuts) for cuts in range(1, 9)),
        key=lambda cut: triton.cdiv(tiles * cut[0], side_by_side) * (cut[1] + _STEPS_TO_START),
    )
    return (tiles, cuts), (lines, depth, height, width, span)


def convolve(x: Tensor, matrix: Tensor, y: Tensor, pace: Pace, add: bool = False) -> Tensor:
    """Write or `add` to `y`, by a contiguous (KH, KD, KW, inputs, outputs) matrix."""
    (grid, sizes), source, target = _shares(x, pace), rows(x), rows(y)
    pitches = source.stride(0), target.stride(0)
    _walk(
        _convolve, pace, grid, source, matrix, target, *pitches, *sizes, KD=matrix.shape[1], ADD=add
    )
    return y


def correlate(x: Tensor, dy: Tensor, kd: int, pace: Pace) -> Tensor:
    """The gradient of a weight of depth `kd`."""
    grid, sizes = _shares(x, pace)
    parts = x.new_empty(grid[0] * grid[1], 3, WIDTH, kd, 3, WIDTH, dtype=torch.float32)
    x, dy = rows(x), rows(dy)
    _walk(_correlate, pace, grid, x, dy, parts, x.stride(0), dy.stride(0), *sizes, KD=kd)
    return parts.sum(0).permute(1, 4, 2, 0, 3)
