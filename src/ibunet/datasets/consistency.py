"""Cases that contradict the rest of their dataset, and would train a wrong model."""

import statistics
from collections.abc import Iterator, Sequence

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from ibunet.datasets.compatibility import OVERRIDE_HINT, ExpectedChannel, find_channel_mismatches
from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.modality import Channel
from ibunet.datasets.sides import find_swapped_sides
from ibunet.datasets.summary import CaseSummary
from ibunet.errors import IbunetError, dims, listed

_MAX_SPACING_RATIO = 30
_MAX_UNIT_RATIO = 5  # of the spacing and the field of view together


def find_inconsistencies(
    cases: Sequence[CaseSummary],
    channels: Sequence[Channel],
    labels: LabelScheme,
    *,
    is_named: bool,
) -> Iterator[IbunetError]:
    """Yield an error for each inconsistency. `is_named` says whether label values have names."""
    expected = get_majority_channels(cases, channels)
    for summary in cases:
        if mismatches := find_channel_mismatches(summary.profile, expected):
            case, hint = summary.case, f"Give all cases one modality and unit. {OVERRIDE_HINT}"
            yield IbunetError(" ".join(mismatches), hint, case=case.name, file=case.images[0])
    yield from _find_other_units(cases)
    for index, description in find_swapped_sides(labels, [summary.moments for summary in cases]):
        hint = f"Correct the mask, or the orientation in both headers. {OVERRIDE_HINT}"
        case = cases[index].case
        yield IbunetError(f"{description}.", hint, case=case.name, file=case.mask)
    if not is_named:
        yield from _find_other_encodings(cases, labels)


def get_majority_channels(
    cases: Sequence[CaseSummary], channels: Sequence[Channel]
) -> list[ExpectedChannel]:
    """Return what most cases have in each channel."""
    expected = []
    for index, channel in enumerate(channels):
        profiles = [summary.profile.channels[index] for summary in cases]
        modality = channel.modality
        if channel.source == "--modality" and (tag := statistics.mode(p.tag for p in profiles)):
            modality = statistics.mode(p.modality for p in profiles if p.tag == tag)
        appearance = statistics.mode(profile.appearance for profile in profiles)
        # The median of two populations may be like neither.
        similar = [profile for profile in profiles if profile.appearance == appearance]
        typical = sorted(similar, key=lambda profile: profile.intensities.high)[len(similar) // 2]
        expected.append(
            ExpectedChannel(
                channel.name,
                (modality,),
                frozenset([appearance]),
                typical.intensities,
                min_coverage=0,
            )
        )
    return expected


def _find_other_units(cases: Sequence[CaseSummary]) -> Iterator[IbunetError]:
    """Yield cases whose unit of length is not the others'."""
    sizes = np.log([(s.profile.spacing_mm, s.profile.extent_mm) for s in cases]).mean(axis=2)
    usual = np.sort(sizes, axis=0)[len(sizes) // 2]
    for summary, offsets in zip(cases, sizes - usual, strict=True):
        is_scaled = offsets.prod() > 0 and np.abs(offsets).min() > np.log(_MAX_UNIT_RATIO)
        if is_scaled or abs(offsets[0]) > np.log(_MAX_SPACING_RATIO):
            yield IbunetError(
                f"Its spacing is {dims(summary.spacing_mm)} mm, but about {np.exp(usual[0]):.3g} "
                "mm is usual in this dataset.",
                f"Correct the spacing or its unit in the header. {OVERRIDE_HINT}",
                case=summary.case.name,
                file=summary.case.images[0],
            )


def _find_other_encodings(
    cases: Sequence[CaseSummary], labels: LabelScheme
) -> Iterator[IbunetError]:
    """Yield an error if groups of masks share no value, unless the values count up from 1."""
    groups = DisjointSet(labels.values)
    for summary in cases:
        for value in summary.counts:
            groups.merge(value, min(summary.counts))
    if groups.n_subsets > 1 and labels.values[-1] != len(labels.values):
        names = {
            value: summary.case.name for summary in reversed(cases) for value in summary.counts
        }
        examples = [
            f"{listed(sorted(group))} as in {names[min(group)]}" for group in groups.subsets()
        ]
        yield IbunetError(
            f"The masks use values that never occur together: {listed(examples)}.",
            "If they are one structure, give it one value in all masks. If they are different "
            "structures, name them in a dataset.json, or add --allow-mismatch.",
        )
