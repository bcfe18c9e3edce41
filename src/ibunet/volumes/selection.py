"""Choosing structures by name, and painting them into one label map."""

import difflib
import math
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ibunet.errors import IbunetError, listed
from ibunet.volumes.contents import label_counts
from ibunet.volumes.structures import Drawing, Structure
from ibunet.volumes.volume import MAX_LABEL_VALUE, Array, Segment, Volume, check_label_count

# "GTV", "GTV=gtv_1,GTVp", several of those, or each name's aliases.
Structures = str | Sequence[str] | Mapping[str, Sequence[str]] | None
_MAY_LACK = "none"


def name_key(name: str) -> str:
    """A name without its case, and with spaces, hyphens and underscores alike."""
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name).casefold()).strip()


@dataclass(frozen=True)
class Wanted:
    """A label: the structures whose `name_key` is among `keys`. One that `covers` hides others."""

    name: str
    value: int
    keys: frozenset[str]
    covers: bool = False


def parse_wanted(structures: Structures) -> list[Wanted]:
    """The labels that a user names, with the values 1, 2, … in order."""
    if isinstance(structures, Mapping):
        pairs = [(n, [a] if isinstance(a, str) else list(a)) for n, a in structures.items()]
    else:
        entries = [structures] if isinstance(structures, str) else structures or ()
        parts = [entry.partition("=") for entry in entries]
        pairs = [(name, aliases.split(",")) for name, _, aliases in parts]
    wanted = [
        Wanted(name.strip(), value, frozenset(map(name_key, [name, *aliases])) - {""})
        for value, (name, aliases) in enumerate(pairs, 1)
    ]
    if not all(w.name for w in wanted) or len({name_key(w.name) for w in wanted}) < len(wanted):
        raise IbunetError(
            "Each structure needs a name of its own.", "Give NAME, or NAME=ALIAS,ALIAS."
        )
    return wanted


@dataclass(frozen=True)
class Selection:
    """How structures become label values. Where several overlap, that set gets a further value.

    Attributes:
        invented: Whether neither the user nor the files said which label has which value.
        alone: Whether it serves one file, so that overlaps need not be numbered as in others.
        legend: The names of the values in masks that have none of their own, if they are known.
        declared_values: The value of each set of indices into `wanted`, if a dataset declares them.
    """

    wanted: tuple[Wanted, ...]
    invented: bool = False
    alone: bool = False
    legend: tuple[Segment, ...] = ()
    declared_values: tuple[tuple[frozenset[int], int], ...] = ()

    def __post_init__(self) -> None:
        check_label_count(len(self.wanted))

    @classmethod
    def of_all(cls, segments: Iterable[Segment]) -> Self:
        """Every name, with the value that the files agree on, or else numbered in order."""
        names: dict[str, str] = {}
        pairs = set()
        for segment in segments:
            names.setdefault(key := name_key(segment.name), segment.name)
            pairs.add((key, segment.values[0] if segment.values else 0))
        values = dict(pairs)
        stated = len(pairs) == len(names) == len(set(values.values()) - {0})
        if not stated:
            values = {key: value for value, key in enumerate(names, 1)}
        wanted = [Wanted(name, values[key], frozenset([key])) for key, name in names.items()]
        return cls(tuple(sorted(wanted, key=lambda w: w.value)), not stated and len(names) > 1)

    def paint(self, drawing: Drawing, grid: Volume, *, predicted: bool = False) -> Volume:
        """The label map on `grid`. Only a prediction may lack a structure without leave."""
        found = self._match(_drop_other_frames(drawing, grid), predicted)
        voxels = np.zeros(grid.shape[::-1], np.uint8)  # slice by slice, as the pieces come
        values = {frozenset([at]): wanted.value for at, wanted in enumerate(self.wanted)}
        sets = {0: frozenset[int]()} | {value: members for members, value in values.items()}
        for at, (wanted, structures) in enumerate(zip(self.wanted, found, strict=True)):
            for box, piece in (each for s in structures for each in s.pieces(grid)):
                under = voxels[box[::-1]][piece.T]
                old = np.unique(under) if under.any() else np.zeros(1, int)
                joined = [frozenset([at] if wanted.covers else sets[v] | {at}) for v in old]
                for members in joined:
                    if members not in values:
                        values[members] = self._overlap_value(members, max(sets))
                        sets[values[members]] = members
                new = np.array([values[members] for members in joined])
                kind = np.promote_types(voxels.dtype, np.min_scalar_type(new.max()))
                voxels = voxels.astype(kind, copy=False)
                voxels[box[::-1]][piece.T] = new[old.searchsorted(under)] if old[-1] else new[0]
        if self.declared_values:
            voxels, sets = self._to_declared_values(voxels, sets)
        segments = tuple(
            replace(
                structures[0].segment if structures else Segment(""),
                name=wanted.name,
                values=tuple(
                    sorted((v for v in sets if at in sets[v]), key=lambda v: (v != wanted.value, v))
                ),
            )
            for at, (wanted, structures) in enumerate(zip(self.wanted, found, strict=True))
        )
        return Volume(voxels.T, grid.affine, grid.header, segments=segments)

    def _to_declared_values(
        self, voxels: Array, sets: Mapping[int, frozenset[int]]
    ) -> tuple[Array, dict[int, frozenset[int]]]:
        """Give each painted set the value of the declared set that lacks the fewest members."""
        declared = {value: members for members, value in self.declared_values}
        declared |= {w.value: frozenset([i]) for i, w in enumerate(self.wanted) if w.covers}
        result = np.zeros(voxels.shape, np.min_scalar_type(max(declared)))
        for painted in label_counts(voxels):
            members = sets[painted]
            ranks = {value: (len(members - own), len(own)) for value, own in declared.items()}
            result[voxels == painted] = min(ranks, key=ranks.__getitem__)
        return result, declared

    def _match(self, drawing: Drawing, predicted: bool) -> list[list[Structure]]:
        named = [(name_key(s.segment.name), s) for s in drawing.structures]
        # A model that was trained on unnamed labels calls them by their values.
        names = {str(segment.values[0]): name_key(segment.name) for segment in self.legend}
        if not names and not self.invented:
            names = {str(wanted.value): name_key(wanted.name) for wanted in self.wanted}
        if predicted and all(key in names for key, _ in named):
            named = [(names[key], structure) for key, structure in named]
        found = []
        for wanted in self.wanted:
            found.append([structure for key, structure in named if key in wanted.keys])
            if len({structure.file for structure in found[-1] if structure.drawn}) > 1:
                raise IbunetError(
                    f"Several files hold the structure {wanted.name!r} of this scan.",
                    "Keep one of them, or name the right one in a CSV table.",
                )
        matched = {id(structure) for structures in found for structure in structures}
        others = [s.segment.name for _, s in named if s.drawn and id(s) not in matched]
        lacking = [
            wanted.name
            for wanted, structures in zip(self.wanted, found, strict=True)
            if _MAY_LACK not in wanted.keys
            and not any(structure.drawn or predicted for structure in structures)
        ]
        # A prediction may leave out what it did not find, unless that could be under another name.
        if lacking and (others or not predicted):
            raise _missing(lacking, [s.segment.name for _, s in named if s.drawn], others)
        return found

    def _overlap_value(self, members: frozenset[int], highest: int) -> int:
        """Pairs follow the labels, and triples the pairs, so that every case counts alike."""
        if self.alone or self.declared_values:
            return highest + 1
        count = len(self.wanted)
        smaller = sum(math.comb(count, size) for size in range(2, len(members)))
        rank = sum(math.comb(member, at) for at, member in enumerate(sorted(members), 1))
        value = max(wanted.value for wanted in self.wanted) + 1 + smaller + rank
        if value > MAX_LABEL_VALUE:
            found = f"{len(members)} of the {count} structures overlap in one place."
            raise IbunetError(found, "Choose fewer with --structure.")
        return value


def _drop_other_frames(drawing: Drawing, grid: Volume) -> Drawing:
    """Drop the ROIs of other frames of reference that have a namesake in the grid's frame."""
    frame = grid.series.frame if grid.series else ""
    own_names = {name_key(s.segment.name) for s in drawing.structures if frame and s.frame == frame}
    structures = [
        structure
        for structure in drawing.structures
        if structure.frame in ("", frame) or name_key(structure.segment.name) not in own_names
    ]
    return replace(drawing, structures=structures)


def _missing(lacking: Sequence[str], present: Sequence[str], unused: Sequence[str]) -> IbunetError:
    keys = {name_key(name): name for name in unused or present}
    close = difflib.get_close_matches(name_key(lacking[0]), keys, 1, 0.3 * (len(keys) > 1))
    alias = keys[close[0]] if close else "ALIAS"
    has = listed(map(repr, present), 20) or "no structure"
    return IbunetError(
        f"It lacks {listed(map(repr, lacking))}; it has {has}.",
        f"Choose structures with --structure, and give other names as '{lacking[0]}={alias}'. "
        f"Add the alias '{_MAY_LACK}' if a patient may truly have none, or leave the case out.",
    )
