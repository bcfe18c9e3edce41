"""The files of a prediction run: which are finished, which may be replaced, and writing them."""

import hashlib
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ibunet.datasets.cases import Case, hiding, redact_error
from ibunet.datasets.summary import compute_digests
from ibunet.errors import IbunetError, naming
from ibunet.inference.results import Prediction
from ibunet.inference.table import make_rows
from ibunet.models.card import ModelCard
from ibunet.outputs import (
    OutputState,
    get_status,
    keep_records_in,
    make_protection_error,
    remove_output,
    require_writable,
    write_output,
)
from ibunet.storage import hash_values, unwritten
from ibunet.volumes.files import ending, mask_ending, write_stored
from ibunet.volumes.series import Series
from ibunet.volumes.volume import Array

PROBABILITIES = "probabilities"
_DETACHED_ENDINGS = (".hdr", ".mhd", ".nhdr")  # their voxels are in another file


def compute_run_key(
    card: ModelCard, weights: Iterable[Mapping[str, torch.Tensor]], *options: object
) -> str:
    """Return a digest of a model's card, each network's weights and the prediction options."""
    digest = hashlib.sha256(repr((card.model_dump_json(exclude_defaults=True), options)).encode())
    for state in weights:
        for _, tensor in sorted(state.items()):
            digest.update(tensor.detach().cpu().contiguous().numpy().data)
    return digest.hexdigest()


@dataclass(frozen=True)
class PredictionFiles:
    """The outputs of one model and its options in one directory.

    Attributes:
        extension: Of the masks; empty for that of each scan's format.
        run_key: As `compute_run_key` gives it.
        stack_channels: As for `read_scan`.
    """

    directory: Path
    extension: str
    has_probabilities: bool
    run_key: str
    stack_channels: bool

    def get_mask_path(self, case: Case) -> Path:
        """Return the path of a case's mask."""
        return self.directory / f"{case.file_stem}{self.extension or mask_ending(case.images[0])}"

    def get_probabilities_path(self, case: Case) -> Path:
        """Return the path of a case's probabilities."""
        return self.directory / PROBABILITIES / f"{case.file_stem}.nii.gz"

    def find_pending(
        self, cases: Sequence[Case], *, overwrite: bool
    ) -> tuple[list[Case], list[IbunetError]]:
        """Return the cases to predict, and an error for each that an edited file blocks.

        A file that ibunet did not write raises. So does, without `overwrite`, the output of another
        model or of another scan of the same name.
        """
        pending, errors, replaced = [], [], []
        for case in cases:
            paths = self.get_mask_path(case), self.get_probabilities_path(case)
            statuses = {path: get_status(path) for path in paths}
            existing = {p: s for p, s in statuses.items() if s.state is not OutputState.ABSENT}
            with naming(case=case.name), hiding([case]):
                for path, status in existing.items():
                    if status.state is OutputState.FOREIGN:
                        raise make_protection_error(path, status)
            current = {
                p
                for p, s in existing.items()
                if not overwrite and self._is_current(case, s.details)
            }
            if current == {*paths[: 1 + self.has_probabilities], *existing}:
                continue
            if edited := [path for path, status in existing.items() if status.is_protected]:
                errors.append(make_protection_error(edited[0], existing[edited[0]]))
                errors[-1].case = case.name
                redact_error(errors[-1], [case])
                continue
            pending.append(case)
            # This run's mask of a scan that has since changed is out of date, and is renewed.
            own = {"run": self.run_key, "source": _get_source_key(case)}
            replaced += [
                p
                for p, s in existing.items()
                if p not in current and not own.items() <= s.details.items()
            ]
        with hiding(pending):
            require_writable(replaced, overwrite=overwrite)
        return pending, errors

    def write(self, case: Case, prediction: Prediction, file_state: str) -> None:
        """Write a case's files. `file_state` is that of its scan before it was read."""
        mask_path, probabilities_path = self.get_mask_path(case), self.get_probabilities_path(case)
        details = {
            "run": self.run_key,
            "source": _get_source_key(case),
            "file_state": file_state,
            "scan": _get_scan_key(prediction.scan_digest, prediction.mask.affine),
        }
        # In this order, no interruption leaves probabilities beside a mask of another run.
        old = get_status(probabilities_path).details
        if any(old.get(key) != details[key] for key in ("run", "scan")):
            remove_output(probabilities_path)
        keep_records_in(self.directory)
        rows = make_rows(case, prediction, mask_path)
        open_output = partial(write_output, details=details | {"rows": rows})
        write_stored(prediction.mask, mask_path, open_output=open_output)
        if prediction.probabilities:
            keep_records_in(probabilities_path.parent)
            open_output = partial(write_output, details=details)
            write_stored(prediction.probabilities, probabilities_path, open_output=open_output)

    def allocate_array(self, shape: tuple[int, ...], dtype: type) -> Array:
        """Return zeros that are mapped from a temporary file in the directory."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        try:
            with tempfile.TemporaryFile(dir=self.directory) as file:
                # Touching a page of a sparse file on a full disk would raise SIGBUS.
                block = memoryview(bytes(min(size, 2**24)))
                for start in range(0, size, len(block)):
                    file.write(block[: size - start])
                file.flush()
                return np.memmap(file, dtype, "r+", shape=shape)
        except OSError as error:
            raise unwritten(self.directory / PROBABILITIES, error) from error

    def _is_current(self, case: Case, details: Mapping[str, Any]) -> bool:
        """Return whether a file was predicted by this run from the case's present scan."""
        if details.get("run") != self.run_key:
            return False
        if (file_state := get_file_state(case)) and file_state == details.get("file_state"):
            return True
        try:
            scan = case.scan(stack_channels=self.stack_channels)
        except IbunetError:  # it fails again when it is predicted
            return False
        return details.get("scan") == _get_scan_key(compute_digests(scan)[0], scan.affine)


def get_file_state(case: Case) -> str:
    """Return a digest of the scan files' sizes and times, or "" if they do not show every edit."""
    files = [f for s in case.images for f in (s.files if isinstance(s, Series) else [s])]
    if case.fault or any(ending(file.name) in _DETACHED_ENDINGS for file in files):
        return ""
    try:
        states = [(s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in map(os.stat, files)]
    except OSError:
        return ""
    return hash_values(states, case.orientation)


def _get_source_key(case: Case) -> str:
    return hash_values(
        [s.uid if isinstance(s, Series) and s.uid else Path(s).resolve() for s in case.images]
    )


def _get_scan_key(scan_digest: str, affine: Array) -> str:
    return hash_values(scan_digest, affine.tolist())
