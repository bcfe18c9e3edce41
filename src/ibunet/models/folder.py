"""The files of a model folder, and who may write to it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

from ibunet.errors import IbunetError, listed
from ibunet.models.card import ModelCard, Outline
from ibunet.outputs import lock_directory, require_own
from ibunet.storage import remove_partial_files

CARD = "model.json"  # written last: a folder that has it is complete
UNFINISHED_CARD = "unfinished.json"
VALIDATION = "cross-validation.csv"
SIGNATURES = "signatures.safetensors"


@dataclass(frozen=True)
class Member:
    """The files of one network, and the cases that it never sees."""

    folder: Path
    held_out: tuple[str, ...]

    @property
    def weights(self) -> Path:
        """Exists once the network is trained."""
        return self.folder / "weights.safetensors"

    @property
    def checkpoint(self) -> Path:
        """Exists while it trains."""
        return self.folder / "checkpoint.safetensors"

    @property
    def curve(self) -> Path:
        """Its learning curve."""
        return self.folder / "learning-curve.png"

    @property
    def teacher(self) -> "Member":
        """The network that labels unlabelled scans for it. It goes once the model is finished."""
        return Member(self.folder / "teacher", self.held_out)


def members(folder: Path, settings: Outline) -> list[Member]:
    """A single network lives in the folder itself; folds live in `fold-1`, `fold-2`, …"""
    folds = [Member(folder / f"fold-{k}", fold) for k, fold in enumerate(settings.folds, 1)]
    return folds or [Member(folder, ())]


def read_card(folder: Path) -> ModelCard:
    """The card of a finished model."""
    if (folder / CARD).is_file():
        return ModelCard.read(folder / CARD)
    if (folder / UNFINISHED_CARD).is_file():
        found, fix = "This model has not finished training.", "Run its train command again."
    else:
        found, fix = f"This is not a model: it has no {CARD}.", "Give the folder that train wrote."
    raise IbunetError(found, fix, file=folder)


def read_started_card(folder: Path) -> ModelCard | None:
    """Return the card of a model that is finished or has saved progress, or else None."""
    if (folder / CARD).exists():
        return ModelCard.read(folder / CARD)
    card = ModelCard.read(folder / UNFINISHED_CARD) if (folder / UNFINISHED_CARD).exists() else None
    return card if card and _has_learnt(folder, card.settings) else None


def require_usable(folder: Path) -> None:
    """Refuse a folder that holds anything but a model, finished or not."""
    require_own(folder, (CARD, UNFINISHED_CARD))


@contextmanager
def claim(folder: Path, card: ModelCard) -> Iterator[ModelCard]:
    """Hold the folder for one run. Yields its own card if it has one, with the same settings."""
    require_usable(folder)
    with lock_directory(folder):
        if stored := read_started_card(folder):
            _require_same(stored.settings, card.settings, folder)
            card = stored.model_copy(update={"settings": card.settings})
        if not (folder / CARD).exists():
            card.write(folder / UNFINISHED_CARD)
        for member in members(folder, card.settings):
            remove_partial_files(member.folder)
        yield card


def finish(folder: Path) -> None:
    """Mark the model complete."""
    (folder / UNFINISHED_CARD).replace(folder / CARD)


def _has_learnt(folder: Path, settings: Outline) -> bool:
    networks = [each for member in members(folder, settings) for each in (member, member.teacher)]
    return any(each.weights.exists() or each.checkpoint.exists() for each in networks)


def _get_defining_fields(settings: Outline) -> dict[str, Any]:
    """Return what decides the weights. The cases' names do not, as `data` has their content."""
    descriptive = {
        "reasons": True,
        "training_range": True,
        "channels": {"__all__": {"intensities"}},
    }
    fields = settings.model_dump(exclude=cast(Any, {"plan": descriptive}))
    indices = {name: index for index, name in enumerate(settings.cases)}
    fields["folds"] = [{indices.get(name, name) for name in fold} for fold in settings.folds]
    return fields | {key: len(fields[key]) for key in ("cases", "unlabelled") if key in fields}


def _require_same(stored: Outline, asked: Outline, folder: Path) -> None:
    old, new = map(_get_defining_fields, (stored, asked))
    if old.keys() != new.keys():
        old, new = {"origin": type(stored)}, {"origin": type(asked)}
    differences = [
        f"{name} ({getattr(stored, name)} there, {getattr(asked, name)} now)"
        if name in ("network", "seed", "steps", "seconds")
        else name
        for name in old
        if old[name] != new[name]
    ]
    if differences:
        raise IbunetError(
            f"This folder holds another model, which differs in {listed(differences)}.",
            "Repeat its command on its data to resume it, or give a new folder.",
            file=folder,
        )
