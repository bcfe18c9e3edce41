"""Predicting many scans into a folder."""

import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path

from ibunet.datasets.cases import Case, CaseList, case_names, hiding, name_clashes, select
from ibunet.datasets.inputs import find_scans
from ibunet.devices import working_on
from ibunet.errors import IbunetError, listed, naming, raise_faults
from ibunet.inference.model import Model, Zeros, load
from ibunet.inference.prediction_files import (
    PROBABILITIES,
    PredictionFiles,
    compute_run_key,
    get_file_state,
)
from ibunet.inference.results import Prediction
from ibunet.inference.table import Row, get_flags, read_predictions_table, update_predictions_table
from ibunet.models.folder import CARD, UNFINISHED_CARD, members, read_card
from ibunet.models.tensors import read_tensors
from ibunet.outputs import RECORDS, lock_directory, require_directory
from ibunet.progress import OnProgress, Progress, quiet
from ibunet.storage import PathLike, remove_partial_files
from ibunet.volumes.files import file_format
from ibunet.volumes.folders import MASK_FORMATS, PREDICTIONS
from ibunet.volumes.series import Series
from ibunet.volumes.volume import Volume
from ibunet.workers.pool import SlurmSettings, Workers
from ibunet.workers.task import Post

log = logging.getLogger(__name__)


def predict(
    model: PathLike | Model,
    inputs: PathLike | Sequence[PathLike],
    out: PathLike,
    *,
    cases: CaseList = None,
    series: str | None = None,
    format: str | None = None,
    probabilities: bool = False,
    flips: bool = True,
    orientation: str | None = None,
    allow_mismatch: bool = False,
    overwrite: bool = False,
    device: str = "auto",
    slurm: SlurmSettings = None,
    progress: OnProgress = quiet,
) -> dict[str, Path]:
    """Write a mask for every scan, named after its case, and return their paths by case.

    Scans whose mask this model has already written to `out` are skipped. `predictions.csv` lists
    each label's volume and flags, and each case's confidence, in the order in which to review them.
    A scan that is refused does not stop the others; the refusals are raised at the end.

    Args:
        model: A model folder, or a loaded model.
        inputs: Scans, folders of scans, or datasets.
        out: The folder for the masks.
        cases: A file of case names, or the names.
        series: As for `check`. The default is the model's modalities.
        format: "nifti", "nrrd", "seg" or "rtstruct". By default the scan's, or else NIfTI.
        probabilities: Whether to write `probabilities/CASE.nii.gz` too.
        flips: Whether to average over the flips that the model was trained with.
        orientation: As for `check`.
        allow_mismatch: Whether to segment scans of another modality, unit, sequence, spacing or
            field of view than the training scans.
        overwrite: Whether to predict every scan again, and replace earlier, unedited predictions.
        device: As for `train`. The scans are spread over several. A loaded model keeps its own.
        slurm: As for `train`.
    """
    out, names = Path(out), case_names(cases)
    paths = [Path(inputs)] if isinstance(inputs, str | os.PathLike) else [*map(Path, inputs)]
    if format is not None and format.lower() not in MASK_FORMATS:
        raise IbunetError(f"There is no format {format!r}.", f"Use {listed(MASK_FORMATS)}.")
    end = MASK_FORMATS[format.lower()] if format else ""
    file_format(end or ".nii.gz")  # a missing extra shows now, and not after the first scan
    workers = Workers.of(device, slurm)
    if isinstance(model, Model) and not workers.here:
        raise IbunetError("A loaded model stays on its device.", "Give its folder to spread scans.")
    if workers.here and not isinstance(model, Model):
        model = load(model, device=str(workers.device))
    plan = (model.card if isinstance(model, Model) else read_card(Path(model))).settings.plan
    found = find_scans(
        paths,
        names,
        plan.channels,
        series,
        orientation=orientation,
        allow_mismatch=allow_mismatch,
        output_directory=out,
    )
    chosen = select([case for case in found if case.images], names)
    with hiding(chosen):
        raise_faults(name_clashes(chosen))
    if not chosen:
        raise IbunetError("No scans were found in the inputs.", "Give scans, not masks.")
    if end.endswith(".dcm") and (plain := [c.name for c in chosen if not _is_dicom(c)]):
        raise IbunetError(
            f"A SEG or an RTSTRUCT refers to a DICOM series, which {listed(plain)} is not.",
            "Use another format, or convert the masks with --like their series.",
        )
    _require_room(out, found, paths if any(case.series for case in found) else [])
    files = PredictionFiles(out, end, probabilities, _get_run_key(model, flips), plan.as_stored)

    with lock_directory(out):
        read_predictions_table(out)  # refuses another file of that name before any work
        pending, faults = files.find_pending(chosen, overwrite=overwrite)
        if skipped_count := len(chosen) - len(pending) - len(faults):
            log.info("Skipping %d scan(s) that this model has predicted.", skipped_count)
        for directory in (out, out / PROBABILITIES):
            remove_partial_files(directory)
            remove_partial_files(directory / RECORDS)
        work = partial(
            _write_all, model=model, files=files, flips=flips, allow_mismatch=allow_mismatch
        )
        try:
            faults += [
                fault for some in workers.spread(work, pending, out, progress) for fault in some
            ]
        finally:
            table = update_predictions_table(out)
    if len(faults) < len(chosen):
        _log_review_order(table, out)
        if faults:
            log.info("%d of %d masks are in %s.", len(chosen) - len(faults), len(chosen), out)
    raise_faults(faults)
    return {case.name: files.get_mask_path(case) for case in chosen}


def _get_run_key(model: PathLike | Model, flips: bool) -> str:
    if isinstance(model, Model):
        return compute_run_key(model.card, (n.state_dict() for n in model.networks), flips)
    card, hint = read_card(Path(model)), "Copy the whole model folder again."
    weights = (read_tensors(m.weights, {}, hint) for m in members(Path(model), card.settings))
    return compute_run_key(card, weights, flips)


def _log_review_order(table: Sequence[Sequence[Row]], out: Path) -> None:
    first = [f"{rows[0][0]} ({'; '.join([rows[0][1], *get_flags(rows)])})" for rows in table[:3]]
    log.info(
        "Review first: %s. All cases, volumes and flags are in %s.",
        listed(first),
        out / PREDICTIONS,
    )


def _write_all(
    cases: Sequence[Case],
    post: Post,
    *,
    model: PathLike | Model,
    files: PredictionFiles,
    flips: bool,
    allow_mismatch: bool,
) -> list[IbunetError]:
    """One worker's part. It reports each finished case, which it skips after a pre-emption."""
    file_states = {}

    def read(case: Case) -> Volume:
        file_states[case.name] = get_file_state(case)
        return case.scan(stack_channels=files.stack_channels)

    def write(case: Case, prediction: Prediction) -> None:
        files.write(case, prediction, file_states.pop(case.name))
        post.report(case.name, None)

    return predict_cases(
        model if isinstance(model, Model) else load(model, device=str(post.device)),
        [case for case in cases if case.name not in post.reported],
        write,
        flips=flips,
        progress=post.progress,
        read=read,
        zeros=files.allocate_array if files.has_probabilities else None,
        assess=True,
        allow_mismatch=allow_mismatch,
    )


def predict_cases(
    model: Model,
    cases: Sequence[Case],
    write: Callable[[Case, Prediction], None],
    *,
    flips: bool,
    allow_mismatch: bool,
    progress: OnProgress,
    read: Callable[[Case], Volume] = Case.scan,
    zeros: Zeros | None = None,
    assess: bool = False,
) -> list[IbunetError]:
    """Pass each case's prediction to `write`, and return the refusals.

    While one scan is segmented, the next is read and the last is written.
    """

    def write_case(case: Case, prediction: Prediction) -> None:
        with naming(case=case.name), hiding([case]):
            write(case, prediction)

    faults = []
    with ThreadPoolExecutor(1) as reader, ThreadPoolExecutor(1) as writer, working_on(model.device):
        reading = [reader.submit(read, case) for case in cases[:1]]
        writing = writer.submit(lambda: None)
        for done, case in enumerate(cases):
            progress(Progress("Predicting", done, len(cases)))
            reading += [reader.submit(read, later) for later in cases[done + 1 : done + 2]]
            try:
                with naming(case=case.name), hiding([case]):
                    prediction = model.segment(
                        reading.pop(0).result(),
                        Path(case.redact(str(case.images[0]))),
                        flips=flips,
                        allow_mismatch=allow_mismatch,
                        zeros=zeros,
                        assess=assess,
                        case_name=case.given_name,
                    )
            except IbunetError as fault:
                faults.append(fault)
            else:
                faults += _refusal(writing)
                writing = writer.submit(write_case, case, prediction)
        faults += _refusal(writing)
    progress(Progress("Predicting", len(cases), len(cases)))
    return faults


def _refusal(job: Future[None]) -> list[IbunetError]:
    try:
        job.result()
    except IbunetError as fault:
        return [fault]
    return []


def _is_dicom(case: Case) -> bool:
    return bool(case.fault) or isinstance(case.images[0], Series)


def _require_room(out: Path, cases: Sequence[Case], exports: Sequence[Path]) -> None:
    files = [Path(file) for case in cases for file in case.files]
    # Both the folder of a link and the folder of its target hold the input.
    folders = {
        folder for file in files for folder in (file.parent.resolve(), file.resolve().parent)
    }
    folders |= {path.resolve() for path in exports}
    fix = "Give another folder."
    if {out.resolve(), out.resolve() / PROBABILITIES} & folders:
        raise IbunetError("This folder holds input scans or their masks.", fix, file=out)
    if (out / CARD).exists() or (out / UNFINISHED_CARD).exists():
        raise IbunetError("This folder holds a model.", fix, file=out)
    require_directory(out)
