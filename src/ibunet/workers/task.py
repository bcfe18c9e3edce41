"""What runs inside a job, and the journal through which it speaks to the command that waits."""

import json
import logging
import signal
import subprocess
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import astuple, dataclass
from pathlib import Path
from time import monotonic
from typing import Any

import torch

from ibunet.devices import pick_device
from ibunet.errors import IbunetError, IbunetWarning, warn
from ibunet.outputs import lock_directory
from ibunet.progress import OnProgress, Progress

log = logging.getLogger(__name__)
_PROGRESS_SECONDS = 2
RESUBMIT_MARKER = "resubmit"  # in a task's directory: its job ended early, and was not requeued


Report = Callable[[str, Any], None]


def unheard(name: str, value: Any) -> None:
    """The default receiver."""


@dataclass(frozen=True)
class Post:
    """A worker's place.

    Attributes:
        report: Hands a name and a JSON value to the command, at once.
        reported: The names that it handed over before it was pre-empted.
    """

    device: torch.device
    progress: OnProgress
    report: Report = unheard
    reported: Collection[str] = ()


class Journal(logging.Handler):
    """A line of JSON for each note, warning, report and, now and then, the progress."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.path, self.read_bytes, self.next_progress = folder / "journal.jsonl", 0, 0.0
        self.latest: Progress | None = None

    def write(self, *entry: Any) -> None:
        """On a line of its own, even after a job that was killed while it wrote."""
        with self.path.open("a", encoding="utf-8") as file:
            file.write(f"\n{json.dumps(entry)}\n")

    def emit(self, record: logging.LogRecord) -> None:
        self.write("note", record.getMessage())

    def progress(self, state: Progress) -> None:
        """Write it, unless the last was written a moment ago."""
        if monotonic() >= self.next_progress or state.done == state.total:
            self.next_progress = monotonic() + _PROGRESS_SECONDS
            self.write("progress", *astuple(state))

    def unread(self) -> Iterator[list[Any]]:
        """The entries since the last call."""
        with suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self.read_bytes)
            for line in file.read().split(b"\n")[:-1]:
                self.read_bytes += len(line) + 1
                with suppress(json.JSONDecodeError):
                    yield json.loads(line)

    def relay(self, receive: Report) -> bool:
        """Repeat the new entries in this process, and tell whether `latest` has changed."""
        before = self.latest
        for kind, *said in self.unread():
            if kind == "progress":
                self.latest = Progress(*said)
            else:
                listeners: dict[str, Any] = {"note": log.info, "warning": warn, "report": receive}
                listeners[kind](*said)
        return self.latest != before


@dataclass(frozen=True)
class Task:
    """One worker's items. `folder` is for its journal, its lock and submitit's files."""

    work: Callable[[Sequence[Any], Post], Any]
    items: Sequence[Any]
    device: str
    folder: Path

    def __call__(self) -> Any:
        journal, logger = Journal(self.folder), logging.getLogger("ibunet")
        logger.addHandler(journal)
        logger.setLevel(logging.INFO)
        warnings.simplefilter("always", IbunetWarning)
        warnings.showwarning = lambda message, *_, **__: journal.write("warning", str(message))
        reported = {said[0] for kind, *said in journal.unread() if kind == "report"}
        try:
            with _preemptible(self.folder), lock_directory(self.folder):
                post = Post(
                    pick_device(self.device),
                    journal.progress,
                    lambda name, value: journal.write("report", name, value),
                    reported,
                )
                return self.work(self.items, post)
        except IbunetError as refusal:
            return refusal

    def checkpoint(self) -> Any:
        """What submitit runs after a pre-emption: the same again."""
        from submitit.helpers import DelayedSubmission

        return DelayedSubmission(self)


@contextmanager
def _preemptible(directory: Path) -> Iterator[None]:
    """Let the work save and end, as on SIGTERM, before submitit answers its signal by a requeue."""
    asked: list[int] = []

    def end_first(number: int, _: object) -> None:
        asked.append(number)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    requeue = signal.signal(signal.SIGUSR2, end_first)
    try:
        yield
    except SystemExit:
        if asked and callable(requeue):
            try:
                requeue(asked[0], None)
            except (OSError, subprocess.SubprocessError):  # the cluster forbids requeuing
                (directory / RESUBMIT_MARKER).touch()
        raise
