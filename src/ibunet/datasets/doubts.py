"""What deserves a look in a dataset, though training can go on."""

from collections.abc import Iterator, Sequence

from ibunet.datasets.cases import Dataset
from ibunet.datasets.folds import group_cases
from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.summary import CaseSummary
from ibunet.errors import listed
from ibunet.volumes.provenance import is_prediction

_TINY_VOXELS = 10


def about_scans(dataset: Dataset, cases: Sequence[CaseSummary]) -> Iterator[str]:
    """Missing cases, and copies of one scan."""
    if dataset.announced not in (None, len(dataset.cases)):
        yield f"dataset.json announces {dataset.announced} cases, not {len(dataset.cases)}."
    by_name = {summary.case.name: summary for summary in cases}
    for group in group_cases(cases, lambda summary: {summary.scan_digest, *summary.copy_digests}):
        # Two phases of one examination resemble a copy, and are known to share a fold anyway.
        is_one_patient = frozenset.intersection(*(by_name[n].case.patient_keys for n in group))
        if len({by_name[name].scan_digest for name in group}) < len(group) or (
            len(group) > 1 and not is_one_patient
        ):
            yield f"Cases {listed(group)} are duplicates of one scan; they share a fold."


def about_labels(
    dataset: Dataset, cases: Sequence[CaseSummary], labels: LabelScheme
) -> Iterator[str]:
    """Empty masks, tiny targets, labels that never occur, and one label under two values."""
    seen = set()
    for summary in cases:
        sizes = {label.name: summary.voxels_of(label) for label in labels.labels}
        seen |= {name for name, size in sizes.items() if size}
        if not any(sizes.values()):
            yield f"Case {summary.case.name} has no foreground; it trains as background."
        elif summary.case.selection and (empty := [name for name in sizes if not sizes[name]]):
            yield f"Case {summary.case.name} has no {listed(empty)}; there it trains as background."
        if is_prediction(summary.segments):
            state = ", and that is unedited" * summary.is_unedited_prediction
            yield f"Case {summary.case.name} has a mask that ibunet predicted{state}."
        if tiny := [f"{name} ({size})" for name, size in sizes.items() if 0 < size < _TINY_VOXELS]:
            yield f"Case {summary.case.name} has only a few voxels of label {listed(tiny)}."
    if seen and (unseen := [label.name for label in labels.labels if label.name not in seen]):
        yield f"No case has label {listed(unseen)}, so the model cannot learn it."
    if (
        not (dataset.labels or labels.named)
        and len(seen) > 1
        and all(len(s.counts) <= 1 for s in cases)
    ):
        yield (
            f"The masks use the values {listed(labels.values)}, but never two together. They "
            "train as different structures; if they are one, give them one value."
        )
