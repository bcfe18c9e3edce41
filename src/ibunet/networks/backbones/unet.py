"""The 3D U-Net (Çiçek et al., MICCAI 2016)."""

from torch import nn

from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.networks.layers import max_pool, relu_unit


class UNet(EncoderDecoder):
    """Two ReLU units per stage, after max pooling."""

    def encoder_stage(self, level: int) -> nn.Module:
        down = max_pool(self.layout.strides[level])
        return self.stage(level, self.width_above(level), down=down, unit=relu_unit)

    def decoder_stage(self, level: int) -> nn.Module:
        return self.stage(level, 2 * self.layout.widths[level], decoder=True, unit=relu_unit)
