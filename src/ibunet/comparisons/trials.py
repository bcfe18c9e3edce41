"""What is compared: each model's scores on one test, after one training."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeVar

import numpy as np

from ibunet.datasets.labels import Label
from ibunet.metrics.results import Evaluation
from ibunet.volumes.volume import Array, Volume

Item = TypeVar("Item")
Key = TypeVar("Key")
SCORES = {"dice": "Dice", "surface_dice": "Surface Dice", "hd95": "HD95 (mm)"}
# Each corruption's name for people, and the unit of its strength.
CORRUPTIONS = {
    "blur": ("blur", "mm"),
    "noise": ("noise", "SD"),
    "raw_noise": ("noise", "raw units"),
    "motion": ("motion", "mm"),
    "ghosting": ("ghosting", ""),
    "spikes": ("spikes", ""),
    "bias_field": ("bias field", ""),
}


@dataclass(frozen=True)
class Condition:
    """Test scans: a study's own unless `dataset` names others, and clean unless corrupted."""

    dataset: str = ""
    corruption: str = ""
    strength: float = 0

    def __str__(self) -> str:
        name, unit = CORRUPTIONS.get(self.corruption, ("", ""))
        state = f"{name} {self.strength:g} {unit}".strip() if name else ""
        return ", ".join(filter(None, [self.dataset, state])) or "clean"


@dataclass(frozen=True)
class Training:
    """A training set, of so many `cases`. Those of one `group` are pooled."""

    name: str = ""
    group: str = ""
    cases: int | None = None


@dataclass(frozen=True)
class Sight:
    """One case as a model saw it. Both masks lie on the scan's grid."""

    scan: Volume
    predicted: Array
    predicted_labels: Sequence[Label]
    reference: Array
    reference_labels: Sequence[Label]


@dataclass(frozen=True, eq=False)
class Trial:
    """A model's scores under one condition. `look` reads a case again, to draw it.

    Attributes:
        patients: The names of the cases that are known to be one patient's, in groups.
    """

    model: str
    evaluation: Evaluation
    look: Callable[[str], Sight]
    condition: Condition = Condition()
    training: Training = Training()
    seed: int | None = None
    patients: Sequence[Sequence[str]] = ()

    @property
    def labels(self) -> list[str]:
        """The names of the scored labels."""
        return list(next(iter(self.evaluation.cases.values())))

    @cached_property
    def values(self) -> dict[str, Array]:
        """Each summarised case's (labels, `SCORES`)."""
        return {
            case: np.reshape(
                [[getattr(scores, name) for name in SCORES] for scores in labels.values()],
                (-1, len(SCORES)),
            )
            for case, labels in self.evaluation.summarised_cases.items()
        }


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    """The items by their key, in the order of first appearance."""
    groups: dict[Key, list[Item]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return groups
