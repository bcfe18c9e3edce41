"""Grouping files into cases by their names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

from ibunet.datasets.cases import Case
from ibunet.volumes.files import is_slicer_segmentation, stem
from ibunet.volumes.volume import MAX_CHANNELS

PSEUDONYM = "case-"
_CHANNEL = re.compile(r"(.+)_(\d{4})")
_MASK_TAG = re.compile(r"(?<=.)[_.-](segmentation|seg|rtstruct|mask|labels?|gt)$", re.IGNORECASE)
_PSEUDONYM_TAG = re.compile(rf"(?<=.)\.{PSEUDONYM}[0-9a-f]{{8}}$")
_IMAGE_TAG = re.compile(r"(?<=.)[_.-](image|img)$", re.IGNORECASE)


def is_mask_file(path: Path) -> bool:
    """Whether a file is a mask by its name, as `Case00_segmentation.mhd` is, or by its header."""
    return bool(_MASK_TAG.search(stem(path.name))) or is_slicer_segmentation(path)


def is_pseudonym(name: str) -> bool:
    """Return whether `name` has the form of a pseudonym."""
    return bool(re.fullmatch(rf"{PSEUDONYM}[0-9a-f]{{8}}", name))


def make_mask_case(path: Path, known: Collection[str]) -> Case:
    """Return the case of a mask alone. A prediction that has both names keeps its pseudonym."""
    name = mask_name(path, known)
    tag = _PSEUDONYM_TAG.search(_MASK_TAG.sub("", stem(path.name)))
    if tag and not _PSEUDONYM_TAG.search(name):
        return Case(tag[0][1:], mask=path, alias=name)
    return Case(name, mask=path)


def mask_name(path: Path, known: Collection[str]) -> str:
    """The case that a mask belongs to: its name without the tag, unless that name is `known`."""
    name = stem(path.name)
    return name if name in known else _PSEUDONYM_TAG.sub("", _MASK_TAG.sub("", name))


def scans(paths: Iterable[Path], known: Collection[str] = ()) -> list[Case]:
    """One case per scan, with `X_0000`, `X_0001`, … as the channels of `X`.

    Such numbers are part of the name instead when `known` has that name, or when they do not
    count up from zero as channels do.
    """
    cases = []
    numbered: dict[tuple[Path, str], list[tuple[int, Path]]] = defaultdict(list)
    for path in paths:
        name = stem(path.name)
        if name in known:
            cases.append(Case(name, (path,)))
        elif match := _CHANNEL.fullmatch(name):
            numbered[path.parent, match[1]].append((int(match[2]), path))
        else:
            cases.append(Case(_IMAGE_TAG.sub("", name), (path,)))
    for (_, name), files in numbered.items():
        numbers, channels = zip(*sorted(files), strict=True)
        if numbers == tuple(range(len(files))) and len(files) <= MAX_CHANNELS:
            cases.append(Case(name, channels))
        else:
            cases += [Case(stem(path.name), (path,)) for path in channels]
    return cases


def pair(images: Iterable[Path], masks: Iterable[Path], known: Collection[str]) -> tuple[Case, ...]:
    """Match masks to scans by name. Whatever stays single becomes a case with one side missing."""
    images = list(images)
    exact = {stem(path.name) for path in images}
    by_name: dict[str, list[Path | None]] = defaultdict(list)
    for path in masks:
        by_name[mask_name(path, exact)].append(path)
    found = scans(images, {*by_name, *known})
    found += [Case(name) for name in by_name.keys() - {scan.name for scan in found}]
    # Two masks give two cases of one name, which is refused if that case is used.
    return tuple(
        Case(scan.name, scan.images, mask)
        for scan in found
        for mask in by_name.get(scan.name, [None])
    )
