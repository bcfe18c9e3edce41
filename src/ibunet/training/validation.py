"""Out-of-fold scores, and the postprocessing that they justify."""

import math
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from ibunet.datasets.folds import Folds, unrelated
from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.summary import CaseSummary
from ibunet.inference.components import postprocess
from ibunet.inference.model import Model
from ibunet.metrics.results import TRAINING_GROUP, UNEDITED_GROUP, Evaluation, score_case
from ibunet.metrics.scores import TOLERANCE_MM, dice, get_voxel_metric, label_pairs
from ibunet.models.card import ModelCard, Postprocessing, Validation
from ibunet.models.folder import VALIDATION, members
from ibunet.progress import OnProgress, Progress
from ibunet.volumes.volume import Array

Pairs = Callable[[], Iterable[tuple[Array, Array]]]  # predictions and references, read anew


def validate(
    folder: Path,
    card: ModelCard,
    summaries: Sequence[CaseSummary],
    device: torch.device,
    progress: OnProgress,
) -> ModelCard:
    """Predict each case by the network that never saw it; write the scores; complete the card."""
    labels, folds = card.decoding_labels, card.settings.folds
    cases = [s.case for s in summaries if any(s.case.name in fold for fold in folds)]
    number = {case.name: index for index, case in enumerate(cases)}
    spacings = {}
    # On disk, as they may be many; outside the model folder, as that gets shared.
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{index}.npz") for index in range(len(cases))]
        for member in members(folder, card.settings):
            model = Model(card, [member], device)
            for name in member.held_out:
                scan, reference = cases[number[name]].read()
                predicted = model.segment(
                    scan, cases[number[name]].images[0], flips=True, allow_mismatch=True
                ).mask.voxels
                np.savez_compressed(files[number[name]], predicted=predicted, reference=reference)
                spacings[name] = get_voxel_metric(scan.affine)
                progress(Progress("Validating", len(spacings), len(cases)))

        def pairs() -> Iterator[tuple[Array, Array]]:
            for file in files:
                with np.load(file) as stored:
                    yield stored["predicted"], stored["reference"]

        rule, before = choose_postprocessing(pairs, labels)
        scores = {
            name: score_case(postprocess(p, labels, rule), r, labels, spacings[name], TOLERANCE_MM)
            for name, (p, r) in zip(number, pairs(), strict=True)
        }
    evaluation = Evaluation(scores, TOLERANCE_MM, _mark_cases(summaries, folds))
    evaluation.write_csv(folder / VALIDATION)
    validation = Validation(dice_before_postprocessing=before, dice=evaluation.mean.dice)
    return card.model_copy(update={"postprocessing": rule, "validation": validation})


def _mark_cases(summaries: Sequence[CaseSummary], folds: Folds) -> dict[str, str]:
    """Return the group of each case that is no independent test of its fold."""
    groups = {s.case.name: UNEDITED_GROUP for s in summaries if s.is_unedited_prediction}
    for fold in folds:
        held_out = [s for s in summaries if s.case.name in fold]
        independent = unrelated(held_out, [s for s in summaries if s.case.name not in fold])
        groups |= {s.case.name: TRAINING_GROUP for s in held_out if s not in independent}
    return groups


def choose_postprocessing(pairs: Pairs, labels: LabelScheme) -> tuple[Postprocessing, float]:
    """The rule under which some label's Dice rises and none falls, and the Dice without a rule."""

    def label_dice(rule: Postprocessing) -> Array:
        rows = [
            [dice(a, b) for _, a, b in label_pairs(postprocess(p, labels, rule), r, labels)]
            for p, r in pairs()
        ]
        return np.ma.masked_invalid(rows).mean(axis=0).filled(math.nan)

    rule = Postprocessing()
    before = best = label_dice(rule)

    def consider(candidate: Postprocessing) -> None:
        nonlocal rule, best
        scores = label_dice(candidate)
        if (scores > best).any() and not (scores < best).any():
            rule, best = candidate, scores

    consider(Postprocessing(foreground=True))
    names = [label.name for label in labels.labels]
    if len(names) > 1 and not labels.regions:
        # Labels that exclude each other do not affect each other, so one pass judges them all.
        each = label_dice(rule.model_copy(update={"labels": tuple(names)}))
        names = [name for name, helps in zip(names, each > best, strict=True) if helps]
        rule = rule.model_copy(update={"labels": tuple(names)})
    elif len(names) > 1:
        for name in names:
            consider(rule.model_copy(update={"labels": (*rule.labels, name)}))
    return rule, float(np.nanmean(before))
