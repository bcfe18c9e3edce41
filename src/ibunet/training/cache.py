"""A directory of preprocessed cases, keyed by their content and bounded in size."""

import re
import weakref
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from uuid import uuid4

import numpy as np
import torch
from filelock import FileLock, Timeout

from ibunet.datasets.labels import LabelScheme
from ibunet.datasets.summary import CaseSummary, compute_digests
from ibunet.errors import IbunetError
from ibunet.planning.plan import Plan
from ibunet.storage import atomic, hash_values
from ibunet.training.prepared import Prepared, prepare_volume
from ibunet.transforms.preprocess import masked
from ibunet.volumes.volume import Array

CACHE = "ibunet-cache"
_CACHE_VERSION = 3  # raise it whenever `prepare_volume` would give other arrays
_MAX_SIZE_RATIO = 1.5  # of the cache to its largest run
_ENTRY_NAME = re.compile(r"[0-9a-f]{32}-(image|codes|anchors)\.npy")
_READ_ERRORS = (OSError, ValueError, EOFError)


class PreprocessingCache:
    """The `.npy` files of one run's cases, which no other run evicts while this object lives.

    `.runs` has an index file that lists each run's entries, and a locked lease for each live run.
    """

    def __init__(
        self, directory: Path, plan: Plan, labels: LabelScheme, cases: Sequence[CaseSummary]
    ) -> None:
        self.directory, self.plan, self.labels = directory, plan, labels
        self.paths = {summary: self._get_paths(summary) for summary in cases}
        self.runs_directory = directory / ".runs"
        self.leases_directory = self.runs_directory / "leases"
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)  # it holds patients' scans
        self.leases_directory.mkdir(parents=True, exist_ok=True)
        names = "\n".join(sorted({path.name for own in self.paths.values() for path in own}))
        index_path = self.runs_directory / f"{hash_values(names)}.txt"
        lease_path = self.leases_directory / f"{index_path.stem}.{uuid4().hex}"
        with self._lock_directory():
            if not index_path.exists():
                with atomic(index_path) as partial:
                    partial.write_text(names)
            index_path.touch()
            lease = FileLock(lease_path, thread_local=False)
            lease.acquire()
        weakref.finalize(self, lease.release)

    def fill(self, summary: CaseSummary, device: torch.device) -> None:
        """Preprocess a case, and write those of its files that are missing or truncated."""
        missing = [
            index for index, path in enumerate(self.paths[summary]) if not _is_complete(path)
        ]
        if not missing:
            return
        scan, mask = summary.case.read()
        if (
            compute_digests(scan, mask)[1] != summary.digest
            or (scan.affine != summary.affine).any()
        ):
            raise IbunetError(
                "The scan or its mask changed after the dataset was checked.",
                "Run the command again once they are saved.",
            )
        prepared = prepare_volume(scan, mask, self.plan, self.labels, device)
        for index in missing:
            _write_array(prepared[index], self.paths[summary][index])

    def open(self, summary: CaseSummary) -> Prepared:
        """Map a case into memory."""
        return Prepared(*(np.load(path, mmap_mode="r") for path in self.paths[summary]))

    def evict_unused(self) -> None:
        """Delete the entries of the oldest finished runs until the cache is within its bound."""
        with self._lock_directory():
            entries = (
                path for path in self.directory.iterdir() if _ENTRY_NAME.fullmatch(path.name)
            )
            sizes = {path.name: path.stat().st_size for path in entries}
            index_paths = sorted(
                self.runs_directory.glob("[!.]*.txt"), key=lambda p: -p.stat().st_mtime_ns
            )
            runs = {path: set(path.read_text().split()) for path in index_paths}

            def get_size(names: set[str]) -> int:
                return sum(sizes.get(name, 0) for name in names)

            max_bytes = _MAX_SIZE_RATIO * max(map(get_size, runs.values()))
            leased = self._find_leased_runs()
            kept = set[str]().union(*(names for path, names in runs.items() if path.stem in leased))
            for path, names in runs.items():
                if path.stem in leased or get_size(kept | names) <= max_bytes:
                    kept |= names
                else:
                    path.unlink()
            for name in sizes.keys() - kept:
                (self.directory / name).unlink(missing_ok=True)

    def _find_leased_runs(self) -> set[str]:
        """Return the keys of the live runs, and delete the leases of those that have ended."""
        leased = set()
        for path in self.leases_directory.iterdir():
            try:
                with FileLock(path).acquire(blocking=False), suppress(OSError):
                    path.unlink()
            except Timeout:
                leased.add(path.stem)
        return leased

    def _lock_directory(self) -> FileLock:
        return FileLock(self.leases_directory.with_name("lock"))

    def _get_paths(self, summary: CaseSummary) -> list[Path]:
        """Return a path per field of `Prepared`, named after only what that array depends on."""
        plan = self.plan
        grid = (
            *(_CACHE_VERSION, summary.shape, summary.spacing_mm, plan.orient(summary.axis_vectors)),
            *(plan.spacing_mm, masked(plan)),
        )
        normalization = [
            (c.normalization, c.foreground if c.normalization in ("ct", "suv_window") else None)
            for c in plan.channels
        ]
        image_key = hash_values(summary.scan_digest, grid, normalization)
        mask_key = hash_values(
            summary.digest, grid, self.labels.codes(), self.labels.values, self.labels.ignore
        )
        keys = zip((image_key, mask_key, mask_key), Prepared._fields, strict=True)
        return [self.directory / f"{key}-{field}.npy" for key, field in keys]


def _is_complete(path: Path) -> bool:
    try:
        np.load(path, mmap_mode="r")
    except _READ_ERRORS:
        return False
    return True


def _write_array(array: Array, path: Path) -> None:
    with atomic(path) as partial:
        np.save(partial, array)
        if not _is_complete(partial):  # NumPy ignores a failed final flush
            raise OSError("the file was truncated")
