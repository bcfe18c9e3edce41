"""Getting scans to the training step: resident on the device, or streamed from the cache.

Both feeds draw with one `Sampler` and hand over the same `Scans`, so the step is the same.
"""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from ibunet.models.card import Settings
from ibunet.training.prepared import Prepared
from ibunet.training.sampling import Sampler
from ibunet.training.team import ALONE, Team
from ibunet.transforms.draws import Draws
from ibunet.transforms.preprocess import OUTSIDE
from ibunet.transforms.spatial import Pose, Scans

Opener = Callable[[], Prepared]
_PREFETCHED = 6


class Feed(Protocol):
    """`stage` runs on the host before each step; `batch` runs inside it, and may be captured."""

    device_draws: Sequence[Draws]

    def stage(self, seed: int, step: int) -> None:
        """Make `batch` give that step's patches."""

    def batch(self) -> tuple[Scans, Pose]:
        """The scans and the poses of the staged step."""


def _flat(channels: int, voxels: int, device: torch.device, pin: bool = False) -> list[Tensor]:
    """Empty `Scans.images` and `Scans.codes`, but for the padding element."""
    images = torch.empty(channels, 1 + voxels, device=device, pin_memory=pin)
    codes = torch.empty(1 + voxels, dtype=torch.int16, device=device, pin_memory=pin)
    images[:, 0], codes[0] = 0, OUTSIDE
    return [images, codes]


class Resident:
    """All scans, end to end on the device. The networks of all folds share them."""

    def __init__(self, cases: Sequence[Prepared], device: torch.device) -> None:
        self.shapes, self.anchors = [case.codes.shape for case in cases], [c.anchors for c in cases]
        self.ends = (1 + np.cumsum([0, *map(math.prod, self.shapes)])).tolist()
        self.images, self.codes = _flat(len(cases[0].image), self.ends[-1] - 1, device)
        for case, start, stop in zip(cases, self.ends, self.ends[1:], strict=False):
            self.images[:, start:stop] = torch.from_numpy(case.image).flatten(1)
            self.codes[start:stop] = torch.from_numpy(case.codes).flatten()


class ResidentFeed:
    """Draws from the `used` ones of the resident scans. The host does nothing but reseed."""

    def __init__(
        self, settings: Settings, scans: Resident, used: Sequence[int], team: Team = ALONE
    ) -> None:
        self.images, self.codes, device = scans.images, scans.codes, scans.images.device
        self.offsets = torch.tensor([scans.ends[at] for at in used], device=device)
        shapes, anchors = [scans.shapes[at] for at in used], [scans.anchors[at] for at in used]
        self.sampler = Sampler(settings, shapes, anchors, device, team)
        self.device_draws: Sequence[Draws] = [self.sampler.draws]

    def stage(self, seed: int, step: int) -> None:
        self.sampler.draws.seed(seed, step)

    def batch(self) -> tuple[Scans, Pose]:
        case, pose = self.sampler.draw()
        shape = self.sampler.shapes[case]
        return Scans(self.images, self.codes, self.offsets[case], shape * 0, shape), pose


class StreamedFeed:
    """Threads draw the coming steps' poses and cut the boxes that they reach from mapped files."""

    device_draws: Sequence[Draws] = ()

    def __init__(
        self, settings: Settings, cases: Sequence[Opener], device: torch.device, team: Team
    ) -> None:
        # Cases are opened when needed, as thousands of open maps would exhaust file handles.
        self.cases, self.pin = cases, device.type == "cuda"
        shapes, anchors = zip(
            *((case.codes.shape, np.array(case.anchors)) for case in (open_() for open_ in cases)),
            strict=True,
        )
        self.sampler = Sampler(settings, shapes, anchors, torch.device("cpu"), team)
        widest = 2 * np.ceil(self.sampler.warper.farthest).astype(int) + 4
        box = int(np.minimum(shapes, widest).prod(axis=1).max())
        self.buffers = _flat(len(settings.plan.channels), len(self.sampler.cases) * box, device)
        _, layout, pose = self._draw(0, 0)
        self.small = [tensor.to(device) for tensor in (*layout, *pose)]
        self.pool = ThreadPoolExecutor(_PREFETCHED)
        self.coming: dict[tuple[int, int], Future[tuple[list[Tensor], list[Tensor]]]] = {}

    def stage(self, seed: int, step: int) -> None:
        keys = [(seed, later) for later in range(step, step + 1 + _PREFETCHED)]
        self.coming = {
            key: self.coming.get(key) or self.pool.submit(self._cut, *self._draw(*key))
            for key in keys
        }
        (images, codes), small = self.coming[seed, step].result()
        # Into the same tensors every time, which is what a captured graph reads.
        rows = [*self.buffers[0], self.buffers[1]]
        for target, source in zip([*rows, *self.small], [*images, codes, *small], strict=True):
            target[: len(source)].copy_(source, non_blocking=self.pin)

    def batch(self) -> tuple[Scans, Pose]:
        return Scans(*self.buffers, *self.small[:3]), Pose(*self.small[3:])

    def _draw(self, seed: int, step: int) -> tuple[Tensor, list[Tensor], Pose]:
        self.sampler.draws.seed(seed, step)
        case, pose = self.sampler.draw()
        reach = self.sampler.warper.reach(pose) + 0.01  # beyond any rounding of the grid
        origin = (pose.centre - reach).floor().long().clamp(min=0)
        stop = torch.minimum((pose.centre + reach).floor().long() + 2, self.sampler.shapes[case])
        sizes = (stop - origin).prod(1)
        return case, [1 + sizes.cumsum(0) - sizes, origin, stop - origin], pose

    def _cut(
        self, case: Tensor, layout: list[Tensor], pose: Pose
    ) -> tuple[list[Tensor], list[Tensor]]:
        voxels = int(layout[2].prod(1).sum())
        flat = _flat(len(self.buffers[0]), voxels, torch.device("cpu"), self.pin)
        rows = [*flat[0].numpy(), flat[1].numpy()]
        for index, offset, origin, shape in zip(
            *(t.tolist() for t in (case, *layout)), strict=True
        ):
            prepared = self.cases[index]()
            box = tuple(slice(low, low + size) for low, size in zip(origin, shape, strict=True))
            for row, source in zip(rows, [*prepared.image, prepared.codes], strict=True):
                row[offset : offset + math.prod(shape)].reshape(shape)[:] = source[box]
        return flat, [tensor.pin_memory() if self.pin else tensor for tensor in (*layout, *pose)]
