"""Images in folders, read in place: class folders, flat folders with a label file, and Places365."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from uvit.data.images import images_among, is_hidden, walk
from uvit.data.label_files import plain, read_labels, read_rows, warn_of_slips
from uvit.data.splits import FileSplit, Stored
from uvit.system.errors import MissingData, UvitError, require

TRAINING_NAMES = ("train", "2021_train")
EVALUATION_NAMES = ("val", "valid", "validation", "2021_valid", "test")
LIKE_A_SPLIT = re.compile(
    r"(?i)(.*[-_ ])?(train(ing)?|val(id(ation)?)?|test(ing)?|eval(uation)?|dev)(set)?([-_ ].*|\d*)"
)
LABEL_FILES = ("LOC_{}_solution.csv", "{}.txt", "{}.csv", "{}_labels.txt", "{}_labels.csv", "{}_map.txt")
ANNOTATIONS = "{}_annotations.txt"  # Tiny-ImageNet's
# Where the archives of Kaggle's ImageNet, Places365's "easyformat" and Tiny-ImageNet put their train folder.
NESTINGS = ("", "ILSVRC/Data/CLS-LOC", "places365_standard", "tiny-imagenet-200")
PLACES_TRAINING = ("data_256", "data_256_standard", "data_large", "data_large_standard")


def _entries(folder: Path) -> list[os.DirEntry[str]]:
    try:
        return list(os.scandir(folder))
    except OSError as error:
        raise UvitError(f"{folder} cannot be read: {error.strerror}") from error


def _first(folder: Path, names: tuple[str, ...]) -> Path | None:
    present = {entry.name.lower(): entry.name for entry in _entries(folder)} if folder.is_dir() else {}
    return next((folder / present[name.lower()] for name in names if name.lower() in present), None)


def _subfolders(folder: Path) -> dict[str, str]:
    names = (entry.name for entry in _entries(folder) if entry.is_dir() and not is_hidden(entry.name))
    return dict(sorted((plain(name), name) for name in names))


def _class_folder_entries(root: Path, classes: list[str]) -> Iterator[tuple[str, str, int]]:
    index = {name: label for label, name in enumerate(classes)}
    for name, folder in _subfolders(root).items():
        require(name in index, f"{root / folder} is no class of the training set")
        for parent, files in walk(root / folder):
            relative = os.path.relpath(parent, root)
            yield from ((relative, file, index[name]) for file in images_among(files, parent))


def _class_folders(root: Path, classes: list[str] | None) -> tuple[FileSplit, list[str]]:
    """Without `classes`, this is the training set, which decides them."""
    names = classes or list(_subfolders(root))
    split = FileSplit(root, _class_folder_entries(root, names))
    counts = split.labels.bincount(minlength=len(names))
    require(classes or counts.all(), f"The class folder {root / names[int(counts.argmin())]} has no images")
    return split, names


def _flat_folder(root: Path, top: Path, classes: list[str] | None) -> tuple[FileSplit, list[str]]:
    """A row's label is a class's name, or its index in sorted order."""
    names = tuple(name.format(root.name) for name in (*LABEL_FILES, ANNOTATIONS))
    path = _first(root.parent, names) or _first(top, names) or _first(root, (*names, "metadata.csv"))
    if path is None:
        raise UvitError(f"{root} has no class folders, and {top} has none of the label files {', '.join(names)}")
    inner = "images" if (root / "images").is_dir() else ""
    files = images_among(os.listdir(root / inner), root)
    require(files, f"There are no images in {root}")
    labels = read_labels(path, files, set(classes or ()))
    if not classes:
        classes = sorted(set(labels))
        warn_of_slips(path, classes)
    by_name = any(map(str.isdigit, classes)) or not all(map(str.isdigit, labels))
    index = {name if by_name else str(number): number for number, name in enumerate(classes)}
    valid = "a class of the training set" if by_name else f"a class index from 0 to {len(classes) - 1}"
    for file, label in zip(files, labels, strict=True):
        require(label in index, f"{path} labels {file} as {label!r}, which is not {valid}")
    return FileSplit(root, ((inner, file, index[label]) for file, label in zip(files, labels, strict=True))), classes


def _split(root: Path, top: Path, classes: list[str] | None = None) -> tuple[FileSplit, list[str]]:
    further_part = re.compile(rf"(?i){root.name}[-_ ]*(part[-_ ]?)?\(?\d\d?\)?")
    parts = list(filter(further_part.fullmatch, _subfolders(root.parent)))
    require(not parts, f"{root} has {', '.join(parts)} beside it, which would be left out. Merge or move them.")
    if not _subfolders(root).keys() - (set() if "images" in (classes or ()) else {"images"}):
        return _flat_folder(root, top, classes)
    loose = images_among(os.listdir(root), root)
    require(not loose, f"{root} has images outside its class folders: {', '.join(loose[:3])}")
    return _class_folders(root, classes)


def _numbered_rows(path: Path) -> Iterator[tuple[str, str, int]]:
    """Rows such as `/a/airfield/00000001.jpg 0`, as (folder, name, label)."""
    for row in read_rows(path).itertuples(index=False):
        require(len(row) > 1 and row[1].isdigit(), f"{path} has a row that is not a path and a class index: {row[0]}")
        folder, _, name = row[0].lstrip("/").rpartition("/")
        yield folder, name, int(row[1])


def _read_places(folder: Path) -> Stored | None:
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
    return Stored(classes, splits[0], splits[1], "folders")


def read_folders(top: Path, training_names: tuple[str, ...] = TRAINING_NAMES) -> Stored | None:
    for folder in (top / nesting for nesting in NESTINGS):
        if (root := _first(folder, training_names)) and root.is_dir():
            train, classes = _split(root, top)
            if test := _first(folder, EVALUATION_NAMES):
                return Stored(classes, train, _split(test, top, classes)[0], "folders")
            unknown = [name for name in _subfolders(folder) if name != root.name and LIKE_A_SPLIT.fullmatch(name)]
            require(not unknown, f"{folder} has {', '.join(unknown)}, but none of {', '.join(EVALUATION_NAMES)}")
            return Stored(classes, train, None, "folders")
    return _read_places(top)


def read_undivided(top: Path) -> Stored | None:
    """Class folders with no train folder above them."""
    names = _subfolders(top)
    if len(names) < 2 or any(map(LIKE_A_SPLIT.fullmatch, names)):
        return None
    if {"images", "masks"} <= names.keys():
        raise MissingData(f"{top} holds images and masks, not classes. uvit/segment.py scores a model on those.")
    for name in names.values():
        inner = list(filter(LIKE_A_SPLIT.fullmatch, _subfolders(top / name)))
        require(not inner, f"{top / name} holds {', '.join(inner)}: the splits must lie above the classes")
    train, classes = _class_folders(top, None)
    return Stored(classes, train, None, "folders")


def read_evaluation_folder(top: Path) -> tuple[FileSplit, list[str]] | None:
    """The evaluation images of a set that has no training images. `top` is their folder, or holds it."""
    root = top if top.name.lower() in EVALUATION_NAMES else _first(top, EVALUATION_NAMES)
    return _split(root, root.parent) if root and root.is_dir() else None
