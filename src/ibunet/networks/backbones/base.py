"""What all backbones share: an encoder, a decoder and their skips, shaped by a layout."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ibunet.errors import IbunetError
from ibunet.networks.convolving import Conv, Parts, UpConv
from ibunet.networks.layers import ONE, SLOPE, Convolution, require_batch, triple
from ibunet.networks.settings import OnOff
from ibunet.networks.stage import Stage
from ibunet.planning.topology import Triple, scales


@dataclass(frozen=True, kw_only=True)
class Layout:
    """A network's channels, and its stages from the finest, which is level 0, to the coarsest."""

    inputs: int
    outputs: int
    widths: Sequence[int]
    kernels: Sequence[Triple]
    strides: Sequence[Triple]
    patch_size: Triple
    slice_axis: int = 0
    ib: OnOff | None = None
    deep_supervision: bool = True

    def __post_init__(self) -> None:
        if self.ib and self.ib.placement == "symmetric" and len(self.widths) < 3:
            raise IbunetError(
                "The second stage is this network's last, so it has no twin in the decoder.",
                "Use another placement of the block, or a larger patch.",
            )

    def block(self, level: int, decoder: bool) -> OnOff | None:
        """The block's settings, if this stage has it."""
        if self.ib is None:
            return None
        if decoder:
            return self.ib if level == 1 and self.ib.placement == "symmetric" else None
        return self.ib if level == 1 or self.ib.placement == "encoder" else None


class EncoderDecoder(nn.Module):
    """From (B, inputs, D, H, W) of any size to logits of that size.

    With deep supervision it returns a list of logits in training, finest first. nnU-Net's
    coarsest head, whose loss has weight zero, is not built.
    """

    def __init__(self, layout: Layout) -> None:
        super().__init__()
        self.layout, self.scales = layout, scales(layout.strides)
        levels = range(len(layout.widths))
        self.encoder = nn.ModuleList(map(self.encoder_stage, levels))
        self.up = nn.ModuleList(map(self.upsampling, levels[:-1]))
        self.decoder = nn.ModuleList(map(self.decoder_stage, levels[:-1]))
        heads = max(1, len(levels) - 2) if layout.deep_supervision else 1
        self.heads = nn.ModuleList(map(self.head, range(heads)))

    def encoder_stage(self, level: int) -> nn.Module:
        """The encoder's part from the level above, or from the scan, to this level."""
        raise NotImplementedError

    def decoder_stage(self, level: int) -> nn.Module:
        """The decoder's part from what `merge` returns to the level's width."""
        raise NotImplementedError

    def upsampling(self, level: int) -> nn.Module:
        """The layer that brings the level below to this one."""
        widths, stride = self.layout.widths, triple(self.layout.strides[level + 1])
        return UpConv(widths[level + 1], widths[level], stride)

    def merge(self, level: int, below: Tensor, skip: Tensor) -> Parts:
        """The input of a decoder stage."""
        return self.up[level](below), skip

    def head(self, level: int) -> nn.Module:
        """From a decoder stage to logits."""
        return Conv(self.layout.widths[level], self.layout.outputs, 1)

    def width_above(self, level: int) -> int:
        """The channels that reach an encoder stage."""
        return self.layout.widths[level - 1] if level else self.layout.inputs

    def stage(self, level: int, inputs: int, *, decoder: bool = False, **options: Any) -> Stage:
        """A `Stage` as the layout has it at this level, unless `options` say otherwise."""
        planned: dict[str, Any] = {
            "outputs": self.layout.widths[level],
            "kernel": self.layout.kernels[level],
            "stride": ONE if decoder else self.layout.strides[level],
            "ib": self.layout.block(level, decoder),
            "slice_axis": self.layout.slice_axis,
        }
        return Stage(inputs, **planned | options)

    def forward(self, x: Tensor) -> Tensor | list[Tensor]:
        require_batch(x)
        size = x.shape[2:]
        depth, height, width = (-n % step for n, step in zip(size, self.scales[-1], strict=True))
        if padded := depth + height + width > 0:
            x = F.pad(x, (0, width, 0, height, 0, depth))
        skips = []
        for stage in self.encoder:
            x = stage(x)
            skips.append(x)
        skips.pop()
        supervised = self.training and self.layout.deep_supervision
        logits: list[Tensor] = []
        for level in reversed(range(len(self.decoder))):
            x = self.decoder[level](self.merge(level, x, skips.pop()))
            if level < (len(self.heads) if supervised else 1):
                y = self.heads[level](x)
                logits.insert(0, _cropped(y, size, self.scales[level]) if padded else y)
        return logits if supervised else logits[0]

    def head_convolutions(self) -> list[nn.Conv3d]:
        """The last layer of each head, finest first."""
        return [part for part in self.heads.modules() if isinstance(part, nn.Conv3d)]

    def adam_groups(self) -> list[tuple[float, list[nn.Parameter]]]:
        """The parameters, grouped by the share of Adam's learning rate that suits them."""
        return [(1, list(self.parameters()))]

    def initialise(self, generator: torch.Generator | None = None) -> None:
        """Give every convolution Kaiming weights and a zero bias."""
        for module in self.modules():
            if isinstance(module, Convolution):
                nn.init.kaiming_normal_(module.weight, SLOPE, generator=generator)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)

    @torch.no_grad()
    def favour_background(self, regions: bool) -> None:
        """Damp the heads, and bias them to odds of ten to one against all labels together."""
        for conv in self.head_convolutions():
            weight, bias = conv.parameters()
            weight.mul_(0.25)
            if regions:
                bias.fill_(-math.log(10 * len(bias)))
            else:
                bias[0] = math.log(10 * (len(bias) - 1))


def _cropped(logits: Tensor, size: Sequence[int], scale: Triple) -> Tensor:
    depth, height, width = (-(-n // step) for n, step in zip(size, scale, strict=True))
    return logits[..., :depth, :height, :width]
