"""Notes, warnings, progress and refusals, all on standard error."""

import logging
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from time import monotonic

import typer
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, TextColumn
from rich.progress import Progress as Bar

from ibunet.errors import IbunetError, IbunetWarning
from ibunet.progress import OnProgress, Progress, clock

_LOG_SECONDS = 30


def console(*, stderr: bool = False) -> Console:
    """A console on which users' text is never read as markup."""
    return Console(stderr=stderr, markup=False, highlight=False, emoji=False)


def say(text: str, style: str | None = None, *, on: Console | None = None) -> None:
    """Print a message without breaking its lines, so that paths can be copied and searched."""
    (on or console()).print(text, style=style, soft_wrap=True)


def leads() -> bool:
    """Whether this process speaks for all that `torchrun` started."""
    return "LOCAL_RANK" not in os.environ or os.environ.get("RANK", "0") == "0"


class _Notes(logging.Handler):
    def __init__(self, out: Console) -> None:
        super().__init__()
        self.out = out

    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage(), on=self.out)


class _Display:
    """A bar on a terminal; a line now and then in a log file."""

    def __init__(self, out: Console) -> None:
        self.out, self.logged = out, monotonic()
        columns = TextColumn("{task.description}"), BarColumn(), MofNCompleteColumn()
        self.bar = Bar(*columns, TextColumn("{task.fields[detail]}"), console=out, transient=True)
        self.row = self.bar.add_task("", detail="")

    def __call__(self, state: Progress) -> None:
        detail = "" if state.loss is None else f"loss {state.loss:.3f}"
        detail += "" if state.seconds_left is None else f", {clock(state.seconds_left)} left"
        if self.out.is_terminal:
            self.bar.update(
                self.row,
                description=state.task,
                completed=state.done,
                total=state.total,
                detail=detail,
            )
            (self.bar.start if state.done < state.total else self.close)()
        elif monotonic() - self.logged >= _LOG_SECONDS:
            say(f"{state.task} {state.done}/{state.total} {detail}".strip(), on=self.out)
            self.logged = monotonic()

    def close(self) -> None:
        if self.bar.live.is_started:
            self.bar.stop()


def _load_nibabel_alone() -> None:
    """It would load pydicom, a fifth of a second, for an extension that no command reads."""
    if "pydicom" not in sys.modules:
        sys.modules["pydicom"] = None  # type: ignore[assignment]
        try:
            import_module("nibabel")
        finally:
            del sys.modules["pydicom"]


@contextmanager
def reporting() -> Iterator[OnProgress]:
    """Show what the library reports. A refusal ends the command with one message and status 1."""
    _load_nibabel_alone()
    out = console(stderr=True)
    out.quiet = not leads()
    logger, notes, display = logging.getLogger("ibunet"), _Notes(out), _Display(out)
    logger.addHandler(notes)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", IbunetWarning)
            warnings.showwarning = lambda message, *_, **__: say(
                f"Warning: {message}", "yellow", on=out
            )
            yield display
    except (IbunetError, OSError, MemoryError) as error:
        display.close()
        say(f"Error: {error}", "red", on=console(stderr=True))
        raise typer.Exit(1) from None
    finally:
        display.close()
        logger.removeHandler(notes)
