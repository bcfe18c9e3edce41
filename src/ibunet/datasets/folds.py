"""Cross-validation folds that never split a patient."""

import logging
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import numpy as np

from ibunet.datasets.patients import group_by_keys
from ibunet.datasets.splits import Split, read_splits
from ibunet.datasets.summary import CaseSummary
from ibunet.errors import IbunetError, listed, naming, warn
from ibunet.volumes.signature import find_copies

log = logging.getLogger(__name__)
Folds = tuple[tuple[str, ...], ...]


def link_copies(new: Sequence[CaseSummary], known: Sequence[CaseSummary] = ()) -> None:
    """Record in `copy_digests` which `new` scans are inexact copies of each other or of `known`."""
    cases = [*known, *new]
    for i, j in find_copies([summary.signature for summary in cases], len(known)):
        cases[i].copy_digests.add(cases[j].scan_digest)
        cases[j].copy_digests.add(cases[i].scan_digest)


def group_cases(
    cases: Sequence[CaseSummary], get_keys: Callable[[CaseSummary], Iterable[str]]
) -> list[list[str]]:
    """Return the names of the cases, grouped transitively by shared keys, in the order given."""
    return group_by_keys([(summary.case.name, get_keys(summary)) for summary in cases])


def patients(cases: Sequence[CaseSummary]) -> list[list[str]]:
    """The names of the cases, grouped by patient and by copies of one scan."""
    return group_cases(cases, lambda summary: summary.identities)


def unrelated(cases: Sequence[CaseSummary], others: Sequence[CaseSummary]) -> list[CaseSummary]:
    """The cases that share no scan and no patient with the others."""
    taken, remaining = {key for other in others for key in other.identities}, list(cases)
    # A copy of another scan of the same patient is related too.
    while related := {summary for summary in remaining if summary.identities & taken}:
        taken = {key for summary in related for key in summary.identities}
        remaining = [summary for summary in remaining if summary not in related]
    return remaining


def make_folds(
    cases: Sequence[CaseSummary], count: int, seed: int, file: Path | None = None
) -> Folds:
    """The names held out by each fold. A patient's scans, and copies of a scan, stay together.

    They are those of nnU-Net's `file`, if it has `count` folds.
    """
    if file:
        splits = read_splits(file)
        if len(splits) == count:
            log.info("The folds are those of %s.", file)
            with naming(file=file):
                return _honoured(splits, cases)
        warn(f"{file} has {len(splits)} fold(s), so it is not used for {count}.")
    groups = patients(cases)
    if not 2 <= count <= len(groups):
        raise IbunetError(
            f"{len(groups)} distinct patient(s) cannot make {count} fold(s).",
            "Use from 2 folds to one per patient, or leave --folds out to train on all cases.",
        )
    shuffled = [groups[at] for at in np.random.default_rng(seed).permutation(len(groups))]
    folds: list[list[str]] = [[] for _ in range(count)]
    for group in sorted(shuffled, key=len, reverse=True):
        min(folds, key=len).extend(group)
    return tuple(tuple(sorted(fold)) for fold in folds)


def _honoured(splits: Sequence[Split], cases: Sequence[CaseSummary]) -> Folds:
    """The splits among these cases, if each trains on all that it does not hold out."""
    names, groups = {s.case.given_name: s.case.name for s in cases}, patients(cases)
    folds: list[set[str]] = []
    for number, split in enumerate(splits):
        fold = {names[name] for name in split.val if name in names}
        parted = [name for group in groups if set(group) & fold for name in set(group) - fold]
        if unlisted := sorted(names[name] for name in names.keys() - {*split.train, *split.val}):
            found = (
                f"has {listed(unlisted)} on neither side. Add them, or leave them out with --cases"
            )
        elif both := sorted(fold & {names.get(name) for name in split.train}):
            found = f"trains on {listed(both)} and validates on them. Keep each on one side"
        elif parted:
            found = (
                f"trains on {listed(sorted(parted))} and validates on the same patient or a copy "
                "of the scan. Keep each patient on one side"
            )
        elif again := sorted(fold & set().union(*folds)):
            found = f"validates on {listed(again)}, as an earlier one does. Give each case one fold"
        elif not 0 < len(fold) < len(names):
            found = "has none of these cases on one of its sides. Use more of its cases"
        else:
            folds.append(fold)
            continue
        raise IbunetError(f"Its fold {number} {found}, or rename the file to get new folds.")
    return tuple(tuple(sorted(fold)) for fold in folds)
