"""V-Net (Milletari et al., 3DV 2016)."""

from torch import nn

from ibunet.networks.backbones.base import EncoderDecoder
from ibunet.networks.convolving import Conv, UpConv
from ibunet.networks.layers import prelu_unit, triple
from ibunet.networks.stage import Stage


class VNet(EncoderDecoder):
    """Residual stages of one to three 5×5×5 PReLU units, between strided convolutions.

    The encoder has half the planned widths, and the decoder, after concatenating, all of them.
    That makes the paper's 16, 32, 64, 128 of the plan's 32, 64, 128, 256.
    """

    def encoder_stage(self, level: int) -> nn.Module:
        width, stride = self._width(level), triple(self.layout.strides[level])
        if level == 0:
            return self._residual(level, self.layout.inputs, width)
        down = nn.Conv3d(self._width(level - 1), width, stride, stride, bias=False)
        return self._residual(level, width, width, down=prelu_unit(down))

    def upsampling(self, level: int) -> nn.Module:
        bottom = level + 2 == len(self.layout.widths)
        below, stride = self._width(level + 1), triple(self.layout.strides[level + 1])
        inputs = below if bottom else 2 * below
        return prelu_unit(UpConv(inputs, self._width(level), stride, bias=False))

    def decoder_stage(self, level: int) -> nn.Module:
        return self._residual(level, 2 * self._width(level), 2 * self._width(level), decoder=True)

    def head(self, level: int) -> nn.Module:
        return Conv(2 * self._width(level), self.layout.outputs, 1)

    def _width(self, level: int) -> int:
        """Half the planned width, rounded up to an even number for the block's two pathways."""
        return 2 * -(-self.layout.widths[level] // 4)

    def _residual(
        self,
        level: int,
        inputs: int,
        outputs: int,
        *,
        down: nn.Module | None = None,
        decoder: bool = False,
    ) -> Stage:
        return self.stage(
            level,
            inputs,
            decoder=decoder,
            outputs=outputs,
            kernel=[max(size, 5) if size > 1 else 1 for size in self.layout.kernels[level]],
            down=down,
            unit=prelu_unit,
            units=min(level + 1, 3),
            residual=True,
        )
