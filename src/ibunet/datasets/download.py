"""Fetching a task of the Medical Segmentation Decathlon."""

import logging
import tarfile
import tempfile
from pathlib import Path
from typing import NamedTuple

import pooch

from ibunet.errors import IbunetError, first_line
from ibunet.progress import OnProgress, Progress, quiet
from ibunet.storage import PARTIAL, PathLike

log = logging.getLogger(__name__)
HOST = "https://msd-for-monai.s3-us-west-2.amazonaws.com"


class Task(NamedTuple):
    """An archive's name, its published MD5 checksum, and who gave the scans."""

    folder: str
    md5: str
    source: str


TASKS = {
    "hippocampus": Task(
        "Task04_Hippocampus",
        "9d24dba78a72977dbd1d2e110310f31b",
        "Vanderbilt University Medical Center",
    ),
    "prostate": Task(
        "Task05_Prostate", "35138f08b1efaef89d7424d2bcc928db", "Radboud University Medical Center"
    ),
    "spleen": Task(
        "Task09_Spleen",
        "410d4a301da4e5b2f6f86ec3ddba524e",
        "Memorial Sloan Kettering Cancer Center",
    ),
    "heart": Task("Task02_Heart", "06ee59366e1e5124267b774dbd654057", "King's College London"),
}


class _Bar:
    """What pooch takes for a progress bar."""

    def __init__(self, progress: OnProgress) -> None:
        self.progress, self.done, self.total = progress, 0, 0

    def update(self, count: int) -> None:
        self.done += count
        self.progress(Progress("Downloading, MB", self.done // 10**6, self.total // 10**6))

    def reset(self) -> None:
        self.done = 0

    def close(self) -> None:
        """There is nothing to close."""


def download(name: str, out: PathLike = ".", *, progress: OnProgress = quiet) -> Path:
    """Fetch "hippocampus", "prostate", "spleen" or "heart" into `out`, and return its folder.

    The folder appears only once the archive has passed its checksum and is unpacked whole.
    """
    if (task := TASKS.get(name.lower())) is None:
        raise IbunetError(f"There is no task {name!r}.", f"Use {' or '.join(TASKS)}.")
    folder, url = Path(out) / task.folder, f"{HOST}/{task.folder}.tar"
    if folder.exists():
        raise IbunetError("This exists already.", "Use it, or give another folder.", file=folder)
    log.info(
        "%s is from %s, under CC BY-SA 4.0 (creativecommons.org/licenses/by-sa/4.0): give credit, "
        "and share what you derive from it alike. Cite Antonelli et al., The Medical Segmentation "
        "Decathlon, Nature Communications 2022.",
        task.folder,
        task.source,
    )
    folder.parent.mkdir(parents=True, exist_ok=True)
    fetch = pooch.HTTPDownloader(progressbar=_Bar(progress), chunk_size=2**20, timeout=60)
    with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=folder.parent) as scratch:
        try:
            archive = pooch.retrieve(url, f"md5:{task.md5}", "task.tar", scratch, downloader=fetch)
        except ValueError as error:
            found = f"What came from {url} does not have the published checksum."
            raise IbunetError(found, "Nothing was kept. Try again.") from error
        except OSError as error:
            found = f"{url} could not be fetched: {first_line(error)}."
            raise IbunetError(found, "Check the connection and the free space.") from error
        with tarfile.open(archive) as files:
            files.extractall(scratch, filter="data")
        Path(scratch, task.folder).rename(folder)
    return folder
