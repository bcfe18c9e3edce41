"""Folders with a `dataset.json`: the Decathlon's, and nnU-Net's raw format."""

from collections.abc import Callable, Collection, Mapping
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AliasChoices, BaseModel, Field, PrivateAttr, model_validator

from ibunet.datasets.cases import Case, Dataset
from ibunet.datasets.labels import Label, LabelScheme
from ibunet.datasets.pairing import scans
from ibunet.storage import parse_json
from ibunet.volumes.files import stem, volume_files
from ibunet.volumes.series import Source

NAME = "dataset.json"


class _DecathlonCase(BaseModel):
    image: str
    label: str


class _ListedCase(BaseModel):
    images: list[str]
    label: str


class _Descriptor(BaseModel):
    channel_names: dict[int, str] = Field(
        {}, validation_alias=AliasChoices("channel_names", "modality")
    )
    labels: dict[str, Annotated[int | list[int] | str, Field(union_mode="left_to_right")]]
    regions_class_order: list[int] = []
    training: list[_DecathlonCase] = []
    dataset: dict[str, _ListedCase] = {}
    count: int | None = Field(None, validation_alias="numTraining")
    _scheme: LabelScheme = PrivateAttr()

    @property
    def channels(self) -> tuple[str, ...]:
        return tuple(name for _, name in sorted(self.channel_names.items()))

    @model_validator(mode="after")
    def _read_labels(self) -> Self:
        entries: dict[str, Any] = self.labels
        if any(isinstance(entry, str) for entry in entries.values()):
            # The Decathlon maps values to names; nnU-Net v2 maps names to values.
            if not all(value.isdecimal() for value in entries):
                raise ValueError("labels must map names to numbers, or numbers to names")
            if len({str(name) for name in entries.values()}) < len(entries):
                raise ValueError("each label needs a name of its own")
            entries = {str(name): int(value) for value, name in entries.items()}
        named = {name: v if isinstance(v, list) else [v] for name, v in entries.items()}
        ignore = None
        for name, values in list(named.items()):
            if name.lower() == "background" and values != [0]:
                raise ValueError("the background must have the value 0")
            if name.lower() == "ignore":
                (ignore,) = values
            if name.lower() == "ignore" or not any(values):
                del named[name]
        regions = any(len(values) > 1 for values in named.values())
        if not regions:
            named = dict(sorted(named.items(), key=lambda item: item[1]))
        written = self.regions_class_order if regions else [value for (value,) in named.values()]
        if len(written) != len(named):
            raise ValueError("regions_class_order must give one value for each region")
        labels = tuple(
            Label(name=name, values=tuple(values), written=value)
            for (name, values), value in zip(named.items(), written, strict=True)
        )
        self._scheme = LabelScheme(labels=labels, regions=regions, ignore=ignore)
        return self


def read_declared(root: Path) -> tuple[tuple[str, ...], LabelScheme, int | None]:
    """The channels' names, the labels and the number of cases in a folder's `dataset.json`."""
    descriptor = parse_json(_Descriptor, root / NAME)
    return descriptor.channels, descriptor._scheme, descriptor.count


def read_described(root: Path, known: Collection[str]) -> Dataset:
    """What a folder's `dataset.json` describes; without cases unless it lists them."""
    descriptor = parse_json(_Descriptor, root / NAME)
    if descriptor.training:
        list_channels = cache(_list_scans)
        cases = tuple(_decathlon_case(root, entry, list_channels) for entry in descriptor.training)
    else:
        cases = tuple(
            Case(stem(name), tuple(root / path for path in entry.images), root / entry.label)
            for name, entry in descriptor.dataset.items()
        )
    return Dataset(
        "Decathlon" if descriptor.training else "nnU-Net raw",
        cases,
        tuple(scans(volume_files(root / "imagesTs"), known)),
        descriptor.channels,
        descriptor._scheme,
        descriptor.count,
    )


def _decathlon_case(
    root: Path, entry: _DecathlonCase, list_channels: Callable[[Path], Mapping[str, Case]]
) -> Case:
    image = root / entry.image
    name = stem(image.name)
    images: tuple[Source, ...] = (image,)
    # nnU-Net v1 lists its files without their channel numbers.
    if not image.exists() and (case := list_channels(image.parent).get(name)):
        images = case.images
    return Case(name, images, root / entry.label)


def _list_scans(directory: Path) -> dict[str, Case]:
    return {case.name: case for case in reversed(scans(volume_files(directory)))}
