"""`uvit evaluate` and `uvit predict`"""

import csv
import io
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import tyro
from torch import Tensor
from tqdm import tqdm

from uvit.analysis.predict import accuracy_and_loss, batches, class_names
from uvit.data.catalogue import evaluation_set, locate
from uvit.data.images import EXTENSIONS, UNREADABLE, decode, is_hidden, walk
from uvit.models.weights import load_model
from uvit.system.errors import UvitError, require
from uvit.system.paths import data_dir as data_folder

FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")  # a spreadsheet would run such a cell


def _loaded(weights: str, arch: str | None) -> Any:
    torch.backends.cudnn.allow_tf32 = False  # a record's scores are taken without it
    return load_model(weights, arch).to("cuda" if torch.cuda.is_available() else "cpu")


def evaluate(
    weights: tyro.conf.Positional[str],
    dataset: str,
    data_dir: Path | None = None,
    arch: str | None = None,
    whole: bool = False,
) -> None:
    """Print a model's top-1, top-5 and loss on a data set's evaluation images.

    Args:
        weights: A short name such as uvit-cifar10, a run's folder, a weights file or a hub name.
        dataset: A known data set, or a folder of your own.
        arch: The module:Block that the model is made of, if it is your own.
        whole: If the set has no validation split, score all of it, not the tenth that training holds out.
    """
    model = _loaded(weights, arch)
    split, classes = evaluation_set(*locate(dataset, data_folder(data_dir)), whole)
    indices = tqdm(range(len(split)), unit="image", delay=1, mininterval=1, leave=False)
    scores = accuracy_and_loss(model, ((int(split.labels[index]), split.image(index)) for index in indices), classes)
    print(f"{len(split):,} images: top-1 {scores['top1']:.2f}%, top-5 {scores['top5']:.2f}%, loss {scores['loss']:.4f}")


def _image_files(path: Path, skip: Callable[[str], None]) -> Iterator[str]:
    if not path.is_dir():
        yield str(path)
        return
    for parent, files in walk(path, skip):
        images = (file for file in files if file.lower().endswith(EXTENSIONS + UNREADABLE) and not is_hidden(file))
        yield from (os.path.join(parent, file) for file in sorted(images))


def predict(
    weights: tyro.conf.Positional[str], paths: tyro.conf.Positional[tuple[Path, ...]], arch: str | None = None
) -> None:
    """Label images, and print a CSV row for each: its path, label and probability.

    Args:
        weights: A short name such as uvit-cifar10, a run's folder, a weights file or a hub name.
        paths: Image files, and folders to search for them.
        arch: The module:Block that the model is made of, if it is your own.
    """
    skipped = 0

    def skip(problem: str) -> None:
        nonlocal skipped
        skipped += 1
        tqdm.write(f"warning: {problem}", sys.stderr)

    def readable(files: list[str]) -> Iterator[tuple[str, Tensor]]:
        for file in tqdm(files, unit="image", mininterval=1, leave=False):
            try:
                yield file, decode(Path(file), file)
            except UvitError as error:
                skip(str(error))

    files = [file for path in paths for file in _image_files(path.expanduser(), skip)]
    require(files, f"There are no images in {', '.join(map(str, paths))}" if paths else "Name the images to label")
    model = _loaded(weights, arch)
    labels = [f"'{name}" if name.startswith(FORMULA_STARTS) else name for name in class_names(model)]
    if isinstance(sys.stdout, io.TextIOWrapper):  # the same bytes on every machine, and every name whole
        sys.stdout.reconfigure(encoding="utf-8", errors="surrogateescape", newline="")
    rows = csv.writer(sys.stdout)
    rows.writerow(["path", "label", "probability"])
    for batch, _, logits in batches(model, readable(files)):
        best = logits.softmax(1).max(1)
        for file, index, probability in zip(batch, best.indices.tolist(), best.values.tolist(), strict=True):
            rows.writerow(
                [f"./{file}" if file.startswith(FORMULA_STARTS) else file, labels[index], f"{probability:.4f}"]
            )
    require(not skipped, f"{skipped} of the files or folders could not be read. Every other image has its row.")
