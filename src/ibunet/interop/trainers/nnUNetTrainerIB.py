"""IB-nnU-Net inside stock nnU-Net, which imports this folder when `nnUNet_extTrainer` names it."""

from typing import Any

from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer
from torch import nn

from ibunet.errors import IbunetError
from ibunet.nn import OnOffBlock


class nnUNetTrainerIB(nnUNetTrainer):  # type: ignore[misc]
    """nnU-Net's own training, of its plain U-Net with the on/off block as the second stage."""

    @staticmethod
    def build_network_architecture(
        plans_manager: Any,
        configuration_manager: Any,
        num_input_channels: int,
        num_output_channels: int,
        enable_deep_supervision: bool = True,
    ) -> nn.Module:
        network = nnUNetTrainer.build_network_architecture(
            plans_manager,
            configuration_manager,
            num_input_channels,
            num_output_channels,
            enable_deep_supervision,
        )
        kind, axes = type(network).__name__, len(configuration_manager.patch_size)
        if (kind, axes) != ("PlainConvUNet", 3):
            found = f"The on/off block is made for a 3D PlainConvUNet, not a {axes}D {kind}."
            raise IbunetError(found, "Use the default plans, and a 3d configuration.")
        encoder = network.encoder
        inputs, outputs = encoder.output_channels[:2]
        block = OnOffBlock(inputs, outputs, encoder.kernel_sizes[1], encoder.strides[1])
        encoder.stages[1] = block.apply(network.initialize)
        return network
