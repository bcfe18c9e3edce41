"""A stage of any backbone, of which the on/off block is one option."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from ibunet.errors import IbunetError, dims
from ibunet.networks.convolving import Parts, joined
from ibunet.networks.layers import ONE, Convolution, Unit, convolution, max_pool, triple
from ibunet.networks.on_off import CenterSurround, add_response
from ibunet.networks.settings import PUBLISHED, OnOff


class Stage(nn.Module):
    """A row of units. With `ib`, the first two are the On and the Off pathway side by side.

    No norm mixes the two halves of the channels, so the pathways' first units are one unit of
    full width, and their second units are one convolution in two groups.

    Args:
        inputs: The channels that reach the first unit.
        down: The layer that takes the stride. Without one, the first unit does.
        unit: Gives a convolution its norm and activation.
        residual: Whether what reaches the first unit is added to the result.
    """

    def __init__(
        self,
        inputs: int,
        outputs: int,
        kernel: Sequence[int],
        stride: Sequence[int] = ONE,
        *,
        down: nn.Module | None = None,
        unit: Callable[[Convolution], Unit] = Unit,
        units: int = 2,
        residual: bool = False,
        ib: OnOff | None = None,
        slice_axis: int = 0,
    ) -> None:
        super().__init__()
        self.down, self.residual = nn.Identity() if down is None else down, residual
        own_stride = stride if down is None else ONE
        self.first = unit(convolution(inputs, outputs, kernel, own_stride))
        self.response, self.pool = None, None
        if ib:
            after = ib.response == "after-pooling"
            self.response = CenterSurround(
                ib, stride=ONE if after else stride, slice_axis=slice_axis
            )
            self.pool = max_pool(own_stride) if after else None
        later = [
            unit(convolution(outputs, outputs, kernel, groups=2 if ib and index == 1 else 1))
            for index in range(1, units)
        ]
        self.second = later[0] if later else nn.Identity()
        self.rest = nn.Sequential(*later[1:])

    def forward(self, x: Parts) -> Tensor:
        if self.residual or self.response is not None:
            x = joined(x)
        small = self.down(x)
        if self.response is None:
            y = self.first(small)
        else:
            response = self.response(x if self.pool is None else self.pool(small))
            y = add_response(self.first(small, added_to=True), response, self.first.slope)
        y = self.rest(self.second(y))
        return y + _repeated(small, y.shape[1]) if self.residual else y


def _repeated(x: Tensor, channels: int) -> Tensor:
    """`x` with its channels repeated in turn, as V-Net adds a scan to its first features."""
    if x.shape[1] in (1, channels):
        return x
    return x.repeat(1, -(-channels // x.shape[1]), 1, 1, 1)[:, :channels]


class OnOffBlock(Stage):
    """The paper's block, to stand in for the second stage of any 3D network.

    From (B, in_channels, D, H, W) to `out_channels`, with the size divided by the stride and
    rounded up. Its units are nnU-Net's: convolution, instance norm and leaky ReLU.

    Args:
        pooling: Whether max pooling takes the stride, instead of the first convolution.
        ib: The block's settings.
        slice_axis: Which of D, H and W a cylindrical kernel is constant along.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int | Sequence[int] = 3,
        stride: int | Sequence[int] = 2,
        *,
        pooling: bool = False,
        ib: OnOff = PUBLISHED,
        slice_axis: int = 0,
    ) -> None:
        ib, kernel, stride = OnOff.model_validate(ib), triple(kernel_size), triple(stride)
        if out_channels % 2:
            found = f"{out_channels} channels cannot be halved between two pathways."
            raise IbunetError(found, "Give an even number.")
        if any(size % 2 == 0 for size in kernel):
            raise IbunetError(f"A kernel of {dims(kernel)} has no middle voxel.", "Give odd sizes.")
        if ib.placement != "second":
            found = f"One block cannot have the placement {ib.placement!r}."
            raise IbunetError(found, "Put a block wherever your network should have one.")
        down = max_pool(stride) if pooling else None
        super().__init__(
            in_channels, out_channels, kernel, stride, down=down, ib=ib, slice_axis=slice_axis
        )
