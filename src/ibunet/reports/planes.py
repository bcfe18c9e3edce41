"""Cutting volumes in three planes, in true proportions and as radiologists look at them.

Places are in millimetres along the scan's axes S, A and R, from the corner of its first voxel.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from matplotlib.axes import Axes
from matplotlib.image import AxesImage
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from scipy import ndimage

from ibunet.volumes.geometry import Orientation
from ibunet.volumes.volume import Array, Volume

PLANES = ("Axial", "Coronal", "Sagittal")  # across S, A and R
_SIDES = ("RLAP", "RLSI", "APSI")  # at left, right, top and bottom
_LEGIBLE: dict[str, Any] = {
    "color": "white",
    "fontsize": 7,
    "path_effects": [withStroke(linewidth=1.4, foreground="black")],
}
_BARS_MM = np.outer(10.0 ** np.arange(-3, 4), (1, 2, 5)).ravel()


@dataclass(frozen=True)
class Grid:
    """Values whose last three axes are S, A and R, and their place in the scan."""

    values: Array
    voxel_mm: Array
    corner_mm: Array

    @classmethod
    def of(cls, voxels: Array, scan: Volume) -> Self:
        """Voxels that are stored as the scan's are."""
        turn = Orientation.of(scan.affine)
        return cls(turn.view(voxels), np.array(turn.spacing_mm(scan)), np.zeros(3))

    @property
    def bounds_mm(self) -> Array:
        """The low and the high end of each axis, of shape (3, 2)."""
        return np.column_stack(
            [self.corner_mm, self.corner_mm + self.voxel_mm * self.values.shape[-3:]]
        )

    def cut(self, axis: int, at_mm: Array) -> Array:
        """The slice across `axis` that is nearest to a point."""
        index = int((at_mm - self.corner_mm)[axis] // self.voxel_mm[axis])
        layers = np.moveaxis(self.values, axis - 3, 0)
        return layers[min(max(index, 0), len(layers) - 1)]


def ct_window(low: float, high: float) -> tuple[float, float]:
    """Soft tissue and these values. From air to bone, all soft tissue would be one grey."""
    return min(low, -160), max(high, 240)


def deepest_point(region: Grid) -> Array:
    """The innermost point of a region's largest axial slice; the grid's middle if it is empty."""
    areas = region.values.sum(axis=(1, 2))
    if not areas.any():
        return region.bounds_mm.mean(axis=1)
    padded = np.pad(region.values[areas.argmax()], 1)
    depths = np.array(ndimage.distance_transform_edt(padded, region.voxel_mm[1:]))[1:-1, 1:-1]
    index = [areas.argmax(), *np.unravel_index(depths.argmax(), depths.shape)]
    return region.corner_mm + (np.array(index) + 0.5) * region.voxel_mm


@dataclass(frozen=True)
class View:
    """The three planes through the point `at_mm` of a scan, within (3, 2) `bounds_mm`.

    `window` holds the intensities that are black and white; by default nearly all that are seen.
    """

    scan: Grid
    at_mm: Array
    bounds_mm: Array
    window: Sequence[float] | None = None

    def aspect(self, axis: int) -> float:
        """A plane's height over its width."""
        height, width = np.delete(np.ptp(self.bounds_mm, axis=1), axis)
        return height / width

    def seen(self, grid: Grid) -> list[Array]:
        """The part of each of a grid's three slices that lies within the view."""
        low, high = ((self.bounds_mm.T - grid.corner_mm) / grid.voxel_mm).round(3)
        box = [slice(max(0, int(a)), math.ceil(b)) for a, b in zip(low, high, strict=True)]
        planes = ((box[1], box[2]), (box[0], box[2]), (box[0], box[1]))
        return [grid.cut(axis, self.at_mm)[..., a, b] for axis, (a, b) in enumerate(planes)]

    def paint(self, axes: Axes, grid: Grid, axis: int, **style: Any) -> AxesImage:
        """Draw a grid's slice where it lies in the scan."""
        rows, columns = np.delete(grid.bounds_mm, axis, 0).tolist()
        image = axes.imshow(
            grid.cut(axis, self.at_mm),
            origin="lower",
            extent=(columns[0], columns[1], rows[0], rows[1]),
            interpolation="bilinear",
            interpolation_stage="data",
            **style,
        )
        rows, columns = np.delete(self.bounds_mm, axis, 0)
        axes.set(xlim=columns[::-1], ylim=rows, aspect="equal", facecolor="black")
        return image

    def paint_scan(self, axes: Axes, axis: int) -> None:
        """Draw the scan's slice in grey."""
        seen = np.concatenate(self.seen(self.scan), axis=None)
        window = self.window or np.percentile(seen, [0.5, 99.8])
        self.paint(axes, self.scan, axis, cmap="gray", clim=window)

    def outline(self, axes: Axes, region: Array, axis: int, **style: Any) -> None:
        """Draw the edge of a region within the scan's slice."""
        for box in ndimage.find_objects(region.view(np.uint8)):  # none if it is empty
            steps = zip(box, np.delete(self.scan.voxel_mm, axis), strict=True)
            # Padded, so that a contour closes at the box's edge.
            rows, columns = ((np.arange(s.start - 1, s.stop + 1) + 0.5) * mm for s, mm in steps)
            axes.contour(columns, rows, np.pad(region[box], 1).astype(float), [0.5], **style)

    def mark(self, axes: Axes, axis: int, *, scale_bar: bool) -> None:
        """Write the patient's sides at the edges, and the scale in a corner."""
        for side, place in zip(_SIDES[axis], [(0, 0.5), (1, 0.5), (0.5, 1), (0.5, 0)], strict=True):
            note(axes, side, *place)
        if scale_bar:
            width_mm = np.delete(np.ptp(self.bounds_mm, axis=1), axis)[1]
            bar_mm = _BARS_MM[np.abs(np.log(_BARS_MM / (width_mm / 5))).argmin()]
            edge = [withStroke(linewidth=2.4, foreground="black")]
            ends = (0.03, 0.03 + bar_mm / width_mm)
            axes.add_artist(
                Line2D(
                    ends, (0.03, 0.03), color="white", transform=axes.transAxes, path_effects=edge
                )
            )
            axes.annotate(
                f"{bar_mm:g} mm",
                (0.03, 0.03),
                (0, 3),
                xycoords="axes fraction",
                textcoords="offset points",
                **_LEGIBLE,
            )


def note(axes: Axes, text: str, x: float, y: float) -> None:
    """Write just inside a picture's frame, at shares x and y of it that are 0, 0.5 or 1."""
    axes.annotate(
        text,
        (x, y),
        (3 - 6 * x, 3 - 6 * y),
        xycoords="axes fraction",
        textcoords="offset points",
        ha=("left", "center", "right")[int(2 * x)],
        va=("bottom", "center", "top")[int(2 * y)],
        **_LEGIBLE,
    )
