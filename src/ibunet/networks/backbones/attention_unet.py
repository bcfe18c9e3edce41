"""Attention U-Net (Oktay et al., MIDL 2018)."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet.networks.backbones.base import Layout
from ibunet.networks.backbones.unet import UNet
from ibunet.networks.convolving import Parts
from ibunet.networks.layers import triple
from ibunet.planning.topology import Triple


class AttentionGate(nn.Module):
    """Weighs each voxel of a skip, by additive attention on the grid of the level below."""

    def __init__(self, skip: int, below: int, stride: Triple) -> None:
        super().__init__()
        self.skip = nn.Conv3d(skip, skip, triple(stride), triple(stride), bias=False)
        self.below = nn.Conv3d(below, skip, 1)
        self.score = nn.Conv3d(skip, 1, 1)

    def forward(self, skip: Tensor, below: Tensor) -> Tensor:
        weights = self.score(F.relu(self.skip(skip) + self.below(below))).sigmoid()
        return skip * F.interpolate(weights, skip.shape[2:], mode="trilinear").to(skip.dtype)


class AttentionUNet(UNet):
    """The 3D U-Net with a gate on each skip."""

    def __init__(self, layout: Layout) -> None:
        super().__init__(layout)
        widths = layout.widths
        self.gates = nn.ModuleList(map(AttentionGate, widths, widths[1:], layout.strides[1:]))

    def merge(self, level: int, below: Tensor, skip: Tensor) -> Parts:
        return super().merge(level, below, self.gates[level](skip, below))

    @torch.no_grad()
    def initialise(self, generator: torch.Generator | None = None) -> None:
        """Also open the gates, so that at first they pass every voxel alike."""
        super().initialise(generator)
        for gate in self.gates:
            gate.get_parameter("score.weight").mul_(0.1)
            gate.get_parameter("score.bias").fill_(2)
