"""Case lists and CSV tables, as people and spreadsheets save them."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ibunet.errors import IbunetError
from ibunet.outputs import write_output
from ibunet.storage import read_text

CASE_COLUMNS = ("case", "cases", "case_id", "case_name", "id", "name")
Row = tuple[int, list[str]]  # the line number and the cells


def heading(cell: str) -> str:
    """A column's title, whatever its case and spacing."""
    return re.sub(r"[\s_-]+", "_", cell.lower())


def read_table(path: Path, is_header: Callable[[list[str]], bool]) -> tuple[list[str], list[Row]]:
    """The first row whose headings satisfy `is_header`, and the filled rows below it.

    Without such a row the header is empty and all filled rows are returned.
    """
    text = read_text(path)
    # A delimiter is right if it yields the header; among several, the one that splits it most.
    readings = [_rows(text, delimiter, path) for delimiter in ",;\t"]
    tables = []
    for rows in readings:
        at = next((i for i, (_, row) in enumerate(rows) if is_header([*map(heading, row)])), None)
        if at is not None:
            tables.append((rows[at][1], rows[at + 1 :]))
    if tables:
        return max(tables, key=lambda table: len(table[0]))
    return [], max(readings, key=lambda rows: sum(len(cells) for _, cells in rows))


def _rows(text: str, delimiter: str, path: Path) -> list[Row]:
    lines = io.StringIO(text, newline=None)
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    try:
        rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
    except csv.Error as error:
        raise IbunetError(f"This is not a table: {error}.", "Save it as CSV.", file=path) from error
    return [(line, cells) for line, cells in rows if any(cells)]


def read_case_list(path: Path) -> list[str]:
    """The names in a list, or in the case column of a table."""
    header, rows = read_table(path, lambda headings: bool(set(headings) & set(CASE_COLUMNS)))
    if header:
        headings = [*map(heading, header)]
        column = next(headings.index(name) for name in CASE_COLUMNS if name in headings)
        rows = [(line, cells[column : column + 1]) for line, cells in rows]
    return [cell for _, cells in rows for cell in cells if cell]


def inert(cell: object) -> object:
    """A cell that a spreadsheet will not run as a formula."""
    return f"'{cell}" if isinstance(cell, str) and cell.startswith(tuple("=+-@\t\r")) else cell


def write_table(
    path: Path,
    rows: Iterable[Sequence[object]],
    details: Mapping[str, Any] | None = None,
    *,
    is_merged: bool = False,
) -> None:
    """Write a CSV file in which text stays text when a spreadsheet opens it.

    `details` and `is_merged` are as for `write_output`.
    """
    with (
        write_output(path, details, is_merged=is_merged) as partial,
        partial.open("w", encoding="utf-8", newline="") as file,
    ):
        csv.writer(file).writerows([inert(cell) for cell in row] for row in rows)
