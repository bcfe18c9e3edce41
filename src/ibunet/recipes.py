"""How a network is trained, as data: optimiser, schedule, length and augmentation."""

import math
from typing import Annotated, Literal

from pydantic import Field

from ibunet.errors import IbunetError
from ibunet.storage import Frozen

Probability = Annotated[float, Field(ge=0, le=1)]
EffectKind = Literal[
    "axis_blur",
    "bias_field",
    "blur",
    "brightness",
    "contrast",
    "gamma",
    "gin",
    "inverted_gamma",
    "low_resolution",
    "noise",
]


class Effect(Frozen):
    """A change of intensities, with a strength between `low` and `high`.

    A patch gets it with `probability`, and then each of its channels with `channel_probability`.
    """

    kind: EffectKind
    probability: Probability
    low: float
    high: float
    channel_probability: Probability = 1
    mr_only: bool = False


class Warp(Frozen):
    """The spatial augmentation. Angles are in radians.

    Attributes:
        in_mm: Whether it acts in the world's proportions, or as if voxels were cubes.
        flips: The anatomical axes to flip. R is dropped if a label is one-sided.
        flat_angle: The largest angle where slices are thick and only turn in their plane.
        elastic_sd: The largest SD of the control points' shifts, in voxels of the finest axis.
        shift: The largest move along each axis, as a share of the patch. It keeps a scan that
            fits one patch from always lying at the same place in it.
    """

    in_mm: bool
    flips: str = Field(pattern="^[RAS]*$")
    rotation_probability: Probability
    angle: float
    flat_angle: float
    scale_probability: Probability
    scale: tuple[float, float]
    scale_per_axis: bool
    elastic_probability: Probability = 0
    elastic_sd: float = 0
    shift: float = Field(default=0, ge=0, le=0.25)


class Recipe(Frozen):
    """Everything about training that does not depend on the data.

    Attributes:
        optimizer: "muon" takes the hidden convolutions, and leaves the rest to AdamW.
        momentum: Nesterov momentum for SGD and Muon; the first beta for AdamW.
        muon_share: Muon's rate, as a multiple of `learning_rate`.
        muon_decay: Muon's weight decay.
        steps: The default length, or None to suit it to the data and the device.
        foreground_share: The part of each batch that is centred on a label.
        start_as_background: Whether the heads begin by predicting background, which a short run
            otherwise spends its first steps on.
    """

    name: str
    optimizer: Literal["adamw", "muon", "sgd"]
    learning_rate: float
    momentum: float
    weight_decay: float
    warmup_steps: int
    steps: int | None
    warp: Warp
    effects: tuple[Effect, ...]
    second_beta: float = 0.99
    muon_share: float = 5
    muon_decay: float = 0.01
    decay_power: float = 0.9
    max_gradient_norm: float = 12
    foreground_share: Probability = 0.33
    start_as_background: bool = False

    def rate(self, step: int, steps: int) -> float:
        """The learning rate at `step`, counted from 0, of `steps`."""
        warmup = min(self.warmup_steps, steps // 4)
        rise = min(1, (step + 1) / warmup) if warmup else 1
        return self.learning_rate * rise * (1 - step / steps) ** self.decay_power


PAPER = Recipe(
    name="paper",
    optimizer="sgd",
    learning_rate=0.01,
    momentum=0.99,
    weight_decay=1e-5,
    warmup_steps=0,
    steps=250_000,
    warp=Warp(
        in_mm=False,
        flips="RAS",
        rotation_probability=0.2,
        angle=math.radians(30),
        flat_angle=math.pi,
        scale_probability=0.2,
        scale=(0.7, 1.4),
        scale_per_axis=False,
    ),
    effects=(
        Effect(kind="noise", probability=0.1, low=0, high=0.1),
        Effect(kind="axis_blur", probability=0.2, channel_probability=0.5, low=0.5, high=1),
        Effect(kind="brightness", probability=0.15, low=0.75, high=1.25),
        Effect(kind="contrast", probability=0.15, low=0.75, high=1.25),
        Effect(kind="low_resolution", probability=0.25, channel_probability=0.5, low=0.5, high=1),
        Effect(kind="inverted_gamma", probability=0.1, low=0.7, high=1.5),
        Effect(kind="gamma", probability=0.3, low=0.7, high=1.5),
    ),
)

ROBUST = Recipe(
    name="robust",
    optimizer="muon",
    learning_rate=0.01,
    momentum=0.9,
    weight_decay=0.05,
    warmup_steps=25,
    steps=None,
    max_gradient_norm=0.25,  # so that one badly distorted patch cannot outweigh the others
    start_as_background=True,
    warp=Warp(
        in_mm=True,
        flips="R",
        rotation_probability=0.7,
        angle=0.3,
        flat_angle=0.3,
        scale_probability=0.7,
        scale=(0.85, 1.18),
        scale_per_axis=True,
        elastic_probability=0.7,
        elastic_sd=2.5,
        shift=0.125,
    ),
    effects=(
        # Not on CT or PET, whose intensities carry meaning.
        Effect(kind="gin", probability=0.5, low=0, high=1, mr_only=True),
        Effect(kind="bias_field", probability=0.4, low=0, high=0.3),
        Effect(kind="gamma", probability=0.4, low=0.7, high=1.5),
        Effect(kind="contrast", probability=0.3, low=0.75, high=1.25),
        Effect(kind="blur", probability=0.3, low=0.4, high=1.8),
        Effect(kind="noise", probability=0.3, low=0, high=0.5),
    ),
)

RECIPES = {recipe.name: recipe for recipe in (ROBUST, PAPER)}


def named_recipe(name: str) -> Recipe:
    """One of `RECIPES`."""
    if name not in RECIPES:
        raise IbunetError(f"There is no recipe {name!r}.", f"Use {' or '.join(RECIPES)}.")
    return RECIPES[name]
