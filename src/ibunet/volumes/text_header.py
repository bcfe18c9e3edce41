"""The text header of an NRRD or MetaImage file, for the fields that SimpleITK does not report."""

import re
from pathlib import Path

_MAX_HEADER_BYTES = 2**22
_FIELD = re.compile(r"([^#:=][^:=]*?)\s*(?::=|[:=])\s*(.*)")


def read_text_header(path: Path) -> tuple[dict[str, str], int]:
    """Return the fields by their lower-case keys, and the header's size in bytes."""
    fields: dict[str, str] = {}
    with path.open("rb") as file:
        while "elementdatafile" not in fields:  # the last field of a MetaImage header
            line = file.readline(_MAX_HEADER_BYTES - file.tell())
            text = line.decode(errors="replace").strip()
            if not line or (not text and "encoding" in fields):  # NRRD ends with an empty line
                break
            if match := _FIELD.fullmatch(text):
                fields[match[1].lower()] = match[2]
        return fields, file.tell()
