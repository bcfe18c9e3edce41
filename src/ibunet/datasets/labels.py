"""What the values in a dataset's masks mean."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Annotated, Self

import numpy as np
from pydantic import Field, model_validator

from ibunet.errors import IbunetError, listed
from ibunet.storage import Frozen
from ibunet.volumes.selection import name_key
from ibunet.volumes.volume import (
    MAX_LABEL_VALUE,
    MAX_LABELS,
    Array,
    Segment,
    bounding_box,
    check_label_count,
)

Value = Annotated[int, Field(ge=1, le=MAX_LABEL_VALUE)]


class Label(Frozen):
    """A structure: the mask `values` that belong to it, and the one that is `written` for it."""

    name: str
    values: tuple[Value, ...] = Field(min_length=1)
    written: Value


class LabelScheme(Frozen):
    """The structures to segment. 0 is always the background.

    Inside the product a mask holds *codes*: 0 for the background, then 1, 2, … for `values` in
    order, then one more for ignored voxels.

    Attributes:
        labels: Without `regions` they exclude each other, and are sorted by value.
        regions: Whether labels may overlap. Later ones are then written over earlier ones.
        combined: Whether each set of overlapping regions has a value, which is written instead.
        ignore: The value of voxels that nobody labelled.
    """

    labels: tuple[Label, ...] = Field(max_length=MAX_LABELS)
    regions: bool = False
    combined: bool = False
    ignore: Value | None = None

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if not self.regions and [label.values for label in self.labels] != [
            (value,) for value in self.values
        ]:
            raise ValueError("each label needs a value of its own")
        if len({label.name for label in self.labels}) < len(self.labels):
            raise ValueError("each label needs a name of its own")
        if any(label.written not in label.values for label in self.labels):
            raise ValueError("regions_class_order must give each region one of its own values")
        if self.ignore in self.values:
            raise ValueError("the ignore label needs a value of its own")
        return self

    @classmethod
    def of_values(cls, values: Iterable[int]) -> Self:
        """Labels that are named after their values."""
        ordered = sorted(set(values))
        check_label_count(len(ordered))
        return cls(labels=tuple(Label(name=str(v), values=(v,), written=v) for v in ordered))

    @classmethod
    def of_masks(
        cls,
        legends: Iterable[Sequence[Segment]],
        values: Collection[int],
        declared: "LabelScheme | None",
    ) -> "LabelScheme":
        """The labels of masks that hold `values`: as declared, else as the masks name them."""
        names = _names_by_value(legends)
        ignore = declared.ignore if declared else None
        shared = {value for value in values if len(names.get(value, ())) > 1}
        if declared and (declared.regions or shared <= set(declared.values)):
            return declared
        own = {v: (str(v),) for v in values} | {v: n for v, n in names.items() if len(n) == 1}
        check_label_count(len(own) + len(shared))
        labels = [
            Label(name=name, values=(v, *sorted(s for s in shared if name in names[s])), written=v)
            for v, (name,) in sorted(own.items())
            if v != ignore and v not in shared
        ]
        return cls(labels=tuple(labels), regions=bool(shared), combined=bool(shared), ignore=ignore)

    @property
    def has_partial_overlap(self) -> bool:
        """Whether writing each region over the earlier ones would lose voxels of some region."""
        return self.regions and any(
            self.get_members(self.labels[max(members)].written) != members
            for members in map(self.get_members, self.values)
        )

    def get_members(self, value: int) -> frozenset[int]:
        """Return the indices of the labels that a mask value belongs to."""
        return frozenset(i for i, label in enumerate(self.labels) if value in label.values)

    @property
    def named(self) -> bool:
        """Whether the labels have names other than their values."""
        return any(segment.named for segment in self.segments())

    def segments(self) -> tuple[Segment, ...]:
        """The labels as a mask's file names them."""
        return tuple(
            Segment(label.name, tuple(dict.fromkeys([label.written, *label.values])))
            for label in self.labels
        )

    @property
    def values(self) -> list[int]:
        """Every mask value that belongs to a structure, ascending."""
        return sorted({value for label in self.labels for value in label.values})

    @property
    def outputs(self) -> int:
        """The network's output channels: one per region, or one per label and the background."""
        return len(self.labels) + (not self.regions)

    @property
    def ignore_code(self) -> int:
        """The code of ignored voxels."""
        return len(self.values) + 1

    def codes(self) -> list[list[int]]:
        """The codes that make up each label."""
        code = {value: index for index, value in enumerate(self.values, 1)}
        return [[code[value] for value in label.values] for label in self.labels]

    def require_known(self, values: Iterable[int]) -> None:
        """Refuse mask values that have no meaning here."""
        if unknown := sorted(set(values) - {0, self.ignore, *self.values}):
            raise IbunetError(
                f"The mask holds {listed(unknown)}, but the labels are {listed(self.values)}.",
                "Correct the mask, or add the label to dataset.json.",
            )

    def require_alike(self, segments: Iterable[Segment]) -> None:
        """Refuse a mask that gives the name of one of these labels to another value."""
        values = {name_key(label.name): label.written for label in self.labels}
        for segment in segments:
            if values.get(name_key(segment.name), segment.values[0]) != segment.values[0]:
                raise _disagreement(f"the value of {segment.name!r}")

    def encode(self, mask: Array) -> Array:
        """A mask's values as int16 codes."""
        known = np.array([0, *self.values, *([self.ignore] if self.ignore else [])])
        order = known.argsort().astype(np.int16)
        box = bounding_box(mask)
        codes = np.zeros(mask.shape, np.int16)
        codes[box] = order[known[order].searchsorted(mask[box])]
        return codes


def _names_by_value(legends: Iterable[Sequence[Segment]]) -> dict[int, tuple[str, ...]]:
    """The structures that each value belongs to, on which all masks must agree."""
    names: dict[int, tuple[str, ...]] = {}
    first: dict[str, Segment] = {}
    for legend in dict.fromkeys(map(tuple, legends)):
        own = defaultdict(list)
        for segment in legend:
            if segment.named:
                known = first.setdefault(name_key(segment.name), segment)
                if known.values[0] != segment.values[0]:
                    raise _disagreement(f"the value of {segment.name!r}")
                for value in segment.values:
                    own[value].append(known.name)
        for value, found in own.items():
            if set(names.setdefault(value, tuple(found))) != set(found):
                raise _disagreement(
                    f"the value {value}: {listed(names[value])}, or {listed(found)}"
                )
    return names


def _disagreement(about: str) -> IbunetError:
    fix = "Name the structures with --structure, so that they are read by name."
    return IbunetError(f"The masks disagree on {about}.", fix)
