"""The data sets we know by name, and finding one, or a user's own, in a data folder."""

import os
import warnings
from dataclasses import dataclass
from functools import cache
from itertools import product
from pathlib import Path

from uvit.data import bundled
from uvit.data.folders import EVALUATION_NAMES, TRAINING_NAMES, read_evaluation_folder, read_folders, read_undivided
from uvit.data.identity import identify
from uvit.data.official import OFFICIAL, read_official
from uvit.data.shards import read_shards
from uvit.data.splits import Data, Split, Stored
from uvit.data.text import Text, as_text, read_text
from uvit.system.errors import MissingData, UvitError, require


@dataclass(frozen=True)
class Facts:
    """A data set's size, the side of its images if they have one, and where it is published."""

    title: str
    classes: int = 10
    train_images: int = 0
    test_images: int = 0
    side: int | None = None
    home: str = ""
    aliases: tuple[str, ...] = ()
    text: bool = False


INAT_HOME = "github.com/visipedia/inat_comp"
TINY_HOME = "cs231n.stanford.edu"
CATALOGUE = {
    "digits": Facts("Digits", 10, 1438, 359, 8),
    "shapes": Facts("Shapes", 4, 800, 200, 32),
    "sums": Facts("Sums", 13, text=True),
    "cifar10": Facts("CIFAR-10", 10, 50_000, 10_000, 32),
    "cifar100": Facts("CIFAR-100", 100, 50_000, 10_000, 32),
    "svhn": Facts("SVHN", 10, 73_257, 26_032, 32),
    "stl10": Facts("STL-10", 10, 5_000, 8_000, 96),
    "tiny_imagenet": Facts("Tiny-ImageNet", 200, 100_000, 10_000, 64, TINY_HOME, ("tiny-imagenet-200",)),
    "imagenette": Facts("Imagenette", 10, 9_469, 3_925, None, "github.com/fastai/imagenette", ("imagenette2",)),
    "imagenet1k": Facts(
        "ImageNet-1k", 1000, 1_281_167, 50_000, None, "image-net.org", ("imagenet", "ILSVRC2012", "imagenet-1k")
    ),
    "places365": Facts("Places365", 365, 1_803_460, 36_500, None, "github.com/CSAILVision/places365"),
    "inat2021": Facts("iNaturalist 2021", 10_000, 2_686_843, 100_000, None, INAT_HOME, ("inaturalist",)),
    "inat2021_mini": Facts("iNat 2021 mini", 10_000, 500_000, 100_000, None, INAT_HOME, ("inat2021", "inaturalist")),
    "shakespeare": Facts("Tiny Shakespeare", 65, home="github.com/karpathy/char-rnn", text=True),
}
BUNDLED = ("digits", "shapes", "sums")
# Fingerprints of copies known to equal the published files. Any container of the same content is official.
VERIFIED = {
    "51a447403915dca6c53c1d110b3e8b03bcec59e8d6d57dd46e1abc4c59d6aec0": "stl10",
    "86c4e6aa9db7c042ec79f339dcb96d42b0075e16b8fc2e86bf0ca57e2dc565ed": "shakespeare",
}
# A folder by one of these names says which set the data folder itself holds.
SIGNATURES = {
    "imagenet1k": ("ILSVRC", "train/n01440764"),
    "places365": ("places365_standard", "categories_places365.txt", "train/airfield"),
    "inat2021": ("2021_valid", "val/00000_*"),
    "inat2021_mini": ("2021_valid", "val/00000_*"),
}


def locate(dataset: str, data_dir: Path) -> tuple[str, Path]:
    """The name of a data set given as a name or as a path, and the folder that holds it."""
    path = Path(dataset).expanduser()
    from_here = dataset != path.name and not (data_dir / path).exists() and path.exists()
    path = Path(os.path.abspath(path if from_here else data_dir / path))
    return path.name, data_dir if path.parent == Path(os.path.abspath(data_dir)) else path.parent


def _candidates(name: str, data_dir: Path) -> list[Path]:
    names = (name, *(CATALOGUE[name].aliases if name in CATALOGUE else ()))
    signed = any(any(data_dir.glob(pattern)) for pattern in SIGNATURES.get(name, ()))
    return [data_dir / each for each in names] + ([data_dir] if signed or data_dir.name in names else [])


def _find(name: str, data_dir: Path) -> tuple[Stored, Path] | None:
    folders = _candidates(name, data_dir)
    for folder in [*folders, data_dir] if name in OFFICIAL else []:
        if found := read_official(name, folder):
            return found, folder
    training_names = ("train_mini", "2021_train_mini") if name == "inat2021_mini" else TRAINING_NAMES
    for folder in filter(Path.is_dir, folders):
        # Shards are looked for only where there are no class folders, since that search lists every file.
        sharded = any(any(folder.glob(f"train/*{suffix}")) for suffix in (".parquet", ".tar"))
        found = None if sharded else read_folders(folder, training_names)
        if found := found or read_shards(folder, ".parquet") or read_shards(folder, ".tar") or read_undivided(folder):
            return found, folder
    return None


@cache
def _bundled(name: str) -> Data | Text:
    if name == "sums":
        return as_text(name, bundled.sums(), official=True)
    return identify(bundled.digits() if name == "digits" else bundled.shapes(), name, Path(), named=False)


def open_data(name: str, data_dir: Path) -> Data | Text:
    """The data set `name`. One that is missing or damaged is an error: nothing else stands in for it."""
    if name in BUNDLED and not (data_dir / name).is_dir():
        return _bundled(name)
    facts = None if name in BUNDLED else CATALOGUE.get(name)
    text_file = next(filter(Path.is_file, (folder / "input.txt" for folder in _candidates(name, data_dir))), None)
    is_text = CATALOGUE[name].text if name in CATALOGUE else text_file is not None
    data: Data | Text
    if is_text and text_file:
        data = read_text(name, text_file)
    elif not is_text and (found := _find(name, data_dir)):
        stored, folder = found
        require(len(stored.classes) > 1, f"{folder} needs at least two classes")
        if facts:
            require(stored.test is not None, f"{folder} has the training images of {facts.title}, but no others")
            count = len(stored.classes)
            require(count <= facts.classes, f"{folder} has {count} classes, but {facts.title} has {facts.classes}")
        data = identify(stored, name, folder, named=facts is None, published_size=facts.train_images if facts else None)
    else:
        raise MissingData(_not_found(name, data_dir, facts))
    data.identity["official"] |= VERIFIED.get(data.identity["fingerprint"]) == name
    return data


def _evaluation_images_alone(name: str, data_dir: Path) -> tuple[Split, list[str]] | None:
    for folder in filter(Path.is_dir, _candidates(name, data_dir)):
        for split, suffix in product(EVALUATION_NAMES, (".parquet", ".tar")):
            if stored := read_shards(folder, suffix, split):
                return stored.train, stored.classes
        if found := read_evaluation_folder(folder):
            return found
    return None


def evaluation_set(name: str, data_dir: Path, whole: bool = False) -> tuple[Split, list[str]]:
    """The images that a training on `name` is scored on, and their classes.

    Training images that are stored apart are not read, and need not be there. Of an undivided set this is the tenth
    that training holds out; or every image, if `whole` is set or the folder is named as an evaluation split.
    """
    if found := _find(name, data_dir):
        stored = found[0]
        if stored.test is not None:
            return stored.test, stored.classes
        if whole or name.lower() in EVALUATION_NAMES:
            return stored.train, stored.classes
        warnings.warn(f"If the model was not trained on {name}, --whole scores all of it.", stacklevel=1)
    elif alone := _evaluation_images_alone(name, data_dir):
        return alone
    data = open_data(name, data_dir)
    if isinstance(data, Text):
        raise UvitError(f"{name} is text, and this needs images")
    return data.test, data.classes


def _not_found(name: str, data_dir: Path, facts: Facts | None) -> str:
    wanted = "train and val folders, Parquet or WebDataset shards, or input.txt"
    if name in OFFICIAL:
        wanted = f"{OFFICIAL[name][1]}, {wanted}"
        remedy = f"`uvit download {name}` fetches the official files."
    elif facts:
        remedy = f"Get it from {facts.home}."
    elif Path(name).is_dir() and not (data_dir / name).is_dir():
        remedy = f"For the folder of that name here, write ./{name}."
    else:
        remedy = f"The names known are {', '.join(CATALOGUE)}; any other is a folder of your own."
    return (
        f"The data set {name!r} was not found. Looked in {', '.join(map(str, _candidates(name, data_dir)))} for "
        f"{wanted}. {remedy} --data-dir or UVIT_DATA_DIR names another data folder."
    )
