"""From the summaries of the training cases, their fingerprint, to a plan."""

import math
from collections.abc import Sequence
from typing import Any, cast, get_args

import numpy as np

from ibunet.datasets.cases import CaseList
from ibunet.datasets.modality import Channel
from ibunet.datasets.survey import Survey, check
from ibunet.datasets.training_range import ChannelRange, TrainingRange
from ibunet.errors import dims, listed
from ibunet.planning import topology
from ibunet.planning.plan import (
    THICK_SLICE_RATIO,
    ChannelPlan,
    Foreground,
    Normalization,
    Plan,
    resampled_shape,
)
from ibunet.progress import OnProgress, quiet
from ibunet.storage import PathLike
from ibunet.volumes.geometry import STANDARD_AXES
from ibunet.volumes.selection import Structures
from ibunet.volumes.volume import Array


def plan(
    dataset: PathLike,
    *,
    cases: CaseList = None,
    structures: Structures = None,
    series: str | None = None,
    modality: str | None = None,
    suv_window: float | None = None,
    orientation: str | None = None,
    allow_mismatch: bool = False,
    progress: OnProgress = quiet,
) -> Plan:
    """The plan that `train` would use. The arguments are those of `train`."""
    survey = check(
        dataset,
        cases=cases,
        structures=structures,
        series=series,
        modality=modality,
        orientation=orientation,
        allow_mismatch=allow_mismatch,
        progress=progress,
    )
    survey.require_sound()
    return make_plan(survey).with_suv_window(suv_window)


def make_plan(survey: Survey) -> Plan:
    """Apply nnU-Net's rules to a sound dataset."""
    cases, labels = survey.cases, survey.labels
    orientations = [survey.frame.orient(case.axis_vectors) for case in cases]
    spacings = [o.permute(case.spacing_mm) for o, case in zip(orientations, cases, strict=True)]
    cropped = [o.permute(case.cropped_shape) for o, case in zip(orientations, cases, strict=True)]
    target, spacing_reason = target_spacing(spacings, cropped)
    coarsest = int(np.argmax(target))
    order = [coarsest, *(axis for axis in range(3) if axis != coarsest)]
    shapes = [resampled_shape(*grid, target) for grid in zip(cropped, spacings, strict=True)]
    spacing = [target[axis] for axis in order]
    median = np.median(shapes, axis=0)[order].tolist()

    entries = 1 + len(labels.labels) + (labels.ignore is not None)
    stages = topology.fit(spacing, median, entries)
    batch_dice = topology.wants_batch_dice(spacing, median, entries)
    kept = np.median([math.prod(case.cropped_shape) / math.prod(case.shape) for case in cases])
    foreground = np.concatenate([case.foreground for case in cases], axis=1)
    training_range = TrainingRange.from_survey(survey)
    channels = tuple(map(_channel_plan, survey.channels, foreground, training_range.channels))
    median_shape = tuple(math.ceil(size) for size in median)
    whole = all(np.greater_equal(stages.patch_size, median))
    reasons = {
        "axes": "The coarsest axis comes first.",
        "spacing_mm": spacing_reason,
        "patch_size": f"The median scan is {dims(median_shape)}; "
        + ("the patch covers it." if whole else "this much of it fits a card of 8 GB."),
        "batch_size": f"What fits 8 GB, within 5% of the {len(cases)} scans, and at least 2.",
        "strides": "The finest axes are halved until they are shorter than 8 voxels.",
        "kernels": "An axis has kernel 1 while it is at least twice as coarse as the finest.",
        "widths": "Doubled from 32 at each stage, up to 320.",
        "channels": " ".join(
            f"Channel {channel.name} is {channel.modality}, by {channel.source}."
            for channel in survey.channels
        ),
        "mask_normalization": f"Cropping zeros keeps {kept:.0%} of a scan; on below 75%.",
        "batch_dice": "A patch is a small part of a scan and often misses a label."
        if batch_dice
        else "A patch is a large part of a scan.",
        "one_sided": f"Left-right flips would falsify {listed(survey.one_sided)}."
        if survey.one_sided
        else "No label keeps to one side, so left-right flips are safe.",
    }
    return Plan(
        axes=cast(Any, "".join(STANDARD_AXES[axis] for axis in order)),
        spacing_mm=tuple(spacing),
        patch_size=stages.patch_size,
        batch_size=topology.batch_size(stages, median, entries, len(cases)),
        strides=stages.strides,
        kernels=stages.kernels,
        widths=stages.widths,
        channels=channels,
        mask_normalization=bool(kept < 0.75),
        batch_dice=batch_dice,
        one_sided=survey.one_sided,
        median_shape=median_shape,
        frame=survey.frame,
        training_range=training_range,
        reasons=reasons,
    )


def target_spacing(
    spacings_mm: Sequence[Sequence[float]], shapes: Sequence[Sequence[int]]
) -> tuple[list[float], str]:
    """The spacing to work at, and why."""
    spacings = np.array(spacings_mm)
    target, size = np.median(spacings, axis=0), np.median(shapes, axis=0)
    axis = int(target.argmax())
    in_plane = np.delete(target, axis).max()
    thick = target[axis] > THICK_SLICE_RATIO * in_plane
    if not (thick and THICK_SLICE_RATIO * size[axis] < np.delete(size, axis).min()):
        return target.tolist(), "The median spacing of the scans."
    thin = np.percentile(spacings[:, axis], 10)
    target[axis] = thin if thin >= in_plane else in_plane + 1e-5
    return target.tolist(), "The median in the plane; the 10th percentile across the thick slices."


def _channel_plan(channel: Channel, foreground: Array, seen: ChannelRange) -> ChannelPlan:
    # A CT window would clip the other modalities of a mixed training set.
    normalization = "ct" if channel.modality == "CT" and not seen.other_modalities else "zscore"
    if channel.name.lower() in get_args(Normalization) and channel.name.lower() not in (
        "ct",
        "suv_window",
    ):
        normalization = channel.name.lower()
    values = foreground.astype(np.float64)
    statistics = (*np.percentile(values, [0.5, 99.5]), values.mean(), values.std())
    low, high, mean, std = (float(f"{value:.6g}") for value in statistics)
    return ChannelPlan(
        name=channel.name,
        modality=channel.modality,
        normalization=cast(Normalization, normalization),
        foreground=Foreground(low=low, high=high, mean=mean, std=std),
        intensities=channel.intensities,
    )
