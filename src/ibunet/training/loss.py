"""nnU-Net's loss: cross-entropy minus soft Dice, at several resolutions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet.datasets.labels import LabelScheme
from ibunet.kernels.support import fusable

_SMOOTH = 1e-5
_SPACE = (2, 3, 4)


def tallies(logits: Tensor, codes: Tensor, targets: Tensor, regions: bool, ignored: int) -> Tensor:
    """(B, 6, K) sums over the voxels whose code is not `ignored`.

    They are of the cross-entropy; of probability times target, probability and target; and of the
    voxels where the output is chosen rightly, and chosen at all.
    """
    if fusable(logits):
        from ibunet.kernels.tallies import Tallies

        return Tallies.apply(logits, codes, targets, regions, ignored)
    # Channels first: sums over a few interleaved channels are several times slower.
    target = F.embedding(codes.clamp(min=0).int(), targets).movedim(-1, 1).contiguous()
    logits, valid = logits.float().contiguous(), (codes != ignored)[:, None]
    if regions:
        entropy = F.binary_cross_entropy_with_logits(logits, target, reduction="none") * valid
        shares, chosen = logits.sigmoid(), logits > 0
    else:
        log_shares = logits.log_softmax(1)
        entropy, shares = -log_shares * target, log_shares.exp()
        chosen = logits == logits.amax(1, keepdim=True)
    terms = entropy, shares * target, shares * valid, target, chosen * target, chosen & valid
    return torch.stack([term.sum(_SPACE, dtype=torch.float32) for term in terms], 1)


class Loss(nn.Module):
    """From finest-first logits (B, K, D, H, W) and codes (B, D, H, W) to the loss and the overlap.

    The loss is at best -1. The overlap counts the labelled voxels that the finest prediction gets
    right, that it has, and that the codes have. Where processes share a batch, `gather` takes
    (levels, own patches, ...) sums to those of all patches.
    """

    targets: Tensor

    def __init__(
        self,
        labels: LabelScheme,
        batch_dice: bool,
        gather: Callable[[Tensor], Tensor] = lambda sums: sums,
    ) -> None:
        super().__init__()
        self.labels, self.batch_dice, self.gather = labels, batch_dice, gather
        self.ignored, self.first_label = labels.ignore_code, 0 if labels.regions else 1
        # A row per code: the outputs that should fire there. Ignored voxels have none.
        targets = torch.zeros(labels.ignore_code + 1, labels.outputs)
        for output, codes in enumerate(
            labels.codes() if labels.regions else [[0], *labels.codes()]
        ):
            targets[codes, output] = 1
        self.register_buffer("targets", targets)

    def forward(self, logits: Sequence[Tensor], codes: Tensor) -> tuple[Tensor, Tensor]:
        shrunk = [_shrunk(codes, level.shape[2:]) for level in logits]
        sums = torch.stack(
            [
                tallies(*level, self.targets, self.labels.regions, self.ignored)
                for level in zip(logits, shrunk, strict=True)
            ]
        )
        sums = self.gather(sums)
        entropy = sums[:, :, 0].sum((1, 2))
        if not self.labels.regions:  # each valid voxel has one target
            entropy = entropy / sums[:, :, 3].detach().sum((1, 2)).clamp(min=1)
        else:  # as in nnU-Net, an ignore label turns the mean over the regions into their sum
            valid = torch.stack([(level != self.ignored).sum((1, 2, 3)) for level in shrunk])
            valid = self.gather(valid).sum(1)
            entropy = entropy / valid.clamp(min=1) / (1 if self.labels.ignore else sums.shape[3])
        sums = sums[..., self.first_label :]
        _, both, shares, labelled, right, chosen = (
            sums.sum(1, keepdim=True) if self.batch_dice else sums
        ).unbind(2)
        dice = (2 * both + _SMOOTH) / (shares + labelled + _SMOOTH)
        weights = 0.5 ** torch.arange(len(logits), device=codes.device)
        loss = (weights * (entropy - dice.mean((1, 2)))).sum() / (2 - 0.5 ** (len(logits) - 1))
        return loss, torch.stack([right[0], chosen[0], labelled[0]]).detach().sum((1, 2))


def _shrunk(codes: Tensor, shape: Sequence[int]) -> Tensor:
    d, h, w = (full // size for full, size in zip(codes.shape[1:], shape, strict=True))
    return codes[:, d // 2 :: d, h // 2 :: h, w // 2 :: w]
