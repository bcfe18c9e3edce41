"""Training cases on the network's grid."""

from typing import NamedTuple

import numpy as np
import torch

from ibunet.datasets.cases import Case
from ibunet.datasets.labels import LabelScheme
from ibunet.planning.plan import Plan
from ibunet.transforms.preprocess import preprocess
from ibunet.volumes.volume import Array, Volume, membership

_ANCHORS_PER_LABEL = 10_000
_ANCHORS_PER_CASE = 60_000


class Prepared(NamedTuple):
    """A case as the sampler reads it."""

    image: Array  # (C, D, H, W) float32
    codes: Array  # (D, H, W) int16
    anchors: Array  # (n, 4) int16, sorted: a group, then a voxel on which a patch may be centred


def prepare(case: Case, plan: Plan, labels: LabelScheme, device: torch.device) -> Prepared:
    """Read and preprocess a case."""
    return prepare_volume(*case.read(), plan, labels, device)


def prepare_volume(
    scan: Volume, mask: Array, plan: Plan, labels: LabelScheme, device: torch.device
) -> Prepared:
    """Preprocess a scan and its mask, which is in the scan's storage order.

    Anchors are grouped by label. With an ignore label, one more group has all annotated voxels.
    """
    _, image, codes = preprocess(scan, plan, device, labels.encode(mask))
    assert codes is not None
    flat, rng = codes.ravel(), np.random.default_rng(0)
    labelled = np.flatnonzero((flat > 0) & (flat < labels.ignore_code))
    found = flat[labelled]
    groups = [labelled[membership(found, members)] for members in labels.codes()]
    if labels.ignore:
        groups.append(np.flatnonzero(flat < labels.ignore_code))
    most = min(_ANCHORS_PER_LABEL, _ANCHORS_PER_CASE // len(groups))
    kept = [rng.choice(group, min(len(group), most), replace=False) for group in groups]
    which = np.repeat(np.arange(len(kept)), [len(group) for group in kept])
    anchors = np.column_stack([which, *np.unravel_index(np.concatenate(kept), codes.shape)])
    return Prepared(image.contiguous().cpu().numpy(), codes, anchors.astype(np.int16))
