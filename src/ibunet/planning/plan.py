"""The plan: how scans are prepared and how the network is shaped. Users may edit its JSON."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal, Self, cast

import numpy as np
from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from ibunet.datasets.modality import Intensities, Modality
from ibunet.datasets.training_range import TrainingRange
from ibunet.errors import IbunetError, dims
from ibunet.planning.topology import scales
from ibunet.storage import Document, Frozen
from ibunet.volumes.file_header import get_file_header, has_orientation
from ibunet.volumes.geometry import OPPOSITE, STANDARD_AXES, Orientation, axis_code
from ibunet.volumes.reference_frame import AxisName, ReferenceFrame, get_stack_axis
from ibunet.volumes.volume import MAX_CHANNELS, MAX_VOXELS, Array, Volume, exceeds_limits

Normalization = Literal["ct", "zscore", "nonorm", "rescale_to_0_1", "rgb_to_0_1", "suv_window"]
Sizes = Annotated[tuple[PositiveInt, ...], Field(min_length=3, max_length=3)]

THICK_SLICE_RATIO = 3


class Foreground(Frozen):
    """Statistics of the labelled voxels of all training scans, for `ct` normalisation.

    Under `suv_window`, `low` and `high` are that window.
    """

    low: float
    high: float
    mean: float
    std: float = Field(ge=0)


class ChannelPlan(Frozen):
    """How one input channel is treated.

    `intensities` are those of a typical training scan, which an imported model does not tell.
    """

    name: str
    modality: Modality
    normalization: Normalization
    foreground: Foreground
    intensities: Intensities | None


class NnunetReading(Frozen):
    """How nnU-Net read the scans of an imported model.

    Attributes:
        as_stored: Whether a file's first, second and third axis count as R, A and S.
        stored_axes: Where those axes pointed in the training scans, the commonest first, if known.
    """

    as_stored: bool
    stored_axes: tuple[Annotated[str, Field(pattern="^[RASLPI]{3}$")], ...] = ()


class Plan(Document):
    """Every triple is in the order of `axes`.

    Attributes:
        axes: Where the network's axes point: an ordering of R(ight), A(nterior) and S(uperior).
        mirrored: Those of them that point the other way.
        mask_normalization: Whether z-scores leave out the zero voxels around the body.
        batch_dice: Whether the Dice loss pools the batch, instead of averaging its patches.
        one_sided: Labels that forbid left-right flips.
        frame: The directions that R, A and S stand for: those of a typical training scan.
        training_range: Against which new scans and their masks are checked.
        nnunet: Only of an imported model.
        reasons: Why the planner chose as it did. Only people read them.
    """

    axes: Literal["SAR", "SRA", "ASR", "ARS", "RSA", "RAS"]
    mirrored: str = Field(default="", pattern="^[RAS]{0,3}$")
    spacing_mm: tuple[PositiveFloat, ...] = Field(min_length=3, max_length=3)
    patch_size: Sizes
    batch_size: PositiveInt
    strides: tuple[Sizes, ...] = Field(min_length=2)
    kernels: tuple[Sizes, ...]
    widths: tuple[Annotated[int, Field(ge=2, le=2048, multiple_of=2)], ...]
    channels: tuple[ChannelPlan, ...] = Field(min_length=1, max_length=MAX_CHANNELS)
    mask_normalization: bool
    batch_dice: bool
    one_sided: tuple[str, ...]
    median_shape: Sizes
    frame: ReferenceFrame | None = None
    training_range: TrainingRange | None = None
    nnunet: NnunetReading | None = None
    reasons: dict[str, str] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if not len(self.strides) == len(self.kernels) == len(self.widths):
            raise ValueError("strides, kernels and widths need one entry per stage")
        if self.strides[0] != (1, 1, 1):
            raise ValueError("the first stage's stride must be 1, 1, 1")
        if any(size not in (1, 3, 5, 7) for kernel in self.kernels for size in kernel):
            raise ValueError("kernel sizes must be 1, 3, 5 or 7")
        divisor = scales(self.strides)[-1]
        if any(size % step for size, step in zip(self.patch_size, divisor, strict=True)):
            raise ValueError(f"patch_size must be a multiple of the strides' {dims(divisor)}")
        if self.patch_size == divisor:
            raise ValueError("patch_size leaves the last stage a single voxel")
        if exceeds_limits(self.patch_size, self.batch_size):
            raise ValueError(f"a batch of patches may hold at most {MAX_VOXELS:,} voxels")
        return self

    @property
    def batch_voxels(self) -> int:
        """The voxels of one training step."""
        return self.batch_size * math.prod(self.patch_size)

    @property
    def slice_axis(self) -> int:
        """The axis across the slices; the superior one if the voxels are cubes."""
        order = [self.axes.index(letter) for letter in STANDARD_AXES]
        return order[slice_axis([self.spacing_mm[axis] for axis in order])]

    @property
    def as_stored(self) -> bool:
        """Whether it takes a file's axes as they are, like the nnU-Net that it came from."""
        return self.nnunet is not None and self.nnunet.as_stored

    @property
    def stored_axes(self) -> tuple[str, ...]:
        """If so, those of its training scans, where they are known."""
        return self.nnunet.stored_axes if self.nnunet else ()

    @property
    def reference_frame(self) -> ReferenceFrame:
        """The `frame`, or else the anatomical axes with the planned spacing's coarse axis."""
        if self.frame:
            return self.frame
        axis = None if self.nnunet else get_stack_axis(self.spacing_mm)
        return ReferenceFrame(slice_axis=None if axis is None else cast(AxisName, self.axes[axis]))

    def orient(self, affine: Array) -> Orientation:
        """Return the mapping from the axes of a voxel-to-world matrix to the network's."""
        turn = self.reference_frame.orient(affine, self.axes)
        pairs = zip(turn.flipped, self.axes, strict=True)
        return Orientation(turn.order, tuple(back != (to in self.mirrored) for back, to in pairs))

    def is_read_as_stored(self, scan: Volume) -> bool:
        """Return whether an imported model takes the scan's axes unchanged, as nnU-Net does."""
        if not (self.as_stored and self.stored_axes and has_orientation(scan)):
            return self.as_stored
        # DICOM has no order that nnU-Net has seen.
        return not scan.series and axis_code(scan.affine) in self.stored_axes

    def turn(self, scan: Volume) -> Orientation:
        """From a scan's stored axes to the network's."""
        if self.is_read_as_stored(scan):
            return self.orient(np.eye(4))
        return (self.anatomical(self.stored_axes[0]) if self.as_stored else self).orient(
            scan.affine
        )

    def get_spacing(self, scan: Volume) -> Array:
        """Return the spacing along a scan's stored axes, as this plan's model reads it."""
        header = get_file_header(scan)
        if self.nnunet and not header:
            return scan.spacing_mm
        if not (self.nnunet and header):
            return np.array([float(f"{spacing:.6g}") for spacing in scan.spacing_mm])
        # nnU-Net takes the header's spacing to the last bit, and some of its readers ignore units.
        candidates = header.stored_spacing * np.array([[header.unit_mm], [1]])
        distances = np.abs(np.log(candidates.prod(axis=1) / math.prod(self.spacing_mm)))
        return candidates[distances.argmin()]

    def anatomical(self, usual: str) -> Self:
        """An imported plan as one of ours, which turns every scan as its training scans lay.

        They are taken to have had the `usual` axis code, unless theirs is known.
        """
        if not self.as_stored:
            return self.model_copy(update={"nnunet": None})
        code = (*self.stored_axes, usual)[0]
        letters = [code["RAS".index(letter)] for letter in self.axes]
        axes = "".join(letter if letter in "RAS" else OPPOSITE[letter] for letter in letters)
        mirrored = "".join(letter for letter in axes if letter not in letters)
        return self.model_copy(update={"axes": axes, "mirrored": mirrored, "nnunet": None})

    def with_suv_window(self, high: float | None) -> Self:
        """The plan with each PET channel clipped to an SUV from 0 to `high`, if that is given."""
        if high is None:
            return self
        pet = [channel for channel in self.channels if channel.modality == "PET"]
        if not 0 < high < math.inf:
            raise IbunetError(f"The SUV window ends at {high}.", "Use a number above 0, such as 5.")
        raw = [c.intensities for c in pet if c.intensities and not c.intensities.is_in_suv_range]
        if raw or not pet:
            found = f"values from {raw[0]}, which are no SUVs" if raw else "no PET channel"
            fix = "Give PET as DICOM or in SUV, and --modality PET if it is not detected."
            raise IbunetError(f"An SUV window is given, but the scans have {found}.", fix)

        def windowed(channel: ChannelPlan) -> ChannelPlan:
            window = channel.foreground.model_copy(update={"low": 0.0, "high": float(high)})
            return channel.model_copy(update={"normalization": "suv_window", "foreground": window})

        channels = tuple(windowed(c) if c in pet else c for c in self.channels)
        return self.model_copy(update={"channels": channels})

    def resampled_shape(self, shape: Sequence[int], spacing_mm: Sequence[float]) -> tuple[int, ...]:
        """A scan's size at the planned spacing; refused if it is past the limits or a speck."""
        result = resampled_shape(shape, spacing_mm, self.spacing_mm)
        too_large = exceeds_limits(result, len(self.channels))
        if too_large or max(result) < min(4, max(shape)):
            raise IbunetError(
                f"Its {dims(shape)} voxels of {dims(spacing_mm)} mm would become {dims(result)} at "
                f"the planned {dims(self.spacing_mm)} mm, "
                + (f"past the limit of {MAX_VOXELS:,}." if too_large else "too few to segment."),
                "Check the spacing and its unit in the header.",
            )
        return result


def resampled_shape(
    shape: Sequence[int], spacing_mm: Sequence[float], target_mm: Sequence[float]
) -> tuple[int, ...]:
    """The size of the same extent at another spacing."""
    axes = zip(shape, spacing_mm, target_mm, strict=True)
    return tuple(max(1, round(spacing / target * size)) for size, spacing, target in axes)


def slice_axis(spacing_mm: Sequence[float]) -> int:
    """The axis across the slices: the first of those whose spacing is least like the others'."""
    middle = sorted(spacing_mm)[1]
    unlike = [round(abs(math.log(spacing / middle)), 2) for spacing in spacing_mm]
    return unlike.index(max(unlike))


def thick_axis(spacing_mm: Sequence[float]) -> int | None:
    """The one axis along which the slices are thick, if there is one."""
    coarsest = max(spacing_mm)
    if coarsest / min(spacing_mm) > THICK_SLICE_RATIO and list(spacing_mm).count(coarsest) == 1:
        return list(spacing_mm).index(coarsest)
    return None
