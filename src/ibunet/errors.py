"""What users see when something is wrong: the case, the file, what was found, what to do."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike

File = PathLike[str]  # a path, or a DICOM series, which prints without its patient


class IbunetError(Exception):
    """A refusal whose message is complete without a traceback."""

    def __init__(
        self, found: str, fix: str = "", *, case: str | None = None, file: File | None = None
    ) -> None:
        super().__init__(found, fix)
        self.found, self.fix, self.case, self.file = found, fix, case, file

    def __str__(self) -> str:
        where = [f"Case {self.case}" if self.case else "", str(self.file or "")]
        return f"{': '.join(filter(None, [*where, self.found]))} {self.fix}".strip()


class Faults(IbunetError):
    """Several refusals at once, so that one run shows them all."""

    def __init__(self, faults: Sequence[IbunetError]) -> None:
        super().__init__(f"{len(faults)} faults:" + "".join(f"\n- {fault}" for fault in faults))
        self.faults = tuple(faults)

    def __reduce__(self) -> tuple[object, ...]:
        return Faults, (self.faults,), self.__dict__  # as it passes between processes


class IbunetWarning(UserWarning):
    """Something that deserves a look, though the work goes on."""


def warn(message: str) -> None:
    """Issue an `IbunetWarning`."""
    warnings.warn(message, IbunetWarning, stacklevel=2)


def raise_faults(faults: Sequence[IbunetError]) -> None:
    """Raise all of `faults` as one error, if there are any."""
    if faults:
        raise faults[0] if len(faults) == 1 else Faults(faults)


@contextmanager
def naming(*, case: str | None = None, file: File | None = None) -> Iterator[None]:
    """Add the case and the file to refusals from code that knows neither."""
    try:
        yield
    except IbunetError as error:
        error.case, error.file = error.case or case, error.file or file
        raise


def listed(items: Iterable[object], most: int = 6) -> str:
    """The first few of `items`, for a message."""
    names = [str(item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def first_line(error: Exception) -> str:
    """Of another library's error, for a message."""
    return str(error).strip().partition("\n")[0]


def dims(values: Iterable[float]) -> str:
    """A shape or a spacing, for a message."""
    return "×".join(f"{v:.3g}" if isinstance(v, float) else str(v) for v in values)
