"""Intensity augmentation of (B, C, D, H, W) batches.

No function here branches on a drawn value: each effect is computed for the whole batch and
kept where it was drawn, so that the device never waits for the host.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional as F

from ibunet.kernels.filtering import filtered
from ibunet.planning.plan import Plan
from ibunet.recipes import Effect, Recipe
from ibunet.transforms.draws import Draws
from ibunet.transforms.preprocess import OUTSIDE, masked
from ibunet.transforms.resample import along
from ibunet.transforms.spatial import flat_axis, smooth_field

_SPACE = (2, 3, 4)
_TINY = 1e-7


class Shader:
    """Applies a recipe's effects in order. Each `EffectKind` is the name of a method."""

    def __init__(self, recipe: Recipe, plan: Plan, draws: Draws) -> None:
        self.draws = draws
        self.flat = flat_axis(recipe.warp, plan)
        self.voxel = [spacing / min(plan.spacing_mm) for spacing in plan.spacing_mm]
        mr = [channel.modality == "MR" for channel in plan.channels]
        self.effects = [effect for effect in recipe.effects if any(mr) or not effect.mr_only]

        def per_channel(flags: Sequence[bool]) -> Tensor:
            return torch.tensor(flags, device=draws.device).view(-1, 1, 1, 1)

        self.mr = per_channel(mr)
        self.masked = per_channel(masked(plan)) if any(masked(plan)) else None

    def __call__(self, x: Tensor, codes: Tensor) -> Tensor:
        for effect in self.effects:
            chosen = self.draws.chance(effect.probability, len(x), 1, 1, 1, 1)
            chosen = chosen & self.draws.chance(effect.channel_probability, *_each(x))
            change: Callable[[Tensor, Effect], Tensor] = getattr(self, effect.kind)
            x = torch.where(chosen & self.mr if effect.mr_only else chosen, change(x, effect), x)
        if self.masked is not None:
            x = x.masked_fill(self.masked & (codes == OUTSIDE)[:, None], 0)
        return x

    def noise(self, x: Tensor, effect: Effect) -> Tensor:
        """Add Gaussian noise, of one SD for all channels."""
        sd = self.draws.uniform(effect.low, effect.high, len(x), 1, 1, 1, 1)
        return x + sd * self.draws.normal(*x.shape)

    def blur(self, x: Tensor, effect: Effect) -> Tensor:
        """Blur by a Gaussian that is round in millimetres; σ is in voxels of the finest axis."""
        sigma = self.draws.uniform(effect.low, effect.high, *x.shape[:2], 1, 1)
        return gaussian_blur(x, [sigma / size for size in self.voxel])

    def axis_blur(self, x: Tensor, effect: Effect) -> Tensor:
        """Blur each axis by a σ of its own, in voxels."""
        sigmas = self.draws.uniform(effect.low, effect.high, 3, *x.shape[:2], 1, 1, batch_axis=1)
        return gaussian_blur(x, sigmas.unbind())

    def brightness(self, x: Tensor, effect: Effect) -> Tensor:
        """Multiply."""
        return x * self._factor(x, effect)

    def contrast(self, x: Tensor, effect: Effect) -> Tensor:
        """Stretch about the mean, within the former range."""
        mean = x.mean(_SPACE, keepdim=True)
        return ((x - mean) * self._factor(x, effect) + mean).clamp(*_range(x))

    def gamma(self, x: Tensor, effect: Effect) -> Tensor:
        """Raise to a power over the range, keeping the mean and SD."""
        low, high = _range(x)
        return _matched(((x - low) / (high - low + _TINY)) ** self._factor(x, effect), x)

    def inverted_gamma(self, x: Tensor, effect: Effect) -> Tensor:
        """`gamma`, counted from the bright end."""
        return -self.gamma(-x, effect)

    def bias_field(self, x: Tensor, effect: Effect) -> Tensor:
        """Scale the signal above the darkest value by a smooth field, as a receive coil does."""
        sd = self.draws.uniform(effect.low, effect.high, *_each(x))
        field = smooth_field(sd * self.draws.normal(*x.shape[:2], 3, 3, 3), x.shape[2:])
        low, _ = _range(x)
        return _matched((x - low) * field.exp(), x)

    def low_resolution(self, x: Tensor, effect: Effect) -> Tensor:
        """Shrink by nearest neighbour and enlarge linearly, as one matrix per axis."""
        factor = self.draws.uniform(effect.low, effect.high, *x.shape[:2], 1, 1)
        for axis, size in enumerate(x.shape[2:]):
            if axis != self.flat:
                x = along(x, axis, _coarsening(size, (factor * size).round().clamp(min=1)))
        return x

    def gin(self, x: Tensor, effect: Effect) -> Tensor:
        """Blend each channel with its image under a fresh random network (Ouyang et al., 2022)."""
        groups = x.shape[0] * x.shape[1]
        kernel = [1 if axis == self.flat else 3 for axis in range(3)]
        padding = [size // 2 for size in kernel]
        middle = F.pad(x.new_ones(1, 1, 1), [pad for pad in padding[::-1] for _ in range(2)])
        y = x.reshape(1, groups, *x.shape[2:])
        for inputs, outputs in ((1, 2), (2, 2), (2, 1)):
            weight = self.draws.normal(groups, outputs, inputs, *kernel)
            pointwise = self.draws.chance(0.5, groups, 1, 1, 1, 1, 1)
            weight = torch.where(pointwise, weight * middle, weight).flatten(0, 1)
            y = filtered(y, weight) + self.draws.normal(groups * outputs, 1, 1, 1)
            y = F.leaky_relu(y) if outputs > 1 else y
        share = self.draws.uniform(effect.low, effect.high, *_each(x))
        return _matched(torch.lerp(x, _matched(y.reshape(x.shape), x), share), x)

    def _factor(self, x: Tensor, effect: Effect) -> Tensor:
        return self.draws.either_side(effect.low, effect.high, *_each(x))


def gaussian_blur(x: Tensor, sigmas: Sequence[Tensor]) -> Tensor:
    """Blur with mirrored edges; each axis has its σ, of shape (B, C, 1, 1)."""
    for axis, (size, sigma) in enumerate(zip(x.shape[2:], sigmas, strict=True)):
        at = torch.arange(size, device=x.device)
        mirrored = (at > 0) & (at < size - 1)

        def bell(source: Tensor, at: Tensor = at, sigma: Tensor = sigma) -> Tensor:
            z = (at[:, None] - source).abs() / sigma
            return torch.exp(-0.5 * z.clamp(max=4) ** 2) * (z < 4)

        matrix = bell(at) + (bell(-at) + bell(2 * (size - 1) - at)) * mirrored
        x = along(x, axis, matrix / matrix.sum(-1, keepdim=True))
    return x


def _coarsening(size: int, coarse: Tensor) -> Tensor:
    at = torch.arange(size, device=coarse.device)
    place = torch.minimum((at[:, None] + 0.5) * coarse / size - 0.5, coarse - 1).clamp(min=0)

    def source(voxel: Tensor) -> Tensor:
        return ((voxel + 0.5) * size / coarse).floor() == at

    return source(place.floor()) * (1 - place.frac()) + source(place.ceil()) * place.frac()


def _each(x: Tensor) -> tuple[int, ...]:
    """The shape of one value per patch and channel."""
    return (*x.shape[:2], 1, 1, 1)


def _range(x: Tensor) -> tuple[Tensor, Tensor]:
    return x.amin(_SPACE, keepdim=True), x.amax(_SPACE, keepdim=True)


def _matched(y: Tensor, x: Tensor) -> Tensor:
    """`y` with the mean and SD of `x`, per patch and channel."""
    (y_sd, y_mean), (sd, mean) = (torch.std_mean(t, _SPACE, keepdim=True) for t in (y, x))
    return (y - y_mean) * (sd / (y_sd + _TINY)) + mean
