"""Intervals and paired tests, against arithmetic done by hand and against SciPy."""

import math

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

from ibunet.comparisons.comparison import Comparison
from ibunet.comparisons.trials import Condition, Training, Trial
from ibunet.metrics.results import CaseScores, Evaluation
from ibunet.metrics.statistics import estimate, holm

BEFORE = [0.70, 0.72, 0.74, 0.76, 0.78, 0.80]
GAINS = [0.05, 0.04, -0.01, 0.03, 0.06, 0.02]
AFTER = np.add(BEFORE, GAINS)


def trial(model, dices, names="abcdef", **options):
    cases = {
        name: {"x": CaseScores(dice, dice, 10 * dice, 0)}
        for name, dice in zip(names, dices, strict=False)
    }
    return Trial(model, Evaluation(cases, 1), None, **options)


def rows(*trials):
    return Comparison("", trials, {"B": "A"}).rows


def test_a_case_worked_by_hand():
    a, b = rows(trial("A", BEFORE), trial("B", AFTER))
    # The SD is sqrt(0.007 / 5), and Student's 97.5th percentile at 5 degrees is 2.5706.
    half = 2.5706 * math.sqrt(0.007 / 5 / 6)
    assert [*vars(a.scores["dice"]).values()] == pytest.approx(
        [0.75, 0.75 - half, 0.75 + half], abs=1e-5
    )
    # Only the smallest gain is negative. Of 64 sign patterns, 2 per side are as extreme.
    found = b.differences["dice"]
    assert (found.mean, found.p) == pytest.approx((0.19 / 6, 4 / 64))
    assert found.p == pytest.approx(stats.wilcoxon(AFTER, BEFORE).pvalue)
    assert (found.low, found.high) == pytest.approx(
        stats.ttest_rel(AFTER, BEFORE).confidence_interval()
    )
    assert b.differences["hd95"].mean == pytest.approx(1.9 / 6)
    assert not a.differences


def test_more_scans_of_a_patient_are_not_more_evidence():
    options = {"names": "aAbBcCdDeEfF", "patients": ["aA", "bB", "cC", "dD", "eE", "fF"]}
    twice = rows(
        trial("A", np.repeat(BEFORE, 2), **options), trial("B", np.repeat(AFTER, 2), **options)
    )[1]
    once = rows(trial("A", BEFORE), trial("B", AFTER))[1]
    assert twice.cases == 12
    assert vars(twice.scores["dice"]) == pytest.approx(vars(once.scores["dice"]))
    assert vars(twice.differences["dice"]) == pytest.approx(vars(once.differences["dice"]))


def test_more_seeds_are_not_more_cases():
    seeds = [
        trial(model, np.add(dices, shift), seed=seed)
        for model, dices in (("A", BEFORE), ("B", AFTER))
        for seed, shift in enumerate([-0.01, 0, 0.01])
    ]
    _, b = rows(*seeds)
    assert (b.runs, b.cases, b.differences["dice"].p) == (3, 6, pytest.approx(4 / 64))
    assert b.sds["dice"] == pytest.approx(0.01)


def test_folds_pool_their_cases_and_give_an_sd():
    (row,) = rows(
        trial("A", [0.5, 0.7], "ab", training=Training("1", "folds")),
        trial("A", [0.8, 0.9, 1], "cde", training=Training("2", "folds")),
    )
    assert (row.cases, row.scores["dice"].mean) == (5, pytest.approx(0.78))
    assert row.sds["dice"] == pytest.approx(0.3 / math.sqrt(2))


def test_a_run_that_one_model_lacks_enters_no_difference():
    _, b = rows(trial("A", BEFORE, seed=0), trial("A", [0] * 6, seed=1), trial("B", AFTER, seed=0))
    assert b.differences["dice"].mean == pytest.approx(0.19 / 6)


def test_holm_by_hand_and_over_a_table():
    assert holm([0.01, 0.04, 0.03, 0.005, math.nan]) == pytest.approx(
        [0.03, 0.06, 0.06, 0.02, math.nan], nan_ok=True
    )
    blurred = {"condition": Condition("", "blur", 2)}
    comparison = Comparison(
        "",
        [
            *(trial("A", BEFORE), trial("B", AFTER)),
            *(trial("A", BEFORE, **blurred), trial("B", np.add(BEFORE, np.abs(GAINS)), **blurred)),
        ],
        {"B": "A"},
    )
    found = [row.differences["dice"] for row in comparison.rows[1::2]]
    assert [(each.p, each.holm_p) for each in found] == [(4 / 64, 4 / 64), (2 / 64, 4 / 64)]
    assert comparison.tables[1].rows[3][-2:] == ["0.031*", "0.062"]
    assert comparison.tables[0].rows[3][2] == "0.785*"


@pytest.mark.filterwarnings("error")
def test_equal_models_a_lone_case_and_no_case():
    assert rows(trial("A", BEFORE), trial("B", BEFORE))[1].differences["dice"].p == 1
    lone = rows(trial("A", [0.5]), trial("B", [0.6]))[1]
    assert math.isnan(lone.scores["dice"].low) and lone.differences["dice"].p == 1
    empty = rows(trial("A", [math.nan] * 2), trial("B", [math.nan] * 2))[1]
    assert empty.cases == 0 and math.isnan(empty.differences["dice"].holm_p)


@given(arrays(float, (5, 3), elements=st.floats(0, 1) | st.just(math.nan)))
def test_the_mean_is_evaluates_and_lies_in_its_interval(table):
    cases = {
        str(at): {str(label): CaseScores(*[value] * 4) for label, value in enumerate(row)}
        for at, row in enumerate(table)
    }
    found = estimate(table, np.arange(len(table)), 1)
    assert found.mean == pytest.approx(Evaluation(cases, 1).mean.dice, nan_ok=True)
    assert math.isnan(found.low) or 0 <= found.low <= found.mean + 1e-9 <= found.high + 2e-9 < 1.01
