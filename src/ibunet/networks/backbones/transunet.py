"""3D TransUNet with a transformer encoder only (Chen et al., Medical Image Analysis 2024)."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet.networks.backbones.nnunet import NnUNet

WIDTH, LAYERS, HEADS = 768, 12, 12
# LayerScale's start, and the layers' share of Adam's rate. Together they keep the layers from
# adding so large a constant to all tokens that little else passes the last norm.
_GAIN, _RATE_SHARE = 0.1, 0.01


class Layer(nn.Module):
    """Pre-norm self-attention and MLP over tokens of shape (B, N, WIDTH)."""

    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)
        self.attention_out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(
            nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 4 * WIDTH), nn.GELU(), nn.Linear(4 * WIDTH, WIDTH)
        )
        self.gains = nn.Parameter(torch.full([2, WIDTH], _GAIN))  # of each branch

    def forward(self, tokens: Tensor) -> Tensor:
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(2, (3, HEADS, -1))
        mixed = F.scaled_dot_product_attention(*qkv.permute(2, 0, 3, 1, 4).unbind())
        tokens = tokens + self.gains[0] * self.attention_out(mixed.transpose(1, 2).flatten(2))
        return tokens + self.gains[1] * self.mlp(tokens)


class Transformer(nn.Module):
    """A token per voxel, with positions learned on `grid` and interpolated for other sizes."""

    def __init__(self, channels: int, grid: Sequence[int]) -> None:
        super().__init__()
        self.embed = nn.Conv3d(channels, WIDTH, 1)
        self.positions = nn.Parameter(torch.zeros(1, WIDTH, *grid))
        self.layers = nn.Sequential(*(Layer() for _ in range(LAYERS)), nn.LayerNorm(WIDTH))
        self.unembed = nn.Conv3d(WIDTH, channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        grid = x.shape[2:]
        positions: Tensor = self.positions
        if positions.shape[2:] != grid:
            positions = F.interpolate(positions, grid, mode="trilinear")
        tokens = (self.embed(x) + positions).movedim(1, -1).flatten(1, 3)
        return self.unembed(self.layers(tokens).unflatten(1, grid).movedim(-1, 1))


class TransUNet(NnUNet):
    """nnU-Net's U-Net with a transformer after its coarsest stage."""

    def encoder_stage(self, level: int) -> nn.Module:
        stage = super().encoder_stage(level)
        if level + 1 < len(self.layout.widths):
            return stage
        sizes = zip(self.layout.patch_size, self.scales[-1], strict=True)
        grid = [size // scale for size, scale in sizes]
        return nn.Sequential(stage, Transformer(self.layout.widths[level], grid))

    def adam_groups(self) -> list[tuple[float, list[nn.Parameter]]]:
        layers = [part for part in self.modules() if isinstance(part, Layer)]
        slow = dict.fromkeys(p for layer in layers for p in layer.parameters())
        return [(1, [p for p in self.parameters() if p not in slow]), (_RATE_SHARE, list(slow))]

    def initialise(self, generator: torch.Generator | None = None) -> None:
        """Also give the transformer the small weights of ViT."""
        super().initialise(generator)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02, generator=generator)
                nn.init.zeros_(module.bias)
