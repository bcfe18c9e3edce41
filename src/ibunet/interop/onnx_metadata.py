"""What an ONNX file says of the steps before and after its network. It names no case."""

from typing import Any

from ibunet.datasets.labels import LabelScheme
from ibunet.models.card import ModelCard, Postprocessing
from ibunet.planning.plan import ChannelPlan
from ibunet.storage import Document
from ibunet.transforms.preprocess import WINDOW_SPAN, masked
from ibunet.volumes.geometry import OPPOSITE

_STEPS = (
    "Permute and flip the scan's axes so that they are nearest to the RAS+ unit vectors "
    "`directions`, which `axes` names. Map the axis across thick slices to `slice_axis`, unless "
    "it is within 25 degrees of another direction. If `stored_axes` is given instead, store the "
    "scan in one of the `training_orientations`, and take the file's own axes in that order.",
    "Crop it to the box around the voxels that are not zero in some channel.",
    "Normalise each of the `channels` by its `formula`. With `masked`, take the mean and SD within "
    "those non-zero voxels, with holes filled, and leave the other voxels at 0.",
    "Resize it to round(size * spacing / `spacing_mm`) by cubic splines, with the outer faces of "
    "the voxels in place, and clip to the former range. If the scan's spacing, or else "
    "`spacing_mm`, is over 3 times as coarse along one axis, resize and clip each slice, and take "
    "the nearest slice along that axis.",
    "Pad it evenly with zeros up to `patch_size`, and cut windows that overlap by at least half.",
    "Feed them as `patches`, float32 of shape (batch, channels, *`patch_size`). Average the "
    "`logits` over all combinations of `flip_axes`, and over the windows with Gaussian weights "
    "whose sigma is an eighth of the patch.",
    "Resize the logits linearly to the cropped scan, by the nearest slice across thick slices, and "
    "choose each voxel's value by `decision`. What was cropped away is 0.",
    "Keep only the largest 26-connected component where `postprocessing` says so.",
)


class Description(Document):
    """The JSON under the metadata key `ibunet`. Triples are in the order of the network's axes."""

    steps: tuple[str, ...] = _STEPS
    axes: str | None
    stored_axes: tuple[int, ...] | None
    directions: tuple[tuple[float, ...], ...] | None = None
    slice_axis: int | None = None
    training_orientations: tuple[str, ...] = ()
    channels: tuple[dict[str, Any], ...]
    spacing_mm: tuple[float, ...]
    patch_size: tuple[int, ...]
    flip_axes: tuple[int, ...]
    decision: str
    labels: LabelScheme
    postprocessing: Postprocessing


def describe(card: ModelCard) -> Description:
    """The description of a model."""
    plan, labels = card.settings.plan, card.decoding_labels
    axes = "".join(OPPOSITE[letter] if letter in plan.mirrored else letter for letter in plan.axes)
    frame = plan.reference_frame
    directions = [
        tuple((frame.get_direction(name) * (-1 if name in plan.mirrored else 1) + 0.0).tolist())
        for name in plan.axes
    ]
    return Description(
        axes=None if plan.as_stored else axes,
        stored_axes=tuple(map("RAS".index, plan.axes)) if plan.as_stored else None,
        directions=None if plan.as_stored else tuple(directions),
        slice_axis=plan.axes.index(frame.slice_axis) if frame.slice_axis else None,
        training_orientations=plan.stored_axes,
        channels=tuple(
            {"name": c.name, "modality": c.modality, "formula": _formula(c), "masked": inside}
            for c, inside in zip(plan.channels, masked(plan), strict=True)
        ),
        spacing_mm=plan.spacing_mm,
        patch_size=plan.patch_size,
        flip_axes=card.flip_axes,
        decision=_decision(labels),
        labels=labels,
        postprocessing=card.postprocessing,
    )


def _formula(channel: ChannelPlan) -> str:
    known = channel.foreground
    clipped, span = f"clip(x, {known.low}, {known.high})", max(known.high - known.low, 1e-8)
    return {
        "ct": f"({clipped} - {known.mean}) / {max(known.std, 1e-8)}",
        "suv_window": f"({clipped} - {known.low}) * {WINDOW_SPAN / span}",
        "zscore": "(x - mean(x)) / std(x)",
        "rescale_to_0_1": "(x - min(x)) / (max(x) - min(x))",
        "rgb_to_0_1": "x / 255",
        "nonorm": "x",
    }[channel.normalization]


def _decision(labels: LabelScheme) -> str:
    if labels.combined:
        return (
            "Output i is label i. Give each mask value the sum of the logits of the labels that "
            "have it among their `values`, and 0 to the background; take the value with the most."
        )
    if labels.regions:
        return "Output i is label i. Take `written` of the last label whose logit is above 0, or 0."
    return "Output 0 is the background, and then come the labels. Take `written` of the largest."
