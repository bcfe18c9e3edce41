"""How much memory training needs, and so how many networks train at once."""

import torch

from ibunet.devices import free_bytes
from ibunet.planning.plan import Plan

_STEP_BYTES_PER_VOXEL = 1500  # a generous bound on what a step needs, per voxel of its batch
_NETWORK_BYTES = 2**31  # and on the weights and the optimiser's state of the largest backbone
_FILLING_VOXELS, _MOST_AT_ONCE = 2**23, 8  # beyond either, a card gains nothing from more networks


def step_bytes(plan: Plan) -> int:
    """The memory to set aside for a step."""
    return _STEP_BYTES_PER_VOXEL * plan.batch_voxels


def networks_at_once(plan: Plan, device: torch.device) -> int:
    """How many folds train side by side. Small steps leave most of a card idle."""
    if device.type != "cuda":
        return 1
    fitting = free_bytes(device) // (step_bytes(plan) + _NETWORK_BYTES)
    return max(1, min(fitting, _FILLING_VOXELS // plan.batch_voxels, _MOST_AT_ONCE))
