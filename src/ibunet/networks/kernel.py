"""The centre-surround kernel (Bhandary et al., MIDL 2026)."""

import math

import torch

from ibunet.errors import IbunetError
from ibunet.networks.settings import OnOff, Shape

_POSITIVE_SUMS = {3: 1, 5: 3, 7: 5, 9: 7}  # by size


def center_surround_kernel(
    size: int = 5,
    *,
    radius: float | None = None,
    ratio: float | None = None,
    shape: Shape = "spherical",
    slice_axis: int = 0,
) -> torch.Tensor:
    """The On kernel, a difference of two Gaussians, as float32 of shape (size, size, size).

    Its weights sum to zero, and the Off kernel is its negative. The arguments are those of
    `OnOff`; a cylindrical kernel is constant along `slice_axis`.
    """
    settings = OnOff(size=size, radius=radius, ratio=ratio, shape=shape)
    if slice_axis not in range(3):
        raise IbunetError(f"There is no slice axis {slice_axis}.", "Use 0, 1 or 2.")
    (radius, ratio), size = settings.geometry, settings.size
    axes = [axis for axis in range(3) if shape == "spherical" or axis != slice_axis]
    sigma = radius / ratio * math.sqrt((1 - ratio**2) / (-2 * len(axes) * math.log(ratio)))
    steps = torch.arange(size, dtype=torch.float64) - size // 2
    squares = torch.stack(torch.meshgrid(steps, steps, steps, indexing="ij"))[axes].square().sum(0)
    centre, surround = (torch.exp(-squares / (2 * s**2)) for s in (ratio * sigma, sigma))
    difference = centre / centre.sum() - surround / surround.sum()
    return (difference * _POSITIVE_SUMS[size] / difference.clamp(min=0).sum()).float()
