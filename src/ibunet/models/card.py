"""`model.json`: everything about a model except its weights."""

import hashlib
from collections.abc import Iterable
from typing import Annotated, Any

from pydantic import Discriminator, Field, Tag

from ibunet.datasets.labels import LabelScheme
from ibunet.networks.settings import NetworkSettings
from ibunet.planning.plan import Plan
from ibunet.recipes import Recipe
from ibunet.storage import Document, Frozen

SEEN_LETTERS = 16


class Outline(Frozen):
    """What every model has, wherever it was trained.

    Attributes:
        folds: The cases that each network holds out; empty for a single network on all cases.
    """

    plan: Plan
    labels: LabelScheme
    network: NetworkSettings
    cases: tuple[str, ...]
    folds: tuple[tuple[str, ...], ...]


class Imported(Outline):
    """A model that nnU-Net trained.

    Attributes:
        all_cases: Whether its folders told the names of all its cases.
        checkpoints: Each network's file, within that folder.
        source: A digest of their weights.
        geometries: Unless `all_cases`, the `compute_geometry_key` of each of its training scans.
    """

    trainer: str
    all_cases: bool
    checkpoints: tuple[str, ...]
    source: str
    geometries: tuple[str, ...] = ()


class Settings(Outline):
    """What defines a run. A folder resumes only under equal settings.

    Attributes:
        steps: Of each network; None if the run is timed instead.
        seconds: Of all networks together; None if the run has `steps`.
        data: A digest of the cases' voxels, spacings and masks, and of the unlabelled scans.
        unlabelled: The scans that a first network labelled.
        source: A digest of the weights that training started from, if any.
    """

    recipe: Recipe
    seed: int
    steps: int | None
    seconds: float | None
    data: str
    unlabelled: tuple[str, ...] = ()
    source: str | None = None

    @property
    def networks(self) -> int:
        """How many are trained: one for each fold, and with unlabelled scans a teacher for each."""
        return max(1, len(self.folds)) * (2 if self.unlabelled else 1)


class Postprocessing(Frozen):
    """Where only the largest connected component is kept: of all foreground, then per label."""

    foreground: bool = False
    labels: tuple[str, ...] = ()


class Validation(Frozen):
    """Out-of-fold mean Dice, without and with the chosen postprocessing."""

    dice_before_postprocessing: float
    dice: float


def _origin(settings: Any) -> str:
    imported = "trainer" in settings if isinstance(settings, dict) else hasattr(settings, "trainer")
    return "imported" if imported else "trained"


def name_digest(name: str) -> str:
    """What stands in `seen` for a scan of which only its case's name is known."""
    return hashlib.sha256(name.encode()).hexdigest()[:SEEN_LETTERS]


def compute_geometry_key(spacing_mm: Iterable[float], extent_mm: Iterable[float]) -> str:
    """Return a digest of a scan's spacing and of its non-zero box, in any axis order."""
    return name_digest(" ".join(f"{v:.5g}" for v in (*sorted(spacing_mm), *sorted(extent_mm))))


class ModelCard(Document):
    """A run's settings, and what came of them.

    Attributes:
        flip_axes: The network's axes that were flipped in training, and so are at test time.
        seen: A digest of each scan that the weights were trained on, here or in their source.
        colours: Of the labels, in RGB, where the training masks gave one.
        versions: Of the software that began the run.
    """

    settings: Annotated[
        Annotated[Settings, Tag("trained")] | Annotated[Imported, Tag("imported")],
        Discriminator(_origin),
    ]
    flip_axes: tuple[Annotated[int, Field(ge=0, le=2)], ...]
    postprocessing: Postprocessing = Postprocessing()
    validation: Validation | None = None
    seen: tuple[str, ...] = ()
    colours: dict[str, Annotated[tuple[int, ...], Field(min_length=3, max_length=3)]] = {}  # noqa: RUF012
    versions: dict[str, str]

    @property
    def decoding_labels(self) -> LabelScheme:
        """The labels, `combined` if regions overlap partly, unless nnU-Net's rule applies."""
        labels = self.settings.labels
        if labels.has_partial_overlap and isinstance(self.settings, Settings):
            return labels.model_copy(update={"combined": True})
        return labels
