"""Ownership of output files and directories: ibunet replaces only what it wrote, unedited.

Each output has a record with the digest of its bytes. Predictions and studies keep theirs in a
hidden `.ibunet` beside the files, so that they resume on any machine. A single output may go among
a user's own files, where other programs expect nothing else, so its record is in the user's state
directory.
"""

import hashlib
import os
import re
import shutil
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from enum import Enum, auto
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock, Timeout
from platformdirs import user_state_path

from ibunet.errors import IbunetError, listed
from ibunet.storage import Document, Frozen, atomic, hash_values, unwritten

RECORDS = ".ibunet"
LOCK = ".ibunet-lock"
JOBS = ".jobs"  # within an output directory, a directory for each job that writes to it


class OutputState(Enum):
    """What is at an output's path."""

    ABSENT = auto()
    UNCHANGED = auto()
    EDITED = auto()
    FOREIGN = auto()


class OutputStatus(NamedTuple):
    """A path's state, the digest of its bytes, and the `details` that it was written with."""

    state: OutputState
    digest: str = ""
    details: Mapping[str, Any] = {}

    @property
    def is_protected(self) -> bool:
        """Whether the file holds work that ibunet cannot reproduce."""
        return self.state in (OutputState.EDITED, OutputState.FOREIGN)


class _Version(Frozen):
    digest: str
    details: dict[str, Any]


class _OutputRecord(Document):
    """The record is written before its file, so it also has the version that was there before."""

    name: str = ""
    versions: tuple[_Version, ...]


def get_status(path: Path) -> OutputStatus:
    """Return the state of an output by comparing its bytes with its record."""
    if not path.is_file():
        is_occupied = path.exists() or path.is_symlink()
        return OutputStatus(OutputState.FOREIGN if is_occupied else OutputState.ABSENT)
    if not path.stat().st_size:
        return OutputStatus(OutputState.ABSENT)
    record = next(filter(None, map(_read_record, _get_record_paths(path))), None)
    if not (record and record.versions):
        return OutputStatus(OutputState.FOREIGN)
    digest = _compute_digest(path)
    for version in reversed(record.versions):
        if version.digest == digest:
            return OutputStatus(OutputState.UNCHANGED, digest, version.details)
    return OutputStatus(OutputState.EDITED, digest, record.versions[-1].details)


def keep_records_in(directory: Path) -> None:
    """Make `write_output` keep the records of a directory's files within it."""
    try:
        (directory / RECORDS).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise unwritten(directory, error) from error


def list_outputs(directory: Path) -> dict[Path, OutputStatus]:
    """Return the status of every file whose record is within the directory."""
    records = filter(None, map(_read_record, (directory / RECORDS).glob("[!.]*.json")))
    paths = sorted(directory / Path(record.name).name for record in records)
    return {path: get_status(path) for path in paths}


def make_protection_error(path: Path, status: OutputStatus) -> IbunetError:
    """Return the error for a file that `is_protected`."""
    is_edited = status.state is OutputState.EDITED
    reason = "was edited after ibunet wrote it" if is_edited else "has no record of being ibunet's"
    return IbunetError(
        f"The file exists and {reason}, so it is not replaced, even with --overwrite.",
        "Give another output, or move the file away.",
        file=path,
    )


def require_directory(path: Path) -> None:
    """Raise if an output directory's path is occupied by a file."""
    if path.exists() and not path.is_dir():
        raise IbunetError("This is a file.", "Give another folder.", file=path)


def require_writable(paths: Iterable[Path], *, overwrite: bool) -> None:
    """Raise if a path is protected or, without `overwrite`, holds an earlier output."""
    statuses = {path: get_status(path) for path in paths}
    for path, status in statuses.items():
        require_directory(path.parent)
        if status.is_protected:
            raise make_protection_error(path, status)
    existing = [path for path, status in statuses.items() if status.state is OutputState.UNCHANGED]
    if existing and not overwrite:
        raise IbunetError(
            f"This folder already has {listed(path.name for path in existing)}.",
            "Give another output, or replace them with --overwrite.",
            file=existing[0].parent,
        )


def require_own(directory: Path, marker_names: Collection[str]) -> None:
    """Raise if a directory holds files, but none of the marker files that make it ours."""
    require_directory(directory)
    names = sorted(path.name for path in directory.glob("[!.]*"))
    if names and not set(names) & set(marker_names):
        found = f"This folder already holds {listed(names)}."
        raise IbunetError(found, "Give a new or empty one.", file=directory)


@contextmanager
def write_output(
    path: Path, details: Mapping[str, Any] | None = None, *, is_merged: bool = False
) -> Iterator[Path]:
    """Yield a temporary path, which atomically becomes `path` unless that is protected.

    Args:
        details: JSON values to keep in the record.
        is_merged: Whether the new content includes the user's edits of the old.
    """
    with atomic(path) as partial:
        yield partial
        # Checked last, because the user may have saved the file in the meantime.
        digest, status = _compute_digest(partial), get_status(path)
        is_identical = status.is_protected and path.is_file() and _compute_digest(path) == digest
        if status.is_protected and not (is_merged or is_identical):
            raise make_protection_error(path, status)
        versions = [_Version(digest=digest, details=dict(details or {}))]
        if status.state is OutputState.UNCHANGED:
            versions.insert(0, _Version(digest=status.digest, details=dict(status.details)))
        local_path, user_path = _get_record_paths(path)
        if local_path.parent.is_dir():
            _OutputRecord(name=path.name, versions=tuple(versions)).write(local_path)
        else:
            with suppress(IbunetError):  # without a writable home, the output stays protected
                _OutputRecord(versions=tuple(versions)).write(user_path)


def remove_output(path: Path) -> None:
    """Delete an output and its record. A protected file raises instead."""
    if (status := get_status(path)).is_protected:
        raise make_protection_error(path, status)
    path.unlink(missing_ok=True)
    for record_path in filter(os.path.exists, _get_record_paths(path)):
        record_path.unlink()


def set_aside(path: Path) -> None:
    """Free an output's path: move a protected file to `superseded` beside it, or else delete it."""
    if get_status(path).is_protected:
        directory = path.parent / "superseded"
        targets = (directory / f"{f'{n}-' * bool(n)}{path.name}" for n in count())
        directory.mkdir(exist_ok=True)
        path.rename(next(target for target in targets if not target.exists()))
    remove_output(path)


def _get_record_paths(path: Path) -> tuple[Path, Path]:
    """Return where a file's record may be: beside it, or in the user's state directory."""
    absolute_key = hash_values(str(path.parent.resolve()), path.name)
    return (
        path.parent / RECORDS / f"{hash_values(path.name)}.json",
        user_state_path("ibunet") / "outputs" / f"{absolute_key}.json",
    )


def _read_record(path: Path) -> _OutputRecord | None:
    """Return None for a missing or corrupt record, which protects its file."""
    try:
        return _OutputRecord.read(path)
    except (IbunetError, OSError):
        return None


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def lock_directory(directory: Path) -> Iterator[None]:
    """Lock a directory. The system releases it when the process dies, however that happens.

    Jobs can outlive the command that started them. Running ones hold the directory too, and queued
    ones lose their files here, so that they never start.
    """
    with _lock_file(directory / LOCK, directory):
        for job_directory in _list_job_directories(directory):
            with _lock_file(job_directory / LOCK, directory):
                pass
        remove_job_directories(directory)
        yield


def remove_job_directories(directory: Path) -> None:
    """Delete the files of ibunet's jobs, and nothing else that `.jobs` holds."""
    for job_directory in _list_job_directories(directory):
        shutil.rmtree(job_directory, ignore_errors=True)
        with suppress(OSError):
            job_directory.parent.rmdir()


def _list_job_directories(directory: Path) -> list[Path]:
    return [
        path
        for path in directory.glob(f"{JOBS}/*")
        if re.fullmatch(r"[0-9a-f]{8}", path.name)
        and any(any(path.glob(pattern)) for pattern in ("journal.jsonl", "*_submitted.pkl"))
    ]


@contextmanager
def _lock_file(path: Path, directory: Path) -> Iterator[None]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise IbunetError(
            "Another run is writing to this folder.", "Wait, or give another.", file=directory
        ) from None
    except OSError as error:
        raise unwritten(directory, error) from error
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows removes it on release
                path.unlink()
