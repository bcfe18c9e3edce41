"""The sums behind the loss, in Triton. The reference is `training.loss.tallies`.

No tensor of probabilities or targets is made, which with a hundred labels would be gigabytes.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from ibunet.kernels.launching import empty, launch, processors, rows, spread

_TILE = 1024  # logits


@triton.jit(do_not_specialize=["voxels", "span", "ignored"])
def _tally(
    logits, codes, targets, sums, dlogits, voxels, span, ignored,
    OUTPUTS: tl.constexpr, REGIONS: tl.constexpr, VOXELS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Fill `sums` with each stretch's tallies; or, from their gradient in it, fill `dlogits`."""
    k = tl.arange(0, COLUMNS)[None, :]
    real, sample = k < OUTPUTS, tl.program_id(1)
    zero = tl.zeros((VOXELS, COLUMNS), tl.float32)
    entropy, both, shares, labelled, right, chosen = zero, zero, zero, zero, zero, zero
    if dlogits is not None:
        sums += sample * 6 * OUTPUTS + k
        d_entropy = tl.load(sums, real, 0.0)
        d_both = tl.load(sums + OUTPUTS, real, 0.0)
        d_shares = tl.load(sums + 2 * OUTPUTS, real, 0.0)
    for at in range(0, span, VOXELS):
        v = tl.program_id(0) * span + at + tl.arange(0, VOXELS)[:, None]
        row = sample.to(tl.int64) * voxels + v
        code = tl.maximum(tl.load(codes + row, v < voxels, 0).to(tl.int32), 0)
        valid = (v < voxels) & (code != ignored) & real
        z = tl.load(logits + row * OUTPUTS + k, (v < voxels) & real, 0.0).to(tl.float32)
        target = tl.load(targets + code * OUTPUTS + k, valid, 0.0)
        if REGIONS:
            share, best = tl.sigmoid(z), z > 0
            surprise = tl.maximum(z, 0.0) - z * target + tl.log(1 + tl.exp(-tl.abs(z)))
        else:
            z -= tl.max(tl.where(real, z, -float("inf")), 1)[:, None]
            power = tl.where(real, tl.exp(z), 0.0)
            total = tl.sum(power, 1)[:, None]
            share, best, surprise = power / total, z == 0, (tl.log(total) - z) * target
        if dlogits is None:
            entropy += tl.where(valid, surprise, 0.0)
            both += share * target
            shares += tl.where(valid, share, 0.0)
            labelled += target
            right += tl.where(best, target, 0.0)
            chosen += tl.where(valid & best, 1.0, 0.0)
        else:
            pull = d_both * target + d_shares
            if REGIONS:
                dz = share * (1 - share) * pull + d_entropy * (share - target)
            else:
                common = tl.sum(d_entropy * target - share * pull, 1)[:, None]
                dz = share * (pull + common) - d_entropy * target
            tl.store(dlogits + row * OUTPUTS + k, tl.where(valid, dz, 0.0), (v < voxels) & real)
    if dlogits is None:
        sums += (sample * tl.num_programs(0) + tl.program_id(0)) * 6 * OUTPUTS + k
        tl.store(sums, tl.sum(entropy, 0)[None, :], real)
        tl.store(sums + OUTPUTS, tl.sum(both, 0)[None, :], real)
        tl.store(sums + 2 * OUTPUTS, tl.sum(shares, 0)[None, :], real)
        tl.store(sums + 3 * OUTPUTS, tl.sum(labelled, 0)[None, :], real)
        tl.store(sums + 4 * OUTPUTS, tl.sum(right, 0)[None, :], real)
        tl.store(sums + 5 * OUTPUTS, tl.sum(chosen, 0)[None, :], real)


class Tallies(torch.autograd.Function):
    """From logits, codes, the table of targets, whether they are regions, and the ignored code."""

    @staticmethod
    def forward(
        ctx: Any, logits: Tensor, codes: Tensor, targets: Tensor, regions: bool, ignored: int
    ) -> Tensor:
        batch, outputs = logits.shape[:2]
        voxels, columns = codes[0].numel(), triton.next_power_of_2(outputs)
        tile = max(1, _TILE // columns)
        stretches, span = spread(voxels, tile, 8 * processors(logits.device) // batch)
        ctx.grid, ctx.sizes = (stretches, batch), (voxels, span, ignored)
        ctx.shapes = {"OUTPUTS": outputs, "REGIONS": regions, "VOXELS": tile, "COLUMNS": columns}
        inputs = rows(logits).contiguous(), codes.contiguous(), targets
        sums = targets.new_empty(batch, stretches, 6, outputs)
        launch(_tally, ctx.grid, *inputs, sums, None, *ctx.sizes, **ctx.shapes)
        ctx.save_for_backward(*inputs)
        return sums.sum(1)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dsums: Tensor) -> tuple[Tensor | None, ...]:
        flat, codes, _ = inputs = ctx.saved_tensors
        dlogits = empty(codes[:, None], flat.shape[1], flat.dtype)
        launch(_tally, ctx.grid, *inputs, dsums.contiguous(), dlogits, *ctx.sizes, **ctx.shapes)
        return dlogits, None, None, None, None
