"""The hub's Parquet shards and WebDataset archives, which Hugging Face `datasets` turns into memory-mapped Arrow."""

import hashlib
import json
import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from uvit.data.digests import cache_entry
from uvit.data.folders import EVALUATION_NAMES
from uvit.data.images import Crop, decode, is_hidden
from uvit.data.splits import Split, Stored, file_state
from uvit.system.errors import UvitError, require
from uvit.system.storage import locked

IMAGE_COLUMNS = ("image", "img", "jpg", "jpeg", "png", "webp")
LABEL_COLUMNS = ("label", "fine_label", "labels", "cls")
LARGEST_IN_FORMAT_1 = 2**35  # bytes; it read no larger set
SPLITS = ("train", *EVALUATION_NAMES)


class ShardSplit(Split):
    def __init__(self, shards: list[Path], cache: Path) -> None:
        self.title = f"{shards[0].parent.name}/{shards[0].name}" + (" and those after it" if shards[1:] else "")
        self.state = hashlib.sha256(b"".join(file_state(shard.stat()) for shard in shards)).hexdigest()
        try:
            self.table, metadata = _convert(shards, cache, self.state[:16])
        except Exception as error:  # pyarrow, tarfile and datasets each have their own
            cause = str(error.__cause__ or error).strip().partition("\n")[0]
            raise UvitError(f"{shards[0]}, or a shard beside it, is damaged or cannot be read: {cause}") from error
        columns = self.table.column_names
        self.column, label = (next((n for n in known if n in columns), "") for known in (IMAGE_COLUMNS, LABEL_COLUMNS))
        require(self.column and label, f"{shards[0]} needs the columns image and label; it has {', '.join(columns)}")
        whole = len(self.table) and not self._encoded().null_count + self.table[label].null_count
        require(whole, f"{self.title} has no rows, or rows without image bytes or a label")
        self.values: np.ndarray = self.table[label].to_numpy()
        kind = self.values.dtype.kind
        is_a_class = kind in "iub" or isinstance(self.values[0], str) or (kind == "f" and not (self.values % 1).any())
        require(is_a_class, f"The column {label} of {shards[0]} must hold one class for each image")
        self.names, *others = (
            each.get("info", {}).get("features", {}).get(label, {}).get("names") for each in metadata
        )
        require(all(names == self.names for names in others), f"The shards {self.title} name their classes differently")

    def _encoded(self) -> Any:
        flat = self.table.table.select([self.column]).flatten()
        name = self.column if self.column in flat.column_names else f"{self.column}.bytes"
        require(name in flat.column_names and "binary" in str(flat[name].type), f"{self.title} holds no image bytes")
        return flat[name]

    def content(self, index: int) -> bytes:
        cell = self.table.fast_slice(index, 1)[self.column][0].as_py()
        return cell["bytes"] if isinstance(cell, dict) else cell

    def name(self, index: int) -> str:
        return f"row {index} of {self.title}"

    def image(self, index: int, crop: Crop | None = None) -> Tensor:
        return decode(self.content(index), self.name(index), crop)

    def stored_content(self) -> Iterable[Any]:
        return (value.as_buffer() for value in self._encoded()) if self.table.nbytes <= LARGEST_IN_FORMAT_1 else ()


def _convert(shards: list[Path], cache: Path, state: str) -> tuple[Any, list[dict[str, Any]]]:
    """The rows, memory-mapped, and each shard's Hugging Face metadata."""
    import datasets  # slow to import
    from datasets.data_files import DataFilesDict, DataFilesList
    from datasets.packaged_modules.parquet.parquet import Parquet
    from datasets.packaged_modules.webdataset.webdataset import WebDataset
    from pyarrow.parquet import read_schema

    if sum(shard.stat().st_size for shard in shards) < 2**30:
        datasets.disable_progress_bars()
    schemas = [read_schema(shard) for shard in shards if shard.suffix == ".parquet"]
    features = datasets.Features.from_arrow_schema(schemas[0].remove_metadata()) if schemas else None
    files = DataFilesDict(train=DataFilesList([str(shard.absolute()) for shard in shards], [()] * len(shards)))
    with locked(cache.with_suffix(".lock")):
        for outdated in set(cache.glob("*")) - {cache / state}:
            shutil.rmtree(outdated, ignore_errors=True)
        # Not load_dataset: it would tell the hub of each use, and read brackets in a path as a pattern.
        builder = (Parquet if schemas else WebDataset)(
            cache_dir=str(cache / state), data_files=files, features=features
        )
        builder.download_and_prepare()
        table = builder.as_dataset("train").data
    return table, [json.loads((schema.metadata or {}).get(b"huggingface", "{}")) for schema in schemas] or [{}]


def _split_of(path: Path) -> str | None:
    """`train.parquet`, `imagenet1k-train-0000.tar` or `default/train/0000.parquet`: the file's name decides first."""
    words = [*reversed(re.split(r"[-_.]", path.stem.lower())), path.parent.name.lower()]
    return next((word for word in words if word in SPLITS), None)


def _shards(folder: Path, files: list[Path], split: str) -> list[Path]:
    shards = sorted(folder / file for file in files if _split_of(file) == split)
    series = sorted({str(shard.parent / re.sub(r"\d+(-of-\d+-\w+)?", "#", shard.name)) for shard in shards})
    require(len(series) < 2, f"{folder} holds several {split} sets: {' and '.join(series)}. Keep one there.")
    if shards and (total := re.search(r"-\d+-of-(\d+)", shards[0].stem)):
        require(len(shards) == int(total[1]), f"{folder} has {len(shards)} of the {int(total[1])} {split} shards")
    elif numbers := [int(found[0]) for shard in shards if (found := re.search(r"\d+$", shard.stem))]:
        require(len(numbers) > max(numbers) - min(numbers), f"{folder} lacks some of its numbered {split} shards")
    return shards


def read_shards(folder: Path, suffix: str) -> Stored | None:
    files = [file.relative_to(folder) for depth in ("", "*/", "*/*/") for file in folder.glob(f"{depth}*{suffix}")]
    files = [file for file in files if not any(map(is_hidden, file.parts))]
    if not (training := _shards(folder, files, "train")):
        return None
    evaluation = next(filter(None, (_shards(folder, files, name) for name in EVALUATION_NAMES)), None)
    train = ShardSplit(training, cache_entry(folder) / "train")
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
