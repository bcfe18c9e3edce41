"""The cases on which the models do worst, as contours over the scans."""

from collections.abc import Iterator, Sequence

import numpy as np
from matplotlib.figure import Figure

from ibunet.comparisons.trials import Sight, Trial, grouped
from ibunet.datasets.modality import Intensities
from ibunet.metrics.statistics import known_mean
from ibunet.reports.overlay import Segmentation, draw_overlay
from ibunet.reports.planes import Grid, View, ct_window, deepest_point
from ibunet.volumes.volume import Array, membership

_CLEAN_CASES, _MOST_MODELS = 3, 4


def draw_worst(trials: Sequence[Trial]) -> Iterator[tuple[str, Figure]]:
    """Of each test set, the worst clean cases, and the worst at each corruption's strongest."""
    kinds = grouped(trials, lambda trial: (trial.condition.dataset, trial.condition.corruption))
    for (_, corruption), some in kinds.items():
        strongest = max(trial.condition.strength for trial in some)
        tested = [trial for trial in some if trial.condition.strength == strongest]
        for case, beside in _ranked(tested)[: 1 if corruption else _CLEAN_CASES]:
            first, parts = beside[0], [case, str(beside[0].condition).removeprefix("clean")]
            if first.training.name:
                parts.append(f"trained on {first.training.name}, seed {first.seed}")
            yield "; ".join(filter(None, parts)), _draw(case, beside)


def _dice(trial: Trial, case: str) -> float:
    return float(np.nan_to_num(known_mean(trial.values[case][:, 0], 0), nan=1))


def _ranked(trials: Sequence[Trial]) -> list[tuple[str, list[Trial]]]:
    """Each case, with the trials of its worst training and seed; by the models' mean Dice."""
    runs = grouped(trials, lambda trial: (trial.training, trial.seed)).values()
    pairs = [(case, beside) for beside in runs for case in beside[0].values]
    pairs.sort(key=lambda pair: np.mean([_dice(trial, pair[0]) for trial in pair[1]]))
    return [same[0] for same in grouped(pairs, lambda pair: pair[0]).values()]


def _draw(case: str, trials: Sequence[Trial]) -> Figure:
    """Cut through the largest mistake of the worst model."""
    worst = sorted(trials, key=lambda trial: _dice(trial, case))[:_MOST_MODELS]
    sights = {trial: trial.look(case) for trial in worst}
    seen = sights[worst[0]]
    image, window = Grid.of(seen.scan.channels[0], seen.scan), None
    if Intensities.of(image.values).has_air_or_fat and seen.reference.any():
        window = ct_window(*np.percentile(seen.scan.channels[0][seen.reference > 0], [0.5, 99.5]))
    at_mm = deepest_point(Grid.of(_mistakes(seen), seen.scan))
    shown = [
        Segmentation(
            f"{trial.model}\nDice {_dice(trial, case):.3f}",
            Grid.of(sights[trial].predicted, seen.scan),
            sights[trial].predicted_labels,
        )
        for trial in trials
        if trial in sights
    ]
    reference = Segmentation("reference", Grid.of(seen.reference, seen.scan), seen.reference_labels)
    return draw_overlay(View(image, at_mm, image.bounds_mm, window), shown, reference)


def _mistakes(sight: Sight) -> Array:
    """Where the masks differ in any label; the reference if they do not."""
    alike = sight.predicted_labels == sight.reference_labels
    either = np.not_equal if alike else np.logical_or  # so that the labels meet few voxels
    masks = sight.predicted.T, sight.reference.T  # in the order that files store them
    suspect = either(*masks)
    predicted, reference = (mask[suspect] for mask in masks)
    wrong = np.zeros(len(predicted), bool)
    for ours, theirs in zip(sight.predicted_labels, sight.reference_labels, strict=True):
        wrong |= membership(predicted, ours.values) != membership(reference, theirs.values)
    suspect[suspect.copy()] = wrong
    return suspect.T if wrong.any() else sight.reference > 0
