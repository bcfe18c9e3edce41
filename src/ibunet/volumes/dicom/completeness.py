"""Evidence in a series' tags that its evenly spaced slices are not one complete volume."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ibunet.errors import IbunetError
from ibunet.volumes.dicom.headers import Frame, tag_name

_MISSING_SLICES_HINT = (
    "Export the series again with all its slices. If it was cropped or thinned deliberately, "
    "convert it with --allow-missing-slices."
)
_ACQUISITION_KEYWORDS = (
    *("EchoNumbers", "EchoTime", "EffectiveEchoTime", "DiffusionBValue", "ConvolutionKernel"),
    *("TemporalPositionIdentifier", "AcquisitionNumber"),
)
_SPACING_TOLERANCE = 0.05


def require_all_slices(frames: Sequence[Frame], gap_mm: float) -> None:
    """Raise if tags state more slices than `frames`, which are sorted and `gap_mm` apart."""
    first = frames[0]
    is_original = "DERIVED" not in first.get("ImageType", ())
    count_keywords = ["NumberOfSlices"] if first.get("Modality") == "PT" else []
    # A series that was split by echo or by time point keeps the count of the whole acquisition.
    is_split = any(_get_number(first, k) > 1 for k in ("EchoNumbers", "NumberOfTemporalPositions"))
    if is_original and not is_split:
        count_keywords.append("ImagesInAcquisition")
    for keyword in count_keywords:
        if (stated_count := _get_number(first, keyword)) > len(frames):
            raise IbunetError(
                f"It has {len(frames)} slices, but {tag_name(keyword)} is {stated_count:g}.",
                _MISSING_SLICES_HINT,
            )

    numbers = np.array([_get_number(frame, "InstanceNumber") for frame in frames[:16]])
    number_steps = set(np.abs(np.diff(numbers)).tolist())
    for keyword in ("SpacingBetweenSlices", "SliceThickness"):
        stated_mm = abs(_get_number(first, keyword))
        stride = round(gap_mm / stated_mm) if stated_mm else 0
        if stride < 2 or abs(gap_mm / stated_mm - stride) > _SPACING_TOLERANCE:
            continue
        # Thin slices may be acquired with gaps, so the thickness alone is no evidence.
        if number_steps == {stride} or (keyword == "SpacingBetweenSlices" and is_original):
            raise IbunetError(
                f"The slices are {gap_mm:.4g} mm apart, but {tag_name(keyword)} is "
                f"{stated_mm:.4g} mm: only 1 of every {stride} slices is present.",
                _MISSING_SLICES_HINT,
            )


def require_one_acquisition(frames: Sequence[Frame], gap_mm: float) -> None:
    """Raise if slices of different acquisitions alternate among the sorted `frames`."""
    first, keywords = frames[0], list(_ACQUISITION_KEYWORDS)
    modality, stated_mm = first.get("Modality"), abs(_get_number(first, "SpacingBetweenSlices"))
    if modality == "MR" and abs(stated_mm / gap_mm - 1) < _SPACING_TOLERANCE:
        keywords.remove("AcquisitionNumber")  # one planned stack, excited in several packages
    if modality == "CT":
        keywords.append("AcquisitionTime")
    for keyword in keywords:
        if len({str(frame.get_raw(keyword)) for frame in frames[1:]}) == 1:  # parsing is slow
            continue
        indices = defaultdict(list)
        for index, frame in enumerate(frames):
            indices[str(frame.get(keyword))].append(index)
        # Consecutive blocks are table positions of one volume.
        spans = sorted((group[0], group[-1]) for group in indices.values() if len(group) > 1)
        if any(later[0] < earlier[1] for earlier, later in pairwise(spans)):
            raise IbunetError(
                f"The series interleaves the slices of {len(indices)} acquisitions, which differ "
                f"in {tag_name(keyword)}.",
                "Export each acquisition as a series of its own.",
            )


def _get_number(frame: Frame, keyword: str) -> float:
    """Return the first value of an optional numeric tag, or 0 if it is absent or malformed."""
    try:
        return float(np.nan_to_num(np.ravel(frame.get(keyword, 0)).astype(float)[0], posinf=0))
    except (TypeError, ValueError, OverflowError):
        return 0.0
