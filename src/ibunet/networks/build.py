"""A network from its name: for a plan, or for someone's own training code."""

import math
from collections.abc import Sequence

from torch import nn

from ibunet.errors import IbunetError, dims
from ibunet.networks.backbones.attention_unet import AttentionUNet
from ibunet.networks.backbones.base import EncoderDecoder, Layout
from ibunet.networks.backbones.nnunet import NnUNet
from ibunet.networks.backbones.segresnet import SegResNet
from ibunet.networks.backbones.transunet import TransUNet
from ibunet.networks.backbones.unet import UNet
from ibunet.networks.backbones.vnet import VNet
from ibunet.networks.settings import Backbone, NetworkSettings, OnOff
from ibunet.planning.plan import Plan, slice_axis
from ibunet.planning.topology import Topology, derive

BACKBONES: dict[Backbone, type[EncoderDecoder]] = {
    "nnunet": NnUNet,
    "unet": UNet,
    "vnet": VNet,
    "attention-unet": AttentionUNet,
    "segresnet": SegResNet,
    "transunet": TransUNet,
}


def planned_layout(plan: Plan, outputs: int, settings: NetworkSettings) -> Layout:
    """The layout that a plan describes; refused if the settings are impossible in it."""
    return _layout(plan, plan.slice_axis, len(plan.channels), outputs, settings, True)


def build(plan: Plan, outputs: int, settings: NetworkSettings) -> EncoderDecoder:
    """The network that a plan describes, to be initialised or loaded."""
    return BACKBONES[settings.backbone](planned_layout(plan, outputs, settings))


def build_network(
    backbone: str = "nnunet",
    *,
    in_channels: int,
    num_classes: int,
    patch_size: Sequence[int],
    spacing_mm: Sequence[float] = (1, 1, 1),
    ib: bool | OnOff = True,
    deep_supervision: bool = False,
) -> nn.Module:
    """A network from (B, in_channels, D, H, W) to logits of shape (B, num_classes, D, H, W).

    Its stages follow from the patch and the spacing as in a plan, and it takes other sizes too.
    Its weights are drawn from PyTorch's global generator.

    Args:
        backbone: "nnunet", "unet", "vnet", "attention-unet", "segresnet" or "transunet".
        num_classes: The channels of the logits, which include the background for a softmax.
        patch_size: The D, H and W of the training patches.
        spacing_mm: The voxel's size along D, H and W.
        ib: Whether it has the on/off block, or the block's settings.
        deep_supervision: Whether it returns a list of logits in training, finest first.
    """
    settings = NetworkSettings.model_validate({"backbone": backbone, "ib": ib})
    if min(in_channels, num_classes) < 1:
        raise IbunetError("There are no channels or no classes.", "Give at least one of each.")
    for name, sizes in (("patch_size", patch_size), ("spacing_mm", spacing_mm)):
        if len(sizes) != 3 or not all(0 < size < math.inf for size in sizes):
            raise IbunetError(f"{name} is {dims(sizes)}.", "Give three positive numbers.")
    topology = derive(spacing_mm, [math.ceil(size) for size in patch_size])
    if len(topology.strides) < 2:
        raise IbunetError(
            f"A patch of {dims(patch_size)} is too small for a second stage.",
            "Give at least 12 voxels along its finest axis.",
        )
    across = slice_axis(spacing_mm)
    layout = _layout(topology, across, in_channels, num_classes, settings, deep_supervision)
    network = BACKBONES[settings.backbone](layout)
    network.initialise()
    return network


def _layout(
    stages: Plan | Topology,
    across: int,
    inputs: int,
    outputs: int,
    settings: NetworkSettings,
    deep_supervision: bool,
) -> Layout:
    return Layout(
        inputs=inputs,
        outputs=outputs,
        widths=stages.widths,
        kernels=stages.kernels,
        strides=stages.strides,
        patch_size=stages.patch_size,
        slice_axis=across,
        ib=settings.ib or None,
        deep_supervision=deep_supervision,
    )
