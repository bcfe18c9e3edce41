"""The centre-surround response, and how it joins the On and Off pathways."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet.kernels.filtering import channel_sum, filtered
from ibunet.networks.kernel import center_surround_kernel
from ibunet.networks.layers import require_batch, triple
from ibunet.networks.settings import PUBLISHED, OnOff


class CenterSurround(nn.Module):
    """The On response, from (B, C, D, H, W) to one float32 channel. Off is its negative.

    The paper puts one kernel on every pair of input and output channels. That equals a single
    convolution of the channels' sum, shared by all outputs.

    Args:
        ib: Its size, radius, ratio, shape and whether it learns.
        stride: Divides the size, rounding up.
        slice_axis: Which of D, H and W a cylindrical kernel is constant along.
    """

    kernel: Tensor

    def __init__(
        self, ib: OnOff = PUBLISHED, *, stride: int | Sequence[int] = 1, slice_axis: int = 0
    ) -> None:
        super().__init__()
        ib, self.stride = OnOff.model_validate(ib), triple(stride)
        kernel = center_surround_kernel(
            ib.size, radius=ib.radius, ratio=ib.ratio, shape=ib.shape, slice_axis=slice_axis
        )
        if ib.learnable:
            self.kernel = nn.Parameter(kernel)
        else:  # no initialiser or optimiser touches a buffer
            self.register_buffer("kernel", kernel)

    def forward(self, x: Tensor) -> Tensor:
        require_batch(x)
        # The response is a small difference of large sums, which 16 bits would lose.
        with torch.autocast("cpu" if x.is_meta else x.device.type, enabled=False):
            total = channel_sum(x)
            return filtered(total, self.kernel[None, None].to(total.dtype), self.stride)


def add_response(features: Tensor, response: Tensor, slope: float | Tensor) -> Tensor:
    """Add the activated response to the first half of the channels, and its negative to the rest.

    `slope` is the activation's below zero: one number, or one for each channel.
    """
    pathways = features.unflatten(1, (2, -1))
    on_off = torch.stack([response, -response], dim=1).to(features.dtype)
    if isinstance(slope, Tensor):
        slopes = slope.view(2, -1, 1, 1, 1).to(features.dtype)
        return (pathways + on_off.relu() + slopes * on_off.clamp(max=0)).flatten(1, 2)
    return (pathways + F.leaky_relu(on_off, slope)).flatten(1, 2)
