"""Rows and columns of pictures, sized for a journal's page."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.figure import Figure

from ibunet.outputs import write_output
from ibunet.reports.planes import PLANES, View
from ibunet.volumes.volume import Array

FORMATS = ("png", "pdf", "svg")
FONT_SIZE = 8
_PAGE_INCHES = (6.6, 7.5)
_LEAST_INCHES, _GAP_INCHES = 0.6, 0.04
_LETTERS_PER_INCH = 15


class Sheet:
    """Panels that fill a figure, with widths and heights in the given proportions.

    Titles and keys stand outside of the figure, which grows around them when it is saved.
    """

    def __init__(self, widths: Sequence[float], heights: Sequence[float]) -> None:
        scale = min(_PAGE_INCHES[0] / sum(widths), _PAGE_INCHES[1] / sum(heights))
        # A flat scan gets a wider page, rather than panels too low for their labels.
        scale = max(scale, min(_LEAST_INCHES / min(*widths, *heights), 2 * scale))
        across, down = (scale * np.array(sizes) for sizes in (widths, heights))
        self.width, self.height = (s.sum() + _GAP_INCHES * (len(s) - 1) for s in (across, down))
        self.figure = Figure(figsize=(self.width, self.height))
        self.panels = self.figure.subplots(
            len(heights),
            len(widths),
            squeeze=False,
            width_ratios=widths,
            height_ratios=heights,
            subplot_kw={"xticks": [], "yticks": []},
            gridspec_kw={"left": 0, "right": 1, "bottom": 0, "top": 1}
            | {"wspace": _GAP_INCHES / across.mean(), "hspace": _GAP_INCHES / down.mean()},
        )

    def title(self, panels: Array | Sequence[Axes], text: str, lift: int = 0) -> None:
        """Write above neighbouring panels of the top row, `lift` lines higher than usual."""
        left, right = panels[0].get_position().x0, panels[-1].get_position().x1
        self.figure.text(
            (left + right) / 2,
            1 + (0.05 + 0.17 * lift) / self.height,
            _wrapped(text, (right - left) * self.width),
            ha="center",
            va="bottom",
            fontsize=FONT_SIZE,
            parse_math=False,  # names are the user's text
        )

    def colour_bar(self, colours: ScalarMappable, label: str) -> None:
        """Explain a colour scale, below the panels."""
        width = min(1, 2.4 / self.width)
        place = ((1 - width) / 2, -0.18 / self.height, width, 0.09 / self.height)
        bar = self.figure.colorbar(colours, self.figure.add_axes(place), orientation="horizontal")
        bar.set_label(label, fontsize=FONT_SIZE)
        bar.ax.tick_params(labelsize=FONT_SIZE - 1)


def three_planes(view: View, titles: Sequence[str], each: int = 1) -> tuple[Sheet, Array]:
    """A sheet with `each` columns under every title, and its panels as (column, plane).

    The planes are rows, named and marked with their sides. A lone column is laid flat.
    """
    aspects, columns = [view.aspect(axis) for axis in range(3)], each * len(titles)
    if columns == 1:
        sheet = Sheet([1 / aspect for aspect in aspects], [1])
        panels = sheet.panels
        sheet.title(panels[0], titles[0].replace("\n", ": "), lift=1)
        for axes, name in zip(panels[0], PLANES, strict=True):
            sheet.title([axes], name)
    else:
        sheet = Sheet([1] * columns, aspects)
        panels = sheet.panels.T
        for group, title in zip(panels[:, 0].reshape(-1, each), titles, strict=True):
            sheet.title(group, title, lift=each > 1)
        for axes, name in zip(panels[0], PLANES, strict=True):
            axes.set_ylabel(name, fontsize=FONT_SIZE)
    for index, column in enumerate(panels):
        for axis, axes in enumerate(column):
            view.mark(axes, axis, scale_bar=index == 0)
    return sheet, panels


def _wrapped(text: str, inches: float) -> str:
    """Text with its lines broken to about this width."""
    letters = max(8, int(inches * _LETTERS_PER_INCH))
    return "\n".join(
        textwrap.fill(line, letters, break_on_hyphens=False) for line in text.splitlines()
    )


def save(figure: Figure, path: Path) -> None:
    """Write a figure for print, in the format of the path's ending."""
    # Many journals refuse PDFs with Matplotlib's default Type 3 fonts.
    with write_output(path) as partial, rc_context({"pdf.fonttype": 42}):
        figure.savefig(partial, dpi=300, bbox_inches="tight", pad_inches=0.04)
