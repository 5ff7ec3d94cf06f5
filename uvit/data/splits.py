"""Labelled images, wherever they lie: in an array, in files, or in part of another split."""

import hashlib
import os
from abc import ABC, abstractmethod
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uvit.data.images import Crop, decode
from uvit.data.randomness import Stream, permutation
from uvit.system.errors import UvitError, require


def file_state(stat: os.stat_result) -> bytes:
    """Changes whenever the file does, even if its size and its modification time are kept."""
    return repr((stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns, stat.st_ino)).encode()


class Split(ABC):
    labels: Tensor
    state = ""  # a hash of the states of its files, if it is read from files
    modified = 0.0  # when those last changed, if `stored_content` leaves their pixels out

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def image(self, index: int, crop: Crop | None = None) -> Tensor:
        """(3, H, W) uint8. Raises BadImage."""

    def name(self, index: int) -> str:
        return f"image {index}"

    def stored_content(self) -> Iterable[Any]:
        """The buffers that the fingerprints of format 1 hashed."""
        return ()


class ArraySplit(Split):
    def __init__(self, pixels: np.ndarray, labels: Any) -> None:
        self.pixels = torch.from_numpy(np.ascontiguousarray(pixels))
        self.labels = torch.as_tensor(labels).long()

    def image(self, index: int, crop: Crop | None = None) -> Tensor:
        top, left, height, width = crop.box(*self.pixels.shape[2:]) if crop else (0, 0, *self.pixels.shape[2:])
        return self.pixels[index, :, top : top + height, left : left + width]

    def stored_content(self) -> Iterable[Any]:
        return [self.pixels.numpy()]


class FileSplit(Split):
    """Files read in place, from (folder, file name, label) entries.

    The index is a few tensors, which workers share; Python strings would be copied into each of them.
    """

    def __init__(self, root: Path, entries: Iterable[tuple[str, str, int]]) -> None:
        folders: dict[str, int] = {}
        names = bytearray()
        rows = array("q")
        state = hashlib.sha256()
        for folder, name, label in entries:
            try:
                stat = os.stat(f"{root}/{folder}/{name}")
            except OSError as error:
                raise UvitError(f"{root / folder / name} is listed but cannot be read: {error.strerror}") from error
            names += os.fsencode(name)
            rows.extend((folders.setdefault(folder, len(folders)), len(names), stat.st_size, label))
            state.update(file_state(stat))
            self.modified = max(self.modified, stat.st_mtime)
        require(rows, f"There are no images in {root}")
        state.update(names)
        self.root = root
        self.folders = list(folders)
        self.state = state.hexdigest()
        self.names = torch.frombuffer(names, dtype=torch.uint8)
        self.rows = torch.frombuffer(rows, dtype=torch.int64).view(-1, 4)
        self.labels = self.rows[:, 3]

    def _relative_path(self, index: int) -> str:
        rows = self.rows.numpy()
        name = self.names.numpy()[rows[index - 1, 1] if index else 0 : rows[index, 1]]
        return os.path.join(self.folders[rows[index, 0]], os.fsdecode(name.tobytes()))

    def name(self, index: int) -> str:
        return f"{self.root.name}/{self._relative_path(index)}"

    def image(self, index: int, crop: Crop | None = None) -> Tensor:
        return decode(self.root / self._relative_path(index), self.name(index), crop)

    def stored_content(self) -> Iterable[Any]:
        return self.names.numpy(), self.rows.numpy()


class Subset(Split):
    def __init__(self, whole: Split, indices: np.ndarray, labels: Tensor | None = None) -> None:
        self.whole = whole
        self.indices = indices
        self.labels = (whole.labels if labels is None else labels)[indices]

    def image(self, index: int, crop: Crop | None = None) -> Tensor:
        return self.whole.image(int(self.indices[index]), crop)

    def name(self, index: int) -> str:
        return self.whole.name(int(self.indices[index]))


@dataclass(frozen=True)
class Stored:
    """What a reader finds: classes and images in the files' own order."""

    classes: list[str]
    train: Split
    test: Split | None
    layout: str  # how this copy is stored, in the words that tables use
    official: bool = False


@dataclass(frozen=True)
class Data:
    """What a job trains on: classes and images in an order that follows from their content."""

    classes: list[str]
    train: Split
    test: Split
    identity: dict[str, Any] = field(default_factory=dict)  # what a record says of this copy
    class_order: tuple[int, ...] = ()  # where each class stands in the files
    corrupt: tuple[str, ...] = ()  # the training images that were left out
    as_stored: "Data | None" = None  # the order in which runs of format 1 saw it
    originals: np.ndarray | None = None  # if many training images are repeats: which distinct image each one is

    @property
    def facts(self) -> dict[str, Any]:
        sizes = {"classes": len(self.classes), "train_images": len(self.train), "eval_images": len(self.test)}
        return self.identity | sizes

    def held_out(self, share: float) -> "Data":
        """The training set alone, with `share` of it as the evaluation set. Every job gets the same division."""
        originals = np.arange(len(self.train)) if self.originals is None else self.originals
        order = permutation(Stream.HOLDOUT, size=int(originals.max()) + 1)
        count = max(1, round(share * len(order)))
        require(count < len(order), f"Holding out {share:g} of {len(order)} images leaves none to train on")
        is_held = np.isin(originals, order[:count])
        kept, held = (Subset(self.train, np.flatnonzero(rows)) for rows in (~is_held, is_held))
        return replace(self, train=kept, test=held, originals=None)
