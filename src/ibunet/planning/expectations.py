"""What a plan expects of a scan, for the checks of `datasets.compatibility`."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ibunet.datasets.cases import redact_error
from ibunet.datasets.channel_names import find_name_mismatch
from ibunet.datasets.compatibility import (
    ExpectedChannel,
    Range,
    ScanProfile,
    find_channel_mismatches,
    find_geometry_mismatches,
    make_mismatch_error,
    require_channel_count,
)
from ibunet.datasets.modality import PET_RESOLUTION_MM, named_modality
from ibunet.datasets.summary import CaseSummary
from ibunet.datasets.survey import Survey
from ibunet.errors import naming, raise_faults
from ibunet.planning.plan import ChannelPlan, Plan

_MEDIAN_MARGIN = 1.5  # stands in for the range of a plan that records only the median


def find_mismatches(profile: ScanProfile, plan: Plan) -> list[str]:
    """Describe each way in which a scan does not suit a plan. Another channel count raises."""
    channels = [_get_expected_channel(plan, index) for index in range(len(plan.channels))]
    mismatches = find_channel_mismatches(profile, channels)
    return mismatches + find_geometry_mismatches(profile, *get_geometry_ranges(plan))


def get_geometry_ranges(plan: Plan) -> tuple[Range, Range]:
    """Return the ranges of the training scans' spacing and field of view."""
    if plan.training_range:
        return plan.training_range.spacing_mm, plan.training_range.extent_mm
    spacing, extent = (
        (tuple(np.sort(median) / _MEDIAN_MARGIN), tuple(np.sort(median) * _MEDIAN_MARGIN))
        for median in (plan.spacing_mm, np.multiply(plan.spacing_mm, plan.median_shape))
    )
    return spacing, extent


def require_suitable_cases(
    cases: Sequence[CaseSummary], plan: Plan, *, allow_mismatch: bool
) -> None:
    """Raise an error for each case that does not suit the plan."""
    errors = []
    for summary in cases:
        case = summary.case
        with naming(case=case.name, file=case.images[0]):
            mismatches = find_mismatches(summary.profile, plan)
        if mismatches and not allow_mismatch:
            errors.append(make_mismatch_error(mismatches))
            errors[-1].case, errors[-1].file = case.name, case.images[0]
            redact_error(errors[-1], [case])
    raise_faults(errors)


def require_suitable_dataset(
    survey: Survey, plan: Plan, source: Path | None, *, allow_mismatch: bool
) -> None:
    """Raise if a consistent dataset does not suit the plan that `source` holds.

    The majority decides, as single cases may lie outside the range of any other dataset.
    """
    names, expected_names = ([c.name for c in each.channels] for each in (survey, plan))
    with naming(file=source):
        require_channel_count(len(names), expected_names)
        mismatches = list(filter(None, [find_name_mismatch(names, expected_names)]))
        mismatches += [
            f"Channel {own.name} is {own.modality}, but {planned.modality} is expected."
            for own, planned in zip(survey.channels, plan.channels, strict=True)
            if own.source == "--modality"
            and own.modality != planned.modality
            and _is_modality_known(planned)
        ]
        by_case = {s.case.name: find_mismatches(s.profile, plan) for s in survey.cases}
        unsuitable = [name for name, found in by_case.items() if found]
        if 2 * len(unsuitable) >= len(by_case):
            mismatches.append(
                f"{len(unsuitable)} of {len(by_case)} cases differ, such as {unsuitable[0]}:"
            )
            mismatches += by_case[unsuitable[0]]
        if mismatches and not allow_mismatch:
            raise make_mismatch_error(mismatches)


def _is_modality_known(channel: ChannelPlan) -> bool:
    """Return False for an imported channel whose name and normalisation give no modality."""
    return bool(channel.intensities or channel.modality == "CT" or named_modality(channel.name))


def _get_expected_channel(plan: Plan, index: int) -> ExpectedChannel:
    channel, ranges = (
        plan.channels[index],
        plan.training_range.channels if plan.training_range else (),
    )
    expected = ExpectedChannel(
        name=channel.name,
        modalities=(channel.modality,) * _is_modality_known(channel),
        appearances=_infer_appearances(channel, min(plan.spacing_mm)),
        intensities=channel.intensities,
        foreground=(channel.foreground.low, channel.foreground.high),
        has_fixed_scale=channel.normalization in ("ct", "nonorm", "rgb_to_0_1"),
    )
    if index >= len(ranges):
        return expected
    return replace(
        expected,
        modalities=(channel.modality, *ranges[index].other_modalities),
        appearances=frozenset(ranges[index].appearances),
        min_coverage=ranges[index].min_coverage,
    )


def _infer_appearances(channel: ChannelPlan, spacing_mm: float) -> frozenset[str]:
    """Return how the training scans may have looked, for a plan without a training range."""
    if (typical := channel.intensities) is None:
        return frozenset()
    if typical.has_air_or_fat:
        return frozenset(["CT"])
    is_coarse = spacing_mm >= PET_RESOLUTION_MM
    may_be_pet = typical.has_hot_spots and (
        typical.high < 100 or (is_coarse and typical.high > 300)
    )
    is_pet = typical.has_hot_spots and channel.modality == "PET"
    return frozenset(["PET"] * may_be_pet + ["MR"] * (not is_pet))
