"""Choosing label values from logits that are yet to be interpolated."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ibunet.datasets.labels import LabelScheme
from ibunet.transforms.resample import Taps

_MIXED = -1
_ORDER = 0, 2, 1  # of interpolating: the slow inner axis while there are fewer voxels


def interpolated(slab: Tensor, taps: Sequence[Taps]) -> Tensor:
    """All that the taps give of (D, H, W, outputs) logits."""
    logits = slab[tuple(axis.reads for axis in taps)]
    for dim in _ORDER:
        logits = taps[dim].apply(logits, dim)
    return logits


class Decider:
    """A label scheme's rule. Its choices are indices into `written`, the mask's values."""

    def __init__(self, labels: LabelScheme, device: torch.device) -> None:
        self.regions, self.sets = labels.regions, None
        written = np.array([0, *(label.written for label in labels.labels)])
        if labels.combined:
            written = np.array([0, *labels.values])
            members = np.array([np.isin(written, label.values) for label in labels.labels])
            self.sets = torch.from_numpy(members).to(device, torch.float32)
        self.written = written.astype(np.min_scalar_type(written.max()))

    def choose(self, logits: Tensor) -> Tensor:
        """From (..., outputs) logits; of overlapping regions, the last."""
        if self.sets is not None:  # the log odds of a set of regions are the sum of its members'
            logits = logits @ self.sets
        elif self.regions:
            order = torch.arange(1, logits.shape[-1] + 1, dtype=torch.int16, device=logits.device)
            return ((logits > 0) * order).amax(-1)
        return logits.max(-1).indices.short()

    def choose_at_contours(self, slab: Tensor, taps: Sequence[Taps], at_once: int) -> Tensor:
        """What `choose` gives of the `interpolated` logits.

        Where all of a voxel's neighbours have one label, so has any blend of them. Only the other
        voxels, a thin layer around each contour, are interpolated.
        """
        chosen = self.choose(slab[tuple(axis.reads for axis in taps)])
        low, high, weight = (
            [torch.from_numpy(getattr(axis, part)).to(slab.device) for axis in taps]
            for part in ("low", "high", "weight")
        )
        for dim in (2, 1, 0):
            first, second = (chosen.index_select(dim, at[dim] - low[dim][0]) for at in (low, high))
            chosen = first.masked_fill_(first != second, _MIXED)

        def blended(at: Tensor, rows: Tensor | int, dims: Sequence[int]) -> Tensor:
            if not dims:
                return slab.flatten(0, 2).index_select(0, torch.as_tensor(rows))
            *others, dim = dims
            index, step = at[:, dim], math.prod(slab.shape[dim + 1 : 3])
            first = blended(at, rows + step * low[dim][index], others)
            if not taps[dim].weight.any():
                return first
            second = blended(at, rows + step * high[dim][index], others)
            return first.lerp_(second, weight[dim][index, None].float())

        for at in (chosen == _MIXED).nonzero().split(at_once):
            chosen[at.unbind(1)] = self.choose(blended(at, 0, _ORDER))
        return chosen
