"""Which cases train and which test. No patient, and no copy of a scan, is on both sides."""

import hashlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from ibunet.comparisons.trials import Training, grouped
from ibunet.datasets.cases import case_names, select
from ibunet.datasets.folds import make_folds, patients, unrelated
from ibunet.datasets.summary import CaseSummary
from ibunet.datasets.survey import Survey, check
from ibunet.errors import IbunetError, listed
from ibunet.progress import OnProgress
from ibunet.studies.design import Design, Split


@dataclass(frozen=True)
class Division:
    """A training set and its test cases."""

    training: Training
    train: Sequence[CaseSummary]
    test: Sequence[CaseSummary]


def read_cases(design: Design, progress: OnProgress) -> Survey:
    """Check the cases that the study uses, and no others."""
    split, names = design.split, case_names(design.cases)
    lists = [*split.train, *filter(None, [split.test])] if split else []
    named = [name for path in lists for name in case_names(path) or ()]
    if split and split.train and split.test:
        names = named
    elif names:
        names += named
    survey = check(
        design.dataset,
        cases=names,
        structures=design.structures,
        series=design.series,
        modality=design.modality,
        orientation=design.orientation,
        allow_mismatch=design.allow_mismatch,
        progress=progress,
    )
    survey.require_sound()
    return survey


def divide(survey: Survey, split: Split | None) -> list[Division]:
    """The divisions of a split; without one, all cases train."""
    cases = survey.cases
    if split is None:
        return [_division("all cases", None, cases, [])]
    test = None if split.test is None else _listed(cases, case_names(split.test) or ())
    if split.sizes:
        divisions = list(_draws(cases, split, test))
    elif split.train:
        divisions = []
        for path in split.train:
            train = _listed(cases, case_names(path) or ())
            twin = sum(other.stem == path.stem for other in split.train) > 1
            name = f"{path.parent.name}/{path.name}" if twin else path.stem
            divisions.append(_division(name, None, train, test or unrelated(cases, train)))
    elif split.sites:
        divisions = list(_sites(cases))
    else:
        divisions = []
        folds = make_folds(cases, split.folds or 0, split.seed, survey.source.splits)
        for number, names in enumerate(folds, 1):
            fold, group = _listed(cases, names), f"{split.folds} folds"
            divisions.append(_division(f"fold {number}", group, unrelated(cases, fold), fold))
    for division in divisions:
        if not division.test:
            found = f"Training on {division.training.name} leaves no case to test."
            raise IbunetError(found, "Train on fewer.")
        require_apart(division, division.test)
    return divisions


def require_apart(division: Division, test: Sequence[CaseSummary]) -> None:
    """Refuse test cases that share a scan or a patient with the training set."""
    apart = set(unrelated(test, division.train))
    if shared := [summary.case.name for summary in test if summary not in apart]:
        raise IbunetError(
            f"The test case(s) {listed(shared)} share a scan or a patient with the training set "
            f"{division.training.name!r}.",
            "Keep each patient on one side, and give different patients different names.",
        )


def _division(
    name: str, group: str | None, train: Sequence[CaseSummary], test: Sequence[CaseSummary]
) -> Division:
    """Without a `group`, the sets of one size are pooled."""
    return Division(Training(name, group or f"{len(train)} cases", len(train)), train, test)


def _listed(cases: Sequence[CaseSummary], names: Collection[str]) -> list[CaseSummary]:
    chosen = {case.name for case in select((summary.case for summary in cases), [*names])}
    return [summary for summary in cases if summary.case.name in chosen]


def _draws(
    cases: Sequence[CaseSummary], split: Split, test: Sequence[CaseSummary] | None
) -> Iterator[Division]:
    """Each draw orders the patients once, so its sets nest and more sizes change none of them."""
    pool = unrelated(cases, test or ())
    if max(split.sizes) > len(pool):
        found = f"{max(split.sizes)} training cases cannot be drawn from {len(pool)}."
        raise IbunetError(found, "Use smaller sizes.")
    groups, keys = patients(pool), {s.case.name: s.case.stable_name for s in pool}
    for size in sorted(split.sizes):
        for draw in range(1, 1 + split.draws):
            salt = f"{split.seed} {draw} "
            order = sorted(
                groups, key=lambda g: hashlib.sha256((salt + keys[g[0]]).encode()).digest()
            )
            train = _listed(pool, [name for group in order for name in group][:size])
            name = f"{size} cases, draw {draw}"
            yield _division(name, None, train, test or unrelated(cases, train))


def _sites(cases: Sequence[CaseSummary]) -> Iterator[Division]:
    sites = grouped(cases, lambda summary: summary.case.site.casefold())
    if lacking := [summary.case.name for summary in sites.get("", [])]:
        found = f"The case(s) {listed(lacking)} have no site."
        raise IbunetError(found, "Give the dataset as a CSV table with a site column.")
    if len(sites) < 2:
        raise IbunetError("All cases are from one site.", "Use folds instead.")
    for _, test in sorted(sites.items()):
        train = [summary for summary in cases if summary not in test]
        yield _division(f"all but {test[0].case.site}", "the other sites", train, test)
