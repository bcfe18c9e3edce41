"""Whether two names can denote the same input channel."""

import re
from collections.abc import Sequence

from ibunet.datasets.modality import named_modality
from ibunet.errors import listed

# The first match names the sequence, so "T2 FLAIR" is FLAIR and "DWI ADC" is ADC.
_SEQUENCES = {
    "FLAIR": r"(t2)?flair|t2f|fluid",
    "ADC": r"adc",
    "DWI": r"dwi|hbv|highb|b\d{3,4}",
    "T2": r"t2(w|wi)?",
    "T1 with contrast": r"t1w?(c|ce|gd|gad|post)|cet1|dce",
    "T1": r"t1(w|wi|n|pre)?|mprage",
    "SWI": r"swi",
}
_GENERIC = re.compile(
    r"\d+|mri?|ct|pe?t|suv(bw)?|hu|image|img|scan|channel|ch|modality|input|weighted|ax|axial|tra"
    r"|nonorm|zscore|rescale|rgb|to"
)


def find_name_mismatch(names: Sequence[str], expected_names: Sequence[str]) -> str | None:
    """Describe how named channels differ from the expected ones, or return None."""
    given, expected = ([name.casefold() for name in each] for each in (names, expected_names))
    if len(given) != len(expected) or given == expected:
        return None
    if sorted(given) != sorted(expected) and not any(map(_is_other_channel, given, expected)):
        return None
    return f"The channels are {listed(names)}, but {listed(expected_names)} are expected, in order."


def is_other_sequence(description: str, expected_name: str) -> bool:
    """Return whether a DICOM series description names another MR sequence than a channel does."""
    # A description rarely says whether contrast was given, so all kinds of T1 are alike.
    found, expected = (_get_sequence(text).split(" ")[0] for text in (description, expected_name))
    return bool(found and expected) and found != expected


def _is_other_channel(name: str, expected_name: str) -> bool:
    for classify in (named_modality, _get_sequence):
        first, second = classify(name), classify(expected_name)
        if first and second and (first != second or classify is _get_sequence):
            return first != second
    words, expected_words = (
        {word for word in _split(text) if not _GENERIC.fullmatch(re.sub(r"(?<=\D)\d+$", "", word))}
        for text in (name, expected_name)
    )
    return bool(words and expected_words and words.isdisjoint(expected_words))


def _get_sequence(name: str) -> str:
    words = _split(re.sub(r"(?i)(t1w?)[\W_]+(c|ce|gd|gad|post)(?![a-z])", r"\1\2", name))
    matches = (
        k for k, pattern in _SEQUENCES.items() if any(re.fullmatch(pattern, w) for w in words)
    )
    return next(matches, "")


def _split(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name.casefold())
