"""From trials to rows of statistics. A case counts once, however many runs tested it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import repeat

import numpy as np

from ibunet.comparisons.trials import SCORES, Condition, Trial, grouped
from ibunet.metrics.statistics import Difference, Estimate, difference, estimate, holm, known_mean
from ibunet.volumes.volume import Array


@dataclass(frozen=True)
class Row:
    """One model under one condition. The mappings' keys are "dice", "surface_dice" and "hd95".

    Attributes:
        training: The training sets that are pooled.
        label: Empty for the mean over the labels.
        runs: How many trained models are pooled.
        sds: Between the training sets' means or, if there is one set, the seeds'.
        differences: From the `baseline`, over the runs that both have; empty without one.
    """

    training: str
    condition: Condition
    model: str
    label: str
    runs: int
    cases: int
    scores: Mapping[str, Estimate]
    sds: Mapping[str, float]
    baseline: str
    differences: Mapping[str, Difference]


def pooled(trials: Sequence[Trial], label: str = "") -> Array:
    """(`SCORES`, cases, labels), with each case averaged over the trials that have it."""
    by_case = grouped((item for t in trials for item in t.values.items()), lambda item: item[0])
    cases = [np.array([values for _, values in by_case[case]]) for case in sorted(by_case)]
    table = np.array([known_mean(values, 0) for values in cases]).transpose(2, 0, 1)
    return table[..., [label in ("", name) for name in trials[0].labels]]


def _get_patients(trials: Sequence[Trial]) -> Array:
    """Return a patient key for each case of `pooled`."""
    keys = {case: min(group) for trial in trials for group in trial.patients for case in group}
    cases = sorted({case for trial in trials for case in trial.values})
    return np.array([keys.get(case, case) for case in cases])


def make_rows(
    trials: Sequence[Trial],
    baselines: Mapping[str, str],
    *,
    training: Callable[[Trial], str] = lambda trial: trial.training.group,
    labels: Callable[[Trial], Sequence[str]] = lambda _: [""],
) -> list[Row]:
    """A row for each training, condition, label and model. Holm's family is all of them."""
    rows = []
    for (name, condition), some in grouped(trials, lambda t: (training(t), t.condition)).items():
        by_model = grouped(some, lambda trial: trial.model)
        for label in dict.fromkeys(label for trial in some for label in labels(trial)):
            for model, own in by_model.items():
                tables, baseline = pooled(own, label), baselines.get(model, "")
                estimates = map(estimate, tables, repeat(_get_patients(own)), (1, 1, math.inf))
                rows.append(
                    Row(
                        training=name,
                        condition=condition,
                        model=model,
                        label=label,
                        runs=len(own),
                        cases=int((~np.isnan(tables[0])).any(axis=1).sum()),
                        scores=dict(zip(SCORES, estimates, strict=True)),
                        sds=_sds(own, label),
                        baseline=baseline,
                        differences=_differences(own, by_model.get(baseline, []), label),
                    )
                )
    for score in SCORES:
        tested = [at for at, row in enumerate(rows) if row.differences]
        for at, p in zip(
            tested, holm([rows[at].differences[score].p for at in tested]), strict=True
        ):
            old = rows[at].differences
            rows[at] = replace(rows[at], differences={**old, score: replace(old[score], holm_p=p)})
    return rows


def _sds(trials: Sequence[Trial], label: str) -> dict[str, float]:
    sets = grouped(trials, lambda trial: trial.training)
    parts = list(sets.values()) if len(sets) > 1 else [[trial] for trial in trials]
    if len(parts) < 2:
        return dict.fromkeys(SCORES, math.nan)
    means = np.array([known_mean(known_mean(pooled(part, label), 1), 1) for part in parts])
    sds = np.ma.masked_invalid(means).std(axis=0, ddof=1).filled(math.nan)
    return dict(zip(SCORES, sds.tolist(), strict=True))


def _differences(
    own: Sequence[Trial], baseline: Sequence[Trial], label: str
) -> dict[str, Difference]:
    others = {(trial.training, trial.seed): trial for trial in baseline}
    own = [trial for trial in own if (trial.training, trial.seed) in others]
    if not own:
        return {}
    theirs = pooled([others[trial.training, trial.seed] for trial in own], label)
    differences = map(difference, pooled(own, label), theirs, repeat(_get_patients(own)))
    return dict(zip(SCORES, differences, strict=True))
