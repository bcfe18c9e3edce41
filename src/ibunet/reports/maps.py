"""A network's inner maps, beside or over the scan."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from matplotlib import colormaps
from matplotlib.cm import ScalarMappable
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from scipy import linalg

from ibunet.reports.planes import PLANES, Grid, View, note
from ibunet.reports.sheet import FONT_SIZE, Sheet, three_planes
from ibunet.volumes.volume import Array


def draw_responses(view: View, responses: Sequence[tuple[str, Grid]]) -> Figure:
    """The scan, and the positive part of each On response and of its negative, the Off response."""
    sheet, panels = three_planes(view, [title for title, _ in responses], each=3)
    for columns, (_, response) in zip(panels.reshape(-1, 3, 3), responses, strict=True):
        top = np.percentile(np.abs(np.concatenate(view.seen(response), axis=None)), 99) or 1
        on, off = (replace(response, values=sign * response.values / top) for sign in (1, -1))
        for axis in range(3):
            view.paint_scan(columns[0, axis], axis)
            view.paint(columns[1, axis], on, axis, cmap="inferno", clim=(0, 1))
            image = view.paint(columns[2, axis], off, axis, cmap="inferno", clim=(0, 1))
        for axes, name in zip(columns[:, 0], ("Scan", "On", "Off"), strict=True):
            sheet.title([axes], name)
    sheet.colour_bar(image, "Response, relative to its 99th percentile")
    return sheet.figure


def draw_features(
    view: View, axis: int, features: Sequence[tuple[str, tuple[Grid, Grid], bool]]
) -> Figure:
    """In one plane, the scan and a few channels: of stage 1, and of each half of stage 2.

    Each model comes with its title, its two stages, and whether the halves are On and Off.
    """
    sheet = Sheet([1] * (4 if len(features) == 1 else 3 * len(features)), [view.aspect(axis)] * 3)
    groups = np.split(sheet.panels, len(features), axis=1)
    for panels, (title, (first, second), on_off) in zip(groups, features, strict=True):
        sheet.title(panels[0], title)
        view.paint_scan(panels[0, 0], axis)
        view.mark(panels[0, 0], axis, scale_bar=True)
        on, off = np.split(np.arange(len(second.values)), 2)
        _draw_channels(view, axis, panels[0, 1:], first, np.arange(len(first.values)), "")
        _draw_channels(view, axis, panels[1], second, on, "On " if on_off else "")
        _draw_channels(view, axis, panels[2], second, off, "Off " if on_off else "")
    for axes, name in zip(sheet.panels[:, 0], ("Stage 1", "Stage 2", "Stage 2"), strict=True):
        axes.set_ylabel(name, fontsize=FONT_SIZE)
    scale = ScalarMappable(Normalize(0, 1))
    sheet.colour_bar(scale, f"{PLANES[axis]} feature maps by channel, each within its own range")
    return sheet.figure


def _draw_channels(
    view: View, axis: int, row: Array, stage: Grid, channels: Array, prefix: str
) -> None:
    cuts = view.seen(stage)[axis]
    # Pivoting takes the channel that varies most, then each time the one least like those taken.
    varying = cuts[channels].reshape(len(channels), -1).T
    order = linalg.qr(varying - varying.mean(axis=0), mode="r", pivoting=True)[1]
    for axes, channel in zip(row, channels[order], strict=False):
        one = replace(stage, values=stage.values[channel])
        view.paint(axes, one, axis, clim=np.percentile(cuts[channel], [0.5, 99.5]))
        note(axes, f"{prefix}{channel + 1}", 0, 1)
    for axes in row[len(channels) :]:
        axes.set_axis_off()


def draw_attention(view: View, maps: Sequence[tuple[str, Grid]]) -> Figure:
    """Each Grad-CAM map over the scan, relative to the highest value seen, and clear at 0."""
    sheet, panels = three_planes(view, [title for title, _ in maps])
    shares = np.linspace(0, 1, 256)
    colours = colormaps["turbo"](shares)
    colours[:, 3] = 0.65 * np.minimum(1, 4 * shares)
    for column, (_, attention) in zip(panels, maps, strict=True):
        top = max(cut.max() for cut in view.seen(attention)) or 1
        for axis, axes in enumerate(column):
            view.paint_scan(axes, axis)
            view.paint(axes, attention, axis, cmap=ListedColormap(colours), clim=(0, top))
    scale = ScalarMappable(Normalize(0, 1), ListedColormap(colours))
    sheet.colour_bar(scale, "Grad-CAM, relative to its highest value in these planes")
    return sheet.figure
