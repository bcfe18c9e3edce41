"""Which columns, tags and file names identify a case's patient."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from scipy.cluster.hierarchy import DisjointSet

from ibunet.datasets.cases import Case
from ibunet.volumes.identifiers import make_patient_key, split_words

_PERSON = r"(pa[tcz]ien|pat|pt|subj|particip|proband|person|individ|volunteer|animal|donor|sub)"
_ID = r"(id|uid|ident[a-z]*|no|nr|num|number|nummer|code|key|ref|pseudonym|label|index)"
_ID_HEADING = re.compile(
    rf"(anon[a-z]*|study|hospital|trial|{_ID})?{_PERSON}(ts?|ten|te|ects?|ants?|ual|en|s)?{_ID}?"
    rf"|(mrn|pid|ptid|nhs|chi|medicalrecord|hospital(?={_ID})|record(?={_ID})){_ID}?"
    rf"|{_PERSON}[a-z]{{0,4}}mrn|pseudonym"
)
_NAME_HEADING = re.compile(
    rf"({_PERSON}[a-z]{{0,4}})?((full|first|last|family|given|sur|vor|nach|fore)?name|nom|prenom|nombre)"
)
_BIRTH_HEADING = re.compile(r".*(birth|dob$|geburt|naissance|accession).*")
_SUBJECT_PREFIX = re.compile(r"(?i)(sub-[a-z0-9]+|(subject|patient)[-_]?\d+)(?=[-_.])")


def classify_heading(heading: str) -> str:
    """Return "id", "name" or "birth" for a column that identifies patients, or else ""."""
    text = "".join(split_words(heading))
    patterns = {"id": _ID_HEADING, "name": _NAME_HEADING, "birth": _BIRTH_HEADING}
    return next((kind for kind, pattern in patterns.items() if pattern.fullmatch(text)), "")


def add_patient_keys(cases: Sequence[Case]) -> tuple[Case, ...]:
    """Return the cases with the patient keys of their DICOM tags and their file names too."""
    tagged = [frozenset[str]().union(*(s.patient_keys for s in case.series)) for case in cases]
    # A table that tells patients apart corrects an anonymiser that gave them all one ID.
    is_corrected = len({case.patient_keys for case in cases}) > 1
    shared = frozenset.intersection(*tagged) if is_corrected else frozenset()
    return tuple(
        replace(case, patient_keys=case.patient_keys | keys - shared | _get_prefix_key(case))
        for case, keys in zip(cases, tagged, strict=True)
    )


def group_by_keys(named_keys: Sequence[tuple[str, Iterable[str]]]) -> list[list[str]]:
    """Return the names, grouped transitively by shared keys, in the order given."""
    groups = DisjointSet(range(len(named_keys)))
    first_index: dict[str, int] = {}
    for index, (_, keys) in enumerate(named_keys):
        for key in keys:
            groups.merge(first_index.setdefault(key, index), index)
    return [[named_keys[i][0] for i in group] for group in sorted(map(sorted, groups.subsets()))]


def _get_prefix_key(case: Case) -> frozenset[str]:
    """Return a key for file names such as `sub-01_ses-02`, which holds within their directory."""
    if case.patient_keys or case.series or not case.images:
        return frozenset()
    path = Path(case.images[0])
    match = _SUBJECT_PREFIX.match(path.name)
    return make_patient_key("file", str(path.parent), match[0]) if match else frozenset()
