"""Confidence intervals and paired tests, in which the patient is the independent unit.

A table of scores has a row per case and a column per label, with NaN where a score does not apply.
`patients` has a key per row, which is equal for the cases of one patient.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import stats

from ibunet.volumes.volume import Array

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Estimate:
    """A mean and its 95% confidence interval, whose ends are NaN for a single patient."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan


@dataclass(frozen=True)
class Difference(Estimate):
    """A model's mean minus its baseline's, with Wilcoxon's p before and after Holm's correction."""

    p: float = math.nan
    holm_p: float = math.nan


def known_mean(values: Array, axis: int) -> Array:
    """The mean of what is not NaN; NaN where nothing is."""
    known = ~np.isnan(values)
    with np.errstate(invalid="ignore"):
        return np.where(known, values, 0).sum(axis) / known.sum(axis)


def estimate(table: Array, patients: Array, highest: float = math.inf) -> Estimate:
    """The mean over cases and then labels, with Student's interval, cut to the score's range."""
    scored = ~np.isnan(table).all(axis=1)
    found = _interval(_shares(table[scored]), patients[scored])
    return Estimate(found.mean, *np.clip([found.low, found.high], 0, highest).tolist())


def difference(table: Array, baseline: Array, patients: Array) -> Difference:
    """Of two tables of the same cases. The two-sided test leaves out patients that tie."""
    paired = ~np.isnan(table).all(axis=1) & ~np.isnan(baseline).all(axis=1)
    table, baseline, patients = table[paired], baseline[paired], patients[paired]
    found = _interval(_shares(table) - _shares(baseline), patients)
    sums, counts = _sum_by_patient(known_mean(table, 1) - known_mean(baseline, 1), patients)
    gaps = np.round(sums / counts, 10)  # so that equal differences get equal ranks
    untested = 1.0 if gaps.size else math.nan
    p = float(stats.wilcoxon(gaps[gaps != 0]).pvalue) if gaps.any() else untested
    return Difference(found.mean, found.low, found.high, p)


def holm(ps: Sequence[float]) -> list[float]:
    """The p-values corrected for their number. A NaN is no test, and stays one."""
    order = sorted((at for at, p in enumerate(ps) if not math.isnan(p)), key=ps.__getitem__)
    corrected, highest = [math.nan] * len(ps), 0.0
    for rank, at in enumerate(order):
        corrected[at] = highest = min(1.0, max(highest, (len(order) - rank) * ps[at]))
    return corrected


def _shares(table: Array) -> Array:
    """One value per case, whose plain mean is the mean over cases and then over labels.

    Where every label applies to every case, it is the case's mean over the labels.
    """
    table = table[:, ~np.isnan(table).all(axis=0)]
    if not table.size:
        return np.zeros(0)
    means, weights = known_mean(table, 0), len(table) / (~np.isnan(table)).sum(axis=0)
    return means.mean() + (np.nan_to_num(table - means) * weights).mean(axis=1)


def _sum_by_patient(values: Array, patients: Array) -> tuple[Array, Array]:
    """Return each patient's sum of `values`, and their number of cases."""
    _, indices, counts = np.unique(patients, return_inverse=True, return_counts=True)
    return np.bincount(indices, values), counts


def _interval(values: Array, patients: Array) -> Estimate:
    """Use the cluster-robust standard error, which is the usual one for one case per patient."""
    if not len(values):
        return Estimate()
    mean = float(values.mean())
    residuals, _ = _sum_by_patient(values - mean, patients)
    if (patient_count := len(residuals)) < 2:
        return Estimate(mean)
    error = residuals.std(ddof=1) * math.sqrt(patient_count) / len(values)
    half = float(stats.t.ppf((1 + CONFIDENCE) / 2, patient_count - 1) * error)
    return Estimate(mean, mean - half, mean + half)
