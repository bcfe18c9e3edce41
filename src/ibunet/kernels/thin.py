"""Convolutions with few channels on one side, in Triton. The reference is `F.conv3d`.

These are a network's first layer and its heads. They hardly compute, and cuDNN would pad their
channels in passes of their own. The stride is 1, and the padding keeps the size.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ibunet.kernels.launching import empty, launch, processors, rows, spread

_VOXELS, _TERMS = 128, 32  # of a tile; a term is a tap and an input channel


@triton.jit
def _terms(
    x, v, k, voxels, depth, height, width,
    INPUTS: tl.constexpr, KD: tl.constexpr, KH: tl.constexpr, KW: tl.constexpr,
):  # fmt: skip
    """The values that the terms `k` read for the output voxels `v`."""
    inside = (v < voxels) & (k < KD * KH * KW * INPUTS)
    if KD * KH * KW == 1:
        offset = k
    else:
        tap = k // INPUTS
        dd, dh, dw = tap // (KH * KW) - KD // 2, tap // KW % KH - KH // 2, tap % KW - KW // 2
        d, h, w = v // (height * width) % depth + dd, v // width % height + dh, v % width + dw
        inside &= (d >= 0) & (d < depth) & (h >= 0) & (h < height) & (w >= 0) & (w < width)
        offset = ((dd * height + dh) * width + dw) * INPUTS + k % INPUTS
    return tl.load(x + v.to(tl.int64) * INPUTS + offset, inside, 0.0)


@triton.jit(do_not_specialize=["voxels", "depth", "height", "width"])
def _convolve(
    x, matrix, bias, y, voxels, depth, height, width,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, KD: tl.constexpr, KH: tl.constexpr,
    KW: tl.constexpr, VOXELS: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    v = tl.program_id(0) * VOXELS + tl.arange(0, VOXELS)[:, None]
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total = tl.zeros((VOXELS, COLUMNS), tl.float32)
    for first in range(0, KD * KH * KW * INPUTS, TERMS):
        k = first + tl.arange(0, TERMS)
        values = _terms(x, v, k[None, :], voxels, depth, height, width, INPUTS, KD, KH, KW)
        used = (k[:, None] < KD * KH * KW * INPUTS) & (n < OUTPUTS)
        total = tl.dot(values, tl.load(matrix + k[:, None] * OUTPUTS + n, used, 0.0), total)
    if bias is not None:
        total += tl.load(bias + n, n < OUTPUTS).to(tl.float32)
    tl.store(y + v.to(tl.int64) * OUTPUTS + n, total, (v < voxels) & (n < OUTPUTS))


@triton.jit(do_not_specialize=["voxels", "depth", "height", "width", "span"])
def _correlate(
    x, dy, parts, voxels, depth, height, width, span,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, KD: tl.constexpr, KH: tl.constexpr,
    KW: tl.constexpr, VOXELS: tl.constexpr, TERMS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """A stretch's share of the matrix's gradient, and in one more row, of the bias's."""
    terms: tl.constexpr = KD * KH * KW * INPUTS
    k = tl.program_id(0) * TERMS + tl.arange(0, TERMS)[:, None]
    n = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    total, plain = tl.zeros((TERMS, COLUMNS), tl.float32), tl.zeros((VOXELS, COLUMNS), tl.float32)
    for at in range(0, span, VOXELS):
        v = tl.program_id(2) * span + at + tl.arange(0, VOXELS)
        values = _terms(x, v[None, :], k, voxels, depth, height, width, INPUTS, KD, KH, KW)
        v = v[:, None]
        upstream = tl.load(dy + v.to(tl.int64) * OUTPUTS + n, (v < voxels) & (n < OUTPUTS), 0.0)
        total = tl.dot(values, upstream, total)
        plain += upstream.to(tl.float32)
    parts += tl.program_id(2) * (terms + 1) * OUTPUTS + n
    tl.store(parts + k * OUTPUTS, total, (k < terms) & (n < OUTPUTS))
    if tl.program_id(0) == 0:
        tl.store(parts + terms * OUTPUTS, tl.sum(plain, 0)[None, :], n < OUTPUTS)


def _shapes(weight: Sequence[int]) -> dict[str, int]:
    names = "OUTPUTS", "INPUTS", "KD", "KH", "KW"
    columns = 16 if weight[0] <= 16 else 32
    return dict(zip(names, weight, strict=True), VOXELS=_VOXELS, TERMS=_TERMS, COLUMNS=columns)


def _convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y, flat, shapes = empty(x, len(weight)), rows(x).contiguous(), _shapes(weight.shape)
    matrix = weight.permute(2, 3, 4, 1, 0).to(x.dtype, memory_format=torch.contiguous_format)
    grid = triton.cdiv(len(flat), _VOXELS), triton.cdiv(len(weight), shapes["COLUMNS"])
    launch(_convolve, grid, flat, matrix.contiguous(), bias, y, len(flat), *x.shape[2:], **shapes)
    return y


class ThinConvolution(torch.autograd.Function):
    """From `x` in 16 bits, a weight and a bias or None."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _convolution(x, weight, bias)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wants_x, _, wants_bias = ctx.needs_input_grad
        flat, shapes, terms = rows(x).contiguous(), _shapes(weight.shape), weight[0].numel()
        tiles = triton.cdiv(terms, _TERMS), triton.cdiv(len(weight), shapes["COLUMNS"])
        programs = 8 * processors(x.device) // (tiles[0] * tiles[1])
        stretches, span = spread(len(flat), _VOXELS, programs)
        parts = x.new_empty(stretches, terms + 1, len(weight), dtype=torch.float32)
        launch(
            _correlate, (*tiles, stretches), flat, rows(dy).contiguous(), parts,
            len(flat), *x.shape[2:], span, **shapes,
        )  # fmt: skip
        total = parts.sum(0)
        return (
            _convolution(dy, weight.flip(2, 3, 4).transpose(0, 1), None) if wants_x else None,
            total[:-1].view(*weight.shape[2:], -1, len(weight)).permute(4, 3, 0, 1, 2),
            total[-1] if wants_bias else None,
        )
