"""From logits on the network's grid to label values on the scan's own, a piece at a time."""

from collections.abc import Iterator, Sequence
from itertools import pairwise, product

import numpy as np
from torch import Tensor

from ibunet.datasets.labels import LabelScheme
from ibunet.errors import IbunetError
from ibunet.inference.decisions import Decider, interpolated
from ibunet.inference.windows import Windows
from ibunet.transforms.preprocess import Framing
from ibunet.transforms.resample import Taps, grid_taps
from ibunet.volumes.volume import Array, Box, box_shape

# Small pieces of logits stay in the caches, and are allocated without page faults.
_LOGIT_PIECES, _MASK_PIECES = 1024, 256  # so many make the budget
_MANY_OUTPUTS = 16  # with fewer, interpolating all voxels is quicker than finding the contours


def export(
    windows: Windows,
    framing: Framing,
    labels: LabelScheme,
    *,
    shape: Sequence[int],
    budget_bytes: int,
    probabilities: Array | None = None,
) -> Array:
    """The mask, of the scan's `shape`. Also fills `probabilities`, (outputs, *shape), if given."""
    decider = Decider(labels, windows.image.device)
    mask = np.zeros(shape, decider.written.dtype, order="F")
    if probabilities is not None and not labels.regions:
        probabilities[0] = 1  # what is cropped away is background
    few = max(1, budget_bytes // (_LOGIT_PIECES * 4 * windows.outputs))
    sparse = probabilities is None and windows.outputs >= _MANY_OUTPUTS
    voxels = budget_bytes // _MASK_PIECES if sparse else few
    for box, slab, taps in _pieces(windows, framing, budget_bytes, voxels):
        if sparse:
            chosen = decider.choose_at_contours(slab, taps, few)
        else:
            logits = interpolated(slab, taps)
            chosen = decider.choose(logits)
        if probabilities is not None:
            shares = logits.sigmoid() if labels.regions else logits.softmax(-1)
            np.moveaxis(framing.view(probabilities), 0, -1)[box] = shares.cpu().numpy()
        framing.view(mask)[box] = decider.written[chosen.cpu().numpy()]
    return mask


def _pieces(
    windows: Windows, framing: Framing, budget_bytes: int, voxels: int
) -> Iterator[tuple[Box, Tensor, list[Taps]]]:
    """Boxes of about so many `voxels` that tile the framed scan.

    Each comes with (D, H, W, outputs) logits on the network's grid, and its taps into those.
    """
    target = box_shape(framing.box)
    taps = grid_taps(framing.shape, target, framing.nearest_back)
    budget = budget_bytes // (4 * windows.outputs)  # in voxels
    for rows, across in _columns(framing.shape, target, windows.patch_size, budget):
        reads = taps[1][rows].reads, taps[2][across].reads
        height, width = map(max, box_shape((rows, across)), box_shape(reads))
        lines = max(1, voxels // width)
        done = 0
        for top, slab in windows.slabs(reads):
            if not slab.sum().isfinite():
                raise IbunetError(
                    "The network's output is not finite.",
                    "Check the scan's intensities, and that the model's files are intact.",
                )
            ready = int(taps[0].high.searchsorted(top + len(slab)))
            layers = _split(slice(done, ready), max(1, lines // height))
            origin = top, reads[0].start, reads[1].start
            for box in product(layers, _split(rows, lines), [across]):
                axes = zip(taps, box, origin, strict=True)
                yield box, slab, [axis[side].counted_from(start) for axis, side, start in axes]
            done = ready


def _split(side: slice, size: int) -> list[slice]:
    return [slice(at, min(at + size, side.stop)) for at in range(side.start, side.stop, size)]


def _columns(
    source: Sequence[int], target: Sequence[int], patch_size: Sequence[int], budget_voxels: int
) -> Iterator[Box]:
    """Split the target's last two axes until a slab fits the budget, or is as narrow as a patch.

    Windows on a border between columns are computed for both, so most scans get one column.
    """
    depth = min(source[0], patch_size[0]) + 1
    counts, plane = np.ones(2, int), np.array(source[1:])
    while depth * np.prod(plane / counts) > budget_voxels:
        patches = plane / counts / patch_size[1:]
        if patches.max() <= 1:
            break
        counts[patches.argmax()] += 1
    edges = [
        np.unique(np.linspace(0, size, count + 1).astype(int)).tolist()
        for size, count in zip(target[1:], counts, strict=True)
    ]
    return product(*([slice(*ends) for ends in pairwise(axis)] for axis in edges))
