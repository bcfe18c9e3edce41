"""nnU-Net's plain U-Net (Isensee et al., Nature Methods 2021)."""

from torch import nn

from ibunet.networks.backbones.base import EncoderDecoder


class NnUNet(EncoderDecoder):
    """Two leaky ReLU units per stage, of which the first takes the stride."""

    def encoder_stage(self, level: int) -> nn.Module:
        return self.stage(level, self.width_above(level))

    def decoder_stage(self, level: int) -> nn.Module:
        return self.stage(level, 2 * self.layout.widths[level], decoder=True)
