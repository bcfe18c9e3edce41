"""Choosing each patch's case and centre, with nnU-Net's oversampling of the foreground."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ibunet.models.card import Settings
from ibunet.training.team import Team
from ibunet.transforms.draws import Draws
from ibunet.transforms.spatial import Pose, Warper
from ibunet.volumes.volume import Array


class Sampler:
    """Draws the cases and poses of this process's patches, without asking the host."""

    def __init__(
        self,
        settings: Settings,
        shapes: Sequence[Sequence[int]],
        anchors: Sequence[Array],
        device: torch.device,
        team: Team,
    ) -> None:
        plan, share = settings.plan, team.share(settings.plan.batch_size)
        self.draws, self.warper = Draws(device, share), Warper(settings.recipe.warp, plan, device)
        self.labels = len(settings.labels.labels)
        counts = np.stack([np.bincount(a[:, 0], minlength=self.labels + 1) for a in anchors])
        # A last row that no group owns keeps the index of an empty group in range.
        voxels = np.concatenate([*anchors, np.zeros((1, 4), np.int16)])[:, 1:]
        self.voxels = torch.tensor(voxels, device=device)
        self.counts = torch.tensor(counts, device=device)
        self.firsts = torch.tensor(counts.cumsum().reshape(counts.shape) - counts, device=device)
        self.shapes = torch.tensor(shapes, device=device)
        self.patch = torch.tensor(plan.patch_size, device=device)
        free = round(plan.batch_size * (1 - settings.recipe.foreground_share))
        slots = torch.arange(share.start, share.stop, device=device)
        self.forced = slots >= min(free, plan.batch_size - 1)
        self.cases = torch.full_like(slots, len(shapes))

    def draw(self) -> tuple[Tensor, Pose]:
        """The (B,) cases and their patches' poses."""
        draws = self.draws
        case = draws.below(self.cases)
        spare = self.shapes[case] - self.patch
        low = (spare // 2).clamp(max=0)  # a scan smaller than the patch lies in its middle
        anywhere = low + draws.below(spare.clamp(min=0) + 1)

        present = self.counts[case, : self.labels] > 0
        label = (draws.uniform(1, 2, *present.shape) * present).argmax(1)
        # The last group, all annotated voxels, is empty unless some voxels are ignored.
        group = torch.where(self.forced & present.any(1), label, self.labels)
        count = self.counts[case, group]
        anchor = self.voxels[self.firsts[case, group] + draws.below(count)]
        centred = torch.maximum(anchor - self.patch // 2, low)

        start = torch.where(count[:, None] > 0, centred, anywhere)
        return case, self.warper.draw(draws, start + (self.patch - 1) / 2)
