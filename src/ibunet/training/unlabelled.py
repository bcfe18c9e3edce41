"""Scans without masks, which a first network labels for a second."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ibunet.datasets.cases import Case, each_case, name_clashes, select
from ibunet.datasets.compatibility import require_channel_count
from ibunet.datasets.folds import link_copies
from ibunet.datasets.inputs import find_scans
from ibunet.datasets.summary import CaseSummary, measure, summarise
from ibunet.datasets.survey import Survey
from ibunet.errors import IbunetError, naming, raise_faults, warn
from ibunet.inference.batch import predict_cases
from ibunet.inference.model import Model
from ibunet.inference.results import Prediction
from ibunet.models.folder import Member
from ibunet.progress import OnProgress
from ibunet.storage import remove_partial_files
from ibunet.volumes.files import write_stored
from ibunet.volumes.provenance import is_prediction, is_unedited_prediction
from ibunet.volumes.reading import read_mask
from ibunet.volumes.volume import blank


def read_unlabelled(
    path: Path,
    survey: Survey,
    progress: OnProgress,
    *,
    orientation: str | None = None,
    allow_mismatch: bool = False,
) -> list[CaseSummary]:
    """Read the scans of a folder or a dataset, but no mask, and link copies of labelled ones."""
    found = find_scans(
        [path], None, survey.channels, orientation=orientation, allow_mismatch=allow_mismatch
    )
    cases = select((replace(case, mask=None) for case in found if case.images), None)

    def read(case: Case) -> CaseSummary:
        scan = case.scan()
        with naming(file=case.images[0]):
            require_channel_count(len(scan.channels), [c.name for c in survey.channels])
        return measure(case, scan, blank(scan.shape, scan.affine), None)

    summaries, faults = each_case(read, cases, "Checking unlabelled scans", progress)
    raise_faults([*name_clashes(cases), *faults])
    link_copies(summaries, survey.cases)
    return summaries


def model_labelled(
    teacher: Model, scans: Sequence[CaseSummary], survey: Survey, folder: Path, progress: OnProgress
) -> list[CaseSummary]:
    """The scans with the teacher's masks, which are kept in `folder` so that a run can resume."""
    masks = {scan.case.name: folder / f"{scan.digest[:32]}.nii.gz" for scan in scans}
    missing = [scan.case for scan in scans if not masks[scan.case.name].exists()]

    def write(case: Case, prediction: Prediction) -> None:
        write_stored(prediction.mask, masks[case.name])

    # `make_job` has checked the scans.
    raise_faults(
        predict_cases(teacher, missing, write, flips=True, allow_mismatch=True, progress=progress)
    )
    # Renamed, as a labelled case may have the same name.
    cases = [
        replace(s.case, name=f"{s.case.name} (unlabelled)", mask=masks[s.case.name]) for s in scans
    ]
    read, faults = each_case(lambda c: summarise(c, survey.labels), cases, "Checking", progress)
    raise_faults(faults)
    # Where every true mask has a structure, an empty one is a failure, not a lesson.
    may_be_empty = any(not summary.counts for summary in survey.cases)
    return [summary for summary in read if summary.counts or may_be_empty]


def remove_teacher(teacher: Member) -> None:
    """Delete a teacher and its masks, which are patient data, but no file that a user has saved."""
    masks_directory = teacher.folder / "masks"
    for path in masks_directory.glob("?" * 32 + ".nii.gz"):
        with suppress(IbunetError):
            mask = read_mask(path)
            has_checksum = any(segment.provenance for segment in mask.segments)
            if is_unedited_prediction(mask) if has_checksum else is_prediction(mask.segments):
                path.unlink()
    for path in (teacher.weights, teacher.checkpoint, teacher.curve):
        path.unlink(missing_ok=True)
    for directory in (masks_directory, teacher.folder):
        remove_partial_files(directory)
        with suppress(OSError):
            directory.rmdir()
    if teacher.folder.exists():
        warn(f"{teacher.folder} has edited or added files. Remove it before you share the model.")
