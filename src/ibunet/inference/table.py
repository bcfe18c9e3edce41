"""`predictions.csv`: the rows of the masks in a directory, merged with a reviewer's additions."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

from ibunet.datasets.cases import Case
from ibunet.datasets.tables import heading, inert, read_table, write_table
from ibunet.errors import IbunetError
from ibunet.inference.results import Prediction, measure_volumes
from ibunet.outputs import (
    OutputState,
    OutputStatus,
    get_status,
    list_outputs,
    make_protection_error,
)
from ibunet.volumes.contents import with_segments
from ibunet.volumes.folders import PREDICTIONS
from ibunet.volumes.reading import read_mask

COLUMNS = [
    *("case", "confidence", "label", "value", "volume_ml", "label_confidence"),
    *("mask", "scan", "flags"),
]
Row = list[str]
_EDITED, _REMOVED = "edited after prediction", "mask or label removed"
_CONFIDENCE, _LABEL, _VALUE, _VOLUME, _MASK, _FLAGS = map(
    COLUMNS.index, ("confidence", "label", "value", "volume_ml", "mask", "flags")
)


def make_rows(case: Case, prediction: Prediction, mask_path: Path) -> list[Row]:
    """Return a mask's row for each label."""
    mask_name = mask_path.name.replace(case.alias, "***", 1) if case.alias else mask_path.name
    return [
        [
            *(case.name, f"{prediction.confidence:.4f}", segment.name, str(segment.values[0])),
            f"{prediction.volumes_ml[segment.name]:.6g}",
            f"{prediction.label_confidence[segment.name]:.4f}",
            *(mask_name, case.redact(str(case.images[0]))),
            "; ".join([*prediction.scan_flags, *prediction.label_flags[segment.name]]),
        ]
        for segment in prediction.mask.segments
    ]


def read_predictions_table(directory: Path) -> tuple[Row, dict[str, list[Row]]]:
    """Return the header, and the rows by mask. A file that is not such a table raises."""
    path = directory / PREDICTIONS
    if (status := get_status(path)).state is OutputState.ABSENT:
        return COLUMNS, {}
    # A reviewer may have inserted or reordered columns.
    header, lines = read_table(path, lambda headings: set(COLUMNS[:-1]) <= set(headings))
    if not header:
        raise make_protection_error(path, status)
    headings = [*map(heading, header)]
    width = max([len(header), *(len(cells) for _, cells in lines)])
    order = [headings.index(name) if name in headings else width for name in COLUMNS]
    order += [index for index in range(width) if index not in order]

    def reorder(cells: Sequence[str]) -> Row:
        return [cells[index] if index < len(cells) else "" for index in order]

    rows = defaultdict(list)
    for row in (reorder(cells) for _, cells in lines):
        rows[row[_MASK]].append(row)
    return COLUMNS + reorder(header)[len(COLUMNS) :], rows


def update_predictions_table(directory: Path) -> list[list[Row]]:
    """Make the table describe the directory's masks, and return each one's rows in review order.

    Only the rows of masks that have changed since the last update are rewritten.
    """
    path = directory / PREDICTIONS
    header, rows_by_mask = read_predictions_table(directory)
    listed_versions, versions = get_status(path).details.get("masks", {}), {}
    is_incomplete = False
    for mask_path, status in list_outputs(directory).items():
        if "rows" not in status.details:  # a deleted mask, or another kind of file
            continue
        key = str(inert(status.details["rows"][0][_MASK]))
        versions[key] = [status.digest, status.details["run"], status.details["source"]]
        if listed_versions.get(key) != versions[key] or key not in rows_by_mask:
            is_incomplete = True
            rows_by_mask[key] = _merge_rows(
                list(_describe_mask(mask_path, status)), rows_by_mask.get(key, [])
            )
    for key in listed_versions.keys() - versions.keys():
        rows_by_mask[key] = _merge_rows([], rows_by_mask.get(key, []))
    cases = sorted(filter(None, rows_by_mask.values()), key=_get_review_rank)
    if versions != listed_versions or is_incomplete:
        rows = [header, *(row for rows in cases for row in rows)]
        write_table(path, rows, {"masks": versions}, is_merged=True)
    return cases


def _describe_mask(path: Path, status: OutputStatus) -> Iterator[Row]:
    """Yield the rows as they were predicted, with the present volumes if the mask was edited."""
    if status.state is OutputState.UNCHANGED:
        yield from status.details["rows"]
        return
    try:
        mask = with_segments(read_mask(path))
        volumes = measure_volumes(mask)
    except IbunetError:  # such as contours, which have no grid
        volumes = {}
    for row in map(list, status.details["rows"]):
        volume_ml = volumes.get(row[_LABEL], volumes.get(row[_VALUE], 0.0 if volumes else None))
        row[_VOLUME] = "" if volume_ml is None else f"{volume_ml:.6g}"
        row[_FLAGS] = _EDITED
        yield row


def _merge_rows(new_rows: Sequence[Row], old_rows: Sequence[Row]) -> list[Row]:
    """Return the new rows with the reviewer's cells. An old row stays only for such cells."""
    notes = {row[_LABEL]: row for row in old_rows if any(row[len(COLUMNS) :])}
    merged = [row + notes.pop(str(inert(row[_LABEL])), row)[len(COLUMNS) :] for row in new_rows]
    for row in notes.values():
        row[_VOLUME], row[_FLAGS] = "", _REMOVED
    return merged + list(notes.values())


def get_flags(rows: Sequence[Row]) -> list[str]:
    """Return the distinct flags of one mask's rows."""
    return list(dict.fromkeys(flag for row in rows for flag in row[_FLAGS].split("; ") if flag))


def _get_review_rank(rows: Sequence[Row]) -> tuple[bool, str]:
    is_flagged = bool(set(get_flags(rows)) - {_EDITED, _REMOVED})
    # Figures from 0 to 1 sort as text, with a spreadsheet's decimal comma too.
    return not is_flagged, rows[0][_CONFIDENCE].replace(",", ".")
