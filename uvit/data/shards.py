"""The hub's Parquet shards and WebDataset archives: which files make up each split, and their images and labels."""

import hashlib
import json
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from uvit.data.arrow_cache import cached_copy
from uvit.data.digests import cache_entry
from uvit.data.folders import EVALUATION_NAMES
from uvit.data.images import Crop, decode, is_hidden
from uvit.data.splits import Split, Stored, file_state
from uvit.system.errors import UvitError, require

IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp")
LABEL_COLUMNS = ("label", "fine_label", "labels", "cls")
LARGEST_IN_FORMAT_1 = 2**35  # bytes; it read no larger set
SPLITS = ("train", *EVALUATION_NAMES)
# What published sets keep beside their splits.
UNUSED = re.compile(r"(?i)extra|unlabell?ed|unsupervised|mini|meta|class")
UNFINISHED = (".part", ".partial", ".incomplete", ".crdownload", ".aria2")  # as downloaders name their files


def _columns(shard: Path) -> tuple[Any, list[str] | None]:
    """The schema of a shard's images and labels alone, and its class names if it has any."""
    from pyarrow.parquet import read_schema  # slow to import

    try:
        shard.open("rb").close()
        if shard.suffix == ".tar":
            return pa.schema({"image": pa.binary(), "label": pa.int64()}), None
        schema = read_schema(shard)
        metadata = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    except (OSError, ValueError) as error:
        raise UvitError(f"{shard} is damaged or cannot be read: {str(error).splitlines()[0]}") from error
    image, label = (
        next((name for name in known if name in schema.names), "") for known in (IMAGE_COLUMNS, LABEL_COLUMNS)
    )
    require(image and label, f"{shard} needs the columns image and label; it has {', '.join(schema.names)}")
    names = metadata.get("info", {}).get("features", {}).get(label, {}).get("names")
    return pa.schema([schema.field(image), schema.field(label)]), names


class ShardSplit(Split):
    def __init__(self, shards: list[Path], cache: Path) -> None:
        self.title = f"{shards[0].parent.name}/{shards[0].name}" + (" and those after it" if shards[1:] else "")
        (schema, self.names), *others = map(_columns, shards)
        require(
            all(names == self.names for _, names in others), f"The shards {self.title} name their classes differently"
        )
        self.state = hashlib.sha256(b"".join(file_state(shard.stat()) for shard in shards)).hexdigest()
        self.files = cached_copy(shards, schema, cache / self.state[:16])
        self.column, label = schema.names
        whole = self.files and len(self._table) and not self._encoded.null_count + self._table[label].null_count
        require(whole, f"{self.title} has no rows, or rows without image bytes or a label")
        self.values: np.ndarray = self._table[label].to_numpy()
        kind = self.values.dtype.kind
        is_a_class = kind in "iub" or isinstance(self.values[0], str) or (kind == "f" and not (self.values % 1).any())
        require(is_a_class, f"The column {label} of {shards[0]} must hold one class for each image")

    @cached_property
    def _table(self) -> Any:
        return pa.concat_tables(pa.ipc.open_stream(pa.memory_map(str(file))).read_all() for file in self.files)

    @cached_property
    def _encoded(self) -> Any:
        flat = self._table.select([self.column]).flatten()
        name = self.column if self.column in flat.column_names else f"{self.column}.bytes"
        require(name in flat.column_names and "binary" in str(flat[name].type), f"{self.title} holds no image bytes")
        return flat[name]

    def __getstate__(self) -> dict[str, Any]:
        """A spawned worker maps the files for itself."""
        return {name: value for name, value in vars(self).items() if name not in ("_table", "_encoded")}

    def content(self, index: int) -> bytes:
        return self._encoded[index].as_py()

    def name(self, index: int) -> str:
        return f"row {index} of {self.title}"

    def image(self, index: int, crop: Crop | None = None) -> Tensor:
        return decode(self.content(index), self.name(index), crop)

    def stored_content(self) -> Iterable[Any]:
        return (value.as_buffer() for value in self._encoded) if self._table.nbytes <= LARGEST_IN_FORMAT_1 else ()


def _split_of(path: Path) -> str | None:
    """`imagenet1k-train-0000.tar`, `default/train/0000.parquet` or `train.parquet/part.0.parquet`: the name decides
    first, and then the folders."""
    folders = (parent.name.removesuffix(path.suffix).lower() for parent in path.parents)
    words = [*reversed(re.findall(r"[a-z]+", path.stem.lower())), *folders]
    return next((word for word in words if word in SPLITS), None)


def _series(shard: Path) -> str:
    """What the shards of one set share: their name without its numbers, or the folder that Spark or Dask wrote."""
    name = "" if shard.parent.suffix == shard.suffix else re.sub(r"\d+(-of-\d+-\w+)?", "#", shard.name)
    return str(shard.parent / name)


def _shards(folder: Path, files: list[Path], split: str) -> list[Path]:
    shards = sorted(file for file in files if _split_of(file) == split)
    firsts = sorted({_series(shard): str(shard) for shard in reversed(shards)}.values())
    require(
        len(firsts) < 2,
        f"{folder} holds several {split} sets: {' and '.join(firsts)}. Keep one there, or number them all alike.",
    )
    if shards and (total := re.search(r"-\d+-of-(\d+)", shards[0].stem)):
        require(len(shards) == int(total[1]), f"{folder} has {len(shards)} of the {int(total[1])} {split} shards")
    elif numbers := [int(found[0]) for shard in shards if (found := re.search(r"\d+$", shard.stem))]:
        require(len(numbers) > max(numbers) - min(numbers), f"{folder} lacks some of its numbered {split} shards")
    return [folder / shard for shard in shards]


def read_shards(folder: Path, suffix: str, train_split: str = "train") -> Stored | None:
    """`train_split` names the split that decides the classes."""
    found = (file for depth in ("", "*/", "*/*/") for file in folder.glob(f"{depth}*{suffix}*") if not file.is_dir())
    visible = [file for file in (each.relative_to(folder) for each in found) if not any(map(is_hidden, file.parts))]
    files = [file for file in visible if file.suffix == suffix]
    if not (training := _shards(folder, files, train_split)):
        return None
    unfinished = [str(file) for file in visible if file.suffix in UNFINISHED]
    require(not unfinished, f"{folder} holds a download that did not finish: {', '.join(unfinished[:3])}")
    strays = sorted(str(file) for file in files if not (_split_of(file) or UNUSED.search(str(file))))
    require(
        not strays,
        f"{folder} holds shards of no split: {', '.join(strays[:3])}. Name them train, val or test, or move them away.",
    )
    others = EVALUATION_NAMES if train_split == "train" else ()
    evaluation = next(filter(None, (_shards(folder, files, name) for name in others)), None)
    train = ShardSplit(training, cache_entry(folder) / ("train" if others else "test"))
    test = ShardSplit(evaluation, cache_entry(folder) / "test") if evaluation else None
    values = np.arange(len(train.names)) if train.names else np.unique(train.values)
    for split in (train,) if test is None else (train, test):
        require(split.names in (None, train.names), f"{split.title} names its classes differently from {train.title}")
        unknown = set(split.values.tolist()) - (set(values.tolist()) - {-1, ""})
        require(not unknown, f"{split.title} has the label {min(unknown, default=0)!r}, which is no class")
        split.labels = torch.from_numpy(np.searchsorted(values, split.values))
    container = "Parquet" if suffix == ".parquet" else "WebDataset"
    layout = f"JPEG {container}" if train.content(0).startswith(b"\xff\xd8") else container
    return Stored(train.names or [str(value) for value in values], train, test, layout)
