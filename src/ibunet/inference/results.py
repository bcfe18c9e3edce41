"""A prediction with its volumes, its confidence and its flags."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ibunet.volumes.contents import label_counts
from ibunet.volumes.volume import Volume, voxel_ml


@dataclass(frozen=True)
class Prediction:
    """A mask, and what was asked for with it.

    Attributes:
        scan_digest: Of the scan's voxels.
        volumes_ml: Of each label.
        label_confidence: From 0 to 1 for each label; 0 for one that was not found.
        scan_flags: How the scan differs from the training scans.
        label_flags: How each label differs from the training masks.
    """

    mask: Volume
    probabilities: Volume | None
    scan_digest: str
    volumes_ml: Mapping[str, float] = field(default_factory=dict)
    label_confidence: Mapping[str, float] = field(default_factory=dict)
    scan_flags: Sequence[str] = ()
    label_flags: Mapping[str, Sequence[str]] = field(default_factory=dict)

    @property
    def confidence(self) -> float:
        """The labels' mean. It ranks one model's cases for review, and is not a Dice score."""
        return sum(self.label_confidence.values()) / len(self.label_confidence)

    @property
    def flags(self) -> list[str]:
        """Every reason to review the mask first."""
        by_label = (f"{name}: {flag}" for name, own in self.label_flags.items() for flag in own)
        return [*self.scan_flags, *by_label]


def measure_volumes(mask: Volume) -> dict[str, float]:
    """Return the volume of each of a mask's segments in millilitres."""
    counts, size_ml = label_counts(mask.voxels), voxel_ml(mask.affine)
    return {s.name: size_ml * sum(counts.get(v, 0) for v in s.values) for s in mask.segments}
