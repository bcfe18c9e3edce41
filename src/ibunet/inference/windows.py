"""Sliding-window logits, produced slab by slab so that the whole volume's are never held."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import combinations, islice, product
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ibunet.inference.agreement import Agreement
from ibunet.volumes.volume import Array, Box, box_shape

Item = TypeVar("Item")


class Span(NamedTuple):
    """A window along one axis. The `weights` of all spans sum to 1 at every voxel."""

    start: int  # negative if the scan is shorter than the window, and is padded
    weights: Tensor

    def overlap(self, side: slice) -> tuple[slice, slice]:
        """What the span shares with `side`, counted within the span and within the side."""
        low, high = max(self.start, side.start), min(self.start + len(self.weights), side.stop)
        return slice(low - self.start, high - self.start), slice(
            low - side.start, high - side.start
        )


def spans(size: int, patch: int, device: torch.device) -> list[Span]:
    """Evenly spread windows that overlap by at least half, with Gaussian weights.

    Windows form a product grid and the Gaussian is separable, so dividing by the summed weights
    can be done here, per axis, and needs no volume of weights.
    """
    extent = max(size, patch)
    count = math.ceil((extent - patch) / (patch / 2)) + 1
    starts = np.round(np.linspace(0, extent - patch, count)).astype(int).tolist()
    bell, total = _bell(patch), np.zeros(extent)
    for start in starts:
        total[start : start + patch] += bell
    return [
        Span(
            start - (extent - size) // 2,
            torch.from_numpy(bell / total[start : start + patch]).float().to(device),
        )
        for start in starts
    ]


def _parts(items: Sequence[Item], most: int) -> list[Sequence[Item]]:
    """As few as hold `most` items each, and of like sizes."""
    size = math.ceil(len(items) / math.ceil(len(items) / max(1, most)))
    return [items[at : at + size] for at in range(0, len(items), size)]


def _bell(patch: int) -> Array:
    return np.exp(-0.5 * ((np.arange(patch) - patch // 2) / (patch / 8)) ** 2)


def _half_weights(patch_size: Sequence[int]) -> Tensor:
    """nnU-Net's weights of a window, as float16 holds them."""
    weights = torch.from_numpy(10 * np.einsum("i,j,k", *map(_bell, patch_size))).half()
    return weights.clamp(min=weights[weights > 0].min()).float()


class Windows:
    """Runs `networks`, from (B, C, D, H, W) to `outputs` logits, over a (C, D, H, W) image.

    `as_nnunet` rounds each window's weighted logits to float16, as nnU-Net does. That leaves few
    digits along a scan's edges, and so decides unsure voxels there.
    """

    def __init__(
        self,
        networks: Sequence[Callable[[Tensor], Tensor]],
        image: Tensor,
        *,
        outputs: int,
        patch_size: Sequence[int],
        flip_axes: Sequence[int],
        batch_size: int,
        agreement: Agreement | None = None,
        as_nnunet: bool = False,
    ) -> None:
        self.networks, self.image, self.outputs = networks, image, outputs
        self.patch_size, self.batch_size, self.agreement = patch_size, batch_size, agreement
        self.half_weights = _half_weights(patch_size).to(image.device) if as_nnunet else None
        self.spans = [
            spans(size, patch, image.device)
            for size, patch in zip(image.shape[1:], patch_size, strict=True)
        ]
        self.flips = [
            [axis - 3 for axis in axes]
            for count in range(len(flip_axes) + 1)
            for axes in combinations(flip_axes, count)
        ]

    def slabs(self, column: Box) -> Iterator[tuple[int, Tensor]]:
        """The finished logits of a column of the image, which is a box in its last two axes.

        Yields each slab's first slice and its (slices, H, W, outputs) logits, which are valid
        until the next is asked for. A slab begins with the last slice of the one before it, so
        that every pair of neighbours can be interpolated.
        """
        depth = self.image.shape[1]
        held = min(depth, self.patch_size[0])
        buffer = self.image.new_zeros(1 + held, *box_shape(column), self.outputs)
        across = [
            [span for span in axis if box_shape(span.overlap(side))[0] > 0]
            for axis, side in zip(self.spans[1:], column, strict=True)
        ]
        tops = [max(0, span.start) for span in self.spans[0]]
        for row, top, below in zip(self.spans[0], tops, [*tops[1:], depth], strict=True):
            box = (slice(top, top + held), *column)
            self._add([(row, *others) for others in product(*across)], buffer[1:], box)
            done = below - top
            yield (top - 1, buffer[: 1 + done]) if top else (0, buffer[1 : 1 + done])
            if below < depth:  # slide up, slice by slice, which needs no second buffer
                for index in range(1 + held - done):
                    buffer[index] = buffer[index + done]
                buffer[1 + held - done :] = 0

    def _add(self, windows: Sequence[Sequence[Span]], buffer: Tensor, box: Box) -> None:
        flips, votes = len(self.flips), len(self.flips) * len(self.networks)
        for group, network in product(_parts(windows, self.batch_size // flips), self.networks):
            answers = self._answers(network, group)
            for window in group:
                source, target = zip(*map(Span.overlap, window, box), strict=True)
                a, b, c = (span.weights[side] for span, side in zip(window, source, strict=True))
                weights, total = a[:, None, None] / votes * b[:, None] * c, None
                for logits in (whole[source] for whole in islice(answers, flips)):
                    if self.agreement:
                        self.agreement.vote(id(window), votes, logits, weights)
                    if self.half_weights is None:
                        buffer[target].addcmul_(logits, weights[..., None])
                    else:
                        total = logits.float() if total is None else total.add_(logits)
                if total is not None and self.half_weights is not None:
                    theirs = self.half_weights[source] / flips
                    rounded = total.mul_(theirs[..., None]).half()
                    buffer[target].addcmul_(rounded, (weights / theirs)[..., None])

    def _answers(
        self, network: Callable[[Tensor], Tensor], windows: Sequence[Sequence[Span]]
    ) -> Iterator[Tensor]:
        """The (D, H, W, outputs) logits of each window under each flip, flipped back."""
        for batch in _parts(list(product(windows, self.flips)), self.batch_size):
            patches = torch.stack([self._cut(window).flip(flip) for window, flip in batch])
            for (_, flip), logits in zip(batch, network(patches), strict=True):
                yield (logits.flip(flip) if flip else logits).movedim(0, -1)

    def _cut(self, window: Sequence[Span]) -> Tensor:
        whole = [slice(0, size) for size in self.image.shape[1:]]
        within, source = zip(*map(Span.overlap, window, whole), strict=True)
        padding = [
            pad
            for side, patch in zip(within[::-1], self.patch_size[::-1], strict=True)
            for pad in (side.start, patch - side.stop)
        ]
        return F.pad(self.image[(..., *source)], padding)
