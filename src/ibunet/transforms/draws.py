"""Random numbers that are drawn on a device and stay there."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Generator, Tensor


def derive_seed(*key: int) -> int:
    """A seed that is independent of those of all other keys."""
    return int(np.random.SeedSequence(key).generate_state(1, np.uint64)[0] >> np.uint64(1))


class Share(NamedTuple):
    """The patches of a batch that one process works on."""

    start: int
    stop: int
    batch_size: int


class Draws:
    """A seeded source of float32 tensors. Reseeding it at each step leaves no state to store.

    With a `share`, it draws for the whole batch and keeps that part, so that any number of
    processes together get the numbers of one. The patches then vary slowest along `batch_axis`.
    """

    def __init__(self, device: torch.device, share: Share | None = None) -> None:
        self.device, self.share = device, share or Share(0, 1, 1)
        self.generator = Generator(device)

    def seed(self, *key: int) -> None:
        """Start the stream that belongs to `key`."""
        self.generator.manual_seed(derive_seed(*key))

    def uniform(self, low: float, high: float, *shape: int, batch_axis: int = 0) -> Tensor:
        """U(low, high)."""
        return self._own(torch.rand, shape, batch_axis) * (high - low) + low

    def normal(self, *shape: int) -> Tensor:
        """N(0, 1)."""
        return self._own(torch.randn, shape, 0)

    def chance(self, probability: float, *shape: int) -> Tensor:
        """True with `probability`."""
        return self.uniform(0, 1, *shape) < probability

    def either_side(self, low: float, high: float, *shape: int) -> Tensor:
        """A factor from U(low, 1) or from U(1, high), with equal chance."""
        side = self.uniform(-1, 1, *shape)
        return 1 + side * torch.where(side < 0, 1 - low, high - 1)

    def below(self, limits: Tensor) -> Tensor:
        """A whole number from 0 up to, but without, each of `limits`."""
        drawn = (self.uniform(0, 1, *limits.shape) * limits).long()
        return torch.minimum(drawn, limits - 1).clamp(min=0)

    def _own(self, draw: Callable[..., Tensor], shape: tuple[int, ...], axis: int) -> Tensor:
        start, stop, batch_size = self.share
        whole, each = list(shape), shape[axis] // (stop - start)
        whole[axis] = each * batch_size
        drawn = draw(whole, generator=self.generator, device=self.device)
        return drawn.narrow(axis, each * start, shape[axis])
