"""The range of the training scans and their labels, against which new scans are checked."""

from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Field, NonNegativeFloat, PositiveFloat

from ibunet.datasets.compatibility import has_expected_intensities
from ibunet.datasets.consistency import get_majority_channels
from ibunet.datasets.survey import Survey
from ibunet.storage import Frozen
from ibunet.volumes.volume import voxel_ml

_Triple = Annotated[tuple[PositiveFloat, ...], Field(min_length=3, max_length=3)]


class ChannelRange(Frozen):
    """One channel of the training scans.

    Attributes:
        other_modalities: Those of the scans whose modality or unit is not the majority's.
        appearances: The modalities that the voxels alone suggested.
        min_coverage: The smallest fraction of the first channel's field of view that it covered.
    """

    other_modalities: tuple[str, ...]
    appearances: tuple[str, ...]
    min_coverage: NonNegativeFloat


class LabelRange(Frozen):
    """One label of the training masks. `volume_ml` is its range in the cases that have it."""

    volume_ml: tuple[NonNegativeFloat, NonNegativeFloat]
    is_always_present: bool
    touches_edge: bool


class TrainingRange(Frozen):
    """`spacing_mm` and `extent_mm` are the minimum and the maximum of ascending triples."""

    spacing_mm: tuple[_Triple, _Triple]
    extent_mm: tuple[_Triple, _Triple]
    channels: tuple[ChannelRange, ...]
    labels: dict[str, LabelRange]

    @classmethod
    def from_survey(cls, survey: Survey) -> Self:
        """Measure the cases of a checked dataset."""
        cases, channels, labels = survey.cases, [], {}
        for index, expected in enumerate(get_majority_channels(cases, survey.channels)):
            profiles = [summary.profile.channels[index] for summary in cases]
            others = {p.modality for p in profiles if p.tag} - {survey.channels[index].modality}
            others |= {
                profile.modality
                for summary, profile in zip(cases, profiles, strict=True)
                if not has_expected_intensities(profile, expected, summary.profile.extent_mm[1])
            }
            channels.append(
                ChannelRange(
                    other_modalities=tuple(sorted(others)),
                    appearances=tuple(sorted({profile.appearance for profile in profiles})),
                    min_coverage=round(min(profile.source.coverage for profile in profiles), 3),
                )
            )
        for label in survey.labels.labels:
            if present := [summary for summary in cases if summary.voxels_of(label)]:
                volumes = [s.voxels_of(label) * voxel_ml(s.affine) for s in present]
                labels[label.name] = LabelRange(
                    volume_ml=_get_range(volumes),
                    is_always_present=len(present) == len(cases),
                    touches_edge=any(
                        s.moments[v].touches_edge
                        for s in present
                        for v in label.values
                        if v in s.moments
                    ),
                )
        return cls(
            spacing_mm=_get_range([summary.profile.spacing_mm for summary in cases]),
            extent_mm=_get_range([summary.profile.extent_mm for summary in cases]),
            channels=tuple(channels),
            labels=labels,
        )


def _get_range(values: Sequence[Any]) -> Any:
    """Return the minimum and the maximum along the first axis, to three significant digits."""
    round_value = np.vectorize(lambda value: float(f"{value:.3g}"))
    return round_value([np.min(values, axis=0), np.max(values, axis=0)]).tolist()
