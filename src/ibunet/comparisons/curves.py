"""Scores as figures: every case, and means over the training size and a corruption's strength."""

import math
from collections.abc import Iterator, Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from ibunet.comparisons.comparison import Comparison
from ibunet.comparisons.rows import Row, pooled
from ibunet.comparisons.trials import CORRUPTIONS, SCORES, grouped
from ibunet.metrics.statistics import Estimate, known_mean

_WIDTH_INCHES = 10
# Okabe and Ito's colours, which stay apart for colour-blind readers.
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")
Styles = Mapping[str, dict[str, Any]]
Point = tuple[float, Row]


def model_styles(comparison: Comparison) -> Styles:
    """A colour and a marker for each model, the same in every figure."""
    models = dict.fromkeys(trial.model for trial in comparison.trials)
    return {
        model: {"color": colour, "marker": marker}
        for model, colour, marker in zip(models, cycle(_COLOURS), cycle("osD^v"))
    }


def draw_cases(comparison: Comparison) -> Figure:
    """A dot for each clean test case, under each model's mean and interval."""
    rows = [row for row in comparison.rows if not row.condition.corruption]
    trials = grouped(comparison.trials, lambda t: (t.training.group, t.condition, t.model))
    figure = Figure(figsize=(_WIDTH_INCHES, 0.8 + 0.36 * len(rows)), layout="constrained")
    panels, styles = figure.subplots(1, len(SCORES), sharey=True), model_styles(comparison)
    for place, row in enumerate(rows):
        cases = known_mean(pooled(trials[row.training, row.condition, row.model]), 2)
        scatter = place + np.random.default_rng(0).uniform(-0.28, 0.28, cases.shape[1])
        for axes, score, values in zip(panels, SCORES, cases, strict=True):
            axes.plot(values, scatter, ".", color=styles[row.model]["color"], alpha=0.45, mew=0)
            found = row.scores[score]
            axes.errorbar(found.mean, place, xerr=_errors([found]), fmt="k|", ms=12, capsize=3)
    names = [", ".join(filter(None, [r.training, r.condition.dataset, r.model])) for r in rows]
    panels[0].set(yticks=range(len(rows)), yticklabels=names, ylim=(len(rows) - 0.5, -0.5))
    for axes, name in zip(panels, SCORES.values(), strict=True):
        _tidy(axes, name, "")
    return figure


def draw_sizes(comparison: Comparison) -> Iterator[tuple[str, Figure]]:
    """For each test set, the clean scores over the number of training cases, if that varies."""
    sizes = {trial.training.group: trial.training.cases or 0 for trial in comparison.trials}
    clean = [row for row in comparison.rows if not row.condition.corruption]
    for dataset, rows in grouped(clean, lambda row: row.condition.dataset).items():
        if len({sizes[row.training] for row in rows}) > 1:
            styles = model_styles(comparison)
            figure, panels = _panels(len(SCORES), styles)
            for axes, (score, name) in zip(panels, SCORES.items(), strict=True):
                _curves(axes, [(sizes[row.training], row) for row in rows], score, styles)
                _tidy(axes, "Training cases", name)
            yield dataset, figure


def draw_strengths(comparison: Comparison, score: str) -> Iterator[tuple[str, Figure]]:
    """For each training and test set, a score over the strength of each corruption."""
    styles = model_styles(comparison)
    for names, rows in grouped(
        comparison.rows, lambda r: (r.training, r.condition.dataset)
    ).items():
        kinds = grouped(rows, lambda row: row.condition.corruption)
        clean = kinds.pop("", [])
        if kinds:
            figure, panels = _panels(len(kinds), styles, sharey=True)
            for axes, (kind, some) in zip(panels, kinds.items(), strict=False):
                _curves(axes, [(r.condition.strength, r) for r in (*clean, *some)], score, styles)
                name, unit = CORRUPTIONS[kind]
                _tidy(axes, f"{name.capitalize()} ({unit or 'strength'})", SCORES[score])
            yield ", ".join(filter(None, names)), figure


def _panels(count: int, styles: Styles, sharey: bool = False) -> tuple[Figure, list[Axes]]:
    """Up to five in a row, under a legend of the models."""
    lines = math.ceil(count / 5)
    columns = math.ceil(count / lines)
    size = min(_WIDTH_INCHES, 2 + 3 * columns), 2.9 * lines + 0.25 * math.ceil(len(styles) / 4)
    figure = Figure(figsize=size, layout="constrained")
    panels = figure.subplots(lines, columns, squeeze=False, sharey=sharey).ravel().tolist()
    for spare in panels[count:]:
        spare.remove()
    keys = [Line2D([], [], **style) for style in styles.values()]
    figure.legend(keys, [*styles], loc="outside upper center", ncols=4, frameon=False)
    return figure, panels[:count]


def _curves(axes: Axes, points: Sequence[Point], score: str, styles: Styles) -> None:
    places = sorted({place for place, _ in points})
    models = grouped(sorted(points, key=lambda point: point[0]), lambda point: point[1].model)
    for index, (model, own) in enumerate(models.items()):
        # A little aside, so that the intervals do not hide each other.
        aside = (index - (len(models) - 1) / 2) * np.ptp(places) * min(0.025, 0.12 / len(models))
        found = [row.scores[score] for _, row in own]
        x, y = [place + aside for place, _ in own], [each.mean for each in found]
        axes.errorbar(x, y, _errors(found), ms=4, elinewidth=0.9, **styles[model])
    axes.set_xticks(places, [f"{place:g}" for place in places])


def _errors(found: Sequence[Estimate]) -> Any:
    return np.abs([[each.mean - each.low, each.high - each.mean] for each in found]).T


def _tidy(axes: Axes, across: str, up: str) -> None:
    axes.set(xlabel=across, ylabel=up if axes.get_yticklabels() else "")
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)
