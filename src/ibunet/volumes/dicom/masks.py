"""Reading the RTSTRUCT and SEG files of one scan."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from ibunet.errors import IbunetError
from ibunet.volumes.dicom import rtstruct, seg
from ibunet.volumes.dicom.headers import read_header, refusing, silence, text
from ibunet.volumes.series import Series
from ibunet.volumes.structures import Drawing, Piece
from ibunet.volumes.volume import Volume


def read(series: Series) -> Drawing:
    """The structures of all its files."""
    silence()
    structures, grids = [], []
    for number, file in enumerate(series.files):
        with refusing(series.at(file)):
            dataset = read_header(file)
            reader = seg if text(dataset, "Modality") == "SEG" else rtstruct
            drawing = reader.read(dataset, series.at(file))
        grids += drawing.grids
        for each in drawing.structures:
            pieces = partial(_guarded, each.pieces, each.segment.name, each.frame, series.at(file))
            structures.append(replace(each, pieces=pieces, file=number))
    return Drawing(structures, grids)


def _guarded(
    pieces: Callable[[Volume], Iterator[Piece]], name: str, frame: str, mask: Series, grid: Volume
) -> Iterator[Piece]:
    with refusing(mask):
        scan = grid.series
        if scan and not (scan.uid in mask.refers or scan.aligned_with(mask) or scan.frame == frame):
            raise IbunetError(
                "It was drawn on another scan: the series and the frames of reference differ.",
                "Check that the two belong together.",
            )
        try:
            yield from pieces(grid)
        except IbunetError as error:
            error.found = f"Structure {name!r}: {error.found}"
            raise
