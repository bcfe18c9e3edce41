"""A study file: what it may say, and reading it."""

import tomllib
from collections import Counter
from importlib.resources import files
from pathlib import Path
from typing import Annotated, Any, Self, TypeVar

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    StringConstraints,
    ValidationError,
    ValidationInfo,
    model_validator,
)

from ibunet.errors import IbunetError, listed, naming
from ibunet.metrics.scores import TOLERANCE_MM
from ibunet.networks.settings import NetworkSettings
from ibunet.recipes import named_recipe
from ibunet.storage import Frozen, problems, read_text

MAX_RUNS = 2000
Item = TypeVar("Item")


def _beside_the_study(path: Path, info: ValidationInfo) -> Path:
    return Path(str(info.context)) / Path(str(path).replace("\\", "/")).expanduser()


def _distinct(items: tuple[Any, ...]) -> tuple[Any, ...]:
    if twice := [item for item, count in Counter(items).items() if count > 1]:
        raise ValueError(f"{listed(twice)} is given twice")
    return items


File = Annotated[Path, AfterValidator(_beside_the_study)]
Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=80)]
Several = Annotated[
    tuple[Item, ...],
    BeforeValidator(lambda given: given if isinstance(given, list) else [given]),
    AfterValidator(_distinct),
    Field(min_length=1, max_length=MAX_RUNS),
]


class Split(Frozen):
    """Which cases train and which test: random `sizes`, `train` lists, `folds` or `sites`."""

    sizes: Several[PositiveInt] = ()
    draws: int = Field(1, ge=1, le=MAX_RUNS)
    train: Several[File] = ()
    test: File | None = None
    folds: int | None = None
    sites: bool = False
    seed: NonNegativeInt = 0

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if sum(map(bool, (self.sizes, self.train, self.folds is not None, self.sites))) != 1:
            raise ValueError("give one of sizes, train, folds and sites")
        if self.draws > 1 and not self.sizes:
            raise ValueError("draws needs sizes")
        if self.test and not (self.sizes or self.train):
            raise ValueError("folds and sites choose their own test cases")
        return self


class ModelDesign(Frozen):
    """A model's options are those of `train`. `baseline` is the model it is tested against."""

    name: Name
    baseline: Name | None = None
    backbone: str | None = None
    ib: bool | dict[str, Any] | None = None
    recipe: str = "robust"
    steps: PositiveInt | None = None
    suv_window: float | None = None
    unlabelled: File | None = None
    source: File | None = Field(None, alias="from")
    recipe_changes: dict[str, Any] = {}  # noqa: RUF012
    plan_changes: dict[str, Any] = {}  # noqa: RUF012

    @property
    def network(self) -> NetworkSettings:
        """What the file says of the network."""
        return NetworkSettings.given(self.backbone, self.ib)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        try:
            named_recipe(self.recipe)
            self.network  # noqa: B018
        except IbunetError as error:
            raise ValueError(str(error).rstrip(".")) from None
        return self


class LabelMapping(Frozen):
    """The labels, by name or value, that together are one structure on each side."""

    predicted: Several[PositiveInt | str]
    reference: Several[PositiveInt | str]


class External(Frozen):
    """Another dataset to test on."""

    name: Name
    dataset: File
    cases: File | None = None
    structures: Several[str] = ()
    series: str | None = None
    orientation: str | None = None
    allow_mismatch: bool = False
    labels: dict[Name, LabelMapping] = {}  # noqa: RUF012


class Corruptions(Frozen):
    """The strengths of each, in the units of `CORRUPTIONS`."""

    blur: Several[Annotated[float, Field(gt=0, le=50)]] = ()
    noise: Several[Annotated[float, Field(gt=0, le=100)]] = ()
    raw_noise: Several[Annotated[float, Field(gt=0, le=1e9)]] = ()
    motion: Several[Annotated[float, Field(gt=0, le=90)]] = ()
    ghosting: Several[Annotated[float, Field(gt=0, le=1)]] = ()
    spikes: Several[Annotated[float, Field(gt=0, le=100)]] = ()
    bias_field: Several[Annotated[float, Field(gt=0, le=2)]] = ()


class Design(Frozen):
    """A study file. Its paths are relative to it. Without a `split`, every case trains."""

    title: Name
    dataset: File
    cases: File | None = None
    structures: Several[str] = ()
    series: str | None = None
    modality: str | None = None
    orientation: str | None = None
    allow_mismatch: bool = False
    seeds: Several[NonNegativeInt] = (0,)
    baseline: Name | None = None
    flips: bool = True
    tolerance_mm: float = Field(TOLERANCE_MM, ge=0)
    split: Split | None = None
    models: tuple[ModelDesign, ...] = Field(min_length=1, max_length=MAX_RUNS)
    external: tuple[External, ...] = ()
    corruptions: Corruptions = Corruptions()

    @model_validator(mode="before")
    @classmethod
    def _share(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """Give every model the options of `[training]` that it does not set itself."""
        common, models = fields.pop("training", {}), fields.get("models")
        if not isinstance(common, dict):
            raise ValueError("training must be a table, written [training]")
        if isinstance(models, list):
            fields["models"] = [merged(common, m) if isinstance(m, dict) else m for m in models]
        return fields

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        names = _distinct(tuple(model.name for model in self.models))
        _distinct(tuple(other.name for other in self.external))
        if unknown := {self.baseline, *(model.baseline for model in self.models)} - {None, *names}:
            raise ValueError(f"the baseline {listed(unknown)} is none of {listed(names)}")
        if not (self.split or self.external):
            raise ValueError("there is nothing to test on; give [split] or [[external]]")
        return self

    @property
    def baselines(self) -> dict[str, str]:
        """Each model's own, else the study's, else the first model; but not for a baseline."""
        bases = {model.baseline for model in self.models}
        first = self.baseline or self.models[0].name
        chosen = {
            model.name: model.baseline or first
            for model in self.models
            if model.baseline or self.baseline or model.name not in bases
        }
        return {name: baseline for name, baseline in chosen.items() if name != baseline}


def merged(base: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """`base` with the changes, table by table."""
    both = {k for k, v in changes.items() if isinstance(v, dict) and isinstance(base.get(k), dict)}
    return base | changes | {key: merged(base[key], changes[key]) for key in both}


def read_design(path: Path) -> Design:
    """Read and validate a study file."""
    with naming(file=path):
        try:
            # Text that is pasted from a page can have spaces and line ends that TOML forbids.
            text = "\n".join(read_text(path).replace("\xa0", " ").splitlines())
            fields = {"title": path.stem[:80]} | tomllib.loads(text)
            return Design.model_validate(fields, context=path.parent)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            fix = "Put text in straight quotes, and a Windows path in single ones."
            raise IbunetError(f"This is not TOML: {error}.", fix) from error
        except ValidationError as error:
            raise IbunetError(f"{problems(error)}.", "Correct the file.") from error


def examples() -> dict[str, str]:
    """The ready study files, by name."""
    found = sorted(files(__package__).joinpath("examples").iterdir(), key=lambda file: file.name)
    return {file.name.removesuffix(".toml"): file.read_text(encoding="utf-8") for file in found}
