"""Which structures of a dataset's masks are its labels."""

from collections.abc import Sequence
from dataclasses import replace

from ibunet.datasets.cases import Case, each_case
from ibunet.datasets.labels import Label, LabelScheme
from ibunet.progress import quiet
from ibunet.volumes.files import names_structures
from ibunet.volumes.reading import open_mask
from ibunet.volumes.selection import Selection, Structures, Wanted, name_key, parse_wanted
from ibunet.volumes.structures import Drawing
from ibunet.volumes.volume import Segment


def choose_structures(
    cases: Sequence[Case], structures: Structures, declared: LabelScheme | None
) -> Selection | None:
    """The user's, else the declared labels, else all that the masks name; None for plain masks."""
    legend = declared.segments() if declared else ()
    if wanted := parse_wanted(structures):
        return Selection(tuple(wanted), legend=legend)
    named = [case for case in cases if case.mask and names_structures(case.mask)]
    if not named:
        return None
    if declared:
        return selection_of(declared)

    def segments(case: Case) -> list[Segment]:
        mask = open_mask(case.files[-1], case.orientation)
        drawn = mask.structures if isinstance(mask, Drawing) else ()
        return [structure.segment for structure in drawn if structure.drawn]

    found, _ = each_case(segments, named, "", quiet)  # a fault shows when its case is read
    return Selection.of_all(segment for own in found for segment in own)


def selection_of(labels: LabelScheme, chosen: Sequence[Label] = ()) -> Selection:
    """Labels as structures of the same names. Nested regions cover each other in their order."""
    is_declared_overlap = labels.has_partial_overlap and not labels.combined and not chosen
    covers = labels.regions and not labels.combined and not labels.has_partial_overlap
    wanted = [
        Wanted(label.name, label.written, frozenset([name_key(label.name)]), covers)
        for label in chosen or labels.labels
    ]
    if labels.ignore:
        wanted.append(Wanted("ignore", labels.ignore, frozenset(["ignore", "none"]), covers=True))
    overlaps = [(labels.get_members(v), v) for v in labels.values if is_declared_overlap]
    return Selection(tuple(wanted), declared_values=tuple(overlaps))


def choosing(cases: Sequence[Case], selection: Selection | None) -> list[Case]:
    """The cases, with masks that are read by a selection."""
    return [replace(case, selection=selection) for case in cases]
