"""TorchIO's artefacts on a test scan. The scan's own voxels seed them, so all models see one."""

import threading
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from ibunet.datasets.summary import CaseSummary
from ibunet.transforms.draws import derive_seed
from ibunet.volumes.contents import as_scan
from ibunet.volumes.geometry import Orientation
from ibunet.volumes.volume import Volume

_MOVEMENTS = 5  # as published
_GLOBAL_GENERATOR = threading.Lock()


def corrupt(scan: Volume, summary: CaseSummary, kind: str, strength: float) -> Volume:
    """A copy with one of `CORRUPTIONS`. Strengths differ in nothing but their strength.

    It acts on anatomical axes, so the order in which a file stores them does not matter.
    """
    import torchio  # it loads SimpleITK

    turn = Orientation.of(scan.affine, "RAS")
    voxels = torch.from_numpy(np.array(turn.view(scan.channels), order="C"))
    unit = voxels.std((1, 2, 3), keepdim=True) if kind == "noise" else 1
    affine = np.diag([*turn.spacing_mm(scan), 1])
    # TorchIO's motion rotates about the world's origin, whatever centre it computes.
    affine[:3, 3] = -np.diag(affine)[:3] * (np.array(voxels.shape[1:]) - 1) / 2
    image = torchio.ScalarImage(tensor=voxels / unit, affine=affine)
    with _GLOBAL_GENERATOR, torch.random.fork_rng(devices=[]):
        seed = derive_seed(int(summary.scan_digest, 16), *kind.encode())
        torch.default_generator.manual_seed(seed)
        changed = _transform(torchio, kind, strength)(image).data * unit
    stored = np.empty_like(scan.channels)
    turn.view(stored)[...] = changed.numpy()
    return as_scan(replace(scan, voxels=stored))


def _transform(torchio: Any, kind: str, strength: float) -> Any:
    exactly = strength, strength  # of one number TorchIO would draw anything up to it
    match kind:
        case "blur":
            return torchio.RandomBlur(std=exactly)
        case "noise" | "raw_noise":
            return torchio.RandomNoise(std=exactly)
        case "motion":
            return torchio.RandomMotion(strength, strength, _MOVEMENTS)
        case "ghosting":
            return torchio.RandomGhosting(intensity=exactly)
        case "spikes":
            return torchio.RandomSpike(intensity=exactly)
        case _:
            return torchio.RandomBiasField(strength)
