"""Text files that give each image of a flat folder its class."""

import csv
import io
import re
import unicodedata
import warnings
from collections.abc import Collection
from pathlib import Path, PureWindowsPath
from typing import Any

from uvit.data.images import EXTENSIONS, is_image
from uvit.data.text import read_characters
from uvit.system.errors import UvitError, require

SEPARATORS = "\t;|, "
# Spaces separate fields, except inside a file name.
SPACES = rf"(?i) +(?!\S+(?: \S+)*(?:{'|'.join(map(re.escape, EXTENSIONS))})\"? )"
CLASS_HEADERS = re.compile(
    r"(?i)((fine|true)[ _]?)?(label|class|category|target|synset|wnid)s?[ _]?(name|id|index|idx)?|y"
)
OTHER_HEADERS = re.compile(r"(?i).*(fold|split).*|set|index|row|unnamed.*|")


def plain(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed


def read_rows(path: Path) -> Any:
    """A DataFrame of text, with no header and no empty row."""
    import pandas as pd  # slow to import

    require(path.is_file(), f"{path} is missing")
    text = plain(read_characters(path))
    lines = [line.strip(" ") for line in text.splitlines() if line.strip() and not line.startswith(("#", "sep="))]
    require(lines, f"{path} is empty, or is not text")
    sniffer = csv.Sniffer()
    sniffer.preferred = list(SEPARATORS)
    try:
        separator = sniffer.sniff(lines[0], SEPARATORS).delimiter.replace(" ", SPACES)
        options = {"header": None, "dtype": str, "keep_default_na": False, "skipinitialspace": True}
        rows = pd.read_csv(io.StringIO("\n".join(lines)), sep=separator, engine="python", **options)
    except (csv.Error, ValueError) as error:
        raise UvitError(f"{path} is not a table of file names and classes: {error}") from error
    rows = rows.fillna("").map(lambda cell: cell.strip().strip('"'))
    require((rows != "").any(axis=None), f"{path} is empty")
    return rows.loc[(rows != "").any(axis=1), (rows != "").any()]


def read_labels(path: Path, files: list[str], classes: Collection[str]) -> list[str]:
    """The label of each of `files`. A row names a file, with or without its extension and folder."""
    rows = read_rows(path)
    known = {plain(key): file for file in files for key in (Path(file).stem, file)}
    named = rows.map(lambda cell: known.get(PureWindowsPath(cell).name, ""))
    headers = {}
    if not ((named.iloc[0] != "").any() or rows.iloc[0].map(is_image).any()):
        headers = rows.iloc[0].to_dict()
        rows = rows.iloc[1:]
        named = named.iloc[1:]
    require(len(rows), f"{path} has a header and no rows")
    # A bare number may be a row's index or a class as well as a file's stem.
    column = max(rows, key=lambda each: (rows[each].map(is_image).any(), len(set(named[each]) - {""})))
    strangers = rows[column][named[column] == ""].tolist()
    require(
        not strangers,
        f"{path} names images that are not in the folder: {', '.join(map(repr, strangers[:3]))}. "
        "It may have one header row, and no title or totals.",
    )
    boxes = r"( \d+){4}( .*)?$"  # Kaggle's ImageNet adds these to the class
    others = rows.drop(columns=column).map(lambda cell: cell if cell in classes else re.sub(boxes, "", cell))
    given = others[_class_column(path, others, headers, classes)]
    if given.str.fullmatch(r"\d+\.0").all() and not given.isin(classes).any():  # as pandas may write whole numbers
        given = given.str.removesuffix(".0")
    labels: dict[str, str] = {}
    for file, label in zip(named[column], given, strict=True):
        require(label, f"{path} gives {file} no class")
        require(labels.setdefault(file, label) == label, f"{path} gives {file} a second class")
    missing = [file for file in files if file not in labels]
    require(not missing, f"{path} has no label for {len(missing)} images: {', '.join(missing[:3])}")
    return [labels[file] for file in files]


def _class_column(path: Path, columns: Any, headers: Any, classes: Collection[str]) -> int:
    """The one that its header calls the class; else the only one left; else the only one that holds class names."""
    possible = [each for each in columns if not OTHER_HEADERS.fullmatch(headers.get(each, "unknown"))]
    possible = [each for each in possible if CLASS_HEADERS.fullmatch(headers.get(each, ""))] or possible
    if len(possible) > 1:
        words = {name for name in classes if not name.isdigit()}
        possible = [each for each in possible if set(columns[each]) <= words]
    require(len(possible) == 1, f"It is unclear which column of {path} holds the class. Give it the header `label`.")
    return possible[0]


def warn_of_slips(path: Path, classes: list[str]) -> None:
    """A slip in typing a label makes a class of its own. It may be meant, as in a set of letters, so it is kept."""
    spellings: dict[str, str] = {}
    for name in classes:
        first = spellings.setdefault(unicodedata.normalize("NFKC", name).casefold().rstrip("."), name)
        if first != name and len(name) > 1:
            warnings.warn(f"{path} has both {first!r} and {name!r}, which count as two classes.", stacklevel=1)
