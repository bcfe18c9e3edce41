"""From a scan as stored to the network's grid: turn, crop, normalise, resample."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from scipy import ndimage
from torch import Tensor

from ibunet.datasets.summary import nonzero_box
from ibunet.planning.plan import ChannelPlan, Plan
from ibunet.transforms.resample import nearest_axis, resize_codes, resize_image
from ibunet.volumes.geometry import Orientation
from ibunet.volumes.volume import Array, Box, Volume, box_shape

WINDOW_SPAN = 4  # about that of z-scores, which the augmentation's noise is made for
OUTSIDE = -1  # the code of padding, and of the zeros around a body; it trains as background


@dataclass(frozen=True)
class Framing:
    """Where the network's grid lies in a scan. Preprocessing and its inverse both follow it.

    Attributes:
        box: The part of the turned scan that is worked on.
        shape: Its size at the planned spacing.
        nearest: The axis that is not interpolated, if any.
        nearest_back: And that on the way back, which differs if both grids are thick.
    """

    turn: Orientation
    box: Box
    shape: tuple[int, ...]
    nearest: int | None
    nearest_back: int | None

    @classmethod
    def of(cls, scan: Volume, plan: Plan) -> Self:
        """Frame a scan for a plan."""
        turn = plan.turn(scan)
        box = nonzero_box(turn.view(scan.channels))
        spacing_mm = turn.permute(plan.get_spacing(scan).tolist())
        shape, grids = (
            plan.resampled_shape(box_shape(box), spacing_mm),
            (spacing_mm, plan.spacing_mm),
        )
        return cls(turn, box, shape, nearest_axis(*grids), nearest_axis(*grids[::-1]))

    def view(self, stored: Array) -> Array:
        """The framed part of an array in storage order. Writing to it writes to `stored`."""
        depth, height, width = self.box
        return self.turn.view(stored)[..., depth, height, width]


def preprocess(
    scan: Volume, plan: Plan, device: torch.device, codes: Array | None = None
) -> tuple[Framing, Tensor, Array | None]:
    """The framing, the (C, D, H, W) image on `device`, and the mask's `codes` on the same grid."""
    framing = Framing.of(scan, plan)
    channels = np.array(framing.view(scan.channels), np.float32, order="C")
    body = ndimage.binary_fill_holes(np.any(channels, axis=0)) if any(masked(plan)) else None
    image = torch.from_numpy(channels).to(device)
    inside = None if body is None else torch.from_numpy(body).to(device)
    for channel, channel_plan in zip(image, plan.channels, strict=True):
        _normalise(channel, channel_plan, inside)
    image = resize_image(image, framing.shape, framing.nearest)
    if codes is not None:
        codes = resize_codes(framing.view(codes).copy(), framing.shape, framing.nearest)
        if body is not None:
            inner = resize_codes(body.astype(np.uint8), framing.shape, framing.nearest)
            codes[(inner == 0) & (codes == 0)] = OUTSIDE
    return framing, image, codes


def masked(plan: Plan) -> list[bool]:
    """For each channel, whether it stays zero around the body."""
    return [plan.mask_normalization and c.normalization == "zscore" for c in plan.channels]


def _normalise(channel: Tensor, plan: ChannelPlan, body: Tensor | None) -> None:
    """In place."""
    if plan.normalization == "ct":
        known = plan.foreground
        channel.clamp_(known.low, known.high).sub_(known.mean).div_(max(known.std, 1e-8))
    elif plan.normalization == "suv_window":
        low, high = plan.foreground.low, plan.foreground.high
        channel.clamp_(low, high).sub_(low).mul_(WINDOW_SPAN / max(high - low, 1e-8))
    elif plan.normalization == "zscore":
        values = channel if body is None else channel[body]
        std, mean = torch.std_mean(values, correction=0)
        channel.sub_(mean).div_(std.clamp(min=1e-8))
        if body is not None:
            channel.mul_(body)
    elif plan.normalization == "rescale_to_0_1":
        channel.sub_(channel.min())
        channel.div_(channel.max().clamp(min=1e-8))
    elif plan.normalization == "rgb_to_0_1":
        channel.div_(255)
