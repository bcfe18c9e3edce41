"""The choices about a network that its plan does not make."""

from typing import Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    ValidationError,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from ibunet.errors import IbunetError
from ibunet.storage import Frozen, problems

Backbone = Literal["nnunet", "unet", "vnet", "attention-unet", "segresnet", "transunet"]
Shape = Literal["spherical", "cylindrical"]
Placement = Literal["second", "encoder", "symmetric"]
Response = Literal["before-pooling", "after-pooling"]

_TITLES = {
    "nnunet": "nnU-Net",
    "unet": "3D U-Net",
    "vnet": "V-Net",
    "attention-unet": "Attention U-Net",
    "segresnet": "SegResNet",
    "transunet": "TransUNet",
}
_PUBLISHED_RATIOS = {3: 1 / 2, 5: 2 / 3, 7: 3 / 4, 9: 4 / 5}


class _Choices(Frozen):
    """Settings that users type, so that a wrong one is refused like any other bad input."""

    model_config = ConfigDict(revalidate_instances="always")  # `model_copy` checks nothing

    @model_validator(mode="wrap")
    @classmethod
    def _refuse(cls, fields: Any, validate: ValidatorFunctionWrapHandler) -> Self:
        try:
            return validate(fields)
        except ValidationError as error:
            raise IbunetError(f"Impossible network setting. {problems(error)}.") from None


class OnOff(_Choices):
    """The on/off block's settings. The defaults are the paper's; the others are its ablations.

    Attributes:
        size: The kernel's voxels along each axis: 3, 5, 7 or 9.
        radius: Of the kernel's centre, in voxels; `size // 2` if not given.
        ratio: Of the centre to the surround; the paper's for this size if not given.
        shape: "spherical", or "cylindrical" for the 2D kernel stacked across slices.
        placement: "second" encoder stage, every "encoder" stage, or "symmetric" for the second
            stage and the decoder's stage of the same resolution.
        response: Whether the kernel sees the stage's input "before-pooling" or "after-pooling".
        learnable: Whether the kernel trains, starting from the fixed one.
    """

    size: int = 5
    radius: float | None = None
    ratio: float | None = None
    shape: Shape = "spherical"
    placement: Placement = "second"
    response: Response = "before-pooling"
    learnable: bool = False

    @property
    def geometry(self) -> tuple[float, float]:
        """The radius and the ratio, given or not."""
        return (
            self.size // 2 if self.radius is None else self.radius,
            _PUBLISHED_RATIOS[self.size] if self.ratio is None else self.ratio,
        )

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.size not in _PUBLISHED_RATIOS:
            why = "it has no middle voxel" if self.size % 2 == 0 else "the method defines none"
            raise IbunetError(
                f"There is no kernel of size {self.size}: {why}.", "Use 3, 5, 7 or 9."
            )
        radius, ratio = self.geometry
        if not 0.5 <= radius <= self.size / 2:
            why = "smaller than a voxel" if radius < 0.5 else "wider than the kernel"
            raise IbunetError(
                f"A centre of radius {radius:g} is {why}.",
                f"With size {self.size}, use a radius from 0.5 to {self.size / 2}.",
            )
        if not 0.01 <= ratio <= 0.99:
            raise IbunetError(
                f"A ratio of {ratio:g} leaves the kernel no centre inside a wider surround.",
                "Use one from 0.01 to 0.99.",
            )
        return self


PUBLISHED = OnOff()


class NetworkSettings(_Choices):
    """A backbone, and its block or False. True stands for the paper's block."""

    backbone: Backbone = "nnunet"
    ib: Literal[False] | OnOff = Field(PUBLISHED, union_mode="left_to_right")

    @classmethod
    def given(cls, backbone: str | None, ib: Any) -> Self:
        """The settings in which None stands for no choice."""
        asked = {"backbone": backbone, "ib": ib}
        return cls.model_validate({name: v for name, v in asked.items() if v is not None})

    @field_validator("ib", mode="before")
    @classmethod
    def _expand(cls, ib: Any) -> Any:
        return PUBLISHED if ib is True else ib

    def __str__(self) -> str:
        title = _TITLES[self.backbone]
        if not self.ib:
            return f"{title} without the block"
        changes = ", ".join(
            f"{name} {round(value, 3) if isinstance(value, float) else value}".removesuffix(" True")
            for name, value in self.ib.model_dump(exclude_defaults=True).items()
        )
        return f"{title} with the block" + (f" ({changes})" if changes else "")
