"""A dataset as a CSV table, with a row for each case."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from unicodedata import normalize

from ibunet.datasets.cases import Case, Dataset
from ibunet.datasets.naming import private, pseudonymize_file_case
from ibunet.datasets.patients import classify_heading
from ibunet.datasets.tables import CASE_COLUMNS, heading, read_table
from ibunet.errors import IbunetError
from ibunet.volumes.files import get_header_path, stem
from ibunet.volumes.identifiers import is_neutral_name, make_patient_key, split_words

TABLE = "table"
_MASK_COLUMNS = ("mask", "label", "segmentation", "masks", "labels", "mask_path", "label_path")


def _is_image_column(title: str) -> bool:
    return title.partition("_")[0].rstrip("0123456789") in ("image", "images")


def read_case_table(path: Path, resolve_series: Callable[[Case], Case]) -> Dataset:
    """Each `image` column is a channel. Paths are relative to the table.

    `resolve_series` replaces a case's paths to DICOM by their series.
    """
    header, rows = read_table(path, lambda headings: any(map(_is_image_column, headings)))
    if not header:
        raise IbunetError(
            "This is neither a volume nor a table with an 'image' column.",
            "A table needs the columns image and mask; case, patient and site are optional.",
            file=path,
        )
    headings = [*map(heading, header)]
    channels = [at for at, title in enumerate(headings) if _is_image_column(title)]

    def column(*titles: str) -> int | None:
        return next((headings.index(title) for title in titles if title in headings), None)

    name_column = column(*CASE_COLUMNS)
    roles = [name_column, column(*_MASK_COLUMNS), column("site", "site_id", "centre", "center")]
    kinds = [classify_heading(title) for title in header]
    if "id" in headings and "id" not in kinds and headings.index("id") != name_column:
        kinds[headings.index("id")] = "id"
    is_explicit = name_column is not None and headings[name_column].startswith("case")
    # Format 1 ordered the cases by the name column where there is an ID column too.
    sort_column = None if is_explicit else column("name")
    cases, faults = [], []
    for line, cells in rows:
        cells += [""] * (len(header) - len(cells))
        name, mask, site = ("" if at is None else cells[at] for at in roles)
        images = tuple(_relative_to(path, cells[at]) for at in channels)
        is_file_name = not name
        name = stem(name or images[0].name)
        if any(cells[len(header) :]):
            found, fix = "has more cells than the header", "Quote cells that hold the delimiter."
        elif not all(cells[at] for at in channels):
            found, fix = "lacks an image", "Fill the cell, or remove the row."
        elif not name or name.startswith(".") or any(c in name for c in "/\\\0\n"):
            found, fix = f"has the case name {name!r}", "Use one that can be a file's name."
        else:
            mask_path = _relative_to(path, mask) if mask else None
            identifiers = [
                (kind, cell) for kind, cell in zip(kinds, cells, strict=False) if kind and cell
            ]
            patient, keys = _identify_patient(identifiers)
            sort_key = "" if sort_column is None else stem(cells[sort_column])
            case = Case(
                name, images, mask_path, patient, site, patient_keys=keys, sort_key=sort_key
            )
            is_trusted = is_file_name or is_explicit
            case = private(resolve_series(case), is_explicit=is_trusted and not is_file_name)
            if not is_neutral_name(name) and (not is_trusted or _is_identifying(name, identifiers)):
                case = pseudonymize_file_case(case)
            cases.append(case)
            continue
        faults.append(IbunetError(f"Line {line} {found}.", fix, file=path))
    names = [headings[at].partition("_")[2] for at in channels]
    named = all(name not in ("", "path", "file") for name in names)
    return Dataset(
        TABLE, tuple(cases), channel_names=tuple(names) if named else (), faults=tuple(faults)
    )


def _identify_patient(identifiers: Sequence[tuple[str, str]]) -> tuple[str, frozenset[str]]:
    """Return the patient of a row's (kind, cell) pairs, and its keys: by ID, or else by name."""
    ids = {cell: make_patient_key("id", cell) for kind, cell in identifiers if kind == "id"}
    if keys := frozenset[str]().union(*ids.values()):
        return next(filter(ids.get, ids)), keys
    name = " ".join(cell for kind, cell in identifiers if kind == "name")
    return name, make_patient_key("name", name)


def _is_identifying(name: str, identifiers: Sequence[tuple[str, str]]) -> bool:
    """Return whether a case name may spell one of its row's (kind, cell) identifiers."""
    if any(kind != "id" and not is_neutral_name(cell) for kind, cell in identifiers):
        return True  # the table is of identified patients, so any spelling may occur
    words = {word.lstrip("0") for word in split_words(name) if not is_neutral_name(word)}
    return any(words & {w.lstrip("0") for w in split_words(cell)} for _, cell in identifiers)


def _relative_to(table: Path, cell: str) -> Path:
    """macOS spells accents in another way than other systems, and only there are both one name."""
    cell = cell.replace("\\", "/")
    paths = [table.parent / text for text in (cell, normalize("NFC", cell), normalize("NFD", cell))]
    return get_header_path(next(filter(os.path.exists, paths), paths[0]))
