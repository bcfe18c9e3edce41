"""Which names are safe to publish, and the keys by which two scans are one patient's."""

import hashlib
import re
import unicodedata

# The words of a neutral name. Any other word could be a person's name in some spelling.
_NEUTRAL_WORDS = frozenset(
    """
    anon baseline case cases center centre control data dataset demo exam example export
    followup frame id input new old out pat patient patients phantom post pre ref reference run
    sample scan scans ses session site studies study sub subj subject test train training val
    validation visit
    adc ax axial cbct cor coronal ct cta dce dcm dicom dwi fdg flair image images img labels mask
    masks mr mri pet plan psma pt rs rt rtstruct sag sagittal se seg series slices st struct
    structures suv tra
    abdomen brain breast cardiac chest colon head heart hippocampus kidney liver lung neck
    pancreas pelvis prostate spine spleen thorax
    """.split()  # noqa: SIM905
)
_MAX_NEUTRAL_DIGITS = 4  # a date has at least five, and a record number more
_PLACEHOLDER = re.compile(r"(anon[a-z]*|unknown|none|null|na|n-a|nan|x+|removed|patient|-)*")


def split_words(text: str) -> list[str]:
    """Return the runs of letters and of digits, without case and accents."""
    plain = "".join(c for c in unicodedata.normalize("NFKD", text) if not unicodedata.combining(c))
    return re.findall(r"[^\W\d_]+|\d+", plain.casefold())


def is_neutral_name(name: str) -> bool:
    """Return whether `name` has only generic words, one initial and numbers below 1,000.

    This is an allowlist: such a name cannot spell a person, a date or a record number.
    """
    words = split_words(name)
    numbers = [word.lstrip("0") for word in words if word.isdecimal()]
    if any(len(n) > 3 for n in numbers) or sum(map(len, numbers)) > _MAX_NEUTRAL_DIGITS:
        return False
    if sum(word.isdecimal() and len(word) > 1 for word in words) > 2:  # a date such as 01.02.03
        return False
    # A letter before a number is a prefix, as in p01 or t2.
    others = [
        word
        for word, following in zip(words, [*words[1:], ""], strict=False)
        if not (word.isdecimal() or word in _NEUTRAL_WORDS)
        and not (len(word) == 1 and word.isascii() and following.isdecimal())
    ]
    return not others or (len(others) == 1 and len(others[0]) == 1 and others[0].isascii())


def make_patient_key(kind: str, *values: str) -> frozenset[str]:
    """Return a digest of an identifier that ignores its spelling, or nothing for a placeholder.

    Spreadsheets drop leading zeros and append ".0", and systems differ in case and separators.
    """
    normalized = []
    for value in values:
        words = split_words(re.sub(r"^(\d+)[.,]0$", r"\1", value))
        words = [word.lstrip("0") or "0" if word.isdecimal() else word for word in words]
        normalized.append("-".join(sorted(words) if kind == "name" else words))
    if any(map(_PLACEHOLDER.fullmatch, normalized)):
        return frozenset()
    return frozenset([hashlib.sha256(repr((kind, normalized)).encode()).hexdigest()])
