"""Whether a scan suits a model, a plan, or the other scans of its dataset."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Self, get_args

import numpy as np

from ibunet.datasets.channel_names import is_other_sequence
from ibunet.datasets.modality import (
    PET_RESOLUTION_MM,
    ChannelProfile,
    Intensities,
    Modality,
    profile_channels,
)
from ibunet.errors import IbunetError, dims, listed
from ibunet.volumes.volume import Array, Volume, bounding_box, box_shape

OVERRIDE_HINT = "If this is deliberate, add --allow-mismatch."
Range = tuple[tuple[float, ...], tuple[float, ...]]  # the minimum and maximum of ascending triples

_MAX_GEOMETRY_RATIO = 4
_MAX_SCALE_RATIO = 5
_MAX_PET_RATIO = 30
_MIN_OVERLAP = 0.3


@dataclass(frozen=True)
class ScanProfile:
    """The properties of a scan that are compared. Triples are in ascending order.

    Attributes:
        extent_mm: The size of the box around the non-zero voxels.
    """

    channels: tuple[ChannelProfile, ...]
    spacing_mm: tuple[float, ...]
    extent_mm: tuple[float, ...]

    @classmethod
    def from_scan(cls, scan: Volume, spacing_mm: Array | None = None) -> Self:
        """Measure a scan, optionally under another spacing than its affine's."""
        spacing_mm = scan.spacing_mm if spacing_mm is None else spacing_mm
        occupied = scan.channels[0] if len(scan.channels) == 1 else np.any(scan.channels, axis=0)
        extent_mm = spacing_mm * box_shape(bounding_box(occupied))
        return cls(
            profile_channels(scan), *(tuple(sorted(v.tolist())) for v in (spacing_mm, extent_mm))
        )


@dataclass(frozen=True)
class ExpectedChannel:
    """What the training scans had in one channel.

    Attributes:
        modalities: The channel's modality, then any others that were trained on. Empty if unknown.
        appearances: Every `ChannelProfile.appearance` among the training scans.
        intensities: Of a typical training scan, or None if they are unknown.
        foreground: The range of the labelled voxels, which stands in for unknown `intensities`.
        has_fixed_scale: Whether normalisation depends on the units.
    """

    name: str
    modalities: tuple[str, ...]
    appearances: frozenset[str]
    intensities: Intensities | None
    foreground: tuple[float, float] = (-math.inf, math.inf)
    has_fixed_scale: bool = False
    min_coverage: float = 0.2


def require_channel_count(count: int, expected_names: Sequence[str]) -> None:
    """Raise unless there is one channel per expected name. No option overrides this."""
    if count != len(expected_names):
        raise IbunetError(
            f"It has {count} channel(s), but needs {len(expected_names)}: "
            f"{listed(expected_names)}.",
            "Give them as CASE_0000, CASE_0001, … or as one 4D file. If files that are "
            "numbered so are separate scans, name them in full with --cases.",
        )


def make_mismatch_error(mismatches: Sequence[str]) -> IbunetError:
    """Return the error that `allow_mismatch` suppresses."""
    return IbunetError(" ".join(mismatches), OVERRIDE_HINT)


def find_channel_mismatches(profile: ScanProfile, expected: Sequence[ExpectedChannel]) -> list[str]:
    """Describe each channel that has another modality, unit, sequence or position."""
    require_channel_count(len(profile.channels), [channel.name for channel in expected])
    mismatches = [
        f"Channel {channel.name} {difference}."
        for found, channel in zip(profile.channels, expected, strict=True)
        if (difference := _compare_channel(found, channel, profile.extent_mm[1]))
    ]
    return mismatches or list(_find_swapped_channels(profile.channels, expected))


def find_geometry_mismatches(
    profile: ScanProfile,
    spacing_mm: Range,
    extent_mm: Range,
    max_ratio: float = _MAX_GEOMETRY_RATIO,
) -> list[str]:
    """Describe a spacing or a field of view that is over `max_ratio` times outside its range.

    Triples are compared by their middle values, so that the acquisition plane, the slice thickness
    and the length of the scan vary freely. A finer grid loses nothing, and may be twice as far.
    """
    mismatches = []
    is_coarse = profile.spacing_mm[2] > 1.5 * max_ratio * spacing_mm[1][2]
    for name, values, (low, high), margin, is_outside in (
        ("spacing", profile.spacing_mm, spacing_mm, 2, is_coarse),
        ("field of view", profile.extent_mm, extent_mm, 1, False),
    ):
        if is_outside or not low[1] / (margin * max_ratio) <= values[1] <= high[1] * max_ratio:
            trained = " to ".join(dict.fromkeys(dims(map(float, end)) for end in (low, high)))
            mismatches.append(
                f"The {name} is {dims(values)} mm, but it was {trained} mm in training."
            )
    return mismatches


def _compare_channel(found: ChannelProfile, expected: ExpectedChannel, extent_mm: float) -> str:
    source, modality = found.source, "".join(expected.modalities[:1])
    if source.overlap < _MIN_OVERLAP or source.coverage < expected.min_coverage / 4:
        return f"covers only {source.coverage:.0%} of the first channel's field of view"
    if modality and found.tag in get_args(Modality) and found.tag not in expected.modalities:
        return f"is {found.tag}, but {modality} is expected"
    if found.tag == "MR" and is_other_sequence(source.description, expected.name):
        return f"is the series {source.description!r}, which is another sequence"
    if has_expected_intensities(found, expected, extent_mm):
        return ""
    typical = f" ({expected.intensities})" if expected.intensities else ""
    return (
        f"has intensities from {found.intensities}, which is another modality or unit than the "
        f"expected {modality}{typical}"
    )


def has_expected_intensities(
    found: ChannelProfile, expected: ExpectedChannel, extent_mm: float
) -> bool:
    """Return whether a channel's values have the expected modality and unit.

    `extent_mm` is the middle side of its field of view.
    """
    if len(expected.modalities) > 1:
        return found.appearance in expected.appearances or bool(found.tag)
    if expected.modalities == ("CT",):
        return _is_compatible_ct(found, expected, extent_mm)
    if expected.modalities == ("PET",):
        return _is_compatible_pet(found, expected)
    if expected.has_fixed_scale and expected.intensities:
        return _has_same_scale(found.intensities, expected.intensities)
    # The units of MR are arbitrary, and its noise may be negative.
    is_mr = found.tag == "MR" or (found.appearance != "PET" and not found.has_ct_plateau)
    return is_mr or not expected.modalities or found.appearance in expected.appearances


def _is_compatible_ct(found: ChannelProfile, expected: ExpectedChannel, extent_mm: float) -> bool:
    values, typical = found.intensities, expected.intensities
    # A crop of soft tissue has no negative values to show that it is CT.
    is_crop = _is_soft_tissue(values) and (extent_mm < 150 or found.tag == "CT")
    if typical is None:
        low, high = expected.foreground
        if values.high < low or values.low > high:
            return found.appearance == "CT" and low < 500
        may_be_rescaled = low >= 0 and (low + high > 1000 or high / 5 < values.high < 2 * high)
        return found.appearance == "CT" or is_crop or may_be_rescaled
    if found.appearance == "CT":
        if typical.low < -500 and not (found.has_ct_plateau or found.tag):
            return False
        return "CT" in expected.appearances or _is_soft_tissue(typical)
    if typical.has_air_or_fat:
        is_seen = found.appearance in expected.appearances or (
            values.has_air_or_fat and typical.low > -500 and found.appearance == "MR"
        )
        is_seen = is_seen and _has_same_scale(values, typical)
        return is_seen or (is_crop and (typical.low > -500 or found.tag == "CT"))
    return _has_same_scale(values, typical)


def _is_compatible_pet(found: ChannelProfile, expected: ExpectedChannel) -> bool:
    values, typical = found.intensities, expected.intensities
    high, max_ratio = (typical.high, _MAX_PET_RATIO) if typical else (expected.foreground[1], 100)
    if not high / max_ratio <= values.high <= high * max_ratio:
        return False
    if found.tag == "PET" or found.appearance in {"PET", *expected.appearances}:
        return True
    # PET without hot spots is still positive, and coarse or at the usual background level.
    is_usual_level = typical is None or typical.median / 3 < values.median < typical.median * 3
    is_coarse = found.resolution_mm >= PET_RESOLUTION_MM
    return values.low > -0.02 * values.high and (
        (is_coarse and not found.is_integer)
        or (is_usual_level and (is_coarse or not found.is_integer))
    )


def _is_soft_tissue(values: Intensities) -> bool:
    return -100 < values.median < 150 and 20 < values.span < 600


def _has_same_scale(values: Intensities, typical: Intensities) -> bool:
    span = max(typical.span, 1e-3 * abs(typical.median))
    is_same_span = typical.span / _MAX_SCALE_RATIO <= values.span <= span * _MAX_SCALE_RATIO
    return is_same_span and abs(values.median - typical.median) <= span


def _find_swapped_channels(
    found: Sequence[ChannelProfile], expected: Sequence[ExpectedChannel]
) -> Iterator[str]:
    """Yield pairs of channels that each have the other's typical intensities, and not their own."""

    def get_ratio(index: int, expected_index: int) -> float:
        values, typical = found[index].intensities, expected[expected_index].intensities
        if typical is None or min(values.median, typical.median) <= 0:
            return math.nan
        ratios = values.median / typical.median, values.high / typical.high
        return max(*ratios, *(1 / ratio for ratio in ratios))

    for i, j in combinations(range(len(found)), 2):
        is_crossed = get_ratio(i, j) < 1.3 and get_ratio(j, i) < 1.3
        if is_crossed and get_ratio(i, i) > 2 and get_ratio(j, j) > 2:
            yield f"Channels {expected[i].name} and {expected[j].name} look exchanged."
