"""How long jobs tell a caller where they stand."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta


@dataclass(frozen=True)
class Progress:
    """`done` of `total` units of `task`. Training also gives its loss and the time left."""

    task: str
    done: int
    total: int
    loss: float | None = None
    seconds_left: float | None = None


OnProgress = Callable[[Progress], None]


def quiet(_: Progress) -> None:
    """The default listener."""


def clock(seconds: float) -> str:
    """A duration as h:mm:ss."""
    return str(timedelta(seconds=round(seconds)))
