"""A data set is its images, labels and class names, whatever their container and order."""

import hashlib
import json
import warnings
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from uvit.data.digests import read_digests
from uvit.data.splits import Data, Stored, Subset
from uvit.system.errors import require
from uvit.system.storage import timestamp

HELD_OUT = 0.1  # of each class, where a data set has no validation split
FEW_REPEATS = 0.005  # of the training images; CIFAR-100 has 0.0003


def identify(stored: Stored, name: str, folder: Path, named: bool, published_size: int | None = None) -> Data:
    """Check a data set, fingerprint it, and put it in the order of its content. Class names count only if `named`."""
    splits = [stored.train] if stored.test is None else [stored.train, stored.test]
    digests, errors, former = read_digests(splits, folder)
    corrupt = _corrupt_training_images(errors, len(stored.train))
    readable = np.setdiff1d(np.arange(len(stored.train)), corrupt)
    layout = stored.layout
    rows = [readable, np.arange(len(splits[-1]))]
    if stored.test is None:
        warnings.warn(f"{name} has no validation split, so a fixed tenth of each class is held out.", stacklevel=1)
        held = _stratified(digests[0][readable], stored.train.labels.numpy()[readable])
        require(held.any(), f"{name} has too few images to hold any out")
        splits = [stored.train, stored.train]  # the two differ only in their rows
        digests = [digests[0], digests[0]]
        rows = [readable[~held], readable[held]]
        layout += ", a tenth held out"
    elif not stored.official:
        _refuse_leak(digests[0], digests[1], name)

    order = _class_order(digests[0][rows[0]], stored.train.labels.numpy()[rows[0]], len(stored.classes))
    classes = [stored.classes[index] for index in order]
    parts = []
    fingerprint = hashlib.sha256(json.dumps([classes if named else len(classes), list(map(len, rows))]).encode())
    for split, own, kept in zip(splits, digests, rows, strict=True):
        labels = np.argsort(order)[split.labels.numpy()]
        kept = kept[np.lexsort((labels[kept], own[kept]))]
        fingerprint.update(own[kept].tobytes() + labels[kept].astype("<i8").tobytes())
        parts.append(Subset(split, kept, torch.from_numpy(labels)))

    identity = {"name": name, "fingerprint": fingerprint.hexdigest(), "layout": layout, "official": stored.official}
    data = Data(classes, parts[0], parts[1], identity, tuple(order.tolist()), tuple(map(stored.train.name, corrupt)))
    distinct, originals = np.unique(digests[0][parts[0].indices], return_inverse=True)
    if len(originals) != published_size and len(distinct) < (1 - FEW_REPEATS) * len(originals):
        # The validation split keeps the copies of an image together, or a sweep would reward memorising. Which
        # images it holds is part of what a record was made on, so the fingerprint says so.
        fingerprint.update(b"repeats kept together")
        return replace(data, identity=identity | {"fingerprint": fingerprint.hexdigest()}, originals=originals)

    # Format 1 knew a folder by its files' names and sizes, so its records count only if no file has changed since.
    identity["formerly"] = {"fingerprint": former, "since": timestamp(max(split.modified for split in splits))}
    following = readable[np.searchsorted(readable, np.arange(len(stored.train))) % len(readable)]
    as_stored = Data(stored.classes, Subset(stored.train, following), splits[1], identity, tuple(range(len(classes))))
    return replace(data, as_stored=replace(as_stored, corrupt=data.corrupt))


def _corrupt_training_images(errors: list[dict[str, str]], images: int) -> list[int]:
    training = list(errors[0].values())
    limit = min(max(10, images // 1000), images // 4)
    evaluation = [error for found in errors[1:] for error in found.values()]
    require(not evaluation, f"Every evaluation image must be readable. {'. '.join(evaluation[:3])}")
    require(len(training) <= limit, f"More than {limit} training images cannot be read. {'. '.join(training[:3])}")
    for error in training:
        warnings.warn(f"Leaving out a training image: {error}", stacklevel=1)
    return list(map(int, errors[0]))


def _refuse_leak(train: np.ndarray, test: np.ndarray, name: str) -> None:
    shared = int(np.isin(test, train).sum())
    require(
        shared <= min(max(10, len(test) / 20), len(test) / 2),
        f"{shared:,} of the {len(test):,} evaluation images of {name} are copies of training images, so a score on "
        "them would mean nothing. Remove them; with no validation split, a tenth of the training set is held out.",
    )


def _stratified(digests: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Marks the images of each class whose hashes come first. Copies of an image stay on one side."""
    distinct = (np.unique(digests[labels == label]) for label in np.unique(labels))
    held = [digest for each in distinct if len(each) > 1 for digest in each[: max(1, round(HELD_OUT * len(each)))]]
    return np.isin(digests, np.array(held, digests.dtype))


def _class_order(digests: np.ndarray, labels: np.ndarray, classes: int) -> np.ndarray:
    """The classes, sorted by the training images that they hold. Their names and numbers play no part."""
    rows = np.lexsort((digests, labels))
    members = np.split(digests[rows], np.searchsorted(labels[rows], np.arange(1, classes)))
    return np.argsort([hashlib.sha256(each.tobytes()).hexdigest() for each in members], kind="stable")
