"""SegResNet (Myronenko, BrainLes 2018)."""

from torch import Tensor, nn

from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.networks.convolving import Conv
from ibunet.networks.layers import ONE, PreActivationUnit, convolution
from ibunet.networks.stage import Stage


class SegResNet(EncoderDecoder):
    """Pre-activation residual blocks: 1, 2, …, 2, 4 per encoder stage and one per decoder stage."""

    def encoder_stage(self, level: int) -> nn.Module:
        width, kernel = self.layout.widths[level], self.layout.kernels[level]
        down = convolution(self.width_above(level), width, kernel, self.layout.strides[level])
        first = self.stage(level, width, down=down, unit=PreActivationUnit, residual=True)
        more = 3 if level + 1 == len(self.layout.widths) else min(level, 1)
        return nn.Sequential(
            first,
            *(
                Stage(width, width, kernel, unit=PreActivationUnit, residual=True)
                for _ in range(more)
            ),
        )

    def upsampling(self, level: int) -> nn.Module:
        widths, stride = self.layout.widths, self.layout.strides[level + 1]
        return nn.Sequential(
            convolution(widths[level + 1], widths[level], ONE),
            nn.Upsample(scale_factor=tuple(map(float, stride)), mode="trilinear"),
        )

    def merge(self, level: int, below: Tensor, skip: Tensor) -> Tensor:
        return skip + self.up[level](below).to(skip.dtype)

    def decoder_stage(self, level: int) -> nn.Module:
        width = self.layout.widths[level]
        return self.stage(level, width, decoder=True, unit=PreActivationUnit, residual=True)

    def head(self, level: int) -> nn.Module:
        return PreActivationUnit(Conv(self.layout.widths[level], self.layout.outputs, 1))
