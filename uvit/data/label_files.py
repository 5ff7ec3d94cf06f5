"""Text files that give each image of a flat folder its class."""

import codecs
import csv
import re
from collections.abc import Iterator
from pathlib import Path

from uvit.data.images import EXTENSIONS
from uvit.errors import UvitError

# A name that ends in an image extension may hold spaces and commas of its own.
NAMED_ROW = re.compile(rf"([^\t;|\"]+?(?:{'|'.join(map(re.escape, EXTENSIONS))})) +([^\t,;|]+)", re.IGNORECASE)


def _fields(line: str) -> list[str]:
    if named := NAMED_ROW.fullmatch(line):
        return [named[1], named[2]]
    unquoted = re.sub(r'"[^"]*"', "", line)
    separator = next((mark for mark in "\t;|," if mark in unquoted), " ")
    fields = [field.strip() for field in next(csv.reader([line], delimiter=separator, skipinitialspace=True))]
    return [field for field in fields if field]


def read_rows(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and fields of each line that has any, whatever the separator, line ending or byte-order mark."""
    with path.open("rb") as file:
        wide = file.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)  # PowerShell's and Excel's "Unicode"
    try:
        with path.open(encoding="utf-16" if wide else "utf-8-sig") as lines:
            for number, line in enumerate(lines, 1):
                line = line.strip()
                if line and not line.startswith("#") and (fields := _fields(line)):
                    yield number, fields
    except (UnicodeDecodeError, csv.Error) as error:
        raise UvitError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from error
