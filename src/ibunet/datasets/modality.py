"""Telling CT, MR and PET apart, by a channel's name or else by its intensities."""

import re
from dataclasses import dataclass
from typing import Literal, Self, cast, get_args

import numpy as np

from ibunet.errors import IbunetError
from ibunet.storage import Frozen
from ibunet.volumes.volume import Array, ChannelSource, Volume

Modality = Literal["CT", "MR", "PET"]
SHIFTED_CT = "shifted CT"
PET_RESOLUTION_MM = 1.9
_NAMES: dict[Modality, str] = {
    "PET": r"pet|pt|suv|suvbw|fdg|psma",
    "CT": r"ct|cta|cbct|ncct|cect|ctres|hu",
    "MR": r"mri?|mra|t[12](w|c|ce|gd|n|f)?|flair|adc|dwi|pd|swi|dce|stir",
}


class Intensities(Frozen):
    """The 0.5th, 50th and 99.5th percentiles of a whole scan's non-zero voxels."""

    low: float
    median: float
    high: float

    @classmethod
    def of(cls, channel: Array) -> Self:
        """Measure a 3D array, on a sample of about a million voxels."""
        low, median, high = np.percentile(_sample_voxels(channel), [0.5, 50, 99.5]).tolist()
        return cls(low=low, median=median, high=high)

    @property
    def span(self) -> float:
        """The distance from `low` to `high`."""
        return self.high - self.low

    @property
    def has_air_or_fat(self) -> bool:
        """Whether the values are typical of CT in Hounsfield units."""
        return self.low <= -80 and self.median < 300

    @property
    def has_hot_spots(self) -> bool:
        """Whether the values are positive, and the highest are far above the median."""
        return self.low > -0.02 * self.high and self.high > 4 * self.median

    @property
    def is_in_suv_range(self) -> bool:
        """Whether the values can be SUVs, which PET in Bq/ml exceeds a thousandfold."""
        return self.median < 30 and self.high < 300

    def __str__(self) -> str:
        return f"{self.low:.4g} to {self.high:.4g}, median {self.median:.4g}"


@dataclass(frozen=True)
class ChannelProfile:
    """What one channel of a scan shows of its modality and its units.

    Attributes:
        tag: The modality that DICOM states; empty for other formats.
        appearance: "CT", "PET" or "MR" by the voxels alone, or `SHIFTED_CT`.
        has_ct_plateau: Whether its negative values are air or fat, and not a tail of noise.
        resolution_mm: The spacing within a slice, or more if the image is smoother than that.
    """

    intensities: Intensities
    tag: str
    source: ChannelSource
    appearance: str
    has_ct_plateau: bool
    resolution_mm: float
    is_integer: bool

    @property
    def modality(self) -> Modality:
        """The modality that DICOM states, or else the one that the voxels suggest."""
        name = self.tag if self.tag in get_args(Modality) else self.appearance.split()[-1]
        return cast(Modality, name)


def profile_channels(scan: Volume) -> tuple[ChannelProfile, ...]:
    """Return the profile of each channel of a scan that `as_scan` has checked."""
    profiles = []
    for channel, tag, source in zip(scan.channels, scan.modalities, scan.sources, strict=True):
        sample = _sample_voxels(channel)
        low, third, median, decile, high = np.percentile(sample, [0.5, 3, 50, 90, 99.5]).tolist()
        intensities = Intensities(low=low, median=median, high=high)
        resolution_mm = _estimate_resolution(channel, scan.spacing_mm)
        is_integer = bool((sample == np.rint(sample)).all())
        appearance, has_plateau = "MR", False
        if _is_pet(intensities, decile, resolution_mm, is_integer):
            appearance = "PET"
        elif intensities.has_air_or_fat:
            soft, dense = np.mean(np.abs(sample) < 200), np.mean(np.abs(sample - 1024) < 200)
            is_tissue = soft > 0.5 and median < 150 and high < 2000
            has_plateau = bool(
                third < 0.8 * low or median < -50 or (is_tissue and low < -500 and soft > 0.7)
            )
            # Padding keeps the minimum negative when all tissue has moved by 1,024.
            if has_plateau and (soft < 0.002 or dense > 0.15):
                appearance = SHIFTED_CT
            elif has_plateau or is_tissue:
                appearance = "CT"
        profiles.append(
            ChannelProfile(
                intensities, tag, source, appearance, has_plateau, resolution_mm, is_integer
            )
        )
    return tuple(profiles)


def _is_pet(values: Intensities, decile: float, resolution_mm: float, is_integer: bool) -> bool:
    """Return whether a channel whose 90th percentile is `decile` is PET, in SUV or in Bq/ml."""
    if not values.has_hot_spots:
        return False
    is_coarse, is_sparse = resolution_mm >= PET_RESOLUTION_MM, decile < 0.6 * values.high
    has_cold_background = values.low < 0.002 * values.high
    if is_integer:  # as most MR is, within 12 bits
        return is_coarse and is_sparse and has_cold_background and values.high > 4095
    if 1 < values.high < 100:
        return (
            (is_coarse and is_sparse)
            or decile < 0.2 * values.high
            or values.low > 0.3 * values.median
        )
    return values.high >= 100 and (
        decile < 0.2 * values.high
        or (is_coarse and has_cold_background and values.high >= (300 if is_sparse else 3000))
    )


def _sample_voxels(channel: Array) -> Array:
    """Return about a million evenly spaced voxels, without the zeros."""
    step = max(1, round((channel.size / 1e6) ** (1 / 3)))
    sample = channel[::step, ::step, ::step]
    if sample.flags.f_contiguous:
        sample = sample.T
    return sample[sample != 0] if sample.any() else sample


def _estimate_resolution(channel: Array, spacing_mm: Array) -> float:
    """Return the finest spacing, scaled up by how far the channel was upsampled."""
    axis = int(spacing_mm.argmin())
    lines = np.moveaxis(channel, axis, -1)
    lines = lines[:: max(1, len(lines) // 16), :: max(1, lines.shape[1] // 16)]
    first = np.diff(np.sqrt(np.abs(lines)))
    # An image at its own resolution has second differences at least as large as its first.
    first_sum, second_sum = np.abs(first).sum(), np.abs(np.diff(first)).sum()
    return float(spacing_mm[axis] * max(1, first_sum / second_sum if second_sum else 1))


@dataclass(frozen=True)
class Channel:
    """One input channel of a dataset; `source` says where its modality comes from."""

    name: str
    modality: Modality
    source: str
    intensities: Intensities


def named_modality(name: str) -> Modality | None:
    """The modality that a channel's name gives, if it gives exactly one."""
    words = re.split(r"[^a-z0-9]+", name.lower())
    found = [kind for kind, known in _NAMES.items() if any(re.fullmatch(known, w) for w in words)]
    return found[0] if len(found) == 1 else None


def told_modalities(words: str, channels: int) -> list[Modality]:
    """What a user gives for each channel, joined by commas."""
    told = [word.strip().upper().replace("MRI", "MR") for word in words.split(",")]
    if len(told) != channels or set(told) - set(get_args(Modality)):
        raise IbunetError(
            f"The modality {words!r} does not fit the {channels} channel(s).",
            "Give CT, MR or PET for each channel, joined by commas.",
        )
    return cast(list[Modality], told)
