"""What a network computes inside one window of a scan, placed in that scan."""

from collections.abc import Sequence
from contextlib import ExitStack
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet import devices
from ibunet.datasets.labels import Label, LabelScheme
from ibunet.inference.model import Model
from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.networks.layers import ONE, triple
from ibunet.networks.stage import Stage
from ibunet.reports.planes import Grid
from ibunet.transforms.preprocess import preprocess
from ibunet.volumes.geometry import Orientation
from ibunet.volumes.volume import Array, Volume, box_shape


@dataclass(frozen=True)
class Insides:
    """The maps of one window. `kernel` and `response` are None without the block.

    Attributes:
        across: Which of S, A and R runs across the slices.
        features: Of the first and the second stage, with channels first.
        kernel: The second stage's On kernel, with the size of the voxels that it acts on.
        response: Its response at every one of those voxels, whatever the stage's stride.
    """

    across: int
    features: tuple[Grid, Grid]
    attention: Grid
    kernel: Grid | None
    response: Grid | None


class _Frame:
    """A network's axes, seen from the S, A and R along which the pictures are drawn."""

    def __init__(self, scan: Volume, turn: Orientation) -> None:
        standard = Orientation.of(scan.affine)
        self.order = [turn.order.index(axis) for axis in standard.order]
        self.flipped = np.not_equal(standard.flipped, np.take(turn.flipped, self.order))
        self.extent_mm = np.take(scan.shape, standard.order) * standard.spacing_mm(scan)

    def point(self, at_mm: Array) -> Array:
        """From the pictures' axes to the network's."""
        return np.where(self.flipped, self.extent_mm - at_mm, at_mm)[np.argsort(self.order)]

    def grid(self, values: Array, voxel_mm: Array, corner_mm: Array) -> Grid:
        """And back."""
        values = Orientation(tuple(self.order), tuple(self.flipped)).view(values)
        voxel_mm, corner_mm = voxel_mm[self.order], corner_mm[self.order]
        from_end_mm = self.extent_mm - corner_mm - voxel_mm * values.shape[-3:]
        return Grid(values, voxel_mm, np.where(self.flipped, from_end_mm, corner_mm))


def probe(model: Model, scan: Volume, at_mm: Array, labels: Sequence[Label]) -> Insides:
    """Run the model's first network on the window that is most nearly centred on `at_mm`."""
    network, plan = model.networks[0], model.plan
    seen_as = _Frame(scan, plan.turn(scan))
    first, second = (
        next(part for part in stage.modules() if isinstance(part, Stage))
        for stage in list(network.encoder)[:2]
    )
    with devices.working_on(model.device), torch.inference_mode():
        window, voxel_mm, corner_mm = _window(model, scan, seen_as.point(at_mm))

        def placed(values: Tensor, down: nn.Module | None = None) -> Grid:
            scale, shift = _sampling(down)
            return seen_as.grid(
                values.cpu().numpy(), voxel_mm * scale, corner_mm + shift * voxel_mm
            )

        logits, seen = _recorded(network, window, [first, second])
        kernel = response = None
        if second.response is not None:
            dense, source, down = copy(second.response), seen[first], None
            dense.stride = ONE
            if second.pool is not None:
                down = nn.Sequential(second.down, second.pool)
                source = down(source)
            kernel, response = (
                placed(dense.kernel.detach(), down),
                placed(dense(source)[0, 0], down),
            )
        return Insides(
            across=seen_as.order.index(plan.slice_axis),
            features=(placed(seen[first][0]), placed(seen[second][0], second)),
            attention=placed(grad_cam(network, logits[0], model.labels, labels)),
            kernel=kernel,
            response=response,
        )


def grad_cam(
    network: EncoderDecoder, logits: Tensor, scheme: LabelScheme, labels: Sequence[Label]
) -> Tensor:
    """Grad-CAM at the last feature maps, from (outputs, D, H, W) logits; of labels, the highest.

    A label's score is its logit less the background's. The head is linear, so the mean gradient is
    its weight, and the weighted sum of the features is the score without its bias. Earlier layers
    are of no use, since a norm after them cancels the mean gradient.
    """
    _, bias = network.head_convolutions()[0].parameters()
    evidence = logits - bias.view(-1, 1, 1, 1)
    scores = evidence if scheme.regions else evidence[1:] - evidence[0]
    return scores[[scheme.labels.index(label) for label in labels]].amax(0).relu()


def _window(model: Model, scan: Volume, at_mm: Array) -> tuple[Tensor, Array, Array]:
    """A batch of one patch, its voxel's size and its corner. All is along the network's axes."""
    framing, image, _ = preprocess(scan, model.plan, model.device)
    stored_mm, patch = np.array(framing.turn.spacing_mm(scan)), np.array(model.plan.patch_size)
    voxel_mm = stored_mm * box_shape(framing.box) / framing.shape
    corner_mm = stored_mm * [side.start for side in framing.box]
    spare = framing.shape - patch
    centred = np.round((at_mm - corner_mm) / voxel_mm - patch / 2).astype(int)
    start = np.where(spare < 0, -(-spare // 2), centred.clip(0, spare))
    margins = np.column_stack([-start, start - spare])[::-1]  # negative ones crop
    window = F.pad(image, margins.ravel().tolist())[None]
    window = window.contiguous(memory_format=devices.memory_format(model.device))
    return window, voxel_mm, corner_mm + start * voxel_mm


def _recorded(
    network: nn.Module, window: Tensor, parts: Sequence[nn.Module]
) -> tuple[Tensor, dict[nn.Module, Tensor]]:
    """The network's output, and that of each of its `parts`."""
    seen: dict[nn.Module, Tensor] = {}

    def record(part: nn.Module, _: Any, output: Tensor) -> None:
        seen[part] = output

    with ExitStack() as hooks:
        for part in parts:
            hooks.enter_context(part.register_forward_hook(record))
        return network(window), seen


def _sampling(down: nn.Module | None) -> tuple[Array, Array]:
    """The stride within `down`, and the input voxels by which its output's cells are shifted.

    A padded convolution centres an output on the first voxel of its cell; pooling, on the cell.
    """
    for layer in () if down is None else down.modules():
        if isinstance(layer, nn.Conv3d | nn.MaxPool3d) and triple(layer.stride) != ONE:
            size, stride, padding = (
                np.array(sizes) for sizes in (layer.kernel_size, layer.stride, layer.padding)
            )
            return stride, (size - stride) / 2 - padding
    return np.ones(3), np.zeros(3)
