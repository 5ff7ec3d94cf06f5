"""Images in folders, read in place: class folders, ImageNet, iNaturalist and Places365."""

import os
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from uvit.data.images import is_hidden, is_image
from uvit.data.label_files import read_rows
from uvit.data.splits import Data, FileSplit
from uvit.errors import UvitError, require

TRAINING_NAMES = ("train", "2021_train")
EVALUATION_NAMES = ("val", "valid", "validation", "2021_valid", "test")
LABEL_FILES = ("LOC_val_solution.csv", "{}.txt", "{}.csv", "{}_labels.txt", "{}_labels.csv", "{}_map.txt")
# Where the archives of Kaggle's ImageNet and of Places365's "easyformat" put their train folder.
NESTINGS = ("", "ILSVRC/Data/CLS-LOC", "places365_standard")
PLACES_TRAINING = ("data_256", "data_256_standard", "data_large", "data_large_standard")


def _first(folder: Path, names: tuple[str, ...]) -> Path | None:
    present = {entry.lower(): entry for entry in os.listdir(folder)} if folder.is_dir() else {}
    return next((folder / present[name.lower()] for name in names if name.lower() in present), None)


def _plain(name: str) -> str:
    return unicodedata.normalize("NFC", name)  # macOS stores accents decomposed


def _class_folders(folder: Path) -> dict[str, str]:
    names = (entry.name for entry in os.scandir(folder) if entry.is_dir() and not is_hidden(entry.name))
    return dict(sorted((_plain(name), name) for name in names))


def _from_class_folders(root: Path, classes: dict[str, int]) -> Iterator[tuple[str, str, int]]:
    for name, folder in _class_folders(root).items():
        require(name in classes, f"{root / folder} is no class of the training set")
        for parent, children, files in os.walk(root / folder, followlinks=True):
            children[:] = sorted(child for child in children if not is_hidden(child))
            relative = os.path.relpath(parent, root)
            yield from ((relative, file, classes[name]) for file in sorted(files) if is_image(file))


def _from_label_file(root: Path, path: Path, classes: dict[str, int]) -> Iterator[tuple[str, str, int]]:
    """A flat folder. A row names a file, with or without its extension, and beside it a class's name or index."""
    files = sorted(filter(is_image, os.listdir(root)))
    known = {_plain(key): file for file in files for key in (file, Path(file).stem)}
    labels: dict[str, str] = {}
    for number, fields in read_rows(path):
        named = [known.get(_plain(PurePosixPath(field.replace("\\", "/")).name)) for field in fields]
        # A bare number may be a row index or a class as well as a file's stem.
        columns = sorted((i for i, file in enumerate(named) if file), key=lambda i: not is_image(fields[i]))
        if not (columns or labels or any(map(is_image, fields))):
            continue  # a header
        problem = f"Line {number} of {path} does not name an image of {root} and its class: {' '.join(fields)}"
        require(columns and len(fields) > 1, problem)
        file, label = str(named[columns[0]]), _plain(fields[columns[0] + (1 if columns[0] + 1 < len(fields) else -1)])
        label = label if label in classes else re.sub(r"( \d+){4}( .*)?$", "", label)  # Kaggle adds boxes
        require(labels.setdefault(file, label) == label, f"Line {number} of {path} gives {file} a second class")
    unlabelled = [file for file in files if file not in labels]
    require(not unlabelled, f"{path} has no label for {len(unlabelled)} images of {root}: {', '.join(unlabelled[:3])}")
    by_name = any(name.isdigit() for name in classes) or not all(label.isdigit() for label in labels.values())
    index = classes if by_name else {str(number): number for number in classes.values()}
    for file in files:
        valid = "a class of the training set" if by_name else f"a class index from 0 to {len(classes) - 1}"
        require(labels[file] in index, f"{path} labels {file} as {labels[file]!r}, which is not {valid}")
        yield "", file, index[labels[file]]


def _evaluation_split(folder: Path, top: Path, classes: dict[str, int]) -> FileSplit:
    root = _first(folder, EVALUATION_NAMES)
    if root is None:
        raise UvitError(f"{folder} has a training folder but none named {', '.join(EVALUATION_NAMES)}")
    if _class_folders(root):
        return FileSplit(root, _from_class_folders(root, classes))
    names = tuple(name.format(root.name) for name in LABEL_FILES)
    path = _first(folder, names) or _first(top, names) or _first(root, names)
    if path is None:
        raise UvitError(f"{root} has no class folders, and {top} has none of the label files {', '.join(names)}")
    return FileSplit(root, _from_label_file(root, path, classes))


def _numbered_rows(path: Path) -> Iterator[tuple[str, str, int]]:
    """Rows such as `/a/airfield/00000001.jpg 0`, as (folder, name, label)."""
    require(path.is_file(), f"{path} is missing; it comes with Places365's file lists")
    for number, fields in read_rows(path):
        require(len(fields) > 1 and fields[1].isdigit(), f"Line {number} of {path} is not a path and a class index")
        folder, _, name = fields[0].lstrip("/").rpartition("/")
        yield folder, name, int(fields[1])


def _read_places(folder: Path) -> Data | None:
    train, test = _first(folder, PLACES_TRAINING), _first(folder, ("val_256", "val_large"))
    if train is None:
        return None
    if test is None:
        raise UvitError(f"{folder} has {train.name} but neither val_256 nor val_large")
    # "/a/apartment_building/outdoor" is "apartment_building-outdoor", as in the easyformat archive.
    categories = sorted(_numbered_rows(folder / "categories_places365.txt"), key=lambda row: row[2])
    classes = ["-".join([*parents.split("/")[1:], name]) for parents, name, _ in categories]
    splits = []
    for root, file in ((train, "places365_train_standard.txt"), (test, "places365_val.txt")):
        splits.append(split := FileSplit(root, _numbered_rows(folder / file)))
        require(split.labels.max() < len(classes), f"{folder / file} has a class index past {len(classes) - 1}")
    return Data(classes, splits[0], splits[1], "folders")


def read_folders(top: Path, training_names: tuple[str, ...] = TRAINING_NAMES) -> Data | None:
    for folder in (top / nesting for nesting in NESTINGS):
        if (root := _first(folder, training_names)) and root.is_dir():
            classes = {name: index for index, name in enumerate(_class_folders(root))}
            require(len(classes) > 1, f"{root} needs one folder for each class, and at least two classes")
            test = _evaluation_split(folder, top, classes)
            train = FileSplit(root, _from_class_folders(root, classes))
            counts = train.labels.bincount(minlength=len(classes))
            require(counts.all(), f"The class folder {root / list(classes)[int(counts.argmin())]} has no images")
            return Data(list(classes), train, test, "folders")
    return _read_places(top)
