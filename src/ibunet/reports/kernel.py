"""The centre-surround kernel's geometry."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.colors import TwoSlopeNorm
from matplotlib.figure import Figure, SubFigure

from ibunet.reports.planes import Grid
from ibunet.reports.sheet import FONT_SIZE
from ibunet.volumes.volume import Array


def draw_kernels(kernels: Sequence[tuple[str, Grid, int]]) -> Figure:
    """A row for each On kernel, in true proportions: cut open, in sections and as a profile.

    Each comes with its title and with the axis that runs across the slices.
    """
    figure = Figure(figsize=(7.4, 2.2 * len(kernels)), layout="constrained")
    rows = figure.subfigures(len(kernels), squeeze=False)[:, 0]
    for row, (title, kernel, across) in zip(rows, kernels, strict=True):
        row.suptitle(title.replace("\n", ": "), fontsize=FONT_SIZE + 1, parse_math=False)
        _draw_row(row, kernel, across)
    return figure


def _draw_row(row: SubFigure, kernel: Grid, across: int) -> None:
    order = [across, *np.delete(range(3), across)]
    weights, voxel_mm = kernel.values.transpose(order), kernel.voxel_mm[order]
    middle = len(weights) // 2
    edges = [(np.arange(len(weights) + 1) - len(weights) / 2) * mm for mm in voxel_mm]
    # The surround is far weaker than the centre, so each sign has a scale of its own.
    low, high = min(weights.min(), -1e-3), max(weights.max(), 1e-3)  # a learnt one may lose a sign
    on = ScalarMappable(TwoSlopeNorm(0, 1.6 * low, high), "RdBu_r")
    grid = row.add_gridspec(1, 4, width_ratios=(1.15, 1, 1, 1.25))
    _cut_open(row.add_subplot(grid[0], projection="3d"), weights, edges, on)
    for place, title, section, down in (
        (grid[1], "On, within a slice", weights[middle], edges[1]),
        (grid[2], "On, across slices", weights[:, middle], edges[0]),
    ):
        axes = row.add_subplot(place)
        axes.pcolormesh(edges[2], down, on.to_rgba(section), edgecolors="white", linewidth=0.4)
        axes.set_aspect("equal")
        _name(axes, title)
    bar = row.colorbar(on, ax=axes, shrink=0.75, ticks=[low, 0, high], format="%.2g")
    bar.ax.tick_params(labelsize=FONT_SIZE - 1)
    axes = row.add_subplot(grid[3])
    at_mm, line = (edges[2][1:] + edges[2][:-1]) / 2, weights[middle, middle]
    axes.axhline(0, color="0.7", linewidth=0.6)
    axes.plot(at_mm, line, "o-", color="#b2182b", markersize=3, linewidth=1, label="On")
    axes.plot(at_mm, -line, "s--", color="#2166ac", markersize=3, linewidth=1, label="Off")
    axes.legend(
        fontsize=FONT_SIZE - 1, frameon=False, loc="upper right", handlelength=1.4, borderpad=0
    )
    axes.spines[["top", "right"]].set_visible(False)
    _name(axes, "Through the centre")
    axes.set_ylabel("Weight", fontsize=FONT_SIZE, labelpad=1)


def _cut_open(axes: Any, weights: Array, edges: Sequence[Array], colours: ScalarMappable) -> None:
    """The voxels without the upper front quarter, so that the centre shows."""
    filled, middle = np.ones(weights.shape, bool), len(weights) // 2
    filled[middle + 1 :, middle:] = False
    z, y, x = np.meshgrid(*edges, indexing="ij")
    faces = colours.to_rgba(weights.ravel()).reshape(*weights.shape, 4)
    axes.voxels(x, y, z, filled, facecolors=faces, edgecolors="0.25", linewidth=0.25, shade=False)
    axes.set_box_aspect([np.ptp(side) for side in edges[::-1]], zoom=1.1)
    axes.view_init(30, 62)
    axes.set_proj_type("ortho")
    axes.set_axis_off()
    axes.set_title("On, cut open", fontsize=FONT_SIZE)


def _name(axes: Axes, title: str) -> None:
    axes.set_title(title, fontsize=FONT_SIZE)
    axes.set_xlabel("mm", fontsize=FONT_SIZE, labelpad=1)
    axes.tick_params(labelsize=FONT_SIZE - 1, length=2, pad=1.5)
