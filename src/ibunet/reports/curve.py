"""The learning curve."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from ibunet.storage import atomic
from ibunet.volumes.volume import Array

_POINTS = 100


def draw_curve(history: Array, path: Path) -> None:
    """Draw rows of (loss, right, predicted, labelled voxels), one per step, as a PNG file."""
    steps = np.arange(1, len(history) + 1)
    groups = np.array_split(
        np.column_stack([steps, history]), max(1, min(_POINTS, len(steps) // 5))
    )
    step, loss, right, predicted, labelled = np.array([rows.mean(axis=0) for rows in groups]).T
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    left, other = figure.subplots(1, 2)
    left.plot(steps, history[:, 0], color="C0", alpha=0.25, linewidth=0.6)
    left.plot(step, loss, ".-", color="C0", markersize=2)
    left.set(title="Loss (cross-entropy minus soft Dice)")
    other.plot(step, 2 * right / np.maximum(predicted + labelled, 1e-9), ".-C2", markersize=2)
    other.set(title="Dice on augmented training patches", ylim=(0, 1))
    for axes in (left, other):
        axes.set_xlabel("Step")
        axes.grid(alpha=0.3)
        axes.spines[["top", "right"]].set_visible(False)
    with atomic(path) as partial:
        figure.savefig(partial, dpi=110, format="png")
