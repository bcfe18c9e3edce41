"""Reading text, writing files atomically, and the base of every stored JSON document."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, ClassVar, Self, TypeVar
from uuid import uuid4

from bs4 import UnicodeDammit
from pydantic import BaseModel, ConfigDict, ValidationError, model_validator

from ibunet.errors import IbunetError, first_line, listed, naming

PathLike = str | os.PathLike[str]
Parsed = TypeVar("Parsed", bound=BaseModel)
MAX_TEXT_BYTES = 64 * 2**20
PARTIAL = ".partial-"


def read_text(path: Path) -> str:
    """The text of a file that a person, a spreadsheet or a shell saved."""
    if not path.is_file():
        raise IbunetError("There is no such file.", "Check the path.", file=path)
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise IbunetError("This is over the 64 MiB limit for text.", "Check the path.", file=path)
    text = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    return text.unicode_markup or ""


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a hidden path to write; it becomes `path` only once it is whole and on the disk."""
    partial = path.with_name(f"{PARTIAL}{uuid4().hex[:8]}{''.join(path.suffixes[-2:]).lower()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise unwritten(path, error) from error
    finally:
        if os.path.lexists(partial):
            partial.unlink()


def remove_partial_files(directory: Path) -> None:
    """Delete what `atomic` left in a locked directory when its process was killed."""
    for path in directory.glob(f"{PARTIAL}*"):
        if re.fullmatch(rf"{PARTIAL}[0-9a-f]{{8}}(\..*)?", path.name) and path.is_file():
            path.unlink(missing_ok=True)


def unwritten(path: Path, error: OSError) -> IbunetError:
    """The refusal for a write that failed."""
    return IbunetError(
        f"It cannot be written: {error.strerror or first_line(error)}.",
        "Check the free space and the permissions, then run the command again.",
        file=path,
    )


def parse_json(kind: type[Parsed], path: Path) -> Parsed:
    """A JSON file as a validated `kind`, or a refusal that names the fields at fault."""
    try:
        with naming(file=path):
            return kind.model_validate_json(read_text(path))
    except ValidationError as error:
        raise IbunetError(f"{problems(error)}.", "Correct the file.", file=path) from error


def problems(error: ValidationError) -> str:
    """Each field at fault and what is wrong with it, for a message."""
    return listed(
        f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}".removeprefix(": ").replace(
            "Value error, ", ""
        )
        for problem in error.errors()
    )


class Frozen(BaseModel):
    """An immutable value that refuses misspelt fields."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)


class Document(Frozen):
    """A JSON file that users keep. Migrations from older formats belong in `_upgrade`."""

    NEWEST: ClassVar[int] = 1
    format_version: int = 1

    @model_validator(mode="before")
    @classmethod
    def _upgrade(cls, fields: Any) -> Any:
        version = fields.get("format_version", 1) if isinstance(fields, dict) else 1
        if str(version).removesuffix(".0") != str(cls.NEWEST):
            raise ValueError(
                f"format version {version} is unknown to this ibunet, which reads up to "
                f"{cls.NEWEST}; a newer ibunet may open it"
            )
        return fields

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """Read and validate the file."""
        return parse_json(cls, Path(path))

    def as_json(self) -> str:
        """Indented JSON, with each list of numbers on one line, as people like to edit it."""
        # A raw line break cannot occur inside a JSON string, so only real lists match.
        numbers = r"\[\n[\s\d.,e+-]+\]"
        text = self.model_dump_json(indent=2)
        return re.sub(numbers, lambda found: json.dumps(json.loads(found[0])), text)

    def write(self, path: PathLike) -> None:
        """Write the file atomically."""
        with atomic(Path(path)) as partial:
            partial.write_text(self.as_json() + "\n", encoding="utf-8")


def hash_values(*values: object) -> str:
    """Return a 32-digit hexadecimal digest of the values' `repr`."""
    return hashlib.sha256(repr(values).encode()).hexdigest()[:32]
